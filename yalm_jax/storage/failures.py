"""Tells the kinds of a storage's failures apart, and tries again after those that may pass."""

import errno
import logging
import math
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from yalm_jax.errors import StorageError

ABSENT = FileNotFoundError, NotADirectoryError
THROTTLING_STATUSES = 429, 503
FIRST_PAUSE, LONGEST_PAUSE, LONGEST_THROTTLED_PAUSE = 0.1, 5.0, 20.0
QUIET_SECONDS = 120.0
"""Throttling that comes back after this long is a new spell, and is reported again."""
_NOT_ALLOWED = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV}
_NO_ROOM = {errno.EDQUOT, errno.EFBIG, errno.ENOSPC, errno.EMFILE, errno.EMLINK}
_BAD_PATH = {errno.EEXIST, errno.EINVAL, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTEMPTY}
_JITTER = random.SystemRandom()  # a job's processes may all have seeded `random` alike

T = TypeVar("T")
log = logging.getLogger(__name__)


def retry(
    operation: Callable[[], T],
    diagnose: Callable[[Exception], Exception],
    seconds: float,
    throttled_seconds: float,
) -> T:
    """Runs an operation until it succeeds or has failed for good.

    The pauses double, and are random so that processes drift apart.

    Args:
      operation: one try.
      diagnose: gives the error to raise for that of a try. After a transient `StorageError` comes another.
      seconds: for how long failures in a row are tried again.
      throttled_seconds: the same, while the storage asks for fewer requests.
    """
    deadlines: dict[bool, float] = {}
    longest = FIRST_PAUSE
    while True:
        try:
            return operation()
        except Exception as error:
            if (failure := diagnose(error)) is error:
                raise
            if not (isinstance(failure, StorageError) and failure.transient):
                raise failure from error
            now, pause = time.monotonic(), _JITTER.uniform(longest / 2, longest)
            limit = throttled_seconds if failure.is_throttled else seconds
            if now + pause > deadlines.setdefault(failure.is_throttled, now + limit):
                raise failure from error
        if failure.is_throttled:
            deadlines.pop(False, None)  # an overloaded server also drops a connection now and then
            throttling.report(failure, now, limit)
        time.sleep(pause)
        longest = min(2 * longest, LONGEST_THROTTLED_PAUSE if failure.is_throttled else LONGEST_PAUSE)


def is_transient(error: Exception) -> bool:
    if isinstance(error, (PermissionError, *ABSENT)) or type(error) is ValueError:  # a malformed address
        return False
    refused = http_status(error) in (401, 403) or str(error).startswith("Forbidden")  # gcsfs's 403
    return not refused and getattr(error, "errno", None) not in _NOT_ALLOWED | _NO_ROOM | _BAD_PATH


def http_status(error: Exception) -> int | None:
    """The status behind a client's error. gcsfs keeps it on its own, and s3fs on botocore's behind that."""
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "code", None)


class Throttling:
    """Reports each spell of throttling once, however many threads meet it."""

    def __init__(self) -> None:
        self.last_seen, self._lock = -math.inf, threading.Lock()

    def report(self, failure: StorageError, now: float, limit: float) -> None:
        with self._lock:
            is_new, self.last_seen = now > self.last_seen + QUIET_SECONDS, now
        if is_new:
            log.warning("The storage is throttling requests, so waiting for up to %.0f s. %s", limit, failure)


throttling = Throttling()
