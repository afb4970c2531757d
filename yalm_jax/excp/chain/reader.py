"""Decodes any part of any array of a checkpoint.

Decoding runs on the host, and each step of it is exact or is one fp32 operation. That is why
it gives the same bits for every backend and mesh.
"""

import functools
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from yalm_jax import storage
from yalm_jax.errors import DamagedError
from yalm_jax.excp.arrays import boxes, host, trees
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.seeded import Initial, initial_values
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.codecs import table
from yalm_jax.excp.format import entropy
from yalm_jax.excp.format.container import TAIL_BYTES, Container, parsing
from yalm_jax.excp.format.manifest import EXACT, MANIFEST, WEIGHTS, Ancestor, Manifest, StoredArray
from yalm_jax.excp.format.pieces import Mode, Piece
from yalm_jax.excp.format.read_ahead import ReadAhead, largest_read
from yalm_jax.excp.format.steps import EXACT_COPY, are_siblings
from yalm_jax.storage.portable import is_portable

_WITHIN_HISTORY = re.compile(r"(\.\./\.\./([^./][^/]*/){2})?(ancestors/[^/]*)?")
"""An ancestor's location in its descendant's own links, or in another step of the same folder."""


class Known(NamedTuple):
    """A box of a weight as a checkpoint gives it to its descendants, with that checkpoint's id."""

    id: str
    values: np.ndarray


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
            manifest = Manifest.read(self.head)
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

    def is_open(self, name: str) -> bool:
        return name in self._blobs

    def blob(self, name: str, tail_bytes: int = TAIL_BYTES) -> Container:
        if name not in self._blobs:
            blob = Container(self.prefix + name, tail_bytes)
            if (blob.header.get("id"), blob.header.get("name")) != (self.id, name):
                raise DamagedError(
                    blob.address, "was swapped: it is not the file that its manifest describes"
                )
            self._blobs[name] = blob
        return self._blobs[name]

    def check(self, leaf: StoredArray, box: Box, ahead: ReadAhead) -> None:
        """Raises as `fill` would if a box's records are damaged, and decodes nothing."""
        for name, piece in _stored_pieces(leaf, box):
            ahead.record(self.blob(name), piece.record)

    def fill(
        self, leaf: StoredArray, box: Box, values: np.ndarray, restoring: bool, ahead: ReadAhead
    ) -> None:
        """Turns the predecessor's values of a box into the leaf's."""
        for name, piece in _stored_pieces(leaf, box):
            shared = boxes.overlap(piece.box, box)
            here, there = boxes.within(shared, box), boxes.within(shared, piece.box)
            blob = self.blob(name)
            record = ahead.record(blob, piece.record)
            with parsing(blob.address):
                if piece.mode == Mode.EXACT:
                    decoded = entropy.unpack_exact(record, leaf.dtype, boxes.size(piece.box))
                    values[here] = decoded.reshape(boxes.shape(piece.box))[there]
                elif piece.box == box:
                    table.apply_record(leaf, piece, record, values.reshape(-1), restoring)
                else:
                    whole = np.zeros(boxes.shape(piece.box), np.float32)
                    whole[there] = values[here]
                    table.apply_record(leaf, piece, record, whole.reshape(-1), restoring)
                    values[here] = whole[there]


