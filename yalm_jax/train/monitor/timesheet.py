"""Accounts for a launch's wall clock, by what its training thread is doing."""

import collections
import contextlib
import time
from collections.abc import Iterator


class Timesheet:
    def __init__(self, started: float | None = None) -> None:
        """`started` is when the launch began, by `time.monotonic`. It counts as `startup` from then on."""
        self._activity, self._since = "startup", started or time.monotonic()
        self._seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        before = self._switch(activity)
        try:
            yield
        finally:
            self._switch(before)

    def take(self) -> dict[str, float]:
        """The seconds of each activity since the last call."""
        self._switch(self._activity)
        seconds = {activity: round(spent, 3) for activity, spent in self._seconds.items()}
        self._seconds.clear()
        return seconds

    def _switch(self, activity: str) -> str:
        before, now = self._activity, time.monotonic()
        self._seconds[before] += now - self._since
        self._activity, self._since = activity, now
        return before
