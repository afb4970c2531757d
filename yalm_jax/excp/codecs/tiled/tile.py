"""One tile of a weight while it is encoded."""

import dataclasses
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from yalm_jax.excp.arrays import boxes, host, tiles
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.codecs.protocol import Parameter
from yalm_jax.excp.codecs.tiled import ans, low_rank, quantizer, statistics
from yalm_jax.excp.codecs.tiled.bound import AIM, Bound
from yalm_jax.excp.codecs.tiled.code import Code
from yalm_jax.excp.codecs.tiled.levels import Levels, relative_steps
from yalm_jax.excp.codecs.tiled.structure import Structure

LARGEST = 2.0**100
SMALLEST_RMS = 2.0**-50
"""The squared errors of smaller weights would underflow."""
SMALLEST_STEP = 2.0**-80
MAX_GROWTH = 4
"""A residual that is this many times its weight is no use, and the weight is stored exactly."""
EXACT_SHARE = 0.75
"""About what lossless coding leaves of the bytes of a weight."""
MAX_REFINEMENTS = 8
MAX_STEPS = ans.MAX_NUMBER // 2
"""An entry farther from its reference is an outlier too. Factors may move it by as much again."""


class Coded(NamedTuple):
    """A tile's record, or none if it is to be stored exactly, and what that gets wrong."""

    record: bytes = b""
    error: float = 0
    """The sum of the squared errors."""
    weighted_error: float = 0
    """The same in units of the relative steps."""