class Checkpoint:
    """One item of one step, with the ancestors that it needs."""

    def __init__(self, directory: str, links: list[Files] | None = None) -> None:
        """With `links` it is the last of those, which are ancestors of the item in `directory`."""
        self.directory = directory
        self.own = links[-1] if links else Files(f"{directory}/")
        self.manifest = self.own.manifest
        self.ancestors = links[:-1] if links else open_ancestors(directory, self.manifest.ancestors)
        step_directory = directory.removesuffix(f"/{self.manifest.item}")
        is_renamed = are_siblings(posixpath.basename(step_directory), self.manifest.step)
        if not links and step_directory != directory and is_renamed:
            raise DamagedError(
                self.own.head.address, f"was saved as step {self.manifest.step}: it was swapped or renamed"
            )
        self._known_id: str | None = None
        self._known_weights: Mapping[trees.Path, np.ndarray] = {}
        self._planned: dict[tuple[trees.Path, Box], ReadAhead] = {}

    def start_from(self, checkpoint_id: str | None, weights: Mapping[trees.Path, np.ndarray]) -> None:
        """Has decoding start from another checkpoint's references, if that one is an ancestor."""
        self._known_id, self._known_weights = checkpoint_id, weights

    def read(self, path: trees.Path, box: Box | None = None) -> np.ndarray:
        """Decodes a box of an array, by default the whole of it, as a restore gives it."""
        return self._decode(path, box, restoring=True, rounding=True)

    def unrounded(self, path: trees.Path, box: Box, known: Known | None) -> np.ndarray:
        """The same, but a weight or a moment stays in fp32. `known` is as for `reference`."""
        return self._decode(path, box, restoring=True, rounding=False, known=known)

    def reference(self, path: trees.Path, box: Box | None = None, known: Known | None = None) -> np.ndarray:
        """Decodes a box of an array as a descendant's predecessor. A weight's is in fp32.

        If the box is `known` in an ancestor, the records up to that one are only checked.
        """
        return self._decode(path, box, restoring=False, rounding=False, known=known)

    def initial(self, path: trees.Path) -> Initial | None:
        """The initial values from which an array is decoded, if it is."""
        _, root = list(self._links(path))[-1]
        return root.initial if root else None

    def is_lossy(self, path: trees.Path) -> bool:
        """Whether a leaf comes back other than it was saved. An unchanged weight is as its parent left it."""
        is_array = isinstance(self.manifest.leaves.get(path), StoredArray)
        return is_array and any(link and link.coding != EXACT for _, link in self._links(path))

    def _decode(
        self, path: trees.Path, box: Box | None, restoring: bool, rounding: bool, known: Known | None = None
    ) -> np.ndarray:
        leaf = self.manifest.leaves[path]
        assert isinstance(leaf, StoredArray)
        box = boxes.whole(leaf.shape) if box is None else box
        links = list(self._links(path))[::-1]
        ahead = self._planned.get((path, box)) or _read_ahead([(self, path, box)], is_urgent=True)
        working_type = np.dtype(np.float32) if leaf.role else leaf.dtype
        result = np.zeros(boxes.shape(box), leaf.dtype if rounding else working_type)
        ids = [files and files.id for files, _ in links]
        skipped = ids.index(known.id) + 1 if known and known.id in ids else 0

        def decode(piece: Piece) -> None:
            part = boxes.overlap(piece.box, box)
            if piece.mode == Mode.EXACT:
                self.own.fill(
                    leaf, part, result[boxes.within(part, box)] if box else result, restoring, ahead
                )
                return
            if known and skipped:
                values = known.values[boxes.within(part, box)].copy()
            else:
                values = self._start(path, links[0][1], part, working_type)
            for number, (files, link) in enumerate(links):
                if files and link and number < skipped:
                    files.check(link, part, ahead)
                elif files and link:
                    files.fill(link, part, values, restoring and files is self.own, ahead)
            result[boxes.within(part, box)] = host.round_to(values, result.dtype) if leaf.role else values

        # One piece goes through the whole chain at a time, so it stays in the cache.
        for _ in in_threads(decode, leaf.pieces.touching(box)):
            pass
        return result

    def _records(self, path: trees.Path, box: Box) -> Iterator[tuple[Files, str, int]]:
        """Where each record is that `_decode` takes, in its order."""
        links = [(files, link) for files, link in self._links(path) if files and link]
        for piece in links[0][1].pieces.touching(box):
            for files, link in links[:1] if piece.mode == Mode.EXACT else reversed(links):
                for name, stored in _stored_pieces(link, boxes.overlap(piece.box, box)):
                    yield files, name, stored.record

    def _links(self, path: trees.Path) -> Iterator[tuple[Files | None, StoredArray | None]]:
        """An array's stored forms, from this checkpoint back to the one that stands alone."""
        later = None
        for files in [self.own, *reversed(self.ancestors)]:
            if later and files.id == self._known_id and path in self._known_weights:
                yield None, None
                return
            leaf = files.manifest.leaves.get(path)
            if not isinstance(leaf, StoredArray) or (later and not later.continues(leaf)):
                break
            yield files, leaf
            if not leaf.needs_parent:
                return
            later = leaf
        raise DamagedError(self.own.head.address, f"is malformed: {trees.path_name(path)} has no predecessor")

    def _start(self, path: trees.Path, root: StoredArray | None, box: Box, dtype: np.dtype) -> np.ndarray:
        if root is None:
            known = self._known_weights[path]
            return np.array(known[boxes.within(box, boxes.whole(known.shape))])
        if root.initial is not None:
            return initial_values(root.initial, root.shape, box)
        return np.zeros(boxes.shape(box), dtype)


