"""Ends a process whose work takes far longer than it has been taking, for its launcher to start again."""

import collections
import contextlib
import dataclasses
import faulthandler
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator

import jax

from yalm_jax.parallel.peers import Pulse

HUNG_STATUS = 5
SLOWDOWN = 10
"""Over the slowest of the recent times."""
LONG, UNFAMILIAR = 10, 4
"""Multiples of the least limit: for work that may wait on storage, and again while it has no usual time."""
MIN_SAMPLES, MAX_SAMPLES = 3, 100
TICK_SECONDS = 0.5
PULSES = 6
"""Within the least limit."""


@dataclasses.dataclass(eq=False)
class _Watch:
    work: str
    limit: float
    start: float
    """On the watchdog's clock, and later by as much as the thread has waited."""
    is_brief: bool = False
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    is_waiting: bool = False
    waited: float = 0.0


class Watchdog:
    """Watches while it is entered. Any thread may use it. With `seconds` of 0 it does nothing.

    Work is timed only where it is done. A thread's clock stops while it is `waiting` for another, and a
    step's while another process is held up by work that has a longer limit.
    """

    def __init__(self, seconds: float, give_up: Callable[[str, float], None] | None = None) -> None:
        """`give_up` is told what work has passed which limit. By default it ends the process."""
        self._least_limit, self._give_up = seconds, give_up or _end_process
        self._recent: dict[Hashable, collections.deque[float]] = collections.defaultdict(
            lambda: collections.deque(maxlen=MAX_SAMPLES)
        )
        self._watches: set[_Watch] = set()
        self._clock = self._last_watched = self._peer_was_busy = 0.0
        self._trainer, self._ended = threading.get_ident(), threading.Event()

    def __enter__(self) -> "Watchdog":
        if self._least_limit:
            self._repeat("watchdog", TICK_SECONDS, self.tick)
            if jax.process_count() > 1:  # on a thread of its own, since the coordinator may be what hangs
                self._repeat("pulse", self._least_limit / PULSES, functools.partial(self.confer, Pulse()))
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
        watch = _Watch(work, max(limit, SLOWDOWN * max(recent, default=0)), self._clock, is_brief)
        start = time.monotonic()
        with self._under(watch):
            yield
        if not (is_brief and self._peer_was_busy > watch.start):  # or a slow peer would raise the limit
            recent.append(time.monotonic() - start - watch.waited)

    def exempt(self) -> contextlib.AbstractContextManager[None]:
        """For compiling. Anything else that is not being watched has the longest of the least limits."""
        return self._under(_Watch("Compiling", math.inf, self._clock))

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Stops this thread's clocks while it waits for another thread, whose work has its own limits."""
        own = [watch for watch in self._watches.copy() if watch.thread == threading.get_ident()]
        clock, start = self._clock, time.monotonic()
        self._last_watched = clock
        for watch in own:
            watch.is_waiting = True
        try:
            yield
        finally:
            for watch in own:
                watch.start += self._clock - clock
                watch.waited += time.monotonic() - start
                watch.is_waiting = False

    @contextlib.contextmanager
    def _under(self, watch: _Watch) -> Iterator[None]:
        self._watches.add(watch)
        try:
            yield
        finally:
            self._last_watched = self._clock
            self._watches.remove(watch)

    def tick(self) -> None:
        """Moves the watchdog's clock on, and gives up on any work that has passed its limit."""
        self._clock += TICK_SECONDS  # not the wall clock, or a suspended job would die as it wakes
        watches = [watch for watch in self._watches.copy() if not watch.is_waiting]
        the_rest = _Watch("Work between steps", self._least_limit * LONG * UNFAMILIAR, self._last_watched)
        for watch in watches or [the_rest]:
            start = max(watch.start, self._peer_was_busy) if watch.is_brief else watch.start
            if self._clock - start > watch.limit:
                self._give_up(watch.work, watch.limit)

    def confer(self, pulse: Pulse) -> None:
        """Tells the other processes if this one holds their step up, and listens if its own is late."""
        for watch in self._watches.copy():
            if watch.thread == self._trainer and self._clock - watch.start > self._least_limit / PULSES:
                if not watch.is_brief:
                    pulse.beat()
                elif pulse.has_beaten():
                    self._peer_was_busy = self._clock

    def _repeat(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        def run() -> None:
            while not self._ended.wait(seconds):
                action()

        threading.Thread(target=run, name=name, daemon=True).start()


def _end_process(work: str, limit: float) -> None:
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
