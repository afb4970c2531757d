"""Ends a process whose work takes far longer than it has been taking, for its launcher to start again."""

import collections
import contextlib
import faulthandler
import math
import os
import threading
import time
from collections.abc import Hashable, Iterator

HUNG_STATUS = 5
SLOWDOWN = 10
"""Over the slowest of the recent times."""
LONG, UNFAMILIAR = 10, 4
"""Multiples of the least limit: for work that may wait on storage, and again while it has no usual time."""
MIN_SAMPLES, MAX_SAMPLES = 3, 100
TICK_SECONDS = 0.5


class Watchdog:
    """Watches while it is entered. Any thread may use it. With `seconds` of 0 it does nothing."""

    def __init__(self, seconds: float) -> None:
        self._least_limit = seconds
        self._recent: dict[Hashable, collections.deque[float]] = collections.defaultdict(
            lambda: collections.deque(maxlen=MAX_SAMPLES)
        )
        self._watches: dict[object, tuple[str, float, float]] = {}
        self._clock = self._last_watched = 0.0
        self._ended = threading.Event()

    def __enter__(self) -> "Watchdog":
        if self._least_limit:
            threading.Thread(target=self._patrol, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    @contextlib.contextmanager
    def watching(self, work: str, variant: Hashable = None, is_brief: bool = False) -> Iterator[None]:
        """Bounds a piece of work by the times of the same `work` and `variant` so far."""
        recent, limit = self._recent[work, variant], self._least_limit
        if len(recent) < MIN_SAMPLES:
            limit *= LONG if is_brief else LONG * UNFAMILIAR
        elif not is_brief:
            limit *= LONG
        start = time.monotonic()
        with self._within(max(limit, SLOWDOWN * max(recent, default=0)), work):
            yield
        recent.append(time.monotonic() - start)

    def exempt(self) -> contextlib.AbstractContextManager[None]:
        """For compiling. Anything else that is not being watched has the longest of the least limits."""
        return self._within(math.inf, "Compiling")

    @contextlib.contextmanager
    def _within(self, limit: float, work: str) -> Iterator[None]:
        self._watches[watch := object()] = work, self._clock, limit
        try:
            yield
        finally:
            self._last_watched = self._clock
            del self._watches[watch]

    def _patrol(self) -> None:
        while not self._ended.wait(TICK_SECONDS):
            self._clock += TICK_SECONDS  # not the wall clock, or a suspended job would die as it wakes
            watches = list(self._watches.values())
            the_rest = "Work between steps", self._last_watched, self._least_limit * LONG * UNFAMILIAR
            for work, start, limit in watches or [the_rest]:
                if self._clock - start > limit:
                    _give_up(work, limit)


def _give_up(work: str, limit: float) -> None:
    try:
        # The stacks come first: they take no lock, which a hung thread might hold.
        faulthandler.dump_traceback(2, all_threads=True)
        message = (
            f"Error: {work} has taken over {limit:.0f} s, so the job is taken to hang. "
            "Every thread's stack is above. The same command resumes. "
            "If it was only slow, raise watchdog.seconds.\n"
        )
        os.write(2, message.encode())
    finally:
        os._exit(HUNG_STATUS)
