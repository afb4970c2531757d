"""Work that each process does by itself, and whose outcome all must learn."""

import socket
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from yalm_jax.errors import UserError
from yalm_jax.excp import CheckpointError
from yalm_jax.parallel.peers import Peers

MAX_NAMED = 8

T = TypeVar("T")

check_peers = Peers("check")


def on_each_process(work: Callable[[], T]) -> list[T]:
    """Every process's result, by process index. If one fails, all raise the same error.

    `work` must use no collective, and return something that JSON can carry.
    """
    outcome: dict[str, Any]
    try:
        outcome = {"result": work()}
    except Exception as error:
        outcome = {"error": explain(error), "where": this_process()}
    outcomes = check_peers.gather(outcome)
    failed = [one for one in outcomes if "error" in one]
    if len(failed) == len(outcomes):
        raise UserError(failed[0]["error"])
    if failed:
        raise UserError(f"On {some([one['where'] for one in failed])}: {failed[0]['error']}")
    return [one["result"] for one in outcomes]


def this_process() -> str:
    return f"process {jax.process_index()} ({socket.gethostname()})"


def some(names: Sequence[str]) -> str:
    """A list that stays short on a large cluster."""
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more


def explain(error: Exception) -> str:
    """The cause of a failure, and what to do about it."""
    if isinstance(error, UserError | CheckpointError):
        return str(error)
    cause = f"{type(error).__name__}: {str(error).strip()[:500].rstrip('.')}."
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in cause:
        return f"{cause} Lower micro_batch, set model.remat=full, or use more devices."
    if isinstance(error, OSError):
        return f"{cause} Check the path, its permissions and its free space."
    return f"{cause} If that names no cause of yours, report it with the output of --json."
