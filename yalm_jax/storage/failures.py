"""Tells the kinds of a storage's failures apart, and waits between tries."""

import errno
import logging
import math
import random
import threading
import time

ABSENT = FileNotFoundError, NotADirectoryError
THROTTLING_STATUSES = 429, 503
FIRST_PAUSE, LONGEST_PAUSE, LONGEST_THROTTLED_PAUSE = 0.1, 5.0, 20.0
QUIET_SECONDS = 120.0
"""Throttling that comes back after this long is a new spell, and is reported again."""
_LASTING = frozenset(
    getattr(errno, name)
    for name in [
        "EACCES",
        "EDQUOT",
        "EEXIST",
        "EFBIG",
        "EINVAL",
        "EISDIR",
        "ELOOP",
        "EMFILE",
        "EMLINK",
        "ENAMETOOLONG",
        "ENOSPC",
        "ENOSYS",
        "ENOTEMPTY",
        "ENOTSUP",
        "EPERM",
        "EROFS",
        "EXDEV",
    ]
)
_JITTER = random.SystemRandom()  # a job's processes may all have seeded `random` alike

log = logging.getLogger(__name__)


def is_transient(error: Exception) -> bool:
    if isinstance(error, (PermissionError, *ABSENT)) or type(error) is ValueError:  # a malformed address
        return False
    refused = http_status(error) in (401, 403) or str(error).startswith("Forbidden")  # gcsfs's 403
    return not refused and getattr(error, "errno", None) not in _LASTING


def http_status(error: Exception) -> int | None:
    """The status behind a client's error. gcsfs keeps it on its own, and s3fs on botocore's behind that."""
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "code", None)


class Backoff:
    """Paces the tries of one operation. The pauses double, and are random so that processes drift apart.

    Args:
      seconds: for how long failures in a row are tried again.
      throttled_seconds: the same, while the storage asks for fewer requests.
    """

    _last_throttled, _lock = -math.inf, threading.Lock()

    def __init__(self, seconds: float, throttled_seconds: float) -> None:
        self._limits = {False: seconds, True: throttled_seconds}
        self._deadlines: dict[bool, float] = {}
        self._pause = FIRST_PAUSE

    def wait(self, problem: str, is_throttled: bool) -> bool:
        """Pauses after a failure that may pass. If the time for trying is over, it returns False at once."""
        now, pause = time.monotonic(), _JITTER.uniform(self._pause / 2, self._pause)
        if now + pause > self._deadlines.setdefault(is_throttled, now + self._limits[is_throttled]):
            return False
        if is_throttled:
            self._deadlines.pop(False, None)  # an overloaded server also drops a connection now and then
            self._report(problem, now)
        time.sleep(pause)
        self._pause = min(2 * self._pause, LONGEST_THROTTLED_PAUSE if is_throttled else LONGEST_PAUSE)
        return True

    def _report(self, problem: str, now: float) -> None:
        with Backoff._lock:
            is_new, Backoff._last_throttled = now > Backoff._last_throttled + QUIET_SECONDS, now
        if is_new:
            log.warning(
                "The storage is throttling requests, so waiting for up to %.0f s. %s",
                self._limits[True],
                problem,
            )
