"""What a tile keeps exactly: rows and columns that have not changed, zeros, and outliers."""

import dataclasses
from collections.abc import Callable

import numpy as np

from yalm_jax.excp.codecs.tiled.golomb import BitReader, BitWriter
from yalm_jax.excp.codecs.tiled.levels import Sides
from yalm_jax.excp.format import entropy


@dataclasses.dataclass
class Structure:
    """The rows and columns that have changed form the *inner* matrix, which alone gets a residual."""

    changed: Sides
    """The numbers of those rows and columns."""
    shape: tuple[int, int]
    stores_outer: bool = False
    """Whether the other entries are stored. If not, they are the predecessor's."""
    flips: np.ndarray | None = None
    """If the inner matrix has zeros: the places where it or the predecessor has one, and not both."""
    outliers: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.intp))
    """The places in the inner matrix of entries that changed far more than the rest."""
    exact: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.float32))
    """The values of any stored outer entries, and then the outliers'."""

    @property
    def inner_shape(self) -> tuple[int, int]:
        return self.changed[0].size, self.changed[1].size

    def inner(self, matrix: np.ndarray) -> np.ndarray:
        """That part of a matrix. It is the matrix itself if all has changed, and otherwise a copy."""
        for axis, chosen in enumerate(self.changed):
            if chosen.size < matrix.shape[axis]:
                matrix = matrix.take(chosen, axis)
        return matrix

    def inner_sides(self, sides: Sides) -> Sides:
        return sides[0][self.changed[0]], sides[1][self.changed[1]]

    def outer(self) -> np.ndarray:
        """Marks the entries that are not inner."""
        marks = np.ones(self.shape, bool)
        marks[np.ix_(*self.changed)] = False
        return marks

    def with_values(self, matrix: np.ndarray, predecessor: np.ndarray, has_zeros: bool) -> "Structure":
        """A copy with its `flips` and `exact`, which may take more memory than the tile itself."""
        inner = self.inner(matrix)
        flips = np.flatnonzero((inner == 0) != (self.inner(predecessor) == 0)) if has_zeros else None
        outer = [matrix[self.outer()]] if self.stores_outer else []
        return dataclasses.replace(
            self, flips=flips, exact=np.concatenate([*outer, inner.flat[self.outliers]])
        )

    def apply(self, matrix: np.ndarray, add_residual: Callable[[np.ndarray], None]) -> None:
        """Turns the predecessor's values into the tile's."""
        inner = self.inner(matrix)
        entries, outer_count = inner.reshape(-1), self.exact.size - self.outliers.size
        if self.flips is None:
            add_residual(inner)
        else:
            is_zero = entries == 0
            is_zero[self.flips] ^= True
            add_residual(inner)
            np.putmask(entries, is_zero, 0)
        entries[self.outliers] = self.exact[outer_count:]
        if inner is not matrix:
            matrix[np.ix_(*self.changed)] = inner
        if self.stores_outer:
            matrix[self.outer()] = self.exact[:outer_count]

    def write(self, writer: BitWriter) -> None:
        has_outer, size = self.inner_shape != self.shape, self.inner_shape[0] * self.inner_shape[1]
        for flag in (has_outer, self.stores_outer, self.flips is not None, self.outliers.size > 0):
            writer.number(flag, 1)
        if has_outer:
            for chosen, side in zip(self.changed, self.shape, strict=True):
                writer.flags(chosen, side)
        if self.flips is not None:
            writer.flags(self.flips, size)
        if self.outliers.size:
            writer.flags(self.outliers, size)
        if self.exact.size:
            writer.number(len(frame := entropy.pack_exact(self.exact)), 32)
            writer.string(frame)

    @classmethod
    def read(cls, reader: BitReader, shape: tuple[int, int]) -> "Structure":
        has_outer, stores_outer, has_zeros, has_outliers = (bool(reader.number(1)) for _ in range(4))
        rows, columns = (reader.flags(side) if has_outer else np.arange(side) for side in shape)
        structure, size = cls((rows, columns), shape, stores_outer), rows.size * columns.size
        if not size:
            raise ValueError("a tile has no row or no column")
        if has_zeros:
            structure.flips = reader.flags(size)
        if has_outliers:
            structure.outliers = reader.flags(size)
        if count := stores_outer * (shape[0] * shape[1] - size) + structure.outliers.size:
            structure.exact = entropy.unpack_exact(reader.string(reader.number(32)), np.dtype("<f4"), count)
        return structure
