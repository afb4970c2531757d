"""Fits the loss against compute, and says how far a forecast from that fit can be trusted.

Three or four rungs fit a curve of three parameters almost exactly, whatever their noise, so the residuals
alone would give an interval that is far too narrow. Here every exponent and every level of noise is weighed
by how likely it is and how well it explains the rungs, and the interval is that of all their forecasts.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

COVERAGE = 0.9
EXPONENTS = np.geomspace(0.02, 1, 120)
USUAL_EXPONENT, EXPONENT_SPREAD = 0.15, 0.2
"""Hoffmann et al. (arXiv 2203.15556) found about 0.15. A spread is the scale of a logarithm's deviations."""
DEGREES_OF_FREEDOM = 4
"""Of the priors, which are Student's distributions. Their heavy tails let clear evidence overrule them."""
NOISES = np.geomspace(3e-4, 0.1, 40)
USUAL_NOISE, NOISE_SPREAD = 0.003, 1.0
"""The deviation of a run's loss from the curve, as a share of that loss."""
DRIFT = 0.01
"""The share by which the true curve leaves any power law, for each tenfold of compute past the rungs."""
SAMPLES = 100_000


@dataclasses.dataclass(frozen=True)
class Curve:
    """loss = floor + scale * flops ** -exponent."""

    floor: float
    scale: float
    exponent: float

    def __call__(self, flops: float) -> float:
        return self.floor + self.scale * flops**-self.exponent


class _Line(NamedTuple):
    """The least-squares fit for one exponent. It is a line in `_basis`."""

    coefficients: np.ndarray
    covariance: np.ndarray
    """Of the coefficients, for a noise of 1."""
    squares: float
    """The sum of the relative residuals' squares."""


class ScalingLaw:
    """The fit of some runs' final losses. Several may have the same compute, as seeds of one rung do."""

    def __init__(self, flops: Sequence[float], losses: Sequence[float]) -> None:
        self._flops, self._losses = np.array(flops, float), np.array(losses, float)
        self._centre = float(np.exp(np.log(self._flops).mean()))
        self._lines = [self._line(exponent) for exponent in EXPONENTS]

        squares = np.array([line.squares for line in self._lines])[:, None]
        volumes = np.array([np.linalg.slogdet(line.covariance)[1] / 2 for line in self._lines])[:, None]
        likelihood = volumes - (len(losses) - 2) * np.log(NOISES) - squares / NOISES**2 / 2
        prior = _log_prior(EXPONENTS, USUAL_EXPONENT, EXPONENT_SPREAD)[:, None]
        posterior = likelihood + prior + _log_prior(NOISES, USUAL_NOISE, NOISE_SPREAD)
        # No loss is below zero. The largest exponent has the highest floor, and stays if all are too low.
        is_possible = [self._curve(exponent).floor >= 0 for exponent in EXPONENTS[:-1]]
        posterior[~np.array([*is_possible, True])] = -np.inf
        weights = np.exp(posterior - posterior.max())
        self._weights = weights / weights.sum()
        self.curve = self._curve(float(np.exp(self._weights.sum(1) @ np.log(EXPONENTS))))

    def worst_error(self) -> float:
        """The largest share by which the mean loss at some compute lies off the curve."""
        means = {flops: self._losses[self._flops == flops].mean() for flops in self._flops}
        return float(max(abs(loss / self.curve(flops) - 1) for flops, loss in means.items()))

    def interval(self, flops: float) -> tuple[float, float]:
        """The range in which one run of this compute ends, with the probability `COVERAGE`."""
        bases = [self._basis(np.array([flops]), exponent)[0] for exponent in EXPONENTS]
        pairs = list(zip(bases, self._lines, strict=True))
        means = np.array([basis @ line.coefficients for basis, line in pairs])
        variances = np.array([basis @ line.covariance @ basis for basis, line in pairs])
        drift = DRIFT * max(0.0, math.log10(flops / self._flops.max()))

        rng = np.random.default_rng(0)
        drawn = rng.choice(self._weights.size, SAMPLES, p=self._weights.ravel())
        exponent, noise = np.unravel_index(drawn, self._weights.shape)
        mean, noise_variance = means[exponent], NOISES[noise] ** 2
        deviation = np.sqrt(noise_variance * variances[exponent] + (noise_variance + drift**2) * mean**2)
        low, high = np.quantile(rng.normal(mean, deviation), [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2])
        return max(0.0, float(low)), float(high)

    def _basis(self, flops: np.ndarray, exponent: float) -> np.ndarray:
        """Its coefficients are the loss and its fall at the rungs' centre, whatever the exponent."""
        return np.column_stack([np.ones(len(flops)), ((flops / self._centre) ** -exponent - 1) / exponent])

    def _line(self, exponent: float) -> _Line:
        relative = self._basis(self._flops, exponent) / self._losses[:, None]
        covariance = np.linalg.inv(relative.T @ relative)
        coefficients = covariance @ relative.sum(0)
        return _Line(coefficients, covariance, float(np.square(relative @ coefficients - 1).sum()))

    def _curve(self, exponent: float) -> Curve:
        loss, fall = map(float, self._line(exponent).coefficients)
        return Curve(loss - fall / exponent, fall / exponent * self._centre**exponent, exponent)


def _log_prior(values: np.ndarray, median: float, spread: float) -> np.ndarray:
    """The logarithm of the weight of each value on a geometric grid, but for a constant."""
    deviations = np.log(values / median) / spread
    return -(DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(deviations**2 / DEGREES_OF_FREEDOM)
