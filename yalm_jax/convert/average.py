"""Averages the steps of a run or a history into a model folder."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np

from yalm_jax import storage
from yalm_jax.convert.history.model import open_model
from yalm_jax.errors import require
from yalm_jax.excp.arrays import boxes
from yalm_jax.model.specs import named_specs
from yalm_jax.run import model_folder
from yalm_jax.storage.paths import parse_address
from yalm_jax.storage.staging import building

DECAYS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: 0.5 + 0.5 * np.cos(np.pi * progress),
    "sqrt": lambda progress: 1 - np.sqrt(progress),
}
"""The share of the rate that is left."""


def shares_of(steps: Sequence[int], decay: str | None) -> np.ndarray:
    """Each step's share of the average: equal ones, or those that stand for a decay of the rate to zero.

    A step is the first plus all updates since. So the average scales each interval's updates by the shares of
    the steps after it, as a lower rate would (Tian et al., arXiv 2507.17634).
    """
    if decay is None:
        return np.full(len(steps), 1 / len(steps))
    progress = (np.array(steps) - steps[0]) / (steps[-1] - steps[0])
    return -np.diff([1, *DECAYS[decay]((progress[:-1] + progress[1:]) / 2), 0])


def average_steps(run: str, wanted: str, out: str, decay: str | None = None) -> list[int]:
    """Writes the average of these steps, and returns them. Each tensor takes one pass over the chain."""
    require(decay in (None, *DECAYS), f"--decay must be one of {', '.join(DECAYS)}, not {decay!r}.")
    source = open_model(run, wanted)
    steps = source.select(wanted)
    require(len(steps) > 1, f"An average takes two steps or more, and --steps names only {steps[0]}.")
    model_folder.describe(source.config, source.seq_len)  # it may refuse, so before the slow part
    with building(storage.absolute(parse_address(out)), model_folder.DESCRIPTION) as folder:
        for name, spec in named_specs(source.config).items():
            total = np.zeros(spec.shape, np.float32)
            for step, share, weights in zip_longest(steps, shares_of(steps, decay), source.walk(steps, name)):
                require(
                    weights and weights.step == step,
                    f"{run} has dropped or rolled back step {step} meanwhile, so there is no average. "
                    "Repeat the command, with steps that `yalm ckpt ls` still lists.",
                )
                values = weights.read(name, boxes.whole(spec.shape))
                require(
                    np.isfinite(values).all(), f"Step {weights.step} is not finite in {name}. Leave it out."
                )
                total += np.float32(share) * values
            model_folder.write_weights(str(folder), name, spec, None, total, "float32")
        source.write_description(str(folder))
    return steps
