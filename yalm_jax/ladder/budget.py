"""The largest run of a ladder's recipe that a cluster can finish in a given time."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from yalm_jax.config.parse import with_overrides
from yalm_jax.config.schema import Config
from yalm_jax.errors import UserError, require
from yalm_jax.model.costs import flops_per_token
from yalm_jax.parallel.hardware import Target
from yalm_jax.plan.estimate import lay_out
from yalm_jax.plan.roofline import training_days
from yalm_jax.plan.search import rank_meshes

DAY = 86_400


@dataclasses.dataclass(frozen=True)
class Budget:
    target: Target
    days: float

    def __post_init__(self) -> None:
        require(not self.target.is_simulated, "--target needs a chip's speeds. Name one, as in h100:64.")
        require(0 < self.days < 1e4, f"--days must be above 0 and below 10,000, not {self.days}.")


class Choice(NamedTuple):
    """The run to forecast. All but its width is known only if a budget chose it."""

    width: int
    target: Target | None = None
    overrides: Sequence[str] = ()
    """Those that select the fastest layout."""
    days: float | None = None


def largest_run(budget: Budget, widths: Sequence[int], config_at: Callable[[int], Config]) -> Choice:
    """The widest of the rising `widths` whose run fits the cluster's memory and ends in time."""
    target = budget.target
    peak_flops = budget.days * DAY * target.size * target.chip.flops

    def is_beyond_peak(width: int) -> bool:
        try:
            return training_flops(config_at(width)) > peak_flops
        except UserError:  # such as too many steps
            return True

    # Planning takes seconds, so it starts from the widest run that the chips' peak speed would allow.
    # It goes down one by one, since a width whose heads do not divide may be slower than the next above it.
    for width in reversed(widths[: bisect.bisect_left(widths, True, key=is_beyond_peak)]):
        config = config_at(width)
        best = next(iter(rank_meshes(config, target)), None)
        if best and best["fits"]:
            days = training_days(lay_out(with_overrides(config, best["overrides"]), target), target)
            if days <= budget.days:
                return Choice(width, target, best["overrides"], days)
    raise UserError(
        f"In {budget.days:g} days, {target} can train no model that is wider than the rungs. "
        "Give more time or more chips, or narrower --widths."
    )


def training_flops(config: Config) -> int:
    """The matmul FLOPs of a whole run, forward and backward."""
    per_token = functools.partial(flops_per_token, config.model)
    stretches = config.stages().stretches(1, config.steps)
    return sum(steps * shape.tokens * per_token(shape.seq_len) for shape, steps in stretches)
