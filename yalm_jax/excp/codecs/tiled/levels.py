"""A tile's second moment as a row factor times a column factor, and the steps that follow from it."""

import dataclasses
import math

import numpy as np

from yalm_jax.excp.codecs.tiled.golomb import BitReader, BitWriter

MAX_LEVEL = 100
LEVEL_RANGE = 40
"""Octaves of the second moment that are told apart, below a tile's largest row or column."""
STEP_RANGE = 16
"""Octaves below the typical level, after which a step grows no further."""
FEW_TO_SHARE = 48
"""Where fewer entries share each level, those next to the median are not worth their bits."""
_SMALLEST = 2.0**-100
_QUARTER_OCTAVES = np.array([64, 76, 91, 108], np.float32) / 64

Sides = tuple[np.ndarray, np.ndarray]
"""A number for each row, and one for each column."""


@dataclasses.dataclass
class Levels:
    """The second moment, as scale * 2 ** (rows[i] + columns[j]). The scale is 0 if there is none."""

    scale: np.float32
    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def fit(cls, shape: tuple[int, int], second: np.ndarray | None) -> "Levels":
        """Those with which each row's updates keep their size."""
        if second is None or not second.any():
            return cls(np.float32(0), *(np.zeros(side, np.int16) for side in shape))
        levels = [np.rint(np.log2(margin)).astype(np.int16) for margin in margins(abs(second))]
        middles = [int(np.median(side)) for side in levels]
        # Keep the scale a normal number, even if most rows and most columns are empty.
        middles[0] = max(middles[0], -120 - middles[1])
        rows, columns = (side - middle for side, middle in zip(levels, middles, strict=True))
        for side, other in ((rows, columns), (columns, rows)):
            if 1 < other.size < FEW_TO_SHARE:
                side[abs(side) == 1] = 0
        return cls(np.float32(2.0 ** sum(middles)), rows, columns)

    @classmethod
    def for_variances(cls, shares: Sides) -> "Levels":
        """Those that stand for no second moment, and make each squared step follow these shares."""
        levels = (np.rint(-2 * np.log2(side)).astype(np.int16) for side in shares)
        return cls(np.float32(0), *levels)

    @classmethod
    def read(cls, reader: BitReader, shape: tuple[int, int]) -> "Levels":
        levels = cls(reader.real(), *(reader.integers(length) for length in shape))
        largest = max(abs(levels.rows).max(), abs(levels.columns).max())
        if not 0 <= levels.scale < np.inf or largest > MAX_LEVEL:
            raise ValueError("a second moment is out of range")
        return levels

    def write(self, writer: BitWriter) -> None:
        writer.real(self.scale)
        writer.integers(self.rows)
        writer.integers(self.columns)

    def pack(self) -> bytes:
        """A record that holds nothing else."""
        self.write(writer := BitWriter())
        return writer.finish()

    @np.errstate(over="ignore", under="ignore")
    def second_moment(self, least: float) -> np.ndarray:
        """Its entries in fp32. If there is one, none is under `least`."""
        rows, columns = np.ldexp(np.float64(self.scale), self.rows), np.ldexp(1.0, self.columns)
        values = np.empty((rows.size, columns.size), np.float32)
        np.multiply(rows[:, None], columns, out=values, casting="same_kind")
        if self.scale and rows.min() * columns.min() < least:
            np.maximum(values, least, out=values)
        return values

    def floors(self) -> np.ndarray:
        """For the rows and for the columns, the level under which a step does not grow."""
        typical = [2 * math.log2(np.exp2(side / 2).mean()) for side in (self.rows, self.columns)]
        return np.rint(typical).astype(np.int16) - STEP_RANGE

    def floored(self, floors: np.ndarray) -> Sides:
        return np.maximum(self.rows, floors[0]), np.maximum(self.columns, floors[1])


def relative_steps(levels: Sides) -> Sides:
    """The factors on a tile's step, which shrink as the fourth root of the second moment."""
    rows, columns = (np.ldexp(_QUARTER_OCTAVES[-side & 3], -side >> 2) for side in levels)
    return rows, columns


def margins(values: np.ndarray) -> Sides:
    """Row and column factors of a matrix with no negative entry. Over their product, each row averages 1."""

    def floored(means: np.ndarray) -> np.ndarray:
        return np.maximum(means, np.maximum(means.max() * 2.0**-LEVEL_RANGE, _SMALLEST))

    rows, width = values.shape
    columns = floored((1 / floored(values @ np.full(width, 1 / width, np.float32))) @ values / rows)
    return floored(values @ (1 / columns) / width), columns
