"""Holds one process's part of an encoded checkpoint, and writes it."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from yalm_jax import storage
from yalm_jax.excp.arrays import boxes, trees
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.host import HostArray
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.format import container, entropy
from yalm_jax.excp.format.manifest import DROPPED, EXACT, MANIFEST, STATE, WEIGHTS, Manifest, StoredArray
from yalm_jax.excp.format.pieces import Mode, Piece, Pieces
from yalm_jax.parallel import peers

Record = bytes | Callable[[], bytes]
"""A function makes its record only as that is written, so a process never holds all of its exact ones."""


class Draft:
    """The arrays of a checkpoint that is being encoded, with this process's pieces and records.

    Every process adds the same arrays in the same order.
    """

    def __init__(self) -> None:
        self.arrays: dict[trees.Path, StoredArray] = {}
        self._pieces: dict[trees.Path, list[Piece]] = {}
        self._records: dict[str, list[Record]] = {WEIGHTS: [], STATE: []}
        self._bytes = {WEIGHTS: 0, STATE: 0}
        """Of the records. One that is yet to be made counts as much as its values."""

    def add_array(
        self, path: trees.Path, array: HostArray, role: str | None, series: str, coding: str = EXACT
    ) -> StoredArray:
        """Adds an array's entry in the manifest, as yet with no pieces."""
        self._pieces[path] = []
        self.arrays[path] = StoredArray(
            array.container, array.dtype, array.shape, role, coding, series, key_impl=array.key_impl
        )
        return self.arrays[path]

    def add_coded(self, paths: Sequence[trees.Path], box: Box, record: Record) -> None:
        """Adds a record that holds a piece of each of these arrays, which are of one series."""
        self._add(paths, box, record, Mode.CODED)

    def add_exact(self, path: trees.Path, array: HostArray, box: Box) -> None:
        level = 3 if array.dtype == np.uint8 else None  # bytes may be a file's text, which has repeats
        self._add([path], box, lambda: entropy.pack_exact(array.read(box), level), Mode.EXACT)

    def add_same(self, path: trees.Path, box: Box) -> None:
        self._pieces[path].append(Piece(box, 0, 0, Mode.SAME))

    def add_exact_array(self, path: trees.Path, array: HostArray, role: str | None) -> None:
        self.add_array(path, array, role, WEIGHTS if role == "weight" else STATE)
        for box in array.tiles:
            self.add_exact(path, array, box)

    def has_records(self, series: str) -> bool:
        return bool(self._records[series])

    def write_blobs(self, directory: str, checkpoint_id: str) -> dict[str, int]:
        """Writes a file of each series, if this process has records for it, and returns how many all wrote.

        All processes call it. Afterwards, process 0's arrays have everyone's pieces.
        """
        own = np.zeros((jax.process_count(), len(self._records)), np.int64)
        own[jax.process_index()] = list(map(self.has_records, self._records))
        writers = dict(zip(self._records, peers.all_sum(own).T, strict=True))
        numbers = {series: int(flags[: jax.process_index()].sum()) for series, flags in writers.items()}

        def write(series: str) -> None:
            header = {"id": checkpoint_id, "name": f"{series}.{numbers[series]}"}
            chunks = functools.partial(pack_blob, header, self._records[series])
            storage.write(f"{directory}/{header['name']}", storage.Stream(chunks, self._bytes[series]))

        storage.for_each(write, filter(self.has_records, self._records))
        if gathered := peers.gather(self.own_pieces(numbers)):
            self.set_pieces(gathered)
        return {series: int(flags.sum()) for series, flags in writers.items()}

    def own_pieces(self, numbers: dict[str, int]) -> bytes:
        """This process's pieces, for `set_pieces`. `numbers` are those of its files."""
        tables = [
            Pieces.of(
                (piece._replace(file=numbers[array.series]) for piece in self._pieces[path]), len(array.shape)
            )
            for path, array in self.arrays.items()
        ]
        counts = np.array(list(map(len, tables)), np.int64)
        return b"".join([counts.tobytes(), *(table.rows.tobytes() for table in tables)])

    def set_pieces(self, gathered: list[bytes]) -> None:
        """Gives the arrays all processes' pieces. One that has no lossy piece is exact after all."""
        widths = np.array([2 * len(array.shape) + 3 for array in self.arrays.values()], np.int64)
        by_process = []
        for message in gathered:
            counts, entries = np.split(np.frombuffer(message, np.int64), [widths.size])
            by_process.append(np.split(entries, np.cumsum(counts * widths)))
        for array, width, *parts in zip(self.arrays.values(), widths, *by_process, strict=False):
            array.pieces = Pieces(np.concatenate(parts).reshape(-1, width))
            if array.coding != DROPPED and not array.pieces.has(Mode.CODED):
                array.coding = EXACT
            if not array.is_residual:
                array.initial = None

    def _add(self, paths: Sequence[trees.Path], box: Box, record: Record, mode: Mode) -> None:
        array = self.arrays[paths[0]]
        records = self._records[array.series]
        self._bytes[array.series] += (
            boxes.size(box) * array.dtype.itemsize if callable(record) else len(record)
        )
        for path in paths:
            self._pieces[path].append(Piece(box, 0, len(records), mode))
        records.append(record)


def write_manifest(directory: str, manifest: Manifest) -> None:
    header, records = manifest.pack()
    with container.parsing(f"The manifest of step {manifest.step}"):
        Manifest.unpack(json.loads(json.dumps(header)), records)  # never commit what a reader would refuse
    storage.write(f"{directory}/{MANIFEST}", b"".join(container.pack(header, records)))


def pack_blob(header: dict[str, str], records: list[Record]) -> Iterator[bytes]:
    """Yields the bytes of a blob, making its records on all cores."""
    return container.pack(
        header, in_threads(lambda record: record() if callable(record) else record, records, "writing")
    )
