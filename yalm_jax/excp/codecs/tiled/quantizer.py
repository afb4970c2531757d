"""Finds the code of one tile's residual, for a given step.

1. Weigh each entry by the fourth root of the second moment, estimated from its row's and its column's.
2. Take out the singular directions that are cheaper to store as integer factors than to leave to the grid.
3. Put the rest on the grid, by a trellis search that trades error against bits.

Arrays as large as the tile stay where it lives. Only vectors come to the host.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from yalm_jax.excp.arrays.pieces import Array, as_float32, kernel, off_heap
from yalm_jax.excp.codecs.tiled import tile_code, trellis
from yalm_jax.excp.codecs.tiled.tile_code import (
    FRACTION_BITS,
    MAX_FACTOR,
    MAX_VALUE,
    Code,
    Grid,
    Levels,
    exact_matmul,
)

LEVEL_RANGE = 40
"""Octaves of the second moment that are told apart, below a tile's largest row or column."""
STEP_RANGE = 10
"""Octaves below the typical level, after which a step grows no further."""
CLASS_SIZE = 1 << 14
NOISE = 0.4
"""The grid's squared error, in steps, where it is fine."""
MAX_PULL = 0.9
"""Entries are drawn towards zero, where they are cheap, by at most this many steps."""
FACTOR_ROUNDING = 0.38
FACTOR_OVERHEAD = 0.7
"""Bits that an entry of a factor costs beyond its information."""
MAX_BOOST = 0.5
_LARGEST = 2.0**100
_SMALLEST = 2.0**-100


class Energies(NamedTuple):
    """Sums over a tile, in units of its relative steps."""

    residual: float
    weight: float
    sensitivity: float
    """What turns those units into weighted ones: the fourth root of the level of 0. It is 0 if unknown."""
    moments_are_uncodable: float
    """1 if one is not finite, or too large to calculate with."""


@dataclasses.dataclass
class Survey:
    """A tile's statistics, which do not depend on the step and so serve every try."""

    grid: Grid
    energies: Energies
    peak: float = 0.0
    basis: Any = None
    """The residual's leading singular vectors on the tile's shorter side."""
    shares: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    """How much of the residual's energy lies along each."""


