"""The steps that have been launched and not yet judged. The devices run one ahead of the host."""

import collections
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import NamedTuple

from yalm_jax.config.curriculum import Shape
from yalm_jax.run.logs import Row
from yalm_jax.train.batches import Batch
from yalm_jax.train.monitor.metrics import MetricsWriter
from yalm_jax.train.saves import Saves
from yalm_jax.train.setup import Setup
from yalm_jax.train.stability.guard import Alarm
from yalm_jax.train.stability.signals import StopRequest
from yalm_jax.train.stability.supervisor import Supervisor

LEAD_SECONDS = 0.5
"""Enough to launch a step in, so that the devices do not idle. Shorter steps are never held back."""


class Pipeline:
    """Every process sees the same rows at the same point, so they all decide alike with no message."""

    def __init__(
        self, setup: Setup, stop: StopRequest, metrics: MetricsWriter, saves: Saves, supervisor: Supervisor
    ) -> None:
        self._setup, self._stop, self._pacer = setup, stop, Pacer()
        self._metrics, self._saves, self._supervisor = metrics, saves, supervisor
        self._running: collections.deque[tuple[Shape, Future[Row]]] = collections.deque()

    def launch(
        self, run_step: Callable[[int, Shape, Batch], Row], batches: Iterator[tuple[int, Shape, Batch]]
    ) -> bool:
        """Starts the next step as late as keeps the devices busy. It is false if a stop has come by then."""
        with self._setup.watchdog.watching("Reading data"):
            position, shape, batch = next(batches)
        if self._running and self._pacer.is_running:
            with self._setup.watching_step(self._running[-1][0]):
                self._pacer.hold()
        if not self._stop.admits_step():
            return False
        row = self._pacer.launch(shape, lambda: self._metrics.fetch(run_step(position, shape, batch)))
        self._running.append((shape, row))
        return True

    def judge(self, leave: int) -> Alarm | None:
        """Waits for all but the newest `leave` steps, logs them, and shows them to the guard."""
        while len(self._running) > leave:
            shape, future = self._running.popleft()
            with self._setup.watching_step(shape):
                row = future.result()
            self._saves.hear_requests(row)
            with self._setup.watchdog.watching("Logging a step, with on_step,"):
                self._metrics.write(row)
            if alarm := self._supervisor.judge(row):
                return alarm
        return None

    def wait(self) -> None:
        """Returns when the devices are idle."""
        for shape, future in self._running:
            with self._setup.watching_step(shape):
                wait([future])


class _Step(NamedTuple):
    shape: Shape
    launched: float
    ended: Future[float]


class Pacer:
    """Holds a launch back until the step before is about to end, since a stop cannot take a launch back.

    It expects a step to take as long as the one before it. It changes times, and no result.
    """

    def __init__(self) -> None:
        self._steps: collections.deque[_Step] = collections.deque(maxlen=3)

    @property
    def is_running(self) -> bool:
        return bool(self._steps) and not self._steps[-1].ended.done()

    def launch(self, shape: Shape, start: Callable[[], Future[Row]]) -> Future[Row]:
        """Starts a step, and times it."""
        self._steps.append(step := _Step(shape, time.monotonic(), Future()))
        row = start()
        row.add_done_callback(lambda _: step.ended.set_result(time.monotonic()))
        return row

    def hold(self) -> None:
        """Returns when the newest step is about to end, or has. Call it once all before it have ended."""
        *earlier, newest = self._steps
        if not earlier or earlier[-1].shape != newest.shape:  # nothing tells how long it will take
            wait([newest.ended])
            return
        *ends_before, end = (step.ended.result() for step in earlier)
        seconds = end - max([earlier[-1].launched, *ends_before])
        left = max(newest.launched, end) + seconds - LEAD_SECONDS - time.monotonic()
        if left > 0:
            wait([newest.ended], left)
