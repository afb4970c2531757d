"""Fills the momentum again after a lossy restore, which gives it as zeros.

The momentum holds what the last batches have yet to change in the weights. Without it a run loses that, so
those batches are run once more. Only the momentum is kept from them.
"""

from collections.abc import Callable

import jax

from yalm_jax.config.curriculum import Shape
from yalm_jax.excp.arrays import host, trees
from yalm_jax.excp.arrays.snapshot import take_snapshot
from yalm_jax.run.rollback_log import RollbackLog
from yalm_jax.train.state import RunState

STEPS = 16
RATE = 0.25
"""Over the run's own. At 0 the gradient along sharp directions would add up, where in training it cancels."""


def last_batches(
    rollback_log: RollbackLog, position: int, shape: Shape, window: int, earliest: int = 0
) -> list[tuple[int, Shape]]:
    """Batches of the text just before a position, without any that a rollback has skipped."""
    start = max(earliest, position - STEPS * shape.tokens)
    placed = rollback_log.place(start - start % window, [shape] * STEPS, window)
    return [(at, shape) for at, _ in placed if at + shape.tokens <= position]


def refill(state: RunState, run_batches: Callable[[], None]) -> None:
    """Calls `run_batches`, which trains the state, and then takes back all but its dropped arrays."""
    # On the host, since the devices may have no room for a second state.
    before = take_snapshot(state.arrays, unneeded=lambda _: state.dropped).arrays()
    run_batches()

    def take_back(keys: tuple[object, ...], trained: jax.Array) -> jax.Array:
        if (path := trees.path_of(keys)) in state.dropped:
            return trained
        trained.delete()
        return host.to_devices(before, {path: before[path].shards(before[path].read)})[path]

    state.arrays, state.dropped = jax.tree.map_with_path(take_back, state.arrays), frozenset()
