"""Finds the coarseness of a save: the one number that scales every tile's step.

All processes decide from the same summed figures, so they stay in step.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

COARSENESS_RANGE = (2.0**-12, 8.0)
BUDGET_BAND = (0.96, 1.02)
BOUND_BAND = (0.8, 1.0)
"""A trial that uses this much of its bound wastes too few bits to be worth another."""
MAX_TRIES = 8
GOOD_ENOUGH = {3: 0.5, 5: 0}
"""From so many tries on, the share of its bound that a trial must use."""
NOISY_PROBE = 3
"""Weights that are this many times nearer than a step must be are near enough, whatever the probe says.

A probe in bf16 has noise of its own, which no number of bits takes away.
"""


@dataclasses.dataclass(frozen=True)
class Goal:
    """What a save aims at, by what its probe can measure."""

    bits: float
    """For each weight that has changed: the budget, or without a divergence about the least to spend."""
    safe_error: float
    """Without a divergence: the bound on each tile's relative error, which a well-trained model bears."""
    max_loss_rise: float
    max_divergence: float
    nearness: float
    """How many times the previous checkpoint's divergence must be this one's. 0 keeps to the budget."""
    max_coarseness: float = COARSENESS_RANGE[1]
    """With a divergence. A resume from coarser weights pays for their noise, whatever the KL."""
    max_grid_step: float = math.inf
    """Always: a tile's step over the RMS of the change that low-rank factors leave to the grid."""
    max_error: float = 0.25
    """Always: the bound on each tile's relative error, since a probe does not see everything."""

    @property
    def is_budget(self) -> bool:
        return not self.nearness

    def without_resumes(self) -> "Goal":
        """The goal for weights that have no optimizer's state beside them."""
        return dataclasses.replace(self, max_coarseness=COARSENESS_RANGE[1], max_grid_step=math.inf)

    def follows_divergence(self, measured: Mapping[str, float]) -> bool:
        return self.nearness > 0 and 0 < measured.get("previous_divergence", 0) < math.inf

    def excess(self, trial: "Trial", measured: Mapping[str, float]) -> float:
        """The share of its tightest bound that a trial uses. It grows as the squared error does."""
        if not all(map(math.isfinite, measured.values())):
            return math.inf
        shares = [measured.get("divergence", 0) / self.max_divergence]
        if measured.get("loss"):
            rise = (measured["restored_loss"] - measured["loss"]) / abs(measured["loss"])
            shares.append(rise / self.max_loss_rise)
        if self.follows_divergence(measured):
            by_probe = measured["divergence"] / measured["previous_divergence"]
            shares.append(self.nearness * min(by_probe, NOISY_PROBE * trial.share_of_change))
        return max(shares)


class Trial(NamedTuple):
    """All tiles at one coarseness."""

    coarseness: float
    bits: float
    """For each weight that has changed."""
    share_of_change: float
    """The weighted squared error, over the squared change since the previous checkpoint."""
    records: Any


def first_guess(bits: float) -> float:
    return 1.9 * 2**-bits


def fit_budget(attempt: Callable[[float], Trial], start: float, bits: float) -> Trial:
    """Finds the coarseness that spends a budget, by the secant method."""
    trial, slope = attempt(_in_range(start)), 1.0
    for _ in range(MAX_TRIES - 1):
        if BUDGET_BAND[0] * bits <= trial.bits <= BUDGET_BAND[1] * bits:
            break
        octaves = np.clip((trial.bits - bits * sum(BUDGET_BAND) / 2) / slope, -20, 20)
        before, trial = trial, attempt(_in_range(trial.coarseness * 2**octaves))
        if trial.coarseness < before.coarseness and trial.bits < before.bits:
            return before  # the grid cannot be so fine, and tiles would be stored exactly
        if before.bits == trial.bits or before.coarseness == trial.coarseness:
            break
        slope = np.clip((before.bits - trial.bits) / math.log2(trial.coarseness / before.coarseness), 0.1, 2)
    return trial


def fit_bounds(
    attempt: Callable[[float], Trial], judge: Callable[[Trial], dict[str, float]], trial: Trial, goal: Goal
) -> tuple[Trial, dict[str, float]] | None:
    """Refines a trial until it keeps its bounds, and gives its measures too. None if no trial does.

    Where the divergence is known, it also coarsens a trial that keeps them with room to spare.
    """
    best, before, power, too_coarse = None, None, 2.0, math.inf
    used, wanted = 0.0, BOUND_BAND[0]
    for tries in range(1, MAX_TRIES + 1):
        measured = judge(trial)
        excess, wanted = goal.excess(trial, measured), GOOD_ENOUGH.get(tries, wanted)
        if excess <= 1:
            best, used = (trial, measured), excess
        else:
            too_coarse = trial.coarseness
        if tries == MAX_TRIES or (best and (used >= wanted or not goal.follows_divergence(measured))):
            break
        excess = float(np.clip(excess, 1e-6, 1e6))
        if before:
            power = np.clip(math.log(excess / before[1]) / math.log(trial.coarseness / before[0]), 1, 3)
        before = trial.coarseness, excess
        coarseness = _in_range(
            trial.coarseness * np.clip((np.mean(BOUND_BAND) / excess) ** (1 / power), 0.125, 3)
        )
        coarseness = min(coarseness, goal.max_coarseness)
        too_fine = best[0].coarseness if best else 0
        if not too_fine < coarseness < too_coarse:
            if not too_fine or too_coarse == math.inf:  # the end of the range
                break
            coarseness = math.sqrt(too_fine * too_coarse)
        trial = attempt(coarseness)
    return best


def _in_range(coarseness: float) -> float:
    return float(np.clip(coarseness, *COARSENESS_RANGE))
