"""A tensor whose entries lie in files, in one stretch or in a part for each rank that saved it."""

import dataclasses
import math
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from yalm_jax.errors import UserError
from yalm_jax.excp.arrays import boxes
from yalm_jax.excp.arrays.boxes import Box

FLOAT_TYPES = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype(ml_dtypes.bfloat16)}
MAX_READ_ENTRIES = 1 << 26
"""One system call reads at most 2 GiB."""


class Part(NamedTuple):
    """A box of a tensor, whose entries follow one another in a file from the offset `start`."""

    file: Path
    start: int
    box: Box


class Parts:
    """A tensor's parts. A step may have millions, so their numbers are rows of one array."""

    def __init__(self, parts: Iterable[Part]) -> None:
        parts = list(parts)
        self._files = [part.file for part in parts]
        self._starts = np.array([part.start for part in parts], np.int64)
        self._boxes = np.array([part.box for part in parts], np.int64)

    def __iter__(self) -> Iterator[Part]:
        return map(self._part, range(len(self._files)))

    def touching(self, box: Box) -> list[Part]:
        starts, stops = np.array(box).T
        overlaps = (self._boxes[..., 0] < stops) & (self._boxes[..., 1] > starts)
        return list(map(self._part, np.flatnonzero(overlaps.all(1)).tolist()))

    def _part(self, index: int) -> Part:
        box = tuple(map(tuple, self._boxes[index].tolist()))
        return Part(self._files[index], int(self._starts[index]), box)


@dataclasses.dataclass(frozen=True, eq=False)
class StoredTensor:
    file: Path
    """That which names it."""
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    parts: Parts
    """They cover it once."""
    is_permuted: bool = False
    """Whether its reader takes its axes in another order than this, in which they lie."""
    is_sharded: bool = False
    """Whether its format is one that divides tensors among ranks."""

    @classmethod
    def at(
        cls,
        file: Path,
        name: str,
        start: int,
        dtype: np.dtype,
        shape: tuple[int, ...],
        is_permuted: bool = False,
    ) -> "StoredTensor":
        """A tensor in one stretch of a file."""
        return cls(file, name, dtype, shape, Parts([Part(file, start, boxes.whole(shape))]), is_permuted)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def map(self) -> np.ndarray:
        """All of it, as a view of its file if it has one part.

        Use `read_all` for a file that a trainer may write anew: cutting a mapped file kills the process.
        """
        part, *others = self.parts
        if others:
            return self.read_all()
        before, length = part.start % mmap.ALLOCATIONGRANULARITY, self.size * self.dtype.itemsize
        with part.file.open("rb", buffering=0) as file:
            _require_unchanged(part.file, file.seek(0, 2) >= part.start + length)
            pages = mmap.mmap(
                file.fileno(), before + length, access=mmap.ACCESS_READ, offset=part.start - before
            )
        return np.ndarray(self.shape, self.dtype, pages, before)

    def read_all(self) -> np.ndarray:
        return self.read(boxes.whole(self.shape))

    def read(self, box: Box) -> np.ndarray:
        values = np.empty(boxes.shape(box), self.dtype)
        for part in self.parts.touching(box):
            for piece in boxes.split(boxes.overlap(part.box, box), MAX_READ_ENTRIES):
                _read_piece(part, piece, values, box)
        return values


def _read_piece(part: Part, piece: Box, values: np.ndarray, box: Box) -> None:
    """Reads a piece of a part into `values`, which hold `box`."""
    # From the last axis along which the piece is cut, its entries follow one another both here and there.
    axis = max((n for n, span in enumerate(piece) if not span == part.box[n] == box[n]), default=0)
    length = boxes.size(piece[axis:]) * values.itemsize

    def offsets(outer: Box) -> np.ndarray:
        spans = enumerate(boxes.within(piece, outer))
        corners = np.ix_(*(np.arange(one.start, one.stop if n < axis else one.start + 1) for n, one in spans))
        return np.ravel_multi_index(corners, boxes.shape(outer)).reshape(-1) * values.itemsize

    target = values.reshape(-1).view(np.uint8).data
    with part.file.open("rb", buffering=0) as file:
        for start, place in zip(
            (part.start + offsets(part.box)).tolist(), offsets(box).tolist(), strict=True
        ):
            count = os.preadv(file.fileno(), [target[place : place + length]], start)
            _require_unchanged(part.file, count == length)


def _require_unchanged(file: Path, is_unchanged: bool) -> None:
    if not is_unchanged:
        raise UserError(f"{file} has changed while it was read. Try again.")


def is_taken(dtype: np.dtype, shape: tuple[int, ...]) -> bool:
    """Whether such a tensor is taken out of its files. Any other stays in their frames."""
    return dtype in FLOAT_TYPES.values() and math.prod(shape) > 1


def flat_parts(file: Path, start: int, itemsize: int, block: Box, entries: range) -> Iterator[Part]:
    """The parts of a stretch of a file that holds some `entries` of a `block`, counted in row-major order."""
    for box in _flat_boxes(block, entries.start, entries.stop):
        yield Part(file, start, box)
        start += boxes.size(box) * itemsize


def _flat_boxes(block: Box, first: int, last: int) -> Iterator[Box]:
    """The end of one row, then whole rows, and then the start of another."""
    (base, _), rest = block[0], block[1:]
    width = boxes.size(rest)
    while first < last:
        row, column = divmod(first, width)
        if rows := 0 if column else (last - first) // width:
            yield ((base + row, base + row + rows), *rest)
            first += rows * width
        else:
            count = min(last - first, width - column)
            for tail in _flat_boxes(rest, column, column + count):
                yield ((base + row, base + row + 1), *tail)
            first += count