def survey(
    shape: tuple[int, int], weight: Array, first: Array | None, second: Array | None, reference: Array | None
) -> Survey:
    """Measures a tile. A moment or a reference that it lacks is None."""
    peaks = [float(_peak(moment)) for moment in (first, second) if moment is not None]
    uncodable = not all(peak < _LARGEST for peak in peaks)
    if second is None or uncodable or not peaks[-1]:
        levels = Levels(np.float32(0), *(np.zeros(side, np.int16) for side in shape))
    else:
        levels = _to_levels(*map(np.asarray, _margins(second.reshape(shape))))
    grid = _lay_out(levels)
    if reference is None or uncodable:
        return Survey(grid, Energies(0, 0, 0, uncodable))

    residual, sums = _weigh(weight, reference, 1 / grid.row_steps, 1 / grid.column_steps)
    energy, weight_energy, peak = map(float, np.asarray(sums))
    found = Survey(grid, Energies(energy, weight_energy, float(levels.scale) ** 0.25, 0), peak)
    if 0 < energy < math.inf and shape[0] > 1:
        rank = min(min(shape) // 2, max(64, min(shape) // 16))
        sketch = None if min(shape) <= 2 * rank else _random_signs(max(shape), rank)
        basis, shares = _directions(residual, np.float32(energy**-0.5), sketch)
        found.basis = off_heap(basis)
        found.shares = np.maximum(np.asarray(shares, np.float64), 1e-30)
    return found


def quantize(
    found: Survey, weight: Array, reference: Array, step: float, unbiased: bool
) -> tuple[Code, float]:
    """Returns a tile's code, and the squared error of what that restores, in the survey's units."""
    grid = found.grid
    step = float(ml_dtypes.bfloat16(max(step, 2 * found.peak / MAX_VALUE, 2.0**-80)))
    exponents, gains = _choose_components(found.shares, found.energies.residual / step**2, grid.shape)
    spare = 0 if isinstance(weight, np.ndarray) else found.shares.size - gains.size  # one compiled shape
    left, right, lanes, energy = _take_low_rank(
        weight,
        reference,
        1 / (np.float32(step) * grid.row_steps),
        1 / grid.column_steps,
        found.basis,
        np.pad(gains, (0, spare)),
        np.ldexp(np.float32(1), -np.pad(exponents, (0, spare))),
        grid.row_at.reshape(grid.length, -1),
    )
    members = grid.lanes_by_class()

    def by_class(per_lane: Any) -> np.ndarray:
        values = np.asarray(per_lane, np.float64)
        return np.stack([values[..., part].sum(-1) for part in members], axis=-1)

    energy = by_class(energy)
    pull, odd_cost = _price_of_bits(energy / [grid.length * part.size for part in members])
    lanes, sums = _search(lanes, grid.per_lane(pull), grid.per_lane(odd_cost))
    largest = np.asarray(sums)[0].max()
    shifts, boosts, error = _fit_values(energy, by_class(sums)[1:], unbiased)

    left, right = (np.asarray(factor, np.int16)[: gains.size] for factor in (left, right))
    used = left.any(1) & right.any(1)
    lanes = off_heap(lanes.astype(np.int8 if largest < 128 else np.int16))
    left, right = off_heap(left[used]), off_heap(right[used])
    code = Code(grid, np.float32(step), exponents[used], left, right, shifts, boosts, lanes)
    return code, error * step**2


def _to_levels(*margins: np.ndarray) -> Levels:
    levels = [np.rint(np.log2(margin)).astype(np.int16) for margin in margins]
    middles = [int(np.median(side)) for side in levels]
    # Keep the scale a normal number, even if most rows and most columns are empty.
    middles[0] = max(middles[0], -120 - middles[1])
    rows, columns = (side - middle for side, middle in zip(levels, middles, strict=True))
    return Levels(np.float32(2.0 ** sum(middles)), rows, columns)


def _lay_out(levels: Levels) -> Grid:
    sides, rows, columns = (levels.rows, levels.columns), levels.rows.size, levels.columns.size
    floors = [round(2 * math.log2(np.exp2(side / 2).mean())) - STEP_RANGE for side in sides]
    lengths = range(min(rows, 24), min(rows, tile_code.MAX_LANE) + 1)
    length = min(lengths, key=lambda length: (-rows % length, abs(length - 32)))
    classes = min(max(1, rows * columns // CLASS_SIZE), tile_code.MAX_CLASSES // 2)
    return Grid(levels, np.array(floors, np.int16), length, classes)


def _choose_components(
    shares: np.ndarray, energy: float, shape: tuple[int, int]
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


def _price_of_bits(variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each class's shrinkage and cost of an odd integer. For normal entries, they charge for bits."""
    spread = np.maximum(variance - NOISE, 0.1)
    pull = NOISE / (spread + NOISE)
    integers = np.arange(-9, 10)[:, None]
    odds = np.exp(-(integers**2) / (2 * np.minimum(spread, 2)))
    return pull, 2 * NOISE * (1 - pull) * np.log(odds[::2].sum(0) / odds[1::2].sum(0))


def _fit_values(energy: np.ndarray, sums: np.ndarray, unbiased: bool) -> tuple[np.ndarray, np.ndarray, float]:
    """Each class's shift and boost, and the squared error of all."""
    count, signed, absolute, product, square = sums
    shifts = np.rint(np.clip((signed - absolute) / np.maximum(count, 1), -1, 1) / tile_code.SHIFT_UNIT)
    shift = shifts * tile_code.SHIFT_UNIT
    product, square = product + shift * signed, square + shift * (2 * absolute + shift * count)
    # The nearest values fall short of the residual, so a run that resumed from them would lose progress.
    shortfall = np.clip(energy / np.maximum(product, 1e-30) - 1, 0, MAX_BOOST if unbiased else 0)
    boosts = np.rint(shortfall / tile_code.BOOST_UNIT)
    gain = 1 + boosts * tile_code.BOOST_UNIT
    error = np.maximum(energy - 2 * gain * product + gain**2 * square, 0).sum()
    return shifts.astype(np.int16), boosts.astype(np.int16), float(error)


@functools.lru_cache(8)
def _random_signs(rows: int, columns: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (rows, columns))


@kernel
def _peak(xp: Any, values: Any) -> Any:
    values = as_float32(values)
    return xp.maximum(values.max(), -values.min())


@kernel
def _margins(xp: Any, second: Any) -> tuple[Any, Any]:
    """Row and column factors such that second / product averages 1 in each row: updates keep their size."""
    second = abs(as_float32(second))

    def floored(means: Any) -> Any:
        return xp.maximum(means, xp.maximum(means.max() * 2.0**-LEVEL_RANGE, _SMALLEST))

    columns = floored((1 / floored(second.mean(1))) @ second / second.shape[0])
    return floored(second @ (1 / columns) / second.shape[1]), columns


def _scaled(values: Any, rows: Any, columns: Any) -> Any:
    values = values.reshape(rows.size, columns.size) * rows[:, None]
    values *= columns
    return values


@kernel
def _weigh(xp: Any, weight: Any, reference: Any, *gains: Any) -> tuple[Any, Any]:
    residual = _scaled(as_float32(weight) - as_float32(reference), *gains)
    weight = _scaled(as_float32(weight), *gains)
    energies = [xp.einsum("ij,ij->i", values, values).sum() for values in (residual, weight)]
    return residual, xp.stack([*energies, xp.maximum(residual.max(), -residual.min())])


@kernel
def _directions(xp: Any, residual: Any, gain: Any, sketch: Any) -> tuple[Any, Any]:
    """Randomized subspace iteration (Halko, Martinsson and Tropp, 2011), unless the tile is narrow."""
    residual *= gain
    flat = residual if residual.shape[0] <= residual.shape[1] else residual.T
    if sketch is None:
        shares, basis = xp.linalg.eigh(flat @ flat.T)
        return basis[:, ::-1][:, : len(flat) // 2] + 0, shares[::-1][: len(flat) // 2]
    span = xp.linalg.qr(flat @ sketch)[0]
    span = xp.linalg.qr(flat @ (flat.T @ span))[0]
    projected = span.T @ flat
    shares, rotation = xp.linalg.eigh(projected @ projected.T)
    return span @ rotation[:, ::-1], shares[::-1]


@kernel
def _take_low_rank(
    xp: Any,
    weight: Any,
    reference: Any,
    rows: Any,
    columns: Any,
    basis: Any,
    gains: Any,
    scales: Any,
    row_at: Any,
) -> tuple[Any, ...]:
    """The factors, what they leave as lanes, and each lane's energy."""

    def to_integers(values: Any) -> Any:
        return xp.sign(values) * xp.minimum(xp.floor(abs(values) + FACTOR_ROUNDING), MAX_FACTOR)

    residual, matmul = _scaled(as_float32(weight) - as_float32(reference), rows, columns), exact_matmul(xp)
    left, right = (xp.zeros((0, side), np.float32) for side in residual.shape)
    if gains.size:
        is_flat = rows.size <= columns.size
        short = to_integers(basis[:, : gains.size] * gains).T
        # The long factors are fitted to the short ones as rounded, so they make up for that rounding.
        gram = matmul(short, short.T)
        gram += xp.diag(1e-3 * xp.diag(gram) + 1e-3)
        fitted = matmul(xp.linalg.inv(gram), matmul(short, residual if is_flat else residual.T))
        long = to_integers(fitted / scales[:, None])
        long *= (xp.cumsum(abs(short).max(1) * abs(long).max(1) * scales) < MAX_VALUE - 1)[:, None]
        left, right = (short, long) if is_flat else (long, short)
        residual -= matmul((left * scales[:, None]).T, right)
    lanes = residual.take(row_at, axis=0, mode="clip")
    if row_at.size > rows.size:
        lanes *= (row_at >= 0)[..., None]
    lanes = lanes.reshape(len(row_at), -1)
    return left, right, lanes, xp.einsum("ij,ij->j", lanes, lanes)


@kernel
def _search(xp: Any, lanes: Any, pull: Any, odd_cost: Any) -> tuple[Any, Any]:
    """The integers, and for each lane their largest magnitude and the sums that `_fit_values` takes."""
    targets = lanes - xp.clip(lanes * pull, -MAX_PULL, MAX_PULL)
    integers = trellis.search(xp, xp.clip(targets, 4 - MAX_VALUE, MAX_VALUE - 4), odd_cost)
    signs = xp.clip(integers, -1, 1)
    pairs = (signs, signs), (signs, lanes), (signs, integers), (integers, lanes), (integers, integers)
    sums = [xp.einsum("ij,ij->j", *pair) for pair in pairs]
    return integers, xp.stack([abs(integers).max(0), *sums])
