"""The part of a residual that is cheaper as a product of integer factors than on the grid.

Every partial sum of that product fits in fp32. So any matmul, in any order, gives the same bits.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from yalm_jax.excp.codecs.tiled.golomb import BitReader, BitWriter
from yalm_jax.excp.codecs.tiled.trellis import NOISE

FRACTION_BITS = 10
MAX_VALUE = 1 << (23 - FRACTION_BITS)
"""In steps, the bound on the product's entries."""
MAX_FACTOR = 255
FACTOR_OVERHEAD = 0.7
"""Bits that an entry of a factor costs beyond its information."""
MIN_NOISE_SHARE = 0.02


class Factors(NamedTuple):
    """Component k is the product of left[k] and right[k], over 2 ** exponents[k]."""

    exponents: np.ndarray
    left: np.ndarray
    right: np.ndarray

    @classmethod
    def read(cls, reader: BitReader, exponents: np.ndarray, shape: tuple[int, int]) -> "Factors":
        if ((exponents < 0) | (exponents > FRACTION_BITS)).any():
            raise ValueError("a factor's exponent is out of range")
        left, right = (np.empty((exponents.size, side), np.int16) for side in shape)
        for exponent in np.unique(exponents):
            chosen = exponents == exponent
            for factor, side in zip((left, right), shape, strict=True):
                factor[chosen] = reader.integers(int(chosen.sum()) * side).reshape(-1, side)
        return cls(exponents, left, right)

    def write(self, writer: BitWriter) -> None:
        """Writes all but the exponents."""
        for exponent in np.unique(self.exponents):
            for factor in (self.left, self.right):
                writer.integers(factor[self.exponents == exponent].reshape(-1))

    def product(self) -> np.ndarray:
        left = np.ldexp(self.left.astype(np.float32), -self.exponents[:, None])
        return left.T @ self.right.astype(np.float32)


class Spectrum(NamedTuple):
    """A matrix's leading singular directions."""

    shape: tuple[int, ...]
    energy: float
    basis: np.ndarray
    """The singular vectors on the shorter side."""
    shares: np.ndarray
    """How much of the energy lies along each."""

    @property
    def noise_share(self) -> float:
        """The share of the energy that is spread evenly, judged without the leading eighth of directions."""
        leading = min(min(self.shape) // 8, self.shares.size)
        return max(1 - self.shares[:leading].sum(), MIN_NOISE_SHARE) / (1 - leading / min(self.shape))


def analyse(values: np.ndarray, energy: float) -> Spectrum:
    """Finds the spectrum of a matrix with this sum of squares. It scales the matrix in place."""
    side = min(values.shape)
    basis, shares = np.zeros((side, 0), np.float32), np.zeros(0)
    if 0 < energy < math.inf and side > 1:
        values *= np.float32(energy**-0.5)
        basis, shares = _directions(values, min(side // 2, max(64, side // 16)))
    return Spectrum(values.shape, energy, basis, np.maximum(shares.astype(float), 1e-30))


def find_factors(spectrum: Spectrum, residual: np.ndarray, step: float) -> Factors:
    """The factors that save the most bits of a residual, which is in units of the step."""

    def to_integers(values: np.ndarray) -> np.ndarray:
        return np.rint(values).clip(-MAX_FACTOR, MAX_FACTOR)

    exponents, lengths = _choose_components(spectrum.shares, spectrum.energy / step**2, residual.shape)
    is_flat, scales = residual.shape[0] <= residual.shape[1], np.ldexp(np.float32(1), -exponents)
    short = to_integers(spectrum.basis[:, : lengths.size] * lengths).T
    # The long factors are fitted to the short ones as rounded, so they make up for that rounding.
    gram = short @ short.T
    gram += np.diag(1e-3 * np.diag(gram) + 1e-3)
    projected = short @ (residual if is_flat else residual.T)
    long = to_integers(np.linalg.inv(gram) @ projected / scales[:, None])
    peaks = abs(short).max(1) * abs(long).max(1) * scales
    used = (peaks > 0) & (np.cumsum(peaks) < MAX_VALUE - 1)
    left, right = (short, long) if is_flat else (long, short)
    return Factors(exponents[used], left[used].astype(np.int16), right[used].astype(np.int16))


def _choose_components(
    shares: np.ndarray, energy: float, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """For the rank that takes the fewest bits, each component's exponent and the length of its factors."""
    size, strengths = math.prod(shape), shares * energy
    left_over = np.maximum(energy - np.cumsum([0, *strengths]), 0) / (size * NOISE)
    # Where the rest is weaker than the grid's noise it takes no bits; its error counts at their price.
    noise = np.maximum(left_over, 1)
    grid_bits = size * (np.log2(noise) + np.minimum(left_over - 1, 0) / math.log(2)) / 2
    each = sum(
        side * (np.log2(1 + strengths / (side * NOISE * noise[:, None])) / 2 + FACTOR_OVERHEAD)
        for side in shape
    )
    rank = int(np.argmin(grid_bits + np.tril(np.asarray(each), -1).sum(1)))
    # A factor's rounding need be no finer than what the grid must code anyway.
    values = np.sqrt(strengths[:rank])
    exponents = np.clip(np.rint(np.log2(values / (4 * noise[rank]))), 0, FRACTION_BITS).astype(np.int16)
    return exponents, np.sqrt(np.ldexp(values, exponents)).astype(np.float32)


def _directions(values: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Randomized subspace iteration (Halko, Martinsson and Tropp, 2011), unless the matrix is narrow."""
    flat = values if values.shape[0] <= values.shape[1] else values.T
    if len(flat) <= 2 * rank + 1:
        shares, basis = np.linalg.eigh(flat @ flat.T)
        return basis[:, ::-1][:, :rank].copy(), shares[::-1][:rank]
    span = _orthonormal(flat @ _random_signs(flat.shape[1], rank))
    span = _orthonormal(flat @ (flat.T @ span))
    projected = span.T @ flat
    shares, rotation = np.linalg.eigh(projected @ projected.T)
    return span @ rotation[:, ::-1], shares[::-1]


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """A basis of their span, from a Cholesky factor. That is several times as fast as Householder's QR."""
    wide = columns.astype(np.float64)
    gram = wide.T @ wide
    gram[np.diag_indices_from(gram)] += 1e-13 * gram.trace() + 1e-100  # for a matrix of lower rank
    return (wide @ np.linalg.inv(np.linalg.cholesky(gram)).T).astype(np.float32)


@functools.lru_cache(8)
def _random_signs(rows: int, columns: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (rows, columns))
