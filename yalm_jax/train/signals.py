"""What reaches one process and must move all at the same step: a signal to stop, and the time for a save."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any


class StopRequest:
    """Ctrl-C or SIGTERM, which the step carries to all. A Ctrl-C after that ends the process at once."""

    def __init__(self) -> None:
        self.asked = 0
        """The number of the signal that this process got."""
        self.agreed: int | None = None
        """The one that every process has heard of."""

    def hear(self, number: int) -> None:
        self.agreed = self.agreed or number or None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        before = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if in_main_thread}

        def ask(number: int, _frame: Any) -> None:
            self.asked = number
            # Schedulers may send SIGTERM twice, and have SIGKILL for when they mean it.
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        for number in before:
            signal.signal(number, ask)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class SaveClock:
    """Calls for a save so many minutes after the last. Hosts' clocks differ, so the step carries that too."""

    def __init__(self, minutes: float | None) -> None:
        self._minutes = minutes
        self.restart()

    def restart(self) -> None:
        self._since, self.agreed = time.monotonic(), False

    @property
    def asked(self) -> bool:
        return self._minutes is not None and time.monotonic() - self._since >= 60 * self._minutes

    def hear(self, asked: int) -> None:
        self.agreed = self.agreed or bool(asked)
