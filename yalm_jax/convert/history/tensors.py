"""A tensor whose entries lie in files, in one stretch or in a part for each rank that saved it."""

import dataclasses
import math
import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from yalm_jax.errors import require
from yalm_jax.excp.arrays import boxes
from yalm_jax.excp.arrays.boxes import Box

FLOAT_TYPES = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype(ml_dtypes.bfloat16)}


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
        """All of it. That is a view of its file if it has one part."""
        first, *others = self.parts
        return self.read(boxes.whole(self.shape)) if others else self.map_part(first)

    def read(self, box: Box) -> np.ndarray:
        values = np.empty(boxes.shape(box), self.dtype)
        for part in self.parts.touching(box):
            common = boxes.overlap(part.box, box)
            values[boxes.within(common, box)] = self.map_part(part)[boxes.within(common, part.box)]
        return values

    def map_part(self, part: Part) -> np.ndarray:
        before = part.start % mmap.ALLOCATIONGRANULARITY
        length = boxes.size(part.box) * self.dtype.itemsize
        with part.file.open("rb", buffering=0) as file:
            require(
                file.seek(0, 2) >= part.start + length,
                f"{part.file} has changed while it was read. Try again.",
            )
            pages = mmap.mmap(
                file.fileno(), before + length, access=mmap.ACCESS_READ, offset=part.start - before
            )
        return np.ndarray(boxes.shape(part.box), self.dtype, pages, before)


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
