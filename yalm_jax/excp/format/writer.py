"""Holds an encoded checkpoint until it is written. It no longer refers to the caller's arrays."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from yalm_jax.excp.arrays import boxes, pieces, trees
from yalm_jax.excp.arrays.pieces import Piece
from yalm_jax.excp.errors import CheckpointError
from yalm_jax.excp.format import container, entropy, storage
from yalm_jax.excp.format.manifest import (
    MANIFEST,
    STATE,
    WEIGHTS,
    Location,
    Manifest,
    StoredArray,
    Value,
    dtype_named,
)

FILE_BYTES = 1 << 26
"""Content before compression at which a blob is closed. It bounds the writer's buffer."""
HOST_FILE_BYTES = 1 << 23
"""For a state in host memory, where malloc may keep a blob's worth for each of TensorStore's threads."""

Packer = Callable[[np.ndarray], bytes] | None
"""Compresses a piece into its record. None is for content that is a record already."""


@dataclasses.dataclass
class _Blob:
    number: int
    size: int = 0
    records: list[tuple[Packer, Any]] = dataclasses.field(default_factory=list)


class Draft:
    """The leaves and records of a checkpoint that is being encoded.

    Every process adds the same leaves in the same order, but holds only its own pieces' content.
    """

    def __init__(self) -> None:
        self.leaves: dict[trees.Path, StoredArray | Value] = {}
        self.files = {WEIGHTS: 0, STATE: 0}
        self._open: dict[tuple[str, int], _Blob] = {}
        self._local: dict[str, _Blob] = {}

    def add_records(
        self,
        series: str,
        plan: Sequence[Piece],
        content: Mapping[Piece, pieces.Array | bytes],
        pack: Packer,
        entry_bytes: float,
    ) -> list[Location]:
        """Gives each piece a place in a blob. `entry_bytes` estimates the bytes of one entry."""
        locations = []
        for piece in plan:
            blob = self._open.get((series, piece.process))
            if blob is None or blob.size >= (HOST_FILE_BYTES if piece.on_host else FILE_BYTES):
                blob = self._open[series, piece.process] = _Blob(self.files[series])
                self.files[series] += 1
                if piece.is_local:
                    self._local[f"{series}.{blob.number}"] = blob
            locations.append(Location(piece.box, blob.number, len(blob.records)))
            blob.records.append((pack, content.get(piece)))
            blob.size += int(boxes.size(piece.box) * entry_bytes)
        return locations

    def add_exact(self, path: trees.Path, leaf: trees.Leaf, role: str | None = None) -> None:
        """Copies a leaf to the host as it is."""
        if not trees.is_array(leaf):
            self.leaves[path] = leaf
            return
        stored = describe(leaf, role)
        array = jax.random.key_data(leaf) if trees.is_key(leaf) else leaf
        if not array.dtype.isnative:
            array = array.astype(stored.dtype)
        plan = pieces.plan(array)
        local = [piece for piece in plan if piece.is_local]
        copies = pieces.in_threads(lambda piece: np.asarray(pieces.snapshot(array, piece)), local)
        self.add_copies(path, stored, plan, dict(zip(local, copies, strict=True)))

    def add_copies(
        self,
        path: trees.Path,
        stored: StoredArray,
        plan: Sequence[Piece],
        copies: Mapping[Piece, pieces.Array],
    ) -> None:
        stored.pieces = self.add_records(
            stored.series, plan, copies, entropy.pack_exact, stored.dtype.itemsize
        )
        self.leaves[path] = stored

    def write_blobs(self, directory: str, manifest: Manifest) -> None:
        """Compresses and writes this process's blobs. It uses no collective, so any thread may call it."""
        self._open.clear()
        while self._local:
            name, blob = self._local.popitem()  # each blob's memory is freed once it is written
            header = {"id": manifest.id, "name": name}
            storage.write(
                f"{directory}/{name}", container.pack(header, pieces.in_threads(_pack, blob.records))
            )


@dataclasses.dataclass
class PendingItem:
    """An encoded item. Every process writes its blobs, and process 0 the manifest."""

    draft: Draft
    manifest: Manifest
    directory: str

    def write_blobs(self) -> None:
        self.draft.write_blobs(self.directory, self.manifest)

    def write_manifest(self) -> None:
        if jax.process_index() == 0:
            header = self.manifest.to_json()
            with container.parsing(f"The manifest of step {self.manifest.step}"):
                Manifest.from_json(header)  # never commit what a reader would refuse
            storage.write(f"{self.directory}/{MANIFEST}", container.pack(header))


def require_storable(leaves: Mapping[trees.Path, trees.Leaf]) -> None:
    for path, leaf in leaves.items():
        try:
            if trees.is_array(leaf):
                describe(leaf)
            elif not isinstance(leaf, Value):
                raise ValueError(f"it is a {type(leaf).__name__}")
        except ValueError as error:
            raise CheckpointError(
                f"Cannot store {trees.path_name(path)}: {error}. "
                "Leaves must be numeric arrays, random keys, numbers, strings or bytes."
            ) from None


def describe(leaf: trees.Leaf, role: str | None = None) -> StoredArray:
    """An array's entry in the manifest, as yet with no pieces."""
    if trees.is_key(leaf):
        data = jax.eval_shape(jax.random.key_data, leaf)
        return StoredArray("key", data.dtype, data.shape, key_impl=str(jax.random.key_impl(leaf)))
    kind = "jax" if isinstance(leaf, jax.Array) else "numpy" if isinstance(leaf, np.ndarray) else "scalar"
    return StoredArray(kind, dtype_named(leaf.dtype.name), leaf.shape, role)


def _pack(record: tuple[Packer, Any]) -> bytes:
    pack, content = record
    if pack is None:
        return content
    # A device array would keep its host copy alive, and a keyframe's pieces live on as the reference.
    return pack(np.asarray(content.copy() if isinstance(content, jax.Array) else content))
