"""Finds the code of one tile's residual, for a given step.

1. Weigh each entry by the fourth root of the second moment, estimated from its row's and its column's.
2. Set outliers aside, and take out the singular directions that are cheaper as integer factors.
3. Put the rest on the grid, by a trellis search that trades error against bits.
"""

import dataclasses
import functools
import math

import ml_dtypes
import numpy as np

from yalm_jax.excp.arrays.host import off_heap
from yalm_jax.excp.codecs.tiled import tile_code, trellis
from yalm_jax.excp.codecs.tiled.tile_code import (
    FRACTION_BITS,
    MAX_FACTOR,
    MAX_VALUE,
    Code,
    Grid,
    Levels,
    Outliers,
)

LEVEL_RANGE = 40
"""Octaves of the second moment that are told apart, below a tile's largest row or column."""
STEP_RANGE = 16
"""Octaves below the typical level, after which a step grows no further."""
FEW_TO_SHARE = 48
"""Where fewer entries share each level, those next to the median are not worth their bits."""
CLASS_SIZE = 1 << 14
NOISE = 0.3
"""The grid's squared error, in steps, where it is fine."""
MAX_PULL = 0.9
"""Entries are drawn towards zero, where they are cheap, by at most this many steps."""
FACTOR_OVERHEAD = 0.7
"""Bits that an entry of a factor costs beyond its information."""
MAX_BOOST = 1.0
MIN_NOISE_SHARE = 0.02
OUTLIER = 32
"""An entry is one if it is this many times the 99th percentile."""
SAMPLE = 1 << 12
_SMALLEST = 2.0**-100


