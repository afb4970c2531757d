"""The bounds on a tile's error, and the step that is likely to keep them."""

import math
from typing import NamedTuple

import numpy as np

from yalm_jax.excp.codecs.tiled.levels import Sides
from yalm_jax.excp.codecs.tiled.trellis import NOISE

AIM = 0.96
"""The share of its bound at which an error is aimed, so that one try is enough."""


class Bound(NamedTuple):
    """The most that the errors' squares may average, each over its row's and its column's scale."""

    mean_square: float
    scales: Sides

    def excess(self, squared_errors: np.ndarray) -> float:
        """The share of the bound that these errors use."""
        total = (squared_errors @ (1 / self.scales[1])).astype(np.float64) @ (1 / self.scales[0])
        return float(total and total / squared_errors.size / self.mean_square)

    def max_step(self, steps: Sides, sample: Sides, variance: float) -> float:
        """Predicts the step that just keeps it, from the relative steps in a sample of rows and columns.

        An entry errs by the grid's noise, but by no more than the `variance` that is left to the grid.
        """
        scales = self.scales[0][sample[0]] * self.scales[1][sample[1]]
        noises = NOISE * (steps[0][sample[0]] * steps[1][sample[1]]).astype(np.float64) ** 2
        error, ceiling = AIM**2 * self.mean_square, variance * np.mean(1 / scales)
        if not error < ceiling:
            return math.inf
        error /= 1 + error / ceiling  # since the boost adds to it

        # At the squared step variance / noises[n], the entries from n on have reached the variance.
        order = np.argsort(noises)
        noises, weights = noises[order], 1 / scales[order].astype(np.float64) / noises.size
        below, above = np.cumsum(weights * noises) - weights * noises, np.cumsum(weights[::-1])
        errors = variance * ((below / noises)[::-1] + above)
        return math.sqrt(np.interp(error, np.append(0, errors), np.append(0, variance / noises[::-1])))
