"""The JSON of a manifest's header, in each version of the format. A released schema never changes."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_ANCESTORS = 10_000

Natural = Annotated[int, Meta(ge=0, le=1 << 48)]
FileCount = Annotated[int, Meta(ge=0, le=1 << 20)]
Share = Annotated[float, Meta(ge=0, le=1e300)]
Name = Annotated[str, Meta(pattern="^[^\0\ud800-\udfff]*$")]
"""It may become part of a path."""
RecordIndex = list[tuple[Natural, Natural]]
"""The size and the CRC-32 of each of a file's records. Every file's header has one."""


class Value(Struct):
    value: bool | int | str


class Float(Struct):
    float: Annotated[str, Meta(pattern="^[0-9a-fA-F]{16}$")]
    """Its bits, since JSON has no NaN."""


class Bytes(Struct):
    bytes: bytes


class Normal(Struct, forbid_unknown_fields=True):
    seed: int
    std: float


class _Array(Struct):
    container: Literal["jax", "numpy", "scalar", "key"]
    dtype: Annotated[str, Meta(pattern=r"^(bool|bfloat16|(u?int|float|complex)\d+(_e\w+)?)$")]
    shape: Annotated[tuple[Natural, ...], Meta(max_length=32)]
    role: Literal["weight", "first", "second"] | None
    coding: Name
    codebooks: bytes | None
    initial: Normal | float | None
    key_impl: Name | None


class ArrayV1(_Array):
    pieces: list[tuple[tuple[tuple[Natural, Natural], ...], Natural, Natural]]
    """Each one's box, file and record."""


class ArrayV2(_Array):
    series: Literal["weights", "state"]
    pieces: Natural
    """How many rows it has in the table of pieces."""
    min_side: Natural


class ArrayV3(ArrayV2):
    error: Share | None = None
    change: Share | None = None


class AncestorV1(Struct):
    id: Name
    checksum: Name
    step: Name
    weight_files: FileCount
    location: Name


class AncestorV2(AncestorV1):
    level: Natural


class Files(Struct):
    weights: FileCount
    state: FileCount


class _Manifest(Struct, kw_only=True):
    id: Name
    step: Name
    item: Name
    codec: Name
    kind: Literal["exact", "key", "delta"]
    note: Name
    files: Files
    skeleton: Any
    leaves: list[dict[str, Any]]
    """Each is an array, a `Float`, `Bytes` or a `Value`. Only its keys tell which."""
    measured: dict[str, Any] = {}


class ManifestV1(_Manifest):
    ancestors: Annotated[list[AncestorV1], Meta(max_length=MAX_ANCESTORS)]


class ManifestV2(_Manifest):
    """It serves version 3 too, which differs only in its arrays."""

    ancestors: Annotated[list[AncestorV2], Meta(max_length=MAX_ANCESTORS)]
    position: Natural
    level: Natural