@dataclasses.dataclass
class Spectrum:
    """A residual's statistics, which do not depend on the step and so serve every try."""

    grid: Grid
    energy: float
    peak: float
    outliers: Outliers
    basis: np.ndarray
    """The leading singular vectors on the tile's shorter side."""
    shares: np.ndarray
    """How much of the energy lies along each."""

    @property
    def noise_share(self) -> float:
        """The share of the energy that is spread evenly, judged without the leading eighth of directions."""
        leading = min(min(self.grid.shape) // 8, self.shares.size)
        return max(1 - self.shares[:leading].sum(), MIN_NOISE_SHARE) / (1 - leading / min(self.grid.shape))

    @property
    def least_step(self) -> float:
        """With a finer one, the grid's integers would overflow."""
        return max(2 * self.peak / MAX_VALUE, 2.0**-80)


def lay_out(shape: tuple[int, int], second: np.ndarray | None) -> Grid:
    """A tile's grid, from its second moment if it has one."""
    if second is None or not second.any():
        levels = Levels(np.float32(0), *(np.zeros(side, np.int16) for side in shape))
    else:
        levels = _to_levels(*_margins(second))
    sides, (rows, columns) = (levels.rows, levels.columns), shape
    floors = [round(2 * math.log2(np.exp2(side / 2).mean())) - STEP_RANGE for side in sides]
    lengths = range(min(rows, 24), min(rows, tile_code.MAX_LANE) + 1)
    length = min(lengths, key=lambda length: (-rows % length, abs(length - 32)))
    classes = min(max(1, rows * columns // CLASS_SIZE), tile_code.MAX_CLASSES // 2)
    return Grid(levels, np.array(floors, np.int16), length, classes)


def energy(grid: Grid, values: np.ndarray) -> float:
    """The sum of the squares of a matrix without its outliers, in units of the grid's relative steps."""
    return squares(_weigh(grid, values)[0])


def analyse(grid: Grid, weight: np.ndarray, reference: np.ndarray) -> Spectrum:
    """Measures a residual. Its outliers are copied into the reference, which leaves them no residual."""
    residual, positions = _weigh(grid, weight - reference)
    outliers = Outliers(positions.astype(np.uint32), weight.flat[positions])
    reference.flat[positions] = outliers.values
    total, peak, side = squares(residual), float(max(residual.max(), -residual.min())), min(grid.shape)
    basis, shares = np.zeros((side, 0), np.float32), np.zeros(0)
    if 0 < total < math.inf and side > 1:
        residual *= np.float32(total**-0.5)
        basis, shares = _directions(residual, min(side // 2, max(64, side // 16)))
    return Spectrum(grid, total, peak, outliers, off_heap(basis), np.maximum(shares.astype(float), 1e-30))


def quantize(spectrum: Spectrum, residual: np.ndarray, step: float) -> tuple[Code, float]:
    """Returns a tile's code, and the squared error of what that restores, in the units of `energy`."""
    grid, step = spectrum.grid, float(ml_dtypes.bfloat16(max(step, spectrum.least_step)))
    exponents, gains = _choose_components(spectrum.shares, spectrum.energy / step**2, grid.shape)
    residual = _scaled(residual, 1 / (np.float32(step) * grid.row_steps), 1 / grid.column_steps)
    left, right = _take_low_rank(residual, spectrum.basis[:, : gains.size] * gains, exponents)
    lanes = residual.take(grid.row_at, axis=0, mode="clip")
    lanes[grid.row_at < 0] = 0
    lanes, members = lanes.reshape(grid.length, -1), grid.lanes_by_class

    def by_class(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        per_lane = np.einsum("ij,ij->j", first, second).astype(np.float64)
        return np.array([per_lane[part].sum() for part in members])

    energies = by_class(lanes, lanes)
    pull, odd_cost = _price_of_bits(energies / [grid.length * part.size for part in members])
    targets = lanes - np.clip(lanes * grid.per_lane(pull), -MAX_PULL, MAX_PULL)
    integers = trellis.search(np.clip(targets, 4 - MAX_VALUE, MAX_VALUE - 4), grid.per_lane(odd_cost))
    signs = np.clip(integers, -1, 1)
    pairs = (signs, signs), (signs, lanes), (signs, integers), (integers, lanes), (integers, integers)
    shifts, boosts, error = _fit_values(energies, np.stack([by_class(*pair) for pair in pairs]))

    used = left.any(1) & right.any(1)
    left, right, integers = (values.astype(np.int16) for values in (left[used], right[used], integers))
    code = Code(
        grid, np.float32(step), exponents[used], left, right, shifts, boosts, integers, spectrum.outliers
    )
    return code, error * step**2


def _to_levels(*margins: np.ndarray) -> Levels:
    levels = [np.rint(np.log2(margin)).astype(np.int16) for margin in margins]
    middles = [int(np.median(side)) for side in levels]
    # Keep the scale a normal number, even if most rows and most columns are empty.
    middles[0] = max(middles[0], -120 - middles[1])
    rows, columns = (side - middle for side, middle in zip(levels, middles, strict=True))
    for side, other in ((rows, columns), (columns, rows)):
        if 1 < other.size < FEW_TO_SHARE:
            side[abs(side) == 1] = 0
    return Levels(np.float32(2.0 ** sum(middles)), rows, columns)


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


def _fit_values(energy: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Each class's shift and boost, and the squared error of all."""
    count, signed, absolute, product, square = sums
    shifts = np.rint(np.clip((signed - absolute) / np.maximum(count, 1), -1, 1) / tile_code.SHIFT_UNIT)
    shift = shifts * tile_code.SHIFT_UNIT
    product, square = product + shift * signed, square + shift * (2 * absolute + shift * count)
    # The nearest values fall short of the residual, so a run that resumed from them would lose progress.
    shortfall = np.clip(energy / np.maximum(product, 1e-30) - 1, 0, MAX_BOOST)
    boosts = np.rint(shortfall / tile_code.BOOST_UNIT)
    gain = 1 + boosts * tile_code.BOOST_UNIT
    error = np.maximum(energy - 2 * gain * product + gain**2 * square, 0).sum()
    return shifts.astype(np.int16), boosts.astype(np.int16), float(error)


@functools.lru_cache(8)
def _random_signs(rows: int, columns: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (rows, columns))


def _margins(second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Row and column factors such that second / product averages 1 in each row: updates keep their size."""
    second = abs(second)

    def floored(means: np.ndarray) -> np.ndarray:
        return np.maximum(means, np.maximum(means.max() * 2.0**-LEVEL_RANGE, _SMALLEST))

    columns = floored((1 / floored(second.mean(1))) @ second / second.shape[0])
    return floored(second @ (1 / columns) / second.shape[1]), columns


def _scaled(values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    values = np.multiply(values, rows[:, None], order="C")
    values *= columns
    return values


def squares(values: np.ndarray) -> float:
    return float(np.einsum("ij,ij->i", values, values).sum())


def _weigh(grid: Grid, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix in units of the relative steps, with zeros for its outliers, and the positions of those."""
    values = _scaled(values, 1 / grid.row_steps, 1 / grid.column_steps)
    sample = abs(values.reshape(-1)[np.random.default_rng(0).integers(values.size, size=SAMPLE)])
    limit = OUTLIER * np.quantile(sample[sample > 0], 0.99, method="lower") if sample.any() else math.inf
    has_outliers = limit < max(values.max(), -values.min()) < math.inf
    positions = np.flatnonzero(abs(values) > limit if has_outliers else False)
    values.flat[positions] = 0
    return values, positions


def _directions(residual: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Randomized subspace iteration (Halko, Martinsson and Tropp, 2011), unless the tile is narrow."""
    flat = residual if residual.shape[0] <= residual.shape[1] else residual.T
    if len(flat) <= 2 * rank + 1:
        shares, basis = np.linalg.eigh(flat @ flat.T)
        return basis[:, ::-1][:, :rank], shares[::-1][:rank]
    span = np.linalg.qr(flat @ _random_signs(flat.shape[1], rank))[0]
    span = np.linalg.qr(flat @ (flat.T @ span))[0]
    projected = span.T @ flat
    shares, rotation = np.linalg.eigh(projected @ projected.T)
    return span @ rotation[:, ::-1], shares[::-1]


def _take_low_rank(residual: np.ndarray, basis: np.ndarray, exponents: np.ndarray) -> tuple[np.ndarray, ...]:
    """Takes integer factors along a scaled basis out of the residual, and returns the left and right ones."""

    def to_integers(values: np.ndarray) -> np.ndarray:
        return np.rint(values).clip(-MAX_FACTOR, MAX_FACTOR)

    if not exponents.size:
        return tuple(np.zeros((0, side), np.float32) for side in residual.shape)
    is_flat, scales = residual.shape[0] <= residual.shape[1], np.ldexp(np.float32(1), -exponents)
    short = to_integers(basis).T
    # The long factors are fitted to the short ones as rounded, so they make up for that rounding.
    gram = short @ short.T
    gram += np.diag(1e-3 * np.diag(gram) + 1e-3)
    long = to_integers(
        np.linalg.inv(gram) @ (short @ (residual if is_flat else residual.T)) / scales[:, None]
    )
    long *= (np.cumsum(abs(short).max(1) * abs(long).max(1) * scales) < MAX_VALUE - 1)[:, None]
    left, right = (short, long) if is_flat else (long, short)
    residual -= (left * scales[:, None]).T @ right
    return left, right
