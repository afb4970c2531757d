"""The manifest, which describes a checkpoint's tree, arrays and ancestors. See docs/reference/format.md."""

import base64
import dataclasses
import functools
import math
import struct
from typing import Any, TypeVar

import jax
import ml_dtypes
import msgspec
import numpy as np

from yalm_jax.excp.arrays import trees
from yalm_jax.excp.arrays.roles import LOSSY_DTYPES
from yalm_jax.excp.arrays.seeded import Initial, Normal
from yalm_jax.excp.arrays.tiles import MIN_SIDE
from yalm_jax.excp.arrays.trees import Value
from yalm_jax.excp.format import pieces, schemas
from yalm_jax.excp.format.container import Container
from yalm_jax.excp.format.pieces import Mode, Piece, Pieces

MANIFEST = "manifest"
WEIGHTS, STATE = "weights", "state"
"""The two series of blobs. Descendants need only the first."""
EXACT, DROPPED, FACTORED = "exact", "dropped", "factored"
"""The codings that affect the layout: stored as it is, not stored, and read from its weight's records."""
MEASURES = ("coarseness", "loss", "restored_loss", "divergence", "previous_divergence")

T = TypeVar("T")


@dataclasses.dataclass
class StoredArray:
    """How one array of the state is stored."""

    container: str
    dtype: np.dtype
    shape: tuple[int, ...]
    role: str | None = None
    coding: str = EXACT
    series: str = STATE
    pieces: Pieces = dataclasses.field(default_factory=Pieces)
    codebooks: bytes | None = None
    """Tables that the array's records share. Its coding gives them their meaning."""
    initial: Initial | None = None
    """What a residual is added to, if not the parent."""
    key_impl: str | None = None
    min_side: int = MIN_SIDE
    """A tile with a shorter side is coded as one row."""
    error: float | None = None
    """For a lossy weight: the norm of what a restore gets wrong, over the weight's own."""
    change: float | None = None
    """For a weight: the norm of its true change since the previous checkpoint, over its own."""

    @property
    def is_residual(self) -> bool:
        """Whether some of it is decoded from a predecessor."""
        return self.pieces.has(Mode.SAME) or (self.role == "weight" and self.pieces.has(Mode.CODED))

    @property
    def needs_parent(self) -> bool:
        return self.is_residual and self.initial is None

    def continues(self, earlier: "StoredArray | Value | None") -> bool:
        """Whether an earlier checkpoint's leaf can be this array's predecessor."""
        if not (
            isinstance(earlier, StoredArray) and (earlier.shape, earlier.series) == (self.shape, WEIGHTS)
        ):
            return False
        if earlier.role is None:  # it may take a second save to tell that an array is a weight
            return self.role in (None, "weight") and earlier.dtype == self.dtype
        return self.role == earlier.role == "weight"

    @property
    def size_in_bytes(self) -> int:
        """Its size in memory."""
        return self.dtype.itemsize * math.prod(self.shape)

    def bytes_in(self, mode: Mode) -> int:
        """The size in memory of the pieces that are stored in one way."""
        return self.dtype.itemsize * self.pieces.entries(mode)


@dataclasses.dataclass(frozen=True)
class Ancestor:
    """An earlier checkpoint whose weight files are needed to decode this one."""

    id: str
    checksum: str
    step: str
    weight_files: int
    location: str
    """Put before a file's name, it gives the file's address, absolute or relative to the checkpoint."""
    level: int = 0
    """That of its manifest."""


