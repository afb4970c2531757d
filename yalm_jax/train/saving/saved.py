"""What a run has saved, and the dropping of what later saves replace."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator

from yalm_jax.config.schema import CheckpointConfig
from yalm_jax.excp.format.steps import Step
from yalm_jax.excp.history import CHAIN, EXACT_COPY, History, marks, needs_of, retain, saved_copies
from yalm_jax.parallel import peers
from yalm_jax.train.stability.watchdog import Watchdog

log = logging.getLogger(__name__)


@dataclasses.dataclass
class SavedStep:
    items: list[str]
    is_milestone: bool = False
    by_clock: bool = False


def survey(history: History) -> dict[int, SavedStep]:
    """The run's steps, oldest first. Process 0 lists them for all."""

    def describe() -> list[tuple[int, list[str], bool, bool]]:
        return [
            (number, saved_copies(step), marks.MILESTONE in step.files, marks.is_clock_step(step))
            for number, step in history.steps().items()
        ]

    return {n: SavedStep(items, pinned, by_clock) for n, items, pinned, by_clock in peers.on_first(describe)}


class SavedSteps:
    """Follows the commits of one stretch of training, in which a step's number always means the same step.

    Any thread may use it. Only process 0 may drop anything, and what fails to go is tried again later.
    """

    def __init__(
        self, history: History, config: CheckpointConfig, watchdog: Watchdog, steps: dict[int, SavedStep]
    ) -> None:
        self._history, self._config, self._watching = history, config, watchdog.watching
        self._steps, self._lock = steps, threading.RLock()
        self._needs: dict[Step, set[int]] = {}
        self.resumes_from = EXACT_COPY if config.exact_steps and config.chosen_codec().is_lossy else CHAIN
        """The item that a resume would take."""
        self.healthy_until = 0

    def __contains__(self, number: int) -> bool:
        return number in self._steps

    def items_of(self, number: int) -> set[str]:
        return set(step.items) if (step := self._steps.get(number)) else set()

    def lasting(self) -> list[int]:
        """The steps that the clock did not save."""
        with self._lock:
            return [number for number, step in self._steps.items() if not step.by_clock]

    def add(self, number: int, item: str, is_milestone: bool, by_clock: bool) -> None:
        with self._lock:
            self._steps.setdefault(number, SavedStep([], is_milestone, by_clock)).items.append(item)

    def drop_replaced(self) -> None:
        """Drops the clock's steps and old exact copies, once a healthy later step can take their place."""
        with self._lock:
            with _or_later("A step that the clock saved stays"):
                self._drop_clock_steps()
            with _or_later("An old exact copy stays"):
                self._drop_exact_copies()

    def drop_unwanted(self, is_ending: Callable[[], bool]) -> None:
        """Drops what `keep_last` and `keep_every` do not ask for. The codec must be idle meanwhile."""
        with _or_later("Old steps stay", Exception):
            # No exact copy may go while the steps are read. The deletions, which may be many, need no lock.
            with self._lock, self._watching("Choosing old steps"):
                unwanted = self._unwanted()
            for number in reversed(unwanted):
                if is_ending():
                    break
                with self._lock:
                    self._steps.pop(number, None)
                with self._watching("Dropping an old step"):
                    self._history.drop(str(number))

    def _unwanted(self) -> list[int]:
        def needs(step: Step) -> set[int]:
            if step not in self._needs and step.has(CHAIN):  # until then, it may gain a parent
                self._needs[step] = needs_of(step)
            return self._needs.get(step, set())

        steps, fallback = self._history.steps(), self._fallback()
        spared = {
            number
            for number, step in steps.items()
            if number >= fallback or step.has(EXACT_COPY) or marks.MILESTONE in step.files
        }
        return retain(steps, self._config.keep_last or 1, self._config.keep_every, spared, needs).dropped

    def _holders(self, item: str) -> list[int]:
        return sorted(number for number in self.lasting() if item in self._steps[number].items)

    def _newest_healthy(self, numbers: list[int]) -> int:
        return max((number for number in numbers if number <= self.healthy_until), default=0)

    def _fallback(self) -> int:
        """The step that a rollback would take now if the clock had saved none, or 0."""
        return self._newest_healthy(self._holders(self.resumes_from))

    def _drop_clock_steps(self) -> None:
        exact = [number for number, step in self._steps.items() if EXACT_COPY in step.items]
        replacement = max(self._fallback(), self._newest_healthy(exact))
        for number in sorted(exact):
            if self._steps[number].by_clock and number < replacement:
                with self._watching("Dropping an exact copy"):
                    self._history.drop(str(number))
                del self._steps[number]

    def _drop_exact_copies(self) -> None:
        holders, fallback = self._holders(EXACT_COPY), self._fallback()
        if self.resumes_from == EXACT_COPY:
            holders = holders[: -self._config.exact_steps]
        for number in holders:
            step = self._steps[number]
            if number < fallback and CHAIN in step.items and not step.is_milestone:
                with self._watching("Dropping an exact copy"):
                    self._history.drop_item(str(number), EXACT_COPY)
                step.items.remove(EXACT_COPY)


@contextlib.contextmanager
def _or_later(what_stays: str, failure: type[Exception] = OSError) -> Iterator[None]:
    """What is not dropped only takes room, so a failure is no reason to stop training."""
    try:
        yield
    except failure as error:
        log.warning("%s for now: %s", what_stays, error)
