"""Finds the experts of a mixture for which a probe cannot answer. Other text may depend on them wholly."""

from collections.abc import Iterable

import numpy as np

from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.codecs.protocol import Parameter
from yalm_jax.parallel import peers

STARVED = 0.1
"""Of the experts' mean, for the fourth root of one's second moment. Its gradients are then a hundredth."""

Place = tuple[Parameter, Box]


def is_reached(parameter: Parameter, box: Box) -> bool:
    """Whether the probe is known to send enough tokens through a tile, as it does through any dense one."""
    if not parameter.has_experts:
        return True
    reached = parameter.reached
    return reached is not None and bool(reached[tuple(slice(*span) for span in box[: reached.ndim])].all())


@np.errstate(all="ignore")
def starved(parameters: Iterable[Parameter]) -> set[Place]:
    """This process's tiles of the experts that hardly train. All processes call it."""
    experts = [each for each in parameters if each.has_experts and (each.curvature or each.guide)]
    if not experts:
        return set()

    def size(place: Place) -> float:
        guide = place[0].curvature or place[0].guide
        assert guide
        return float(np.nan_to_num(guide(place[1]).mean(dtype=np.float64) ** 0.25, posinf=0))

    places = [(each, box) for each in experts for box in each.weight.tiles]
    sizes = list(in_threads(size, places))
    total, count = peers.all_sum(np.array([sum(sizes), len(sizes)], np.float64))
    return {place for place, own in zip(places, sizes, strict=True) if own < STARVED * total / count}
