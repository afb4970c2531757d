"""Ends every process of a job, with one status, when one of them fails alone."""

import contextlib
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator

import jax

from yalm_jax.console import messages
from yalm_jax.errors import DEVICE_FAULT_STATUS, advice_for, exit_status, first_line, is_device_fault
from yalm_jax.parallel import peers

LOST_PEER_STATUS = 4
PARTING_SECONDS = 5
"""For the other processes to hear of a failure. One that is dead never will."""
LINGERING_SECONDS = 1
"""Process 0 leaves last, since JAX aborts a process that outlives the coordinator."""
_LOST_PEER = re.compile(r"gloo|nccl|coordination ?service|barrier|heartbeat", re.IGNORECASE)


@contextlib.contextmanager
def leaving_together() -> Iterator[None]:
    """Tells the other processes of a failure that they do not share, and ends them all with its status.

    They may be waiting in a collective, and would otherwise end with a lost peer's status, which a launcher
    relaunches even when the cause is final. Python's own exit is skipped: it waits for peers and devices.
    """
    notice, is_leaving = peers.Notice(), threading.Event()

    def leave(failure: tuple[int, int, str] | None) -> None:
        if failure is None:
            return
        is_leaving.set()
        process, status, message = failure
        threading.Timer(PARTING_SECONDS, _exit, [status]).start()
        if process != jax.process_index():
            _report(process, message)
        with contextlib.suppress(jax.errors.JaxRuntimeError), notice.replies.in_use():
            peers.barrier()
        if jax.process_index() == 0 and jax.process_count() > 1:
            time.sleep(LINGERING_SECONDS)
        _exit(status)

    with notice.awaited(leave):
        try:
            yield
        except BaseException as error:
            none_waits = jax.process_count() == 1 or peers.is_shared(error)
            if none_waits and exit_status(error) != DEVICE_FAULT_STATUS:
                raise
            status, advice = _explain(error)
            if not is_leaving.is_set():  # or else it is only the echo of another's failure
                if advice is None or os.environ.get("YALM_DEBUG"):
                    traceback.print_exc()
                _report(jax.process_index(), message := advice or repr(error))
                notice.post((jax.process_index(), status, message))
            time.sleep(2 * PARTING_SECONDS)  # `leave` ends the process, if the notice can still be heard
            _exit(status)


def _explain(error: BaseException) -> tuple[int, str | None]:
    advice = advice_for(error)
    # The runtime has one type for all its errors, and some collectives raise a ValueError.
    if (
        jax.process_count() > 1
        and (advice is None or is_device_fault(error))
        and _LOST_PEER.search(str(error))
    ):
        return LOST_PEER_STATUS, f"Another process has died. The same command resumes. ({first_line(error)})"
    return exit_status(error), advice


def _report(process: int, message: str) -> None:
    messages.print(
        f"Error in process {process}: {message}" if jax.process_count() > 1 else f"Error: {message}"
    )


def _exit(status: int) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.flush()
    os._exit(status)
