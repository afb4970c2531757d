"""Work that each process does by itself, and whose outcome all must learn."""

import socket
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from yalm_jax.parallel import peers

MAX_NAMED = 8

T = TypeVar("T")


def on_each_process(work: Callable[[], T]) -> list[T]:
    """Every process's result, by process index. If one fails, all raise.

    `work` must use no collective, and return something that JSON can carry.
    """
    with peers.together():
        result = work()
    return peers.all_gather(result)


def this_process() -> str:
    return f"process {jax.process_index()} ({socket.gethostname()})"


def some(names: Sequence[str]) -> str:
    """Joins the first few names and counts the rest, so that a large cluster gives a short message."""
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more
