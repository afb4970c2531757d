"""The search for the best learning rate, on a grid whose step i is 2**i times the first rate."""

import math
from collections.abc import Mapping

FIRST_STEPS = 0, -1, 1, -2, 2
MAX_STEP = 8

Losses = Mapping[int, float]
"""The final loss at each step of the grid that has been tried. It is infinite if the run diverged."""


def next_steps(losses: Losses) -> list[int]:
    """The steps to try next. There are none once the best lies between two others, or the grid has ended."""
    if not losses:
        return list(FIRST_STEPS)
    best = _best(losses)
    return [step for step in (best - 1, best + 1) if step not in losses and abs(step) <= MAX_STEP]


def best_factor(losses: Losses) -> float | None:
    """The best rate over the first, at the lowest point of a parabola. None if the sweep found none."""
    best = _best(losses)
    if math.isinf(losses[best]) or not {best - 1, best + 1} <= losses.keys():
        return None
    below, above = losses[best - 1] - losses[best], losses[best + 1] - losses[best]
    if math.isinf(above):  # that is where the parabola's lowest point goes, and it keeps off the edge
        return 2 ** (best - 0.5)
    if math.isinf(below):
        return 2.0**best
    return 2 ** (best + (below - above) / (below + above) / 2)


def _best(losses: Losses) -> int:
    """Of equal losses, as those of diverged runs are, the lowest rate's."""
    return min(sorted(losses), key=losses.__getitem__)
