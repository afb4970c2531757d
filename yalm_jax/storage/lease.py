"""Holds a folder where there are no locks, by a file that is renewed.

docs/reference/format.md has the protocol.

It needs only listings that show the writes before them. No machine's clock is compared with another's.
"""

import contextlib
import functools
import hashlib
import itertools
import logging
import os
import random
import re
import secrets
import socket
import threading
import time
from pathlib import Path

from yalm_jax import storage
from yalm_jax.errors import CheckpointError, TakenError

SECONDS = 40.0
"""A lease that has not been renewed for this long may be taken over."""
RENEWALS = 8
"""In that time."""
_NAME = re.compile(r"\.lock-1-(?P<holder>(?P<machine>[0-9a-f]{12})-(?P<pid>\d{1,9})-[0-9a-f]{8})-\d+")
_JITTER = random.SystemRandom()  # two jobs may have seeded `random` alike
_ours: set[str] = set()
"""The holders that live in this process."""

log = logging.getLogger(__name__)


class Share:
    """A process's right to change a folder, for as long as a holder's lease is there."""

    def __init__(self, folder: str, holder: str) -> None:
        self.folder, self.holder, self.is_lost = folder, holder, False
        self._confirmed: tuple[float, float] | None = None
        self._confirming = threading.Lock()

    def confirm(self) -> None:
        """Raises if the lease is lost. Unless it was confirmed lately, that takes asking the storage."""
        while not (self.is_lost or self._is_fresh()):
            with self._confirming:
                if not self._is_fresh():
                    self._refresh()
        self.require_not_lost()

    def is_in_place(self) -> bool:
        """Whether the folder still has the lease, however lately that was confirmed. If not, it is lost."""
        with self._confirming:
            self.is_lost = self.is_lost or not self._is_listed()
        return not self.is_lost

    def require_not_lost(self) -> None:
        if self.is_lost:
            raise CheckpointError(
                f"Another job took over {self.folder} while this one was stalled, so this one changes "
                "nothing more there. To go on, launch it again once the other has ended."
            )

    def fence(self, address: str) -> None:
        """Lets a change to a file go ahead, or raises."""
        if not _NAME.fullmatch(address.rpartition("/")[2]):
            self.confirm()

    def release(self) -> None:
        """The lease is another process's to give up."""

    def _is_fresh(self) -> bool:
        # The other half is for a request that is under way. The first clock stops while a machine sleeps.
        then = self._confirmed
        return then is not None and max(time.monotonic() - then[0], time.time() - then[1]) < SECONDS / 2

    def _refresh(self) -> None:
        started = time.monotonic(), time.time()
        if not self.is_lost and self._still_holds():
            self._confirmed = started
        else:
            self.is_lost = True

    def _still_holds(self) -> bool:
        return self._is_listed()

    def _is_listed(self) -> bool:
        # A directory that is read during a renewal may show neither of the two names.
        return any(self.holder in _leases(self.folder).values() for _ in range(2))


class Lease(Share):
    """The lease itself. Making one takes it, or raises `TakenError`, and a thread then renews it."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder, f"{_machine()}-{os.getpid()}-{secrets.token_hex(4)}")
        self._numbers, self._is_released = itertools.count(), threading.Event()
        _ours.add(self.holder)
        try:
            self._take()
        except BaseException:
            _ours.discard(self.holder)
            raise
        self._thread = threading.Thread(target=self._keep, name="lease", daemon=True)
        self._thread.start()

    def release(self) -> None:
        """Frees the folder. If the storage does not answer soon, the lease is left to run out."""
        self._is_released.set()
        if self._thread is not threading.current_thread():
            self._thread.join(SECONDS / 4)

    def _new_name(self) -> str:
        return f".lock-1-{self.holder}-{next(self._numbers)}"

    def _take(self) -> None:
        while True:
            _await_vacancy(self.folder)
            started, self._name = (time.monotonic(), time.time()), self._new_name()
            storage.write(f"{self.folder}/{self._name}", b"")
            if set(_leases(self.folder).values()) == {self.holder}:
                self._confirmed = started
                return
            self._remove(_leases(self.folder))  # another came at the same moment, and may step back too
            time.sleep(_JITTER.uniform(0, SECONDS / RENEWALS / 2))

    def _still_holds(self) -> bool:
        """Renews the lease. Whoever takes one over removes its file, and then looks for a newer one."""
        # After a stall it looks first, or the job's other processes could take the new file for a lease.
        if not (self._is_fresh() or self._name in _leases(self.folder)):
            return False
        storage.write(f"{self.folder}/{(new := self._new_name())}", b"")
        if self._name not in (found := _leases(self.folder)):
            return False
        self._name = new
        with contextlib.suppress(OSError):  # the next renewal tries again
            self._remove({name: holder for name, holder in found.items() if name != new})
        return True

    def _remove(self, leases: dict[str, str]) -> None:
        for name, holder in leases.items():
            if holder == self.holder:
                storage.remove(f"{self.folder}/{name}")

    def _keep(self) -> None:
        while not (self.is_lost or self._is_released.wait(SECONDS / RENEWALS)):
            # An outage costs no lease unless another job comes, and `confirm` reports it to whoever writes.
            with self._confirming, contextlib.suppress(OSError):
                self._refresh()
        with self._confirming, contextlib.suppress(OSError):
            self._confirmed, self.is_lost = None, True
            self._remove(_leases(self.folder))
        _ours.discard(self.holder)


def is_lease(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def _leases(folder: str) -> dict[str, str]:
    """The holder of each lease's file."""
    return {name: match["holder"] for name in storage.children(folder) if (match := _NAME.fullmatch(name))}


def _await_vacancy(folder: str) -> None:
    """Watches the folder's leases, and removes those that run out. It raises if one is renewed."""
    first_seen: dict[str, float] = {}
    holders: set[str] = set()
    while True:
        asked, found = time.monotonic(), _leases(folder)
        if not found:
            return
        if any(name not in first_seen and holder in holders for name, holder in found.items()):
            raise TakenError(folder)
        if not first_seen and not all(map(_is_dead, found)):
            log.warning("Another job has held %s. Waiting up to %.0f s to see if it lives.", folder, SECONDS)
        first_seen, holders = dict.fromkeys(found, time.monotonic()) | first_seen, {*holders, *found.values()}
        over = [name for name in found if asked - first_seen[name] > SECONDS or _is_dead(name)]
        for name in over:
            storage.remove(f"{folder}/{name}")
        if not over:
            time.sleep(SECONDS / RENEWALS / 5)


def _is_dead(name: str) -> bool:
    """Whether a lease's holder is known to have ended, which only its own machine can tell."""
    match = _NAME.fullmatch(name)
    if not match or match["machine"] != _machine():
        return False
    if int(match["pid"]) == os.getpid():
        return match["holder"] not in _ours
    try:
        os.kill(int(match["pid"]), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


@functools.cache
def _machine() -> str:
    """Is equal for processes that number processes alike: those of one boot and one container."""
    try:
        boot, namespace = Path("/proc/sys/kernel/random/boot_id").read_text(), os.stat("/proc/self/ns/pid")
    except OSError:
        return secrets.token_hex(6)
    return hashlib.sha256(f"{socket.gethostname()} {boot} {namespace.st_ino}".encode()).hexdigest()[:12]