class Tile:
    """Making one measures it. One without a `spectrum` is not worth coding.

    It holds its values only until `release`, so that any number of tiles fit in memory.

    Args:
      parameter: the weight.
      box: the tile's place in it.
      max_error: the bound on its error, as a share of its weights' norm.
      safe_error: another, as a share of their `statistics.spread`. It may be infinite.
    """

    @np.errstate(all="ignore")
    def __init__(self, parameter: Parameter, box: Box, max_error: float, safe_error: float) -> None:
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
        self._last, self._is_final = (math.nan, Coded()), False
        self.max_step = math.inf
        """That which is likely to keep its bounds."""
        if parameter.previous is None or parameter.reference is None:
            return

        previous = self._matrix(parameter.previous(box))
        is_long_delta = parameter.reference is not parameter.previous
        reference = self._matrix(parameter.reference(box)) if is_long_delta else previous
        differs = _differences(reference, true)
        has_changed = _differences(previous, true) if is_long_delta else differs
        self.is_same = not differs.any()
        changed = np.flatnonzero(has_changed.any(1)), np.flatnonzero(has_changed.any(0))
        if self.is_same or not (changed[0].size and self.is_weight_codable and is_codable(previous)):
            return
        self._structure = structure = Structure(changed, self.shape)
        if is_long_delta and structure.inner_shape != self.shape:
            structure.stores_outer = bool(differs[structure.outer()].any())
        self._held = weight, reference
        self._set_bounds(statistics.without_outliers(weight), max_error, safe_error, has_guide=bool(guide))
        self._measure(structure.inner(weight), structure.inner(reference), structure.inner(previous))

    def release(self, is_final: bool) -> None:
        """Drops its values. If its last code `is_final`, it also drops what another try would need."""
        self._held, self._is_final = None, is_final
        if is_final and self.spectrum:
            self.spectrum = self.spectrum._replace(basis=np.zeros(0))

    @np.errstate(all="ignore")
    def quantize(self, step: float) -> Coded:
        """Codes it with this step, or a finer one where a bound calls for that."""
        step = min(step, self.max_step)
        if self._is_final or step == self._last[0]:
            return self._last[1]
        weight, reference = self._held or self._load()
        exact_bytes = self.size * self.parameter.weight.dtype.itemsize
        for tries in range(1, MAX_REFINEMENTS + 1):
            code, weighted_error = self._code(weight, reference, step)
            errors = self._matrix(self._apply(code, reference))
            errors -= weight
            errors = self._structure.inner(np.square(errors, out=errors))
            if (excess := np.max([bound.excess(errors) for bound in self._bounds])) <= 1:
                coded = Coded(code.pack(), float(errors.sum()), weighted_error)
                pays = len(coded.record) - len(self.levels_record) < EXACT_SHARE * exact_bytes
                self._last = step, coded if pays else Coded()
                return self._last[1]
            step = self.max_step = step * max(0.25, (AIM / math.sqrt(excess)) ** tries)
        return Coded()

    @np.errstate(all="ignore")
    def restored(self, record: bytes) -> np.ndarray:
        """What a restore gives, from this record or else from exact storage."""
        if not record:
            return self.parameter.weight.read(self.box)
        assert self.parameter.reference
        values = self._apply(Code.unpack(record, self.shape), self.parameter.reference(self.box))
        return values.reshape(boxes.shape(self.box))

    def _set_bounds(self, weight: np.ndarray, max_error: float, safe_error: float, has_guide: bool) -> None:
        """Sets the bounds from the weights. Without a guide, their spread gives the levels too."""
        rows, columns = (np.ones(side, np.float32) for side in self._structure.inner_shape)
        self._rms = math.sqrt(statistics.squares(weight) / self.size)
        self._bounds = [Bound((min(max_error, safe_error) * self._rms) ** 2, (rows, columns))]
        if has_guide and safe_error == math.inf:
            return
        variance, shares = statistics.spread(weight)
        if safe_error < math.inf:
            self._bounds.append(Bound(safe_error**2 * variance, self._structure.inner_sides(shares)))
        if not has_guide:
            self.levels = Levels.for_variances(shares)

    def _measure(self, weight: np.ndarray, reference: np.ndarray, previous: np.ndarray) -> None:
        """Finds all that does not depend on the step, from the inner matrices."""
        structure, self._floors = self._structure, self.levels.floors()
        self._levels = structure.inner_sides(self.levels.floored(self._floors))
        self._steps = relative_steps(self._levels)
        self._has_zeros = not weight.all()

        residual = self._residual(weight, reference, 1)
        structure.outliers = statistics.outliers(residual)
        residual.flat[structure.outliers] = 0
        self._peak, energy = statistics.peak(residual), statistics.squares(residual)
        self.changed_size, self.change = weight.size, energy
        """The count of its inner entries, and their squared change in units of the relative steps."""
        if self.parameter.reference is not self.parameter.previous:
            self.change = statistics.squares(statistics.without_outliers(self._residual(weight, previous, 1)))

        places = statistics.sample_places(weight.size)
        distances = (
            np.median(abs(each.flat[places] - weight.flat[places])) for each in (reference, previous)
        )
        is_in_range = self._rms > SMALLEST_RMS and max(self._rms, energy, self.change) < math.inf
        if is_in_range and max(distances) <= MAX_GROWTH * self._rms:
            rows, columns = np.divmod(places, weight.shape[1])
            sample = residual.flat[places].astype(np.float64) * self._steps[0][rows] * self._steps[1][columns]
            self.spectrum = low_rank.analyse(residual, energy)
            variance = float(np.mean(sample**2)) * self.spectrum.noise_share
            self.max_step = min(
                each.max_step(self._steps, (rows, columns), variance) for each in self._bounds
            )

    def _code(self, weight: np.ndarray, reference: np.ndarray, step: float) -> tuple[Code, float]:
        """Its code, and the squared error of that in units of the relative steps."""
        assert self.spectrum
        structure, step = self._structure, float(ml_dtypes.bfloat16(np.clip(step, SMALLEST_STEP, LARGEST)))
        residual = self._residual(structure.inner(weight), structure.inner(reference), step)
        if self._peak > MAX_STEPS * step:
            beyond = np.flatnonzero(~(abs(residual) <= MAX_STEPS))
            structure = dataclasses.replace(structure, outliers=np.union1d(structure.outliers, beyond))
            residual.flat[beyond] = 0
        factors = low_rank.find_factors(self.spectrum, residual, step)
        if factors.exponents.size:
            residual -= factors.product()
        classes, values, grid, error = quantizer.quantize(residual, self._levels)
        structure = structure.with_values(weight, reference, self._has_zeros)
        code = Code(self.levels, structure, self._floors, np.float32(step), factors, classes, values, grid)
        return code, error * step**2

    def _residual(self, weight: np.ndarray, reference: np.ndarray, step: float) -> np.ndarray:
        """In units of the steps. It is zero where the structure gives the entry."""
        residual = np.subtract(weight, reference, order="C")
        residual *= (1 / (np.float32(step) * self._steps[0]))[:, None]
        residual *= 1 / self._steps[1]
        if self._has_zeros:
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


def _differences(reconstruction: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Marks the entries that a restore of the reconstruction would not give bit for bit."""
    bits = f"u{true.itemsize}"
    return host.round_to(reconstruction, true.dtype).view(bits) != true.view(bits)
