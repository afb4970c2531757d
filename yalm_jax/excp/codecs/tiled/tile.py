"""One tile of a weight while it is encoded."""

import math

import numpy as np

from yalm_jax.excp.arrays import boxes, host, tiles
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.codecs.protocol import Parameter
from yalm_jax.excp.codecs.tiled import quantizer
from yalm_jax.excp.codecs.tiled.golomb import BitWriter
from yalm_jax.excp.codecs.tiled.tile_code import Code

LARGEST = 2.0**100
MAX_GROWTH = 16
"""A residual with this many times the energy of its weight is no use, and the weight is stored exactly."""
MAX_REFINEMENTS = 8
STEP_TOLERANCE = 1.5
"""How much coarser than asked the grid may have to be, before the tile is stored exactly instead."""


class Tile:
    """Making one decodes its reference and measures it. One without a `spectrum` is not worth coding."""

    @np.errstate(all="ignore")
    def __init__(self, parameter: Parameter, box: Box) -> None:
        self.parameter, self.box, self.size = parameter, box, boxes.size(box)
        self.shape = tiles.matrix_shape(box, tiles.min_side(parameter.weight.shape))
        true = parameter.weight.read(box)
        weight = self._matrix(true)
        second = self._matrix(parameter.guide(box)) if parameter.guide else None
        self.is_weight_codable = is_codable(weight)
        self.is_moment_codable = second is None or is_codable(second, least=0)

        grid = quantizer.lay_out(self.shape, second if self.is_moment_codable else None)
        grid.levels.write(writer := BitWriter())
        self.levels_record = writer.finish()
        self.sensitivity = float(grid.levels.scale) ** 0.25
        """What turns the grid's relative steps into weighted units. It is 0 if unknown."""
        self.spectrum: quantizer.Spectrum | None = None
        self.is_same = False
        """Whether a decoder has it already, bit for bit."""
        if parameter.previous is None or parameter.reference is None:
            return

        previous = parameter.previous(box)
        reference = previous if parameter.reference is parameter.previous else parameter.reference(box)
        self.is_same = host.have_same_bits(host.round_to(reference, true.dtype), true)
        is_unchanged = reference is not previous and host.have_same_bits(
            host.round_to(previous, true.dtype), true
        )
        if self.is_same or is_unchanged or not (self.is_weight_codable and is_codable(previous)):
            return
        self._reference = host.off_heap(self._matrix(reference))
        spectrum = quantizer.analyse(grid, weight, self._reference)
        self.weight_energy = quantizer.energy(grid, weight)
        self.change = (
            spectrum.energy
            if reference is previous
            else quantizer.energy(grid, weight - self._matrix(previous))
        )
        if max(spectrum.energy, self.change) <= MAX_GROWTH * self.weight_energy < math.inf:
            self.spectrum = spectrum

    @np.errstate(all="ignore")
    def quantize(self, step: float) -> tuple[bytes, float]:
        """Its record and its squared error. The record is empty if the grid cannot be that fine."""
        assert self.spectrum
        if self.spectrum.peak and STEP_TOLERANCE * step < self.spectrum.least_step:
            return b"", 0
        residual = self._matrix(self.parameter.weight.read(self.box)) - self._reference
        code, error = quantizer.quantize(self.spectrum, residual, step)
        return code.pack(), error

    @np.errstate(all="ignore")
    def refine(self, record: bytes, step: float, max_error: float) -> tuple[bytes, float]:
        """A record whose restore errs by no more than this share of the weights, and the share."""
        true = self._matrix(self.parameter.weight.read(self.box))
        allowed = np.float64(quantizer.energy(quantizer.lay_out(self.shape, None), true))
        for _ in range(MAX_REFINEMENTS):
            if not record:
                break
            error = math.sqrt(quantizer.squares(self._matrix(self.restored(record)) - true) / allowed)
            if error <= max_error:
                return record, error
            step *= max(0.95 * max_error / error, 0.25)
            record, _ = self.quantize(step)
        return b"", 0

    def restored(self, record: bytes | None) -> np.ndarray:
        """What a restore gives, from this record or else from exact storage."""
        if record is None:
            return self.parameter.weight.read(self.box)
        values = self._reference.flatten()
        Code.unpack(record, self.shape).apply(values, restoring=True)
        return host.round_to(values, self.parameter.weight.dtype).reshape(boxes.shape(self.box))

    def _matrix(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32, copy=False).reshape(self.shape)


def is_codable(values: np.ndarray, least: float = -LARGEST) -> bool:
    return bool(values.min() >= least and values.max() < LARGEST)