@dataclasses.dataclass
class Manifest:
    """Everything about one item of one step except its arrays' values."""

    id: str
    step: str
    item: str
    codec: str
    kind: str
    note: str
    """Why this is a keyframe."""
    ancestors: list[Ancestor]
    """Oldest first; the last is the parent."""
    files: dict[str, int]
    skeleton: trees.Skeleton
    leaves: dict[trees.Path, StoredArray | Value]
    measured: dict[str, float]
    """The encoder's `MEASURES`. No decoder needs them."""
    position: int = 0
    """How many checkpoints it comes after its keyframe or root."""
    level: int = 0
    """0 if its parent is the previous checkpoint, or else one more than that of the links it passes over."""

    def arrays(self) -> dict[trees.Path, StoredArray]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, StoredArray)}

    def weights(self) -> dict[trees.Path, StoredArray]:
        return {path: leaf for path, leaf in self.arrays().items() if leaf.role == "weight"}

    def dropped(self) -> frozenset[trees.Path]:
        return frozenset(path for path, leaf in self.arrays().items() if leaf.coding == DROPPED)

    def pack(self) -> tuple[dict[str, Any], list[bytes]]:
        """The header and the records of its file."""
        leaves = [self.leaves[path] for path in trees.leaf_paths(self.skeleton)]
        header = {"ancestors": list(map(vars, self.ancestors)), "leaves": list(map(_leaf_to_json, leaves))}
        return vars(self) | header, [pieces.pack([a.pieces for a in leaves if isinstance(a, StoredArray)])]

    @classmethod
    def read(cls, file: Container) -> "Manifest":
        """Parses a file of any version. Call it under `container.parsing`."""
        if file.version > 1:
            return cls.unpack(file.header, [file.record(0)])
        stored = msgspec.convert(file.header, schemas.ManifestV1)
        arrays = list(map(_array_of_version_1, _arrays_in(stored.leaves, list[schemas.ArrayV1])))
        return cls._of(stored, arrays, position=len(stored.ancestors), level=0)

    @classmethod
    def unpack(cls, header: dict[str, Any], records: list[bytes]) -> "Manifest":
        """Reverses `pack`, and checks all that a reader relies on."""
        stored = msgspec.convert(header, schemas.ManifestV2)
        entries = _arrays_in(stored.leaves, list[schemas.ArrayV3])  # its further fields are optional
        tables = pieces.unpack(records[0], [(entry.pieces, len(entry.shape)) for entry in entries])
        arrays = [
            _array_of(entry, table, entry.series, entry.min_side)
            for entry, table in zip(entries, tables, strict=True)
        ]
        for array, entry in zip(arrays, entries, strict=True):
            array.error, array.change = entry.error, entry.change
        return cls._of(stored, arrays, stored.position, stored.level)

    @classmethod
    def _of(
        cls,
        stored: schemas.ManifestV1 | schemas.ManifestV2,
        arrays: list[StoredArray],
        position: int,
        level: int,
    ) -> "Manifest":
        files = {WEIGHTS: stored.files.weights, STATE: stored.files.state}
        for array in arrays:
            array.pieces.check(array.shape, files[array.series], covering=array.coding != DROPPED)
        paths, in_order = trees.leaf_paths(stored.skeleton), iter(arrays)
        leaves = {
            path: next(in_order) if "shape" in leaf else _value_of(leaf)
            for path, leaf in zip(paths, stored.leaves, strict=True)
        }
        _check(len(leaves) == len(paths), "two leaves have one path")
        # An id names files, so a copy would follow it.
        _check(not any("/" in one.id for one in (stored, *stored.ancestors)), "an id holds a slash")
        measured = {name: float(value) for name, value in stored.measured.items() if name in MEASURES}
        _check(all(map(math.isfinite, measured.values())), "a measurement is not finite")
        return cls(
            **{name: getattr(stored, name) for name in ("id", "step", "item", "codec", "kind", "note")},
            ancestors=[Ancestor(**msgspec.structs.asdict(entry)) for entry in stored.ancestors],
            files=files,
            skeleton=stored.skeleton,
            leaves=leaves,
            measured=measured,
            position=position,
            level=level,
        )


def _leaf_to_json(leaf: StoredArray | Value) -> dict[str, Any]:
    if isinstance(leaf, float):  # JSON has no NaN
        return {"float": struct.pack(">d", leaf).hex()}
    if isinstance(leaf, bytes):
        return {"bytes": base64.b64encode(leaf).decode()}
    if not isinstance(leaf, StoredArray):
        return {"value": leaf}
    return {
        "container": leaf.container,
        "dtype": leaf.dtype.name,
        "shape": leaf.shape,
        "role": leaf.role,
        "coding": leaf.coding,
        "series": leaf.series,
        "pieces": len(leaf.pieces),
        "codebooks": None if leaf.codebooks is None else base64.b64encode(leaf.codebooks).decode(),
        "initial": vars(leaf.initial) if isinstance(leaf.initial, Normal) else leaf.initial,
        "key_impl": leaf.key_impl,
        "min_side": leaf.min_side,
    } | {name: share for name in ("error", "change") if (share := getattr(leaf, name)) is not None}


def _arrays_in(leaves: list[dict[str, Any]], schema: type[list[T]]) -> list[T]:
    return msgspec.convert([leaf for leaf in leaves if "shape" in leaf], schema)


def _value_of(leaf: dict[str, Any]) -> Value:
    if "float" in leaf:
        return struct.unpack(">d", bytes.fromhex(msgspec.convert(leaf, schemas.Float).float))[0]
    if "bytes" in leaf:
        return msgspec.convert(leaf, schemas.Bytes).bytes
    return msgspec.convert(leaf, schemas.Value).value


def _array_of_version_1(entry: schemas.ArrayV1) -> StoredArray:
    mode = Mode.EXACT if entry.coding == EXACT else Mode.CODED
    table = Pieces.of((Piece(*piece, mode) for piece in entry.pieces), len(entry.shape))
    series = WEIGHTS if entry.role == "weight" or entry.coding == FACTORED else STATE
    return _array_of(entry, table, series, MIN_SIDE)


def _array_of(
    entry: schemas.ArrayV1 | schemas.ArrayV2, table: Pieces, series: str, min_side: int
) -> StoredArray:
    """Checks what the schema cannot: how the fields fit together."""
    dtype = np.dtype(getattr(ml_dtypes, entry.dtype, entry.dtype))
    _check(entry.container != "scalar" or not entry.shape, "a scalar has dimensions")
    _check(entry.role is None or entry.dtype in LOSSY_DTYPES, "a weight or moment is not floating-point")
    _check(entry.coding != EXACT or not table.has(Mode.CODED), "an exact array has a lossy piece")
    _check(entry.initial is None or entry.role == "weight", "only a weight has initial values")
    _check((entry.container == "key") == bool(entry.key_impl), "only a random key, and each, has a key_impl")
    if entry.key_impl:
        wrap = functools.partial(jax.random.wrap_key_data, impl=entry.key_impl)
        jax.eval_shape(wrap, jax.ShapeDtypeStruct(entry.shape, dtype))
    array = StoredArray(entry.container, dtype, entry.shape, entry.role, entry.coding, series, table)
    array.codebooks, array.key_impl, array.min_side = entry.codebooks, entry.key_impl, min_side
    if isinstance(entry.initial, schemas.Normal):
        array.initial = Normal(entry.initial.seed, entry.initial.std)
    else:
        array.initial = entry.initial
    return array


def _check(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
