"""Keeps a second writer out of a folder, by a lock or else by a lease. A process's writers share one."""

import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Iterator

import jax

from yalm_jax import storage
from yalm_jax.errors import TakenError
from yalm_jax.parallel import peers
from yalm_jax.storage import file_lock
from yalm_jax.storage.file_lock import LOCK_FILE, FileLock
from yalm_jax.storage.lease import Lease, Share, is_lease
from yalm_jax.storage.portable import require_changeable


@dataclasses.dataclass
class _Hold:
    means: FileLock | Share | None
    """None on the other processes of a job whose first has a lock."""
    users: int = 0
    is_reserved: bool = False
    """Whether `lock` is among the users."""

    def __post_init__(self) -> None:
        # At exit, finalizers run newest first. `atexit` could come after a bucket's client has closed.
        self.release = weakref.finalize(self, _release, self.means, os.getpid())

    def serves(self, holder: str | None) -> bool:
        """Whether a new claim may join it. The folder may have been removed and made anew since."""
        if holder is None:
            return self.means is None or self.means.is_in_place()
        # The job's first process has just looked.
        return not isinstance(self.means, Share) or (holder == self.means.holder and not self.means.is_lost)


_holds: dict[str, _Hold] = {}
_changing = threading.Lock()


class Claim:
    """One writer's part in its process's hold on a folder. Making one raises if another job has that.

    Under a lease, `storage` changes nothing in the folder without confirming it first.
    """

    def __init__(self, folder: str, holder: str | None = None) -> None:
        """With `holder`, it relies on another process, and that is the `holder` of that one's claim."""
        self._key, self._is_released = _key(folder), False
        with _changing:
            hold = _holds.get(self._key)
            if not (hold and hold.serves(holder)):
                hold = _holds[self._key] = _Hold(_take(folder, holder))
            hold.users += 1
            self._hold, self._share = hold, hold.means if isinstance(hold.means, Share) else None
            if self._share:
                storage.fences[folder] = self._share

    @classmethod
    def for_job(cls, folder: str) -> "Claim":
        """Claims a folder on every process, or raises on every one."""
        with contextlib.ExitStack() as on_failure:
            with peers.together(f"lock {folder}"):
                first = cls(folder) if jax.process_index() == 0 else None
                if first:
                    on_failure.callback(first.release)
                holder = peers.broadcast(first.holder.encode() if first else b"").decode()
            on_failure.pop_all()
        return first or cls(folder, holder)

    @property
    def holder(self) -> str:
        """The lease's, or nothing under a lock."""
        return self._share.holder if self._share else ""

    def confirm(self) -> None:
        """Raises if another job has taken the folder over."""
        if self._share:
            self._share.confirm()

    def release(self) -> None:
        if self._is_released:
            return
        with _changing:
            hold, self._is_released = self._hold, True
            hold.users -= 1
            if hold.users:
                return
            if _holds.get(self._key) is hold:
                del _holds[self._key]
            for folder in [folder for folder, fence in storage.fences.items() if fence is hold.means]:
                del storage.fences[folder]
            hold.release()

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Refuses another `lock` in this process, which would be a second job on another thread."""
        with _changing:
            if self._hold.is_reserved:
                raise TakenError(self._key)
            self._hold.is_reserved = True
        try:
            yield
        finally:
            self._hold.is_reserved = False


@contextlib.contextmanager
def lock(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Holds a folder of checkpoints for this job, whose processes must all enter together.

    A manager holds its folder by itself from its first save. This refuses a second job sooner than that.

    Args:
      directory: the manager's directory. It is made if it does not exist.

    Example:
      >>> with excp.lock(folder), ocp.CheckpointManager(folder) as manager:
      ...     manager.all_steps()
      []
    """
    claim = Claim.for_job(storage.absolute(directory))
    try:
        with claim.reserved():
            yield
    finally:
        claim.release()


def confirm_hold(folder: str, may_wait: bool = True) -> None:
    """Raises if this process has lost the folder. Without `may_wait`, only if it knows so already."""
    if isinstance(share := storage.fences.get(folder), Share):
        share.confirm() if may_wait else share.require_not_lost()


def is_in_use(folder: str) -> bool:
    """Whether another job holds a folder, or may. It takes the folder for a moment to find out."""
    try:
        Claim(folder).release()
    except (TakenError, OSError):
        return True
    return False


def is_lock(name: str) -> bool:
    """Whether a file is a lock or a lease, which is no part of its folder's content."""
    return name == LOCK_FILE or is_lease(name)


def _key(folder: str) -> str:
    return os.path.realpath(folder) if storage.is_local(folder) else folder


def _take(folder: str, holder: str | None) -> FileLock | Share | None:
    if holder is not None:
        return Share(folder, holder) if holder else None
    require_changeable(folder)
    return (file_lock.take(folder) if storage.is_local(folder) else None) or Lease(folder)


def _release(means: FileLock | Share | None, process: int) -> None:
    if means and process == os.getpid():  # a forked child holds nothing
        means.release()


def _forget_holds() -> None:
    """A forked child, such as a loader's worker, may outlive the job, and must not keep its folders."""
    global _changing
    _changing = threading.Lock()  # a thread that the child lacks may have had it
    for hold in _holds.values():
        if isinstance(hold.means, FileLock):
            hold.means.leave_to_parent()
    _holds.clear()
    storage.fences.clear()


os.register_at_fork(after_in_child=_forget_holds)