Read = tuple[Checkpoint, trees.Path, Box]
"""One call of `Checkpoint.read` or `Checkpoint.reference`."""


def plan_reads(reads: list[Read], for_save: bool = False) -> None:
    """Has reads that are to come, in about this order, share their requests. It replaces an earlier plan.

    A save and a restore of a delta spend their time on coding, so they make as few requests as they can.
    Any other restore waits for the storage, and spreads even a small state over several connections.
    """
    is_urgent = not for_save and any(checkpoint.manifest.kind != "delta" for checkpoint, _, _ in reads)
    ahead = _read_ahead(reads, is_urgent)
    for checkpoint in {checkpoint for checkpoint, _, _ in reads}:
        checkpoint._planned = {(path, box): ahead for _, path, box in reads}


def _read_ahead(reads: list[Read], is_urgent: bool) -> ReadAhead:
    records = [record for checkpoint, path, box in reads for record in checkpoint._records(path, box)]
    blobs = list(dict.fromkeys(record[:2] for record in records))

    def open_blob(blob: tuple[Files, str]) -> None:
        # A process mostly wants the whole of each blob that it opens, so one request may do for it.
        files, name = blob
        files.blob(name, TAIL_BYTES if is_urgent else max(largest_read(files.prefix, len(blobs)), TAIL_BYTES))

    storage.for_each(open_blob, [(files, name) for files, name in blobs if not files.is_open(name)])
    return ReadAhead([(files.blob(name), number) for files, name, number in records], is_urgent)


def _stored_pieces(leaf: StoredArray, box: Box) -> Iterable[tuple[str, Piece]]:
    """The pieces in a box that have a record, each with its blob's name."""
    return (
        (f"{leaf.series}.{piece.file}", piece)
        for piece in leaf.pieces.touching(box)
        if piece.mode != Mode.SAME
    )


def open_ancestors(directory: str, ancestors: list[Ancestor]) -> list[Files]:
    """The files of the ancestors that an item lists. Those of a portable history must lie within it."""
    if not all(_WITHIN_HISTORY.fullmatch(ancestor.location) for ancestor in ancestors):
        # The first release named a base in another folder by its address.
        folder = posixpath.dirname(posixpath.dirname(directory))
        is_inner = posixpath.basename(directory) == EXACT_COPY  # so it may lie within an item
        if is_portable(folder) or (is_inner and is_portable(posixpath.dirname(folder))):
            raise DamagedError(f"{directory}/{MANIFEST}", "names an ancestor outside its portable history")
    return [
        Files(storage.resolve(directory, ancestor.location + MANIFEST).removesuffix(MANIFEST), ancestor)
        for ancestor in ancestors
    ]
