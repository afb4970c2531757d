"""Holds a folder by a lock, which the system frees when its holder dies, however that happens."""

import contextlib
import fcntl
import os
from pathlib import Path
from typing import TextIO

from yalm_jax.errors import TakenError
from yalm_jax.storage.disk import Disk

LOCK_FILE = ".lock"
MOUNTS = "/proc/self/mounts"
_UNSHARED = {"nolock", "local_lock=all", "local_lock=flock", "localflock"}
"""With these options, NFS and Lustre grant a lock that other machines do not see."""


class FileLock:
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def is_in_place(self) -> bool:
        """Whether the folder still has the file that is locked."""
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._file.name))
        except FileNotFoundError:
            return False

    def release(self) -> None:
        with self._file, contextlib.suppress(OSError):
            if self.is_in_place():  # a folder that was made anew may have another's
                Disk().remove(self._file.name)

    def leave_to_parent(self) -> None:
        """In a forked child. The lock lasts for as long as any process has its descriptor."""
        self._file.close()


def take(folder: str) -> FileLock | None:
    """Locks a folder or raises `TakenError`. It returns None where no lock keeps every machine out."""
    os.makedirs(folder, exist_ok=True)
    path = f"{folder}/{LOCK_FILE}"
    while _shares_locks(folder):
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open(path, "a"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TakenError(folder) from None
            except OSError:
                return None
            if (lock := FileLock(file)).is_in_place():  # its last holder may just have removed it
                stack.pop_all()
                return lock
    return None


def _shares_locks(folder: str) -> bool:
    """False for a mount whose locks may hold on this machine alone, as those of gcsfuse do."""
    try:
        mounts = [line.split() for line in Path(MOUNTS).read_text(errors="replace").splitlines()]
    except OSError:
        return True
    real, nearest, shares = f"{os.path.realpath(folder)}/", "", True
    for _, point, kind, options, *_ in (fields for fields in mounts if len(fields) > 3):
        point = point.replace("\\040", " ").rstrip("/") + "/"
        if real.startswith(point) and len(point) >= len(nearest):
            nearest = point
            shares = kind.partition(".")[0] != "fuse" and _UNSHARED.isdisjoint(options.split(","))
    return shares
