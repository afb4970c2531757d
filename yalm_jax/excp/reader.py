"""Decodes any part of any array of a checkpoint.

Decoding runs on the host, in NumPy, and only looks values up and adds them in fp32. That is why it
gives the same bits for every backend and mesh.
"""

import functools
import posixpath
from collections.abc import Iterator, Mapping

import numpy as np

from yalm_jax.excp import boxes, entropy, folder, paper, pieces, storage, trees
from yalm_jax.excp.boxes import Box
from yalm_jax.excp.container import Container, parsing
from yalm_jax.excp.errors import DamagedError
from yalm_jax.excp.manifest import MANIFEST, WEIGHTS, Ancestor, Array, Location, Manifest
from yalm_jax.excp.seeded import initial_values


class Files:
    """The files that one save wrote, wherever they now are."""

    def __init__(self, prefix: str, ancestor: Ancestor | None = None) -> None:
        self.prefix, self.ancestor = prefix, ancestor
        self._blobs: dict[str, Container] = {}

    @functools.cached_property
    def head(self) -> Container:
        head = Container(self.prefix + MANIFEST)
        if self.ancestor and head.checksum != self.ancestor.checksum:
            raise DamagedError(head.address, "is not the checkpoint that its descendant was saved against")
        return head

    @functools.cached_property
    def manifest(self) -> Manifest:
        with parsing(self.head.address):
            return Manifest.from_json(self.head.header)

    def blob_names(self) -> list[str]:
        """For an ancestor, only those that its descendants need."""
        counts = {WEIGHTS: self.ancestor.weight_files} if self.ancestor else self.manifest.files
        return [f"{series}.{number}" for series, count in counts.items() for number in range(count)]

    def blob(self, name: str) -> Container:
        if name not in self._blobs:
            blob = Container(self.prefix + name)
            owner = self.ancestor or self.manifest
            if (blob.header.get("id"), blob.header.get("name")) != (owner.id, name):
                raise DamagedError(
                    blob.address, "was swapped: it is not the file that its manifest describes"
                )
            self._blobs[name] = blob
        return self._blobs[name]

    def fill(self, leaf: Array, box: Box, values: np.ndarray) -> None:
        """Overwrites `values` with an exact leaf's box, or adds a coded leaf's box to it."""
        for piece in leaf.touching(box):
            blob = self.blob(f"{leaf.series}.{piece.file}")
            record = blob.record(piece.record)
            with parsing(blob.address):
                if leaf.coding != "exact" and piece.box == box:
                    paper.add_decoded(leaf, piece, record, values.reshape(-1))
                    continue
                decoded = _decode(leaf, piece, record).reshape(boxes.shape(piece.box))
            shared = boxes.overlap(piece.box, box)
            if leaf.coding == "exact":
                values[boxes.within(shared, box)] = decoded[boxes.within(shared, piece.box)]
            else:
                values[boxes.within(shared, box)] += decoded[boxes.within(shared, piece.box)]


class Checkpoint:
    """One item of one step, with the ancestors that it needs."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.own = Files(f"{directory}/")
        self.manifest = self.own.manifest
        step_directory, item = posixpath.split(directory)
        if item == self.manifest.item and folder.are_siblings(
            posixpath.basename(step_directory), self.manifest.step
        ):
            raise DamagedError(
                self.own.head.address, f"was saved as step {self.manifest.step}: it was swapped or renamed"
            )
        self.ancestors = [
            Files(storage.resolve(directory, ancestor.location + MANIFEST).removesuffix(MANIFEST), ancestor)
            for ancestor in self.manifest.ancestors
        ]
        self.shortcut: tuple[str, Mapping[trees.Path, np.ndarray]] = ("", {})
        """A link's id and its whole fp32 weights, if they are at hand: decoding then starts there."""

    def read(self, path: trees.Path, box: Box | None = None, dtype: np.dtype | None = None) -> np.ndarray:
        """A box of an array, by default the whole of it in its own type."""
        leaf = self.manifest.leaves[path]
        assert isinstance(leaf, Array)
        box = boxes.whole(leaf.shape) if box is None else box
        links = list(self._links(path))[::-1]
        result = np.zeros(boxes.shape(box), dtype or leaf.dtype)

        def decode(piece: Location) -> None:
            part = boxes.overlap(piece.box, box)
            values = self._start(path, links[0][1], part)
            for files, link in links:
                if files and link:
                    files.fill(link, part, values)
            result[boxes.within(part, box)] = (
                values if leaf.coding == "exact" else narrow(values, result.dtype)
            )

        # One piece goes through the whole chain at a time, so it stays in the cache.
        for _ in pieces.in_threads(decode, leaf.touching(box)):
            pass
        return result

    def _links(self, path: trees.Path) -> Iterator[tuple[Files | None, Array | None]]:
        """An array's stored forms, from this checkpoint back to the one that stands alone."""
        shape = None
        for files in [self.own, *reversed(self.ancestors)]:
            if (files.ancestor or self.manifest).id == self.shortcut[0] and path in self.shortcut[1]:
                yield None, None
                return
            leaf = files.manifest.leaves.get(path)
            if not isinstance(leaf, Array) or (
                shape is not None and (leaf.shape, leaf.role) != (shape, "weight")
            ):
                break
            yield files, leaf
            if not leaf.needs_parent:
                return
            shape = leaf.shape
        raise DamagedError(self.own.head.address, f"is malformed: {trees.show(path)} has no predecessor")

    def _start(self, path: trees.Path, root: Array | None, box: Box) -> np.ndarray:
        if root is None:
            known = self.shortcut[1][path]
            return known[boxes.within(box, boxes.whole(known.shape))].copy()
        if root.initial is not None:
            return initial_values(root.initial, root.shape, box)
        stands_alone = root is self.manifest.leaves[path] and root.coding == "exact"
        return np.zeros(boxes.shape(box), root.dtype if stands_alone else np.float32)


def narrow(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds a reconstruction to its type. It came from finite values, so it must stay finite."""
    if dtype == np.float16:
        values = np.clip(values, np.finfo(dtype).min, np.finfo(dtype).max)
    return values.astype(dtype, copy=False)


def _decode(leaf: Array, piece: Location, record: bytes) -> np.ndarray:
    size = boxes.size(piece.box)
    if leaf.coding == "exact":
        return entropy.unpack_exact(record, leaf.dtype, size)
    values = np.full(size, -0.0, np.float32)
    paper.add_decoded(leaf, piece, record, values)
    return values
