"""Averages the steps of a run or a history into a model folder."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest

import numpy as np

from yalm_jax import storage
from yalm_jax.convert.history.model import open_model
from yalm_jax.errors import require
from yalm_jax.excp.arrays import boxes
from yalm_jax.model.specs import named_specs
from yalm_jax.run import model_folder
from yalm_jax.run.weights import Weights
from yalm_jax.storage.paths import parse_address
from yalm_jax.storage.staging import building

DECAYS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: 0.5 + 0.5 * np.cos(np.pi * progress),
    "sqrt": lambda progress: 1 - np.sqrt(progress),
}
"""The share of the rate that is left."""
BYTES_AN_ENTRY = 32
"""Of a tensor that is averaged whole: five copies in fp32, and room to spare."""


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
    """Writes the average of these steps, and returns them.

    Each tensor takes one pass over the chain. One that is too large for that, as a stack of experts may be,
    is taken a layer at a time, and each step is then decoded from its keyframe.
    """
    require(decay in (None, *DECAYS), f"--decay must be one of {', '.join(DECAYS)}, not {decay!r}.")
    source = open_model(run, wanted)
    steps = source.select(wanted)
    require(len(steps) > 1, f"An average takes two steps or more, and --steps names only {steps[0]}.")
    model_folder.describe(source.config, source.seq_len)  # it may refuse, so before the slow part

    def average(name: str, box: boxes.Box, each: Iterable[Weights]) -> np.ndarray:
        total = np.zeros(boxes.shape(box), np.float32)
        for step, share, weights in zip_longest(steps, shares_of(steps, decay), each):
            require(
                weights and weights.step == step,
                f"{run} has dropped or rolled back step {step} meanwhile, so there is no average. "
                "Repeat the command, with steps that `yalm ckpt ls` still lists.",
            )
            values = weights.read(name, box)
            require(np.isfinite(values).all(), f"Step {weights.step} is not finite in {name}. Leave it out.")
            total += np.float32(share) * values
        return total

    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with building(storage.absolute(parse_address(out)), model_folder.DESCRIPTION) as folder:
        for name, spec in named_specs(source.config).items():
            whole = boxes.whole(spec.shape)
            if not spec.stacked or BYTES_AN_ENTRY * math.prod(spec.shape) <= memory:
                total = average(name, whole, source.walk(steps, name))
                model_folder.write_weights(str(folder), name, spec, None, total, "float32")
                continue
            for layer in range(spec.shape[0]):
                (total,) = average(name, ((layer, layer + 1), *whole[1:]), map(source.weights, steps))
                model_folder.write_weights(str(folder), name, spec, layer, total, "float32")
        source.write_description(str(folder))
    return steps
