"""One tile of a weight while it is encoded."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from yalm_jax.excp.arrays import boxes, host, tiles
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.codecs.protocol import Parameter
from yalm_jax.excp.codecs.tiled import ans, low_rank, quantizer
from yalm_jax.excp.codecs.tiled.code import Code
from yalm_jax.excp.codecs.tiled.levels import Levels, relative_steps
from yalm_jax.excp.codecs.tiled.structure import Structure
from yalm_jax.excp.codecs.tiled.trellis import NOISE

LARGEST = 2.0**100
MAX_GROWTH = 16
"""A residual with this many times the energy of its weight is no use, and the weight is stored exactly."""
OUTLIER = 32
"""An entry is one if it is this many times the 99th percentile."""
EXACT_SHARE = 0.75
"""About what lossless coding leaves of the bytes of a weight."""
MAX_REFINEMENTS = 8
AIM = 0.96
"""The share of its bound at which a tile's error is aimed, so that one try is enough."""
STEP_TOLERANCE = 1.5
"""How much coarser than asked the grid may have to be, before the tile is stored exactly instead."""


class Bound(NamedTuple):
    """On a tile's error. Both leave out the weights' outliers, so that those hide no other entry's error."""

    of_size: float
    """As a share of the weights' norm."""
    of_spread: float = math.inf
    """As a share of their norm about their mean. The gains of a norm differ in far less than their size."""


class Coded(NamedTuple):
    """A tile's record, or none if it is to be stored exactly, and what that gets wrong."""

    record: bytes = b""
    error: float = 0
    """The sum of the squared errors."""
    weighted_error: float = 0
    """The same in units of the relative steps."""


