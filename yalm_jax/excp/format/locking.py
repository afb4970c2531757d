"""Keeps a second writer out of a folder. Orbax would let it overwrite the first one's steps."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator
from typing import TextIO

import jax

from yalm_jax.excp.arrays import collectives
from yalm_jax.excp.errors import CheckpointError
from yalm_jax.excp.format import storage

LOCK_FILE = ".lock"

log = logging.getLogger(__name__)


@contextlib.contextmanager
def lock(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Holds a folder of checkpoints for this job, whose processes must all enter together.

    The system frees the lock when its holder dies, however that happens.

    Args:
      directory: the manager's directory. It is made if it does not exist.

    Example:
      >>> with excp.lock(folder), ocp.CheckpointManager(folder) as manager:
      ...     manager.all_steps()
      []
    """
    address, taken = storage.absolute(directory), False
    with contextlib.ExitStack() as stack:
        with collectives.all_or_none(f"lock {address}"):
            if not storage.is_local(address):
                log.warning("An object store has no locks. Never start two trainers on %s.", address)
            elif jax.process_index() == 0:
                os.makedirs(address, exist_ok=True)
                taken = _is_taken(stack.enter_context(open(f"{address}/{LOCK_FILE}", "a")), address)
        if collectives.on_any_process(taken):
            raise CheckpointError(
                f"Another process is already using {address}. Stop it, or use another folder."
            )
        yield


def _is_taken(file: TextIO, address: str) -> bool:
    """Tries to lock a file, and returns whether another process holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        log.warning("This file system has no locks (%s). Never start two trainers on %s.", error, address)
    return False
