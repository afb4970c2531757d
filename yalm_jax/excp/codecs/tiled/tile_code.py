"""What is stored of one tile, and the values that it stands for. docs/format.md is the specification.

The low-rank product is of small integers and powers of two, and every partial sum of it fits in fp32. So any
matmul, in any order, gives the same bits; and so do the sum with the grid and the product of the steps.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from yalm_jax.excp.codecs.tiled import trellis
from yalm_jax.excp.codecs.tiled.golomb import BitReader, BitWriter

FRACTION_BITS = 10
MAX_VALUE = 1 << (23 - FRACTION_BITS)
"""In steps, the bound on the grid's entries and on the low-rank product's."""
MAX_FACTOR = 255
MAX_LEVEL = 100
MAX_LANE = 64
MAX_CLASSES = 16
BAND = 1 << 16
"""The entries that are decoded at a time, so that they stay in the cache."""
SHIFT_UNIT, BOOST_UNIT = 1 / 64, 1 / 32
_QUARTER_OCTAVES = np.array([64, 76, 91, 108], np.float32) / 64


@dataclasses.dataclass
class Levels:
    """The second moment, as scale * 2 ** (rows[i] + columns[j])."""

    scale: np.float32
    rows: np.ndarray
    columns: np.ndarray

    def write(self, writer: BitWriter) -> None:
        writer.real(self.scale)
        writer.integers(self.rows)
        writer.integers(self.columns)

    @classmethod
    def read(cls, reader: BitReader, shape: tuple[int, int]) -> "Levels":
        levels = cls(reader.real(), *(reader.integers(length) for length in shape))
        if (
            not 0 <= levels.scale < np.inf
            or max(abs(levels.rows).max(), abs(levels.columns).max()) > MAX_LEVEL
        ):
            raise ValueError("a second moment is out of range")
        return levels

    def second_moment(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            rows = np.ldexp(np.float64(self.scale), self.rows)
            return np.outer(rows, np.ldexp(1.0, self.columns)).astype(np.float32)


class Grid:
    """A tile's steps, which shrink as the fourth root of the second moment, and its lanes.

    Rows are sorted by level and cut into blocks, and each column of a block is a lane. So a lane's entries
    are of about one size, and lanes of one class share their statistics.
    """

    def __init__(self, levels: Levels, floors: np.ndarray, length: int, classes: int) -> None:
        self.levels, self.floors, self.length, self.classes = levels, floors, length, classes
        self._rows, self._columns = np.maximum(levels.rows, floors[0]), np.maximum(levels.columns, floors[1])
        self.shape = self._rows.size, self._columns.size
        self.row_steps, self.column_steps = (
            np.ldexp(_QUARTER_OCTAVES[-side & 3], -side >> 2) for side in (self._rows, self._columns)
        )
        blocks = -(-self._rows.size // length)
        order = np.pad(
            np.argsort(self._rows, kind="stable"), (0, -self._rows.size % length), constant_values=-1
        )
        self.row_at = order.reshape(blocks, length).T.reshape(-1).astype(np.int32)
        """Which row stands at each place of [length, blocks]; -1 fills the last block up."""
        self.place_of = np.argsort(self.row_at)[order.size - self._rows.size :].astype(np.int32)

        middles = np.minimum(np.arange(0, self.shape[0], self.length) + self.length // 2, self.shape[0] - 1)
        levels = np.add.outer(np.sort(self._rows)[middles], self._columns).reshape(-1)
        self.lanes_by_class = np.array_split(np.argsort(levels, kind="stable").astype(np.int32), classes)

    def per_lane(self, values: Any) -> np.ndarray:
        """Spreads one value for each class over its lanes."""
        spread = np.empty(self.row_at.size // self.length * self.shape[1], np.float32)
        for lanes, value in zip(self.lanes_by_class, values, strict=True):
            spread[lanes] = value
        return spread


class Outliers(NamedTuple):
    """Entries that changed far more than the rest, and are stored as they are."""

    positions: np.ndarray = np.zeros(0, np.uint32)
    values: np.ndarray = np.zeros(0, np.float32)


@dataclasses.dataclass
class Code:
    """A residual: low-rank factors and a grid of integers, both in units of the steps."""

    grid: Grid
    step: np.float32
    exponents: np.ndarray
    left: np.ndarray
    right: np.ndarray
    """[rank, rows] and [rank, columns]. Component k is their product over 2 ** exponents[k]."""
    shifts: np.ndarray
    """For each class, how far the mean of what an integer stands for lies outside it."""
    boosts: np.ndarray
    """For each class, the share of the grid that a restore adds again. Descendants do not."""
    lanes: np.ndarray
    outliers: Outliers

    def pack(self) -> bytes:
        writer, grid, lanes = BitWriter(), self.grid, self.lanes
        grid.levels.write(writer)
        writer.real(self.step)
        writer.integers(np.array([*grid.floors, grid.length, grid.classes, self.exponents.size]))
        for values in (self.exponents, self.shifts, self.boosts):
            writer.integers(values)
        for exponent in np.unique(self.exponents):
            for factor in (self.left, self.right):
                writer.integers(factor[self.exponents == exponent].reshape(-1))
        for members in grid.lanes_by_class:
            trellis.write(writer, lanes.take(members, axis=1))
        writer.words(self.outliers.positions)
        writer.words(self.outliers.values)
        return writer.finish()

    @classmethod
    def unpack(cls, record: bytes, shape: tuple[int, int]) -> "Code":
        reader = BitReader(record)
        levels, step, header = Levels.read(reader, shape), reader.real(), reader.integers(5)
        length, classes, rank = map(int, header[2:])
        if not (
            0 < length <= min(MAX_LANE, shape[0])
            and 0 < classes <= min(MAX_CLASSES, shape[1])
            and 0 <= rank <= min(shape)
            and abs(header[:2]).max() <= MAX_LEVEL
        ):
            raise ValueError("a tile's layout does not fit its shape")
        grid = Grid(levels, header[:2], length, classes)
        exponents, shifts, boosts = (reader.integers(size) for size in (rank, classes, classes))
        ranges = (exponents, 0, FRACTION_BITS), (shifts * SHIFT_UNIT, -1, 1), (boosts * BOOST_UNIT, 0, 1)
        if not 0 < step < np.inf or any(((x < low) | (x > high)).any() for x, low, high in ranges):
            raise ValueError("a tile's step or one of its scales is out of range")
        factors = [np.empty((rank, side), np.int16) for side in shape]
        for exponent in np.unique(exponents):
            chosen = exponents == exponent
            for factor, side in zip(factors, shape, strict=True):
                factor[chosen] = reader.integers(int(chosen.sum()) * side).reshape(-1, side)
        members = grid.lanes_by_class
        lanes = trellis.read(reader, length, [part.size for part in members])
        order = np.empty(lanes.shape[1], np.intp)
        order[np.concatenate(members)] = np.arange(order.size)
        lanes = lanes.take(order, axis=1)
        positions, values = reader.words(reader.bits_left() // 64 * 2).reshape(2, -1)
        if positions.max(initial=0) >= shape[0] * shape[1]:
            raise ValueError("an outlier lies outside its tile")
        outliers = Outliers(positions, values.view(np.float32))
        return cls(grid, step, exponents, factors[0], factors[1], shifts, boosts, lanes, outliers)

    @np.errstate(all="ignore")
    def apply(self, values: np.ndarray, restoring: bool) -> None:
        """Turns a vector of the predecessor's fp32 values into this tile's."""
        grid, (rows, columns) = self.grid, self.grid.shape
        matrix, lanes = values.reshape(rows, columns), self.lanes.reshape(-1, columns)
        shifts = grid.per_lane(SHIFT_UNIT * self.shifts).reshape(-1, columns)
        is_boosted = restoring and self.boosts.any()
        gains = grid.per_lane(1 + BOOST_UNIT * self.boosts).reshape(-1, columns) if is_boosted else None
        left = np.ldexp(self.left.astype(np.float32), -self.exponents[:, None]).T
        right, row_steps, band = (
            self.right.astype(np.float32),
            self.step * grid.row_steps,
            BAND // columns + 1,
        )
        for part in (slice(start, start + band) for start in range(0, rows, band)):
            places = grid.place_of[part]
            integers, blocks = lanes.take(places, axis=0).astype(np.float32), places % len(shifts)
            residual = integers.clip(-1, 1)
            residual *= shifts.take(blocks, axis=0)
            residual += integers
            if gains is not None:
                residual *= gains.take(blocks, axis=0)
            if self.exponents.size:
                residual += left[part] @ right
            residual *= row_steps[part, None] * grid.column_steps
            matrix[part] += residual
        values[self.outliers.positions] = self.outliers.values
