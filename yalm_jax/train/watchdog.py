"""Ends a process whose work takes far longer than it has been taking, for its launcher to start again."""

import collections
import contextlib
import faulthandler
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
        self._clock = 0.0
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
        watch, start = object(), time.monotonic()
        self._watches[watch] = work, self._clock, max(limit, SLOWDOWN * max(recent, default=0))
        try:
            yield
        finally:
            del self._watches[watch]
            recent.append(time.monotonic() - start)

    def _patrol(self) -> None:
        while not self._ended.wait(TICK_SECONDS):
            self._clock += TICK_SECONDS  # not the wall clock, or a suspended job would die as it wakes
            for work, start, limit in list(self._watches.values()):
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
