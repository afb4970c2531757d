"""What is stored of one tile, and the values that it stands for.

docs/reference/format.md is the specification.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from yalm_jax.excp.codecs.tiled import ans, trellis
from yalm_jax.excp.codecs.tiled.compiled import compiled
from yalm_jax.excp.codecs.tiled.golomb import BitReader, BitWriter
from yalm_jax.excp.codecs.tiled.levels import MAX_LEVEL, Levels, Sides, relative_steps
from yalm_jax.excp.codecs.tiled.low_rank import Factors
from yalm_jax.excp.codecs.tiled.structure import Structure

MAX_CLASSES = 64
MAX_SHIFT = 4
MAX_DEVIATION = 1000
VALUE_UNIT, BOOST_UNIT = 1 / 64, 1 / 32


class Classes(NamedTuple):
    """Sorts a tile's entries by how large they are likely to be, from their rows and columns.

    In units of its step, an entry's variance grows by about half an octave with each level.
    """

    shift: int
    """A class spans 2 ** shift levels."""
    lowest: int
    total: int
    deviations: Sides
    """How many classes each row and column lies above what its level suggests."""

    def sides(self, levels: Sides) -> Sides:
        rows, columns = (
            side + (deviations.astype(np.int32) << self.shift)
            for side, deviations in zip(levels, self.deviations, strict=True)
        )
        return rows, columns

    def of_entries(self, levels: Sides) -> np.ndarray:
        rows, columns = self.sides(levels)
        classes = np.empty((rows.size, columns.size), np.uint8)
        _classify(rows, columns, self.shift, self.lowest, self.total - 1, classes)
        return classes


class Values(NamedTuple):
    """What the points of the trellis stand for, with a number for each class."""

    centres: np.ndarray
    """The magnitude for the size 0, in `VALUE_UNIT`."""
    offsets: np.ndarray
    """What is added to a larger size and a half, in `VALUE_UNIT`."""
    boosts: np.ndarray
    """The share of the grid that a restore adds again, in `BOOST_UNIT`. Descendants do not."""

    def additions(self) -> np.ndarray:
        """What turns the size 0, and any other, into a magnitude."""
        return np.stack([self.centres * VALUE_UNIT, 0.5 + self.offsets * VALUE_UNIT], 1).astype(np.float32)


class Grid(NamedTuple):
    """A point of the trellis for each entry of a matrix."""

    classes: np.ndarray
    sizes: np.ndarray
    signs: np.ndarray


@dataclasses.dataclass
class Code:
    """A tile's exact structure, and a residual of low-rank factors and a grid, both in units of the steps."""

    levels: Levels
    structure: Structure
    floors: np.ndarray
    step: np.float32
    factors: Factors
    classes: Classes
    values: Values
    grid: Grid

    def pack(self) -> bytes:
        writer, classes = BitWriter(), self.classes
        self.levels.write(writer)
        self.structure.write(writer)
        writer.real(self.step)
        rank = self.factors.exponents.size
        writer.integers(np.array([*self.floors, rank, classes.shift, classes.lowest, classes.total]))
        writer.integers(self.factors.exponents)
        self.factors.write(writer)
        for numbers in (*classes.deviations, *self.values):
            writer.integers(numbers)
        stream = ans.write(writer, self.grid.sizes.reshape(-1), self.grid.classes.reshape(-1), classes.total)
        return writer.finish() + stream

    @classmethod
    def unpack(cls, record: bytes, shape: tuple[int, int]) -> "Code":
        reader = BitReader(record)
        levels, structure = Levels.read(reader, shape), Structure.read(reader, shape)
        shape, step, header = structure.inner_shape, reader.real(), reader.integers(6)
        floors, (rank, shift, lowest, total) = header[:2], map(int, header[2:])
        if not (
            0 < step < np.inf
            and abs(floors).max() <= MAX_LEVEL
            and 0 <= rank <= min(shape)
            and 0 <= shift <= MAX_SHIFT
            and 0 < total <= MAX_CLASSES
        ):
            raise ValueError("a tile's step or its layout is out of range")
        factors = Factors.read(reader, reader.integers(rank), shape)
        classes = Classes(shift, lowest, total, (reader.integers(shape[0]), reader.integers(shape[1])))
        values = Values(*(reader.integers(total) for _ in Values._fields))
        of_entries = classes.of_entries(structure.inner_sides(levels.floored(floors)))
        sizes = ans.read(reader, of_entries.reshape(-1), total)
        grid = Grid(of_entries, sizes.reshape(shape), trellis.signs(sizes).reshape(shape))
        return cls(levels, structure, floors, step, factors, classes, values, grid)

    @np.errstate(all="ignore")
    def apply(self, values: np.ndarray, restoring: bool) -> None:
        """Turns a vector of the predecessor's fp32 values into this tile's."""
        rows, columns = relative_steps(self.structure.inner_sides(self.levels.floored(self.floors)))
        gains = (1 + restoring * BOOST_UNIT * self.values.boosts).astype(np.float32)

        def add_residual(inner: np.ndarray) -> None:
            tables = self.values.additions(), gains
            _add(inner, *self.grid, *tables, self.factors.product(), self.step * rows, columns)

        self.structure.apply(values.reshape(self.structure.shape), add_residual)


@compiled
def _classify(
    rows: np.ndarray, columns: np.ndarray, shift: int, lowest: int, last: int, classes: np.ndarray
) -> None:
    for row in range(rows.size):
        for column in range(columns.size):
            classes[row, column] = min(max(((rows[row] + columns[column]) >> shift) - lowest, 0), last)


@compiled
def _add(
    matrix: np.ndarray,
    classes: np.ndarray,
    sizes: np.ndarray,
    signs: np.ndarray,
    additions: np.ndarray,
    gains: np.ndarray,
    low_rank: np.ndarray,
    row_steps: np.ndarray,
    column_steps: np.ndarray,
) -> None:
    magnitudes = np.empty(column_steps.size, np.float32)
    for row in range(len(matrix)):
        for column in range(column_steps.size):
            table, size = classes[row, column], sizes[row, column]
            magnitudes[column] = (np.float32(size) + additions[table, np.uint8(size > 0)]) * gains[table]
        # Apart from the tables, this loop is vectorised.
        entries, own_signs, products, step = matrix[row], signs[row], low_rank[row], row_steps[row]
        for column in range(column_steps.size):
            residual = np.float32(own_signs[column]) * magnitudes[column] + products[column]
            entries[column] += residual * (step * column_steps[column])