class Tile:
    """Making one measures it. One without a `spectrum` is not worth coding.

    It holds its reference only until `release`, so that any number of tiles fit in memory.
    """

    @np.errstate(all="ignore")
    def __init__(self, parameter: Parameter, box: Box, bound: Bound) -> None:
        self.parameter, self.box, self.size = parameter, box, boxes.size(box)
        self.shape = tiles.matrix_shape(box, tiles.min_side(parameter.weight.shape))
        true = parameter.weight.read(box).reshape(self.shape)
        weight, guide = self._matrix(true), parameter.curvature or parameter.guide
        second = self._matrix(guide(box)) if guide else None
        self.is_weight_codable = is_codable(weight)
        self.is_guide_codable = second is None or is_codable(second, least=0)
        self.levels = Levels.fit(self.shape, second if self.is_guide_codable else None)
        self.levels_record = self.levels.pack()
        self.sensitivity = float(self.levels.scale) ** 0.25
        """What turns the relative steps into weighted units. It is 0 if unknown."""
        self.spectrum: low_rank.Spectrum | None = None
        self.is_same = False
        """Whether a decoder has it already, bit for bit."""
        self._held: tuple[np.ndarray, np.ndarray] | None = None
        self._last, self._max_step = (math.nan, Coded()), math.inf
        if parameter.previous is None or parameter.reference is None:
            return

        previous = self._matrix(parameter.previous(box))
        is_long_link = parameter.reference is not parameter.previous
        reference = self._matrix(parameter.reference(box)) if is_long_link else previous
        differs = _differences(reference, true)
        has_changed = _differences(previous, true) if is_long_link else differs
        self.is_same = not differs.any()
        changed = np.flatnonzero(has_changed.any(1)), np.flatnonzero(has_changed.any(0))
        if self.is_same or not (changed[0].size and self.is_weight_codable and is_codable(previous)):
            return
        self._structure = structure = Structure(changed, self.shape)
        if is_long_link and structure.inner_shape != self.shape and differs[outer := structure.outer()].any():
            structure.stores_outer, structure.exact = True, weight[outer]
        self._held = weight, reference
        size, spread = (energy / self.size for energy in _energies(weight))
        allowed = bound.of_size**2 * size
        if bound.of_spread < math.inf:
            allowed = min(allowed, bound.of_spread**2 * spread)
        weight, reference, previous = map(structure.inner, (weight, reference, previous))
        self._measure(weight, reference, previous, size, allowed)

    def release(self) -> None:
        self._held = None

    @np.errstate(all="ignore")
    def quantize(self, step: float) -> Coded:
        """Codes it with this step, or a finer one where its bound calls for that."""
        step = min(step, self._max_step)
        if step == self._last[0]:
            return self._last[1]
        weight, reference = self._held or self._load()
        exact_bytes = self.size * self.parameter.weight.dtype.itemsize
        for tries in range(1, MAX_REFINEMENTS + 1):
            if self._peak and not STEP_TOLERANCE * step >= self._least_step:
                break
            code, weighted_error = self._code(weight, reference, step)
            errors = self._matrix(self._apply(code, reference))
            errors -= weight
            if (error := squares(errors)) <= self._allowed:
                record = code.pack()
                pays = len(record) - len(self.levels_record) < EXACT_SHARE * exact_bytes
                self._last = step, Coded(record, error, weighted_error) if pays else Coded()
                return self._last[1]
            step = self._max_step = step * max(AIM**tries * (self._allowed / error) ** (tries / 2), 0.25)
        return Coded()

    @np.errstate(all="ignore")
    def restored(self, record: bytes) -> np.ndarray:
        """What a restore gives, from this record or else from exact storage."""
        if not record:
            return self.parameter.weight.read(self.box)
        assert self.parameter.reference
        values = self._apply(Code.unpack(record, self.shape), self.parameter.reference(self.box))
        return values.reshape(boxes.shape(self.box))

    def _measure(
        self, weight: np.ndarray, reference: np.ndarray, previous: np.ndarray, size: float, allowed: float
    ) -> None:
        """Finds all that does not depend on the step, from the inner matrices.

        `size` is the weights' mean square, and `allowed` the largest that their errors may have.
        """
        structure, self._floors = self._structure, self.levels.floors()
        self._levels = structure.inner_sides(self.levels.floored(self._floors))
        self._steps = relative_steps(self._levels)
        if not weight.all():
            structure.flips = np.flatnonzero((weight == 0) != (reference == 0))

        residual = self._residual(weight, reference, 1)
        structure.outliers, self._peak = _remove_outliers(residual)
        structure.exact = np.concatenate([structure.exact, weight.flat[structure.outliers]])
        self._least_step = max(2 * self._peak / ans.MAX_NUMBER, 2.0**-80)
        self.changed_size, self.change = weight.size, (energy := squares(residual))
        """The count of its inner entries, and their squared change in units of the relative steps."""
        if self.parameter.reference is not self.parameter.previous:
            _remove_outliers(change := self._residual(weight, previous, 1))
            self.change = squares(change)

        places = quantizer.sample_places(weight.size)
        rows, columns = np.divmod(places, weight.shape[1])
        steps = (self._steps[0][rows] * self._steps[1][columns]).astype(np.float64)
        typical = float(np.mean((residual.flat[places] * steps) ** 2))
        sample = weight.flat[places].astype(np.float64)
        distance = max(np.median(abs(each.flat[places] - sample)) for each in (reference, previous))
        if distance**2 <= MAX_GROWTH * size and max(energy, self.change, size) < math.inf:
            self.spectrum = low_rank.analyse(residual, energy)
            self._allowed = allowed * weight.size
            self._max_step = _step_for(AIM**2 * allowed, steps, typical * self.spectrum.noise_share)

    def _code(self, weight: np.ndarray, reference: np.ndarray, step: float) -> tuple[Code, float]:
        """Its code, and the squared error of that in units of the relative steps."""
        assert self.spectrum
        step = float(ml_dtypes.bfloat16(np.clip(step, self._least_step, LARGEST)))
        residual = self._residual(self._structure.inner(weight), self._structure.inner(reference), step)
        factors = low_rank.find_factors(self.spectrum, residual, step)
        if factors.exponents.size:
            residual -= factors.product()
        classes, values, grid, error = quantizer.quantize(residual, self._levels)
        code = Code(
            self.levels, self._structure, self._floors, np.float32(step), factors, classes, values, grid
        )
        return code, error * step**2

    def _residual(self, weight: np.ndarray, reference: np.ndarray, step: float) -> np.ndarray:
        """In units of the steps. It is zero where the structure gives the entry."""
        residual = np.subtract(weight, reference, order="C")
        residual *= (1 / (np.float32(step) * self._steps[0]))[:, None]
        residual *= 1 / self._steps[1]
        if self._structure.flips is not None:
            np.putmask(residual, weight == 0, 0)
        residual.flat[self._structure.outliers] = 0
        return residual

    def _apply(self, code: Code, reference: np.ndarray) -> np.ndarray:
        values = reference.astype(np.float32, order="C").reshape(-1)
        code.apply(values, restoring=True)
        return host.round_to(values, self.parameter.weight.dtype)

    def _load(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.parameter.reference
        weight, reference = self.parameter.weight.read(self.box), self.parameter.reference(self.box)
        return self._matrix(weight), self._matrix(reference)

    def _matrix(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32, copy=False).reshape(self.shape)


def is_codable(values: np.ndarray, least: float = -LARGEST) -> bool:
    return bool(values.min() >= least and values.max() < LARGEST)


def squares(values: np.ndarray) -> float:
    return float(np.einsum("ij,ij->i", values, values).sum(dtype=np.float64))


def _differences(reconstruction: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Marks the entries that a restore of the reconstruction would not give bit for bit."""
    bits = f"u{true.itemsize}"
    return host.round_to(reconstruction, true.dtype).view(bits) != true.view(bits)


def _outlier_limit(values: np.ndarray) -> float:
    sample = np.sort(abs(values.flat[quantizer.sample_places(values.size)]))
    live = sample[np.searchsorted(sample, 0, "right") :]
    return OUTLIER * float(live[(live.size - 1) * 99 // 100]) if live.size else math.inf


def _peak(values: np.ndarray) -> float:
    return float(max(values.max(), -values.min()))


def _remove_outliers(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Sets a matrix's outliers to zero. Returns their places, and the largest magnitude that is left."""
    limit, peak = _outlier_limit(values), _peak(values)
    if not limit < peak < math.inf:
        return np.zeros(0, np.intp), peak
    places = np.flatnonzero(abs(values) > limit)
    values.flat[places] = 0
    return places, _peak(values)


def _energies(weight: np.ndarray) -> tuple[float, float]:
    """The sum of the squares of the weights that are no outliers, and the same about their mean."""
    values = weight.copy()
    outliers, _ = _remove_outliers(values)
    size, count = squares(values), values.size - outliers.size
    values -= values.sum() / count
    values.flat[outliers] = 0
    return size, squares(values)


def _step_for(error: float, steps: np.ndarray, ceiling: float) -> float:
    """Predicts the step that gives a mean squared error, from a sample of the relative steps.

    An entry errs by the grid's noise, but by no more than the mean square of what is left to the grid.
    """
    noises = np.sort(NOISE * steps**2)
    if not error < ceiling:
        return math.inf
    error /= 1 + error / ceiling  # since the boost adds to it
    # At the squared step ceiling / noises[n], the entries from n on have reached the ceiling.
    below = np.cumsum(noises) - noises
    errors = ceiling * (below / noises + np.arange(noises.size, 0, -1)) / noises.size
    return math.sqrt(np.interp(error, np.append(0, errors[::-1]), np.append(0, ceiling / noises[::-1])))
