"""Runs NumPy's work on all cores."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import threadpoolctl

from yalm_jax.cores import usable_cores

MAX_THREADS = 16
AHEAD = 8
"""Items for each thread."""
_WORKER = "excp-worker"

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], pool: str = "coding"
) -> Iterator[Result]:
    """`map` on all cores. It runs only a few items ahead, so results do not pile up.

    Work in one `pool` never queues behind that in another.
    """
    items = list(items)
    threads = min(MAX_THREADS, usable_cores())
    if threads <= 1 or len(items) <= 1 or threading.current_thread().name.startswith(_WORKER):
        yield from map(function, items)
        return
    with _ONE_BLAS_THREAD:
        for start in range(0, len(items), AHEAD * threads):
            jobs = [
                _pool(pool, threads, os.getpid()).submit(function, item)
                for item in items[start : start + AHEAD * threads]
            ]
            wait(jobs)  # so that none is still at work when another's error is raised
            while jobs:  # a result that is kept would add to the next batch's
                yield jobs.pop(0).result()


@functools.cache
def _pool(name: str, threads: int, _process: int) -> ThreadPoolExecutor:
    """It lasts, since malloc keeps a tile's temporaries for every thread that has ever had some."""
    return ThreadPoolExecutor(threads, f"{_WORKER}-{name}")


class _OneBlasThread:
    """Limits BLAS to one thread while ours run, since both together take twice as long.

    The limit is the whole process's, so it lasts from the first user's entry to the last one's exit.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.RLock(), 0
        self._controller = functools.cache(threadpoolctl.ThreadpoolController)
        self._limit: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = self._controller().limit(limits=1, user_api="blas")
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


_ONE_BLAS_THREAD = _OneBlasThread()
