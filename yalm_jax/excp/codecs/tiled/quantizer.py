"""Puts a matrix on the grid, by a trellis search that trades error against bits. All is in units of steps."""

import numpy as np

from yalm_jax.excp.codecs.tiled import ans, trellis
from yalm_jax.excp.codecs.tiled.code import (
    BOOST_UNIT,
    MAX_CLASSES,
    MAX_DEVIATION,
    VALUE_UNIT,
    Classes,
    Grid,
    Values,
)
from yalm_jax.excp.codecs.tiled.compiled import compiled
from yalm_jax.excp.codecs.tiled.levels import Sides, margins
from yalm_jax.excp.codecs.tiled.statistics import MIN_SIDE, sample_places

PULL, MAX_PULL = 0.2, 0.9
"""Entries are drawn towards zero, where they are cheap: by this share over their variance, and this far."""
MAX_BOOST = 1.0
MIN_CLASS = 2048
"""Fewer entries do not pay for a table of their own."""
DEVIATION_COST = 140
"""A deviation pays if its square in levels, times the entries that it helps, is more than this."""
MIN_VARIANCE = 0.02


def quantize(matrix: np.ndarray, levels: Sides) -> tuple[Classes, Values, Grid, float]:
    """Codes a matrix, and gives the squared error too."""
    places, entries = sample_places(matrix.size), matrix.reshape(-1)
    classes = _choose_classes(matrix, levels, places)
    of_entries = classes.of_entries(levels).reshape(-1)

    sampled = of_entries[places]
    energies, counts = (np.bincount(sampled, each, classes.total) for each in (entries[places] ** 2, None))
    pulls = np.minimum(PULL * counts / np.maximum(energies, 1e-30), 0.95).astype(np.float32)
    _pull(entries, of_entries, pulls, targets := np.empty_like(entries))
    sizes = trellis.search(targets)
    signs = trellis.signs(sizes)

    _sum_up(entries, of_entries, sizes, signs, sums := np.zeros((classes.total, 2, 6)))
    values, error = _fit_values(sums)
    return classes, values, Grid(*(each.reshape(matrix.shape) for each in (of_entries, sizes, signs))), error


def _choose_classes(matrix: np.ndarray, levels: Sides, places: np.ndarray) -> Classes:
    shift = 0 if matrix.size >= 1 << 18 else 1 if matrix.size >= 1 << 15 else 2
    rows, columns = (np.zeros(side, np.int16) for side in matrix.shape)
    if min(matrix.shape) >= MIN_SIDE:
        by_row, by_column = margins(np.square(matrix))
        rows = _deviations(by_row * by_column.mean(), levels[0], columns.size, shift)
        columns = _deviations(by_column * by_row.mean(), levels[1], rows.size, shift)
    classes = Classes(shift, 0, 1, (rows, columns))

    (row_sides, column_sides), (row, column) = classes.sides(levels), np.divmod(places, columns.size)
    sampled = np.sort((row_sides[row] + column_sides[column]) >> shift)
    tail = min(places.size * MIN_CLASS // matrix.size, (places.size - 1) // 2)
    highest = int(sampled[-1 - tail])
    lowest = max(int(sampled[tail]), highest - MAX_CLASSES + 1)
    return classes._replace(lowest=lowest, total=highest - lowest + 1)


def _deviations(variances: np.ndarray, levels: np.ndarray, length: int, shift: int) -> np.ndarray:
    """Those of the rows, or of the columns, wherever one saves more bits than it takes."""
    variances = np.maximum(variances, MIN_VARIANCE)
    deviations = 2 * np.log2(variances) - levels
    deviations -= np.median(deviations)
    # Entries that are far smaller than the grid's noise take no bits in any class.
    larger = variances * np.exp2(np.clip(-deviations / 2, 0, 30))
    pays = deviations**2 * length * (larger / (larger + trellis.NOISE)) ** 2 > DEVIATION_COST
    return np.rint(pays * deviations / 2**shift).clip(-MAX_DEVIATION, MAX_DEVIATION).astype(np.int16)


def _fit_values(sums: np.ndarray) -> tuple[Values, float]:
    """The means of what each class's points stand for, and the squared error of all."""
    count, total, energy, size, product, square = np.moveaxis(sums, 2, 0)
    means = (total - size) / np.maximum(count, 1)
    # With a centre of 0, a weight could come back as a zero that it never was.
    centres = np.rint(means[:, 0] / VALUE_UNIT).clip(1, 1 / VALUE_UNIT)
    offsets = np.rint((means[:, 1] - 0.5).clip(-1, 1) / VALUE_UNIT) * (count[:, 1] > 0)
    values = Values(centres.astype(np.int16), offsets.astype(np.int16), np.zeros(len(sums), np.int16))

    added, energy = values.additions(), energy.sum(1)
    product, square = (product + added * total).sum(1), (square + added * (2 * size + added * count)).sum(1)
    # The nearest values fall short of the residual, and a model feels a change that is missing in every entry
    # far more than noise. A run that resumed from them would lose progress too.
    shortfall = np.clip(energy / np.maximum(product, 1e-30) - 1, 0, MAX_BOOST)
    values.boosts[:] = np.rint(shortfall / BOOST_UNIT)
    gain = 1 + values.boosts * BOOST_UNIT
    return values, float(np.maximum(energy - 2 * gain * product + gain**2 * square, 0).sum())


_LARGEST_TARGET = np.float32(ans.MAX_NUMBER - 4)


@compiled
def _pull(entries: np.ndarray, classes: np.ndarray, pulls: np.ndarray, targets: np.ndarray) -> None:
    limit = np.float32(MAX_PULL)
    for place in range(entries.size):
        target = entries[place] - min(max(entries[place] * pulls[classes[place]], -limit), limit)
        targets[place] = min(max(target, -_LARGEST_TARGET), _LARGEST_TARGET)


@compiled
def _sum_up(
    entries: np.ndarray, classes: np.ndarray, sizes: np.ndarray, signs: np.ndarray, sums: np.ndarray
) -> None:
    """For each class, apart for the size 0, the sums that a fit by least squares needs."""
    for place in range(entries.size):
        value, size = np.float64(entries[place]) * signs[place], np.float64(sizes[place])
        table, is_larger = classes[place], np.uint8(sizes[place] > 0)
        for index, term in enumerate((1.0, value, value * value, size, size * value, size * size)):
            sums[table, is_larger, index] += term
