"""Drops the steps that `checkpoint.keep_last` and `keep_every` do not ask for, while the run goes on."""

from collections.abc import Callable, Iterator

from yalm_jax.config.schema import CheckpointConfig
from yalm_jax.excp.format import Step, remove_step
from yalm_jax.excp.history import needs_of
from yalm_jax.run.checkpoints import CHAIN, EXACT
from yalm_jax.run.clock_steps import seems_clock_step


class Retention:
    """Holds for one stretch of training, in which a step's number always means the same step."""

    def __init__(self, config: CheckpointConfig, is_milestone: Callable[[int], bool]) -> None:
        self._config, self._is_milestone = config, is_milestone
        self._needs: dict[tuple[int, bool], set[int]] = {}

    def drop(self, steps: dict[int, Step], fallback: int) -> Iterator[int]:
        """Removes steps, and yields each number before it does. Call it while no step is being compressed.

        `fallback` is the step that a rollback would take now, so it and all later ones stay. Everything is
        read before anything is removed, and after a failure every step that is left still restores.
        """
        steps = {number: step for number, step in steps.items() if not seems_clock_step(step)}
        staying = self._wanted(steps, fallback)
        if not steps.keys() - staying:
            return
        for number, step in reversed(steps.items()):
            if number in staying:
                if (key := (number, step.has(CHAIN))) not in self._needs:
                    self._needs[key] = needs_of(step)
                staying |= self._needs[key]
        for number in sorted(steps.keys() - staying, reverse=True):  # so that none outlives its parent
            yield number
            remove_step(steps[number])

    def _wanted(self, steps: dict[int, Step], fallback: int) -> set[int]:
        every, newest = self._config.keep_every, list(steps)[-(self._config.keep_last or 1) :]
        next_parent = [number for number, step in steps.items() if step.has(CHAIN)][-1:]
        return {*newest, *next_parent} | {
            number
            for number, step in steps.items()
            if number >= fallback
            or step.has(EXACT)
            or self._is_milestone(number)
            or (every and number % every == 0)
        }
