"""The manifest, which describes a checkpoint's tree, arrays and ancestors. See docs/format.md."""

import base64
import dataclasses
import functools
import math
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

from yalm_jax.excp.arrays import boxes, trees
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.pieces import MAX_PIECE
from yalm_jax.excp.arrays.roles import LOSSY_DTYPES
from yalm_jax.excp.arrays.seeded import Initial, Normal
from yalm_jax.excp.format.container import natural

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
MEASURES = ("coarseness", "error", "loss", "restored_loss")
_DTYPE_NAME = re.compile(r"bool|bfloat16|(u?int|float|complex)\d+(_e\w+)?")


class Location(NamedTuple):
    """Where one piece of an array is stored."""

    box: Box
    file: int
    record: int


@dataclasses.dataclass
class StoredArray:
    """How one array of the state is stored."""

    container: str
    dtype: np.dtype
    shape: tuple[int, ...]
    role: str | None = None
    coding: str = EXACT
    pieces: list[Location] = dataclasses.field(default_factory=list)
    codebooks: bytes | None = None
    """Tables that the array's records share. Its coding gives them their meaning."""
    initial: Initial | None = None
    """What a residual is added to, if not the parent."""
    key_impl: str | None = None

    @property
    def series(self) -> str:
        return WEIGHTS if self.role == "weight" or self.coding == FACTORED else STATE

    @property
    def is_residual(self) -> bool:
        return self.role == "weight" and self.coding != EXACT

    @property
    def needs_parent(self) -> bool:
        return self.is_residual and self.initial is None

    def touching(self, box: Box) -> Iterator[Location]:
        """The pieces that overlap a box."""
        wanted = np.array(box, np.int64).reshape(-1, 2)
        hits = np.maximum(self._bounds[..., 0], wanted[:, 0]) < np.minimum(self._bounds[..., 1], wanted[:, 1])
        return (self.pieces[index] for index in np.flatnonzero(hits.all(-1)))

    @functools.cached_property
    def _bounds(self) -> np.ndarray:
        return np.array([piece.box for piece in self.pieces], np.int64).reshape(
            len(self.pieces), len(self.shape), 2
        )


Value = bool | int | float | str | bytes
"""A Python leaf, which the manifest holds itself."""


@dataclasses.dataclass(frozen=True)
class Ancestor:
    """An earlier checkpoint whose weight files are needed to decode this one."""

    id: str
    checksum: str
    step: str
    weight_files: int
    location: str
    """Put before a file's name, it gives the file's address, absolute or relative to the checkpoint."""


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

    def arrays(self) -> dict[trees.Path, StoredArray]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, StoredArray)}

    def weights(self) -> dict[trees.Path, StoredArray]:
        return {path: leaf for path, leaf in self.arrays().items() if leaf.role == "weight"}

    def to_json(self) -> dict[str, Any]:
        leaves = [_leaf_to_json(self.leaves[path]) for path in trees.leaf_paths(self.skeleton)]
        return {**vars(self), "ancestors": [vars(ancestor) for ancestor in self.ancestors], "leaves": leaves}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Manifest":
        """Parses a header, and checks all that a reader relies on. Call it under `container.parsing`."""
        files = {series: natural(data["files"][series], MAX_FILES) for series in (WEIGHTS, STATE)}
        paths = trees.leaf_paths(data["skeleton"])
        leaves = {
            path: _leaf_from_json(leaf, files) for path, leaf in zip(paths, data["leaves"], strict=True)
        }
        ancestors = [
            Ancestor(
                **{name: _text(entry[name]) for name in ("id", "checksum", "step", "location")},
                weight_files=natural(entry["weight_files"], MAX_FILES),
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
        )


def dtype_named(name: str) -> np.dtype:
    _check(_DTYPE_NAME.fullmatch(name), f"{name[:40]} is not a numeric type")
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
        "pieces": leaf.pieces,
        "codebooks": None if leaf.codebooks is None else base64.b64encode(leaf.codebooks).decode(),
        "initial": vars(leaf.initial) if isinstance(leaf.initial, Normal) else leaf.initial,
        "key_impl": leaf.key_impl,
    }


def _leaf_from_json(data: dict[str, Any], files: dict[str, int]) -> StoredArray | Value:
    if "float" in data:
        return np.frombuffer(bytes.fromhex(data["float"]), ">f8").item()
    if "bytes" in data:
        return base64.b64decode(data["bytes"], validate=True)
    if "value" in data:
        _check(isinstance(data["value"], int | str), "a value is neither an integer nor text")
        return data["value"]

    shape = tuple(map(natural, data["shape"]))
    leaf = StoredArray(
        data["container"], dtype_named(data["dtype"]), shape, data["role"], _text(data["coding"])
    )
    _check(leaf.container in CONTAINERS and len(shape) <= MAX_RANK, "an array's type or rank is invalid")
    _check(leaf.container != "scalar" or not shape, "a scalar has dimensions")
    _check(leaf.role is None or leaf.dtype.name in LOSSY_DTYPES, "a weight or moment is not floating-point")
    _check(leaf.role in ROLES, "an array's role is unknown")
    if leaf.container == "key":
        leaf.key_impl = _text(data["key_impl"])
        wrap = functools.partial(jax.random.wrap_key_data, impl=leaf.key_impl)
        jax.eval_shape(wrap, jax.ShapeDtypeStruct(shape, leaf.dtype))

    for box, file, record in data["pieces"]:
        box = tuple(
            (natural(start, stop - 1), natural(stop, n)) for (start, stop), n in zip(box, shape, strict=True)
        )
        _check(boxes.size(box) <= MAX_PIECE, "a piece is too large")
        leaf.pieces.append(Location(box, natural(file, files[leaf.series] - 1), natural(record)))
    covered = sum(boxes.size(piece.box) for piece in leaf.pieces)
    _check(covered == (0 if leaf.coding == DROPPED else math.prod(shape)), "pieces do not cover an array")

    if data["codebooks"] is not None:
        leaf.codebooks = base64.b64decode(data["codebooks"], validate=True)
    if (initial := data["initial"]) is not None:
        leaf.initial = Normal(**initial) if isinstance(initial, dict) else float(initial)
    return leaf


def _text(value: Any) -> str:
    _check(isinstance(value, str) and b"\0" not in value.encode(), "a name is not text")
    return value


def _check(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
