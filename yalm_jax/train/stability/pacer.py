"""Holds a step's launch back until the step before is about to end, since a launch cannot be taken back."""

import collections
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

from yalm_jax.config.curriculum import Shape
from yalm_jax.run.logs import Row

LEAD_SECONDS = 0.5
"""Enough to launch a step in, so that the devices do not idle. Shorter steps are never held back."""


class _Step(NamedTuple):
    shape: Shape
    launched: float
    ended: Future[float]


class Pacer:
    """Expects a step to take as long as the one before it. It changes times, and no result."""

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
