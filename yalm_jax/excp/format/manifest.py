"""The manifest, which describes a checkpoint's tree, arrays and ancestors. See docs/format.md."""

import base64
import copy
import dataclasses
import functools
import math
import struct
from collections.abc import Callable
from typing import Any

import jax
import ml_dtypes
import numpy as np

from yalm_jax.excp.arrays import trees
from yalm_jax.excp.arrays.roles import LOSSY_DTYPES
from yalm_jax.excp.arrays.seeded import Initial, Normal
from yalm_jax.excp.arrays.tiles import MIN_SIDE
from yalm_jax.excp.arrays.trees import Value
from yalm_jax.excp.format import pieces
from yalm_jax.excp.format.container import Container, natural
from yalm_jax.excp.format.pieces import Mode, Pieces

MANIFEST = "manifest"
WEIGHTS, STATE = "weights", "state"
"""The two series of blobs. Descendants need only the first."""
MAX_RANK = 32
MAX_FILES = 1 << 20
MAX_ANCESTORS = 10_000
KINDS = ("exact", "key", "delta")
CONTAINERS = ("jax", "numpy", "scalar", "key")
ROLES = (None, "weight", "first", "second")
EXACT, DROPPED, FACTORED = "exact", "dropped", "factored"
"""The codings that affect the layout: stored as it is, not stored, and read from its weight's records."""
MEASURES = ("coarseness", "error", "loss", "restored_loss", "divergence", "previous_divergence")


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
        header = copy.deepcopy(file.header)
        arrays = [leaf for leaf in header["leaves"] if "shape" in leaf]
        tables = iter([Pieces.of_version_1(leaf["pieces"], leaf["coding"] == EXACT) for leaf in arrays])
        for leaf in arrays:
            leaf["min_side"] = MIN_SIDE
            leaf["series"] = WEIGHTS if leaf["role"] == "weight" or leaf["coding"] == FACTORED else STATE
        for entry in [header, *header["ancestors"]]:
            entry["level"] = 0
        return cls._parse(header | {"position": len(header["ancestors"])}, lambda: next(tables))

    @classmethod
    def unpack(cls, header: dict[str, Any], records: list[bytes]) -> "Manifest":
        """Reverses `pack`, and checks all that a reader relies on."""
        sizes = [
            (natural(leaf["pieces"]), len(leaf["shape"])) for leaf in header["leaves"] if "shape" in leaf
        ]
        tables = iter(pieces.unpack(records[0], sizes))
        return cls._parse(header, lambda: next(tables))

    @classmethod
    def _parse(cls, data: dict[str, Any], next_table: Callable[[], Pieces]) -> "Manifest":
        files = {series: natural(data["files"][series], MAX_FILES) for series in (WEIGHTS, STATE)}
        paths = trees.leaf_paths(data["skeleton"])
        leaves = {
            path: _leaf_from_json(leaf, files, next_table)
            for path, leaf in zip(paths, data["leaves"], strict=True)
        }
        ancestors = [
            Ancestor(
                **{name: _text(entry[name]) for name in ("id", "checksum", "step", "location")},
                weight_files=natural(entry["weight_files"], MAX_FILES),
                level=natural(entry["level"]),
            )
            for entry in data["ancestors"]
        ]
        _check(len(leaves) == len(paths), "two leaves have one path")
        _check(
            len(ancestors) <= MAX_ANCESTORS and data["kind"] in KINDS, "its kind or its ancestry is invalid"
        )
        texts = {name: _text(data[name]) for name in ("id", "step", "item", "codec", "kind", "note")}
        measured = {
            name: float(value) for name, value in data.get("measured", {}).items() if name in MEASURES
        }
        _check(all(map(math.isfinite, measured.values())), "a measurement is not finite")
        return cls(
            **texts,
            ancestors=ancestors,
            files=files,
            skeleton=data["skeleton"],
            leaves=leaves,
            measured=measured,
            position=natural(data["position"]),
            level=natural(data["level"]),
        )


def _dtype_named(name: str) -> np.dtype:
    _check(trees.NUMERIC_TYPE.fullmatch(name), f"{name[:40]} is not a numeric type")
    return np.dtype(getattr(ml_dtypes, name, name))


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
    }


def _leaf_from_json(
    data: dict[str, Any], files: dict[str, int], next_table: Callable[[], Pieces]
) -> StoredArray | Value:
    if "shape" in data:
        return _array_from_json(data, files, next_table())
    if "float" in data:
        return np.frombuffer(bytes.fromhex(data["float"]), ">f8").item()
    if "bytes" in data:
        return base64.b64decode(data["bytes"], validate=True)
    _check(isinstance(data["value"], int | str), "a value is neither an integer nor text")
    return data["value"]


def _array_from_json(data: dict[str, Any], files: dict[str, int], table: Pieces) -> StoredArray:
    shape = tuple(map(natural, data["shape"]))
    leaf = StoredArray(
        data["container"], _dtype_named(data["dtype"]), shape, data["role"], _text(data["coding"])
    )
    _check(leaf.container in CONTAINERS and len(shape) <= MAX_RANK, "an array's type or rank is invalid")
    _check(leaf.container != "scalar" or not shape, "a scalar has dimensions")
    _check(leaf.role is None or leaf.dtype.name in LOSSY_DTYPES, "a weight or moment is not floating-point")
    _check(leaf.role in ROLES, "an array's role is unknown")
    if leaf.container == "key":
        leaf.key_impl = _text(data["key_impl"])
        wrap = functools.partial(jax.random.wrap_key_data, impl=leaf.key_impl)
        jax.eval_shape(wrap, jax.ShapeDtypeStruct(shape, leaf.dtype))

    leaf.series, leaf.pieces, leaf.min_side = _text(data["series"]), table, natural(data["min_side"])
    leaf.pieces.check(shape, files[leaf.series], covering=leaf.coding != DROPPED)
    _check(leaf.coding != EXACT or not leaf.pieces.has(Mode.CODED), "an exact array has a lossy piece")

    if data["codebooks"] is not None:
        leaf.codebooks = base64.b64decode(data["codebooks"], validate=True)
    if (initial := data["initial"]) is not None:
        leaf.initial = Normal(**initial) if isinstance(initial, dict) else float(initial)
        _check(leaf.role == "weight", "only a weight has initial values")
    return leaf


def _text(value: Any) -> str:
    _check(isinstance(value, str) and b"\0" not in value.encode(), "a name is not text")
    return value


def _check(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
