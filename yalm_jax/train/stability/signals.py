"""What reaches one process and must move all at the same step: a signal to stop, and the time for a save."""

import contextlib
import math
import os
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from yalm_jax.parallel import peers
from yalm_jax.parallel.peers import Notice

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
_CREDENTIALS = struct.Struct("iII")
"""A sender's process, user and group."""


class StopRequest:
    """Ctrl-C or SIGTERM to any process, which stops all after the furthest step that one has launched.

    The process that gets the signal posts a notice. On hearing it, each launches nothing until all have said
    how many steps they have launched. Until then, a step costs no message.
    """

    def __init__(self) -> None:
        self.heard = 0
        """The number of a signal that this process knows of. The others may not know of it yet."""
        self.agreed: int | None = None
        """The same, from the point in the loop at which every process acts on it."""
        self._launches, self._lock = 0, threading.Lock()  # a count, since a rollback repeats steps' numbers
        self._limit: Future[tuple[float, int]] = Future()

    def admits_step(self) -> bool:
        """Counts one more launch, or refuses it. Every process gets the same answer."""
        with self._lock:
            if not self.heard:
                self._launches += 1
                return True
        limit, number = self._limit.result()
        if self._launches >= limit:
            self.agreed = number
            return False
        self._launches += 1
        return True

    def is_agreed(self) -> bool:
        """Whether any process has heard a signal. It waits for them all, so it is not for every step."""
        self.agreed = self.agreed or peers.any_of(self.heard or None)
        return self.agreed is not None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Takes over the two signals. A Ctrl-C after the first signal ends the process at once."""
        notice, self._limit = Notice(), Future()
        with notice.awaited(lambda number: self._agree(notice, number)), self._catching(notice.post):
            yield

    def _agree(self, notice: Notice, number: int | None) -> None:
        if number is None:
            self._limit.set_result((math.inf, 0))
            return
        with self._lock:
            self.heard, launches = number, self._launches
        try:
            with notice.replies.in_use():
                self._limit.set_result((max(peers.all_gather(launches)), number))
        except Exception as error:
            self._limit.set_exception(error)

    @contextlib.contextmanager
    def _catching(self, announce: Callable[[int], None]) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def hear(number: int, _frame: Any) -> None:
            self.heard = number
            # Schedulers may send SIGTERM twice, and have SIGKILL for when they mean it.
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        def relay() -> None:
            with reader:
                for number in _own_signals(reader):
                    if number in STOP_SIGNALS:
                        announce(number)

        # Python runs a handler only once the main thread is back from the runtime, which may take a whole
        # step. The wake-up socket has the signal at once.
        reader, writer = socket.socketpair()
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        writer.setblocking(False)
        threading.Thread(target=relay, name="signals", daemon=True).start()
        with writer, contextlib.ExitStack() as stack:
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, hear))
            yield


def _own_signals(reader: socket.socket) -> Iterator[int]:
    """The signals on a wake-up socket, without those of forked children, which inherit it."""
    while True:
        received, credentials, *_ = reader.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
        if not received:
            return
        if all(_CREDENTIALS.unpack(sender)[0] == os.getpid() for *_, sender in credentials):
            yield received[0]


class SaveClock:
    """Calls for a save so many minutes after the last. Hosts' clocks differ, so the step carries the call."""

    def __init__(self, minutes: float | None) -> None:
        self._minutes = minutes
        self.may_ask = True
        """False while an earlier save is being written, for which training would have to wait."""
        self.restart()

    def restart(self) -> None:
        self._since, self.agreed = time.monotonic(), False

    @property
    def asked(self) -> bool:
        return self.may_ask and time.monotonic() - self._since >= 60 * (self._minutes or math.inf)

    def hear(self, asked: int) -> None:
        self.agreed = self.agreed or bool(asked)
