"""Ctrl-C and SIGTERM, which save and stop. A Ctrl-C after that ends the process at once."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class StopRequest:
    """A signal reaches one process. The step carries it to all, so that they stop at the same step."""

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
