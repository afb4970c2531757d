"""Decodes any part of any array of a checkpoint.

Decoding runs on the host, in NumPy, and each step of it is exact or is one fp32 operation. That is why
it gives the same bits for every backend and mesh.
"""

import functools
import posixpath
from collections.abc import Iterator, Mapping

import numpy as np

from yalm_jax.excp.arrays import boxes, pieces, trees
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.seeded import initial_values
from yalm_jax.excp.codecs import table
from yalm_jax.excp.errors import DamagedError
from yalm_jax.excp.format import storage
from yalm_jax.excp.format.container import Container, parsing
from yalm_jax.excp.format.manifest import EXACT, MANIFEST, WEIGHTS, Ancestor, Location, Manifest, StoredArray
from yalm_jax.excp.format.steps import are_siblings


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
            manifest = Manifest.from_json(self.head.header)
        table.require_decodable(manifest)
        return manifest

    @property
    def id(self) -> str:
        return (self.ancestor or self.manifest).id

    @property
    def checksum(self) -> str:
        """The checksum that the manifest should have."""
        return (self.ancestor or self.head).checksum

    def names(self) -> list[str]:
        """The names of the manifest and the blobs. Of an ancestor, only the weights' blobs count."""
        counts = {WEIGHTS: self.ancestor.weight_files} if self.ancestor else self.manifest.files
        return [
            MANIFEST,
            *(f"{series}.{number}" for series, count in counts.items() for number in range(count)),
        ]

    def verify(self, name: str) -> int:
        """Checks every byte of one file, and returns the size of its records."""
        return (self.head if name == MANIFEST else self.blob(name)).verify()

    def blob(self, name: str) -> Container:
        if name not in self._blobs:
            blob = Container(self.prefix + name)
            if (blob.header.get("id"), blob.header.get("name")) != (self.id, name):
                raise DamagedError(
                    blob.address, "was swapped: it is not the file that its manifest describes"
                )
            self._blobs[name] = blob
        return self._blobs[name]

    def fill(self, leaf: StoredArray, box: Box, values: np.ndarray, restoring: bool) -> None:
        """Overwrites `values` with an exact leaf's box, or adds a coded leaf's box to it."""
        for piece in leaf.touching(box):
            blob = self.blob(f"{leaf.series}.{piece.file}")
            record = blob.record(piece.record)
            with parsing(blob.address):
                if leaf.coding != EXACT and piece.box == box:
                    table.add_decoded(leaf, piece, record, values.reshape(-1), restoring)
                    continue
                decoded = table.decode(leaf, piece, record, restoring).reshape(boxes.shape(piece.box))
            shared = boxes.overlap(piece.box, box)
            if leaf.coding == EXACT:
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
        if item == self.manifest.item and are_siblings(
            posixpath.basename(step_directory), self.manifest.step
        ):
            raise DamagedError(
                self.own.head.address, f"was saved as step {self.manifest.step}: it was swapped or renamed"
            )
        self.ancestors = [
            Files(storage.resolve(directory, ancestor.location + MANIFEST).removesuffix(MANIFEST), ancestor)
            for ancestor in self.manifest.ancestors
        ]
        self._known_id: str | None = None
        self._known_weights: Mapping[trees.Path, np.ndarray] = {}

    def start_from(self, checkpoint_id: str | None, weights: Mapping[trees.Path, np.ndarray]) -> None:
        """Has decoding start from another checkpoint's references, if that one is an ancestor."""
        self._known_id, self._known_weights = checkpoint_id, weights

    def read(self, path: trees.Path, box: Box | None = None) -> np.ndarray:
        """Decodes a box of an array, by default the whole of it, as a restore gives it."""
        return self._decode(path, box, restoring=True)

    def reference(self, path: trees.Path, box: Box | None = None) -> np.ndarray:
        """Decodes a box of a weight, in fp32, as the next step's residual is taken against it."""
        return self._decode(path, box, restoring=False)

    def _decode(self, path: trees.Path, box: Box | None, restoring: bool) -> np.ndarray:
        leaf = self.manifest.leaves[path]
        assert isinstance(leaf, StoredArray)
        box = boxes.whole(leaf.shape) if box is None else box
        links = list(self._links(path))[::-1]
        result = np.zeros(boxes.shape(box), leaf.dtype if restoring else np.float32)

        def decode(piece: Location) -> None:
            part = boxes.overlap(piece.box, box)
            values = self._start(path, links[0][1], part)
            for files, link in links:
                if files and link:
                    files.fill(link, part, values, restoring and files is self.own)
            result[boxes.within(part, box)] = (
                values if leaf.coding == EXACT else pieces.round_to(values, result.dtype)
            )

        # One piece goes through the whole chain at a time, so it stays in the cache.
        for _ in pieces.in_threads(decode, leaf.touching(box)):
            pass
        return result

    def _links(self, path: trees.Path) -> Iterator[tuple[Files | None, StoredArray | None]]:
        """An array's stored forms, from this checkpoint back to the one that stands alone."""
        shape = None
        for files in [self.own, *reversed(self.ancestors)]:
            if files.ancestor and files.ancestor.id == self._known_id and path in self._known_weights:
                yield None, None
                return
            leaf = files.manifest.leaves.get(path)
            if not isinstance(leaf, StoredArray) or (
                shape is not None and (leaf.shape, leaf.role) != (shape, "weight")
            ):
                break
            yield files, leaf
            if not leaf.needs_parent:
                return
            shape = leaf.shape
        raise DamagedError(self.own.head.address, f"is malformed: {trees.path_name(path)} has no predecessor")

    def _start(self, path: trees.Path, root: StoredArray | None, box: Box) -> np.ndarray:
        if root is None:
            known = self._known_weights[path]
            return known[boxes.within(box, boxes.whole(known.shape))].copy()
        if root.initial is not None:
            return initial_values(root.initial, root.shape, box)
        stands_alone = root is self.manifest.leaves[path] and root.coding == EXACT
        return np.zeros(boxes.shape(box), root.dtype if stands_alone else np.float32)
