"""The table of an array's pieces. A large model has a hundred thousand, so they are rows of one array."""

import enum
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.format import entropy
from yalm_jax.excp.format.container import MAX_HEADER_BYTES

MAX_PIECE = 1 << 24
"""The entries of a piece."""
_ENTRY = np.dtype("<i8")
_FILE, _RECORD, _MODE = -3, -2, -1


class Mode(enum.IntEnum):
    """How a piece is stored."""

    CODED = 0
    """In its array's coding."""
    EXACT = 1
    SAME = 2
    """Not at all, since it equals its predecessor."""


class Piece(NamedTuple):
    """A box of an array, and where it is stored."""

    box: Box
    file: int
    record: int
    mode: Mode


class Pieces:
    """Each row has a start and a stop for each dimension, and then the file, the record and the mode."""

    def __init__(self, rows: np.ndarray | None = None) -> None:
        self.rows = np.zeros((0, 3), _ENTRY) if rows is None else rows
        self._modes = set(self.rows[:, _MODE].tolist())

    @classmethod
    def of(cls, pieces: Iterable[Piece], rank: int) -> "Pieces":
        rows = [[*(end for span in piece.box for end in span), *piece[1:]] for piece in pieces]
        return cls(np.array(rows, _ENTRY).reshape(len(rows), 2 * rank + 3))

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Piece]:
        return map(_piece, self.rows.tolist())

    def has(self, mode: Mode) -> bool:
        return mode in self._modes

    def entries(self, mode: Mode) -> int:
        """How many of the array's entries are stored in one way."""
        rows = self.rows[self.rows[:, _MODE] == mode]
        return int((rows[:, 1:_FILE:2] - rows[:, 0:_FILE:2]).prod(1, dtype=np.int64).sum())

    def touching(self, box: Box) -> list[Piece]:
        """The pieces that overlap a box."""
        rows = self.rows
        for axis, (start, stop) in enumerate(box if len(rows) else ()):
            rows = rows[(rows[:, 2 * axis] < stop) & (rows[:, 2 * axis + 1] > start) & (start < stop)]
        return list(map(_piece, rows.tolist()))

    def check(self, shape: tuple[int, ...], files: int, covering: bool) -> None:
        """Raises `ValueError` unless they lie inside an array and the files, and have its size in all."""
        sizes = np.zeros(0)
        if len(self):
            starts, stops = self.rows[:, 0:_FILE:2], self.rows[:, 1:_FILE:2]
            if starts.shape[1] != len(shape) or not ((starts < stops) & (stops <= np.array(shape))).all():
                raise ValueError("a piece lies outside its array")
            sizes = (stops - starts).prod(1, dtype=np.float64)
            if sizes.max() > MAX_PIECE:
                raise ValueError("a piece is too large")
            if self._modes - set(Mode) or (self.rows[self.rows[:, _MODE] != Mode.SAME, _FILE] >= files).any():
                raise ValueError("a piece has an unknown mode, or is in no file")
        if sizes.sum() != covering * math.prod(shape):
            raise ValueError("pieces do not cover an array")


def pack(tables: Sequence[Pieces]) -> bytes:
    """One record for the tables of all arrays."""
    columns = [np.zeros(0, _ENTRY), *(table.rows.T.reshape(-1) for table in tables)]
    return entropy.pack_exact(np.concatenate(columns, dtype=_ENTRY, casting="unsafe"), level=9)


def unpack(record: bytes, sizes: Sequence[tuple[int, int]]) -> list[Pieces]:
    """Reverses `pack`, given each array's count of pieces and its rank."""
    ends = np.cumsum([0, *(count * (2 * rank + 3) for count, rank in sizes)])
    if not 0 <= ends[-1] <= MAX_HEADER_BYTES // _ENTRY.itemsize:
        raise ValueError("it has too many pieces")
    entries = entropy.unpack_exact(record, _ENTRY, int(ends[-1]))
    if entries.min(initial=0) < 0:
        raise ValueError("a piece has a negative number")
    if entries.max(initial=0) <= np.iinfo(np.int32).max:  # a restore keeps the tables of all ancestors
        entries = entries.astype(np.int32)
    return [
        Pieces(entries[start:stop].reshape(2 * rank + 3, count).T)
        for start, stop, (count, rank) in zip(ends, ends[1:], sizes, strict=False)
    ]


def _piece(row: list[int]) -> Piece:
    return Piece(
        tuple(zip(row[0:_FILE:2], row[1:_FILE:2], strict=True)), row[_FILE], row[_RECORD], Mode(row[_MODE])
    )
