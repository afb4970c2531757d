"""Agreement between a job's processes, through JAX's coordination service.

No device takes part, so a background thread may agree while the training step runs its collectives.
"""

import contextlib
import itertools
import json
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp

from yalm_jax.errors import UserError
from yalm_jax.parallel.faults import exit_status

MAX_WAIT_MILLISECONDS = 4 * 3600 * 1000
"""For a process that lives but never arrives. One that dies ends the wait within `--peer-timeout`."""
FOR_EVER_MILLISECONDS = 10 * 365 * 24 * 3600 * 1000
RELEASE_SECONDS = 10

T = TypeVar("T")


class PeerFailure(UserError):
    """Another process failed. It carries that failure's exit status."""


class Peers:
    """One thread's line to the same thread of the other processes. All must make the same calls in order."""

    def __init__(self, name: str) -> None:
        self._keys = (f"yalm/{name}/{number}" for number in itertools.count())

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Ends when every process has come to its end, and raises on all of them if it raises on any."""
        try:
            yield
        except Exception as error:
            if not is_shared(error):
                self._exchange([str(error) or type(error).__name__, exit_status(error)])
                error.is_shared = True  # type: ignore[attr-defined]
            raise
        if failures := self._exchange(None):
            process, (message, status) = min(failures.items())
            failure = PeerFailure(f"In process {process}: {message}")
            failure.exit_status, failure.is_shared = status, True  # type: ignore[attr-defined]
            raise failure

    def barrier(self) -> None:
        with self.together():
            pass

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on process 0 alone, and gives every process its result as JSON would carry it."""
        with self.together():
            result = json.dumps(work(), default=vars) if jax.process_index() == 0 else None
        return json.loads(self._exchange(result)[0])

    def gather(self, value: T) -> list[T]:
        """Every process's value as JSON would carry it, by process index."""
        return [boxed[0] for _, boxed in sorted(self._exchange([value]).items())]

    def any_of(self, value: T | None) -> T | None:
        """The value of the first process that has one, as JSON would carry it."""
        values = self._exchange(value)
        return values[min(values)] if values else None

    def _exchange(self, value: Any) -> dict[int, Any]:
        """Every process's value other than None."""
        if jax.process_count() == 1:
            return {} if value is None else {0: value}
        client, key = ocp.multihost.get_jax_distributed_client(), next(self._keys)
        if value is not None:
            client.key_value_set(f"{key}/{jax.process_index()}", json.dumps(value))
        client.wait_at_barrier(key, MAX_WAIT_MILLISECONDS)
        return {
            int(name.rpartition("/")[2]): json.loads(text) for name, text in client.key_value_dir_get(key)
        }


class Notice:
    """One message, which any process may post at any moment, and all hear. The first to be posted holds.

    Notices are matched by the order in which they are made, so make them on the thread that trains.
    """

    _numbers = itertools.count()

    def __init__(self) -> None:
        name = f"notice/{next(self._numbers)}"
        self._key = f"yalm/{name}/message"
        self._client = ocp.multihost.get_jax_distributed_client() if jax.process_count() > 1 else None
        self._own: Future[str] = Future()
        self.replies = Peers(name)
        """For the threads that have heard it."""

    def post(self, message: Any) -> None:
        """Does nothing if another message came first, or if the coordinator is gone."""
        with contextlib.suppress(InvalidStateError, jax.errors.JaxRuntimeError):
            if self._client:
                self._client.key_value_set(self._key, json.dumps(message))
            else:
                self._own.set_result(json.dumps(message))

    @contextlib.contextmanager
    def awaited(self, hear: Callable[[Any], None]) -> Iterator[None]:
        """Has a thread call `hear` with the message, or with None once a process has left this block."""
        listener = threading.Thread(target=lambda: hear(self._message()), name="notice", daemon=True)
        listener.start()
        try:
            yield
        finally:
            self.post(None)  # a thread that is still inside the runtime may abort Python's exit
            listener.join(RELEASE_SECONDS)

    def _message(self) -> Any:
        if not self._client:
            return json.loads(self._own.result())
        try:
            return json.loads(self._client.blocking_key_value_get(self._key, FOR_EVER_MILLISECONDS))
        except jax.errors.JaxRuntimeError:  # the coordinator is gone, for which JAX ends this process
            return None


class Pulse:
    """A sign of life, which any process may give and any may look for. None waits for another."""

    _FOLDER = "yalm/pulse"

    def __init__(self) -> None:
        self._client, self._seen = ocp.multihost.get_jax_distributed_client(), None

    def beat(self) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # the coordinator is gone
            self._client.key_value_set(f"{self._FOLDER}/last", secrets.token_hex(8), allow_overwrite=True)

    def has_beaten(self) -> bool:
        """Whether any process has given one since the last call."""
        before = self._seen
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._seen = self._client.key_value_dir_get(self._FOLDER) or None
        return self._seen != before


def is_shared(error: BaseException) -> bool:
    """Whether every process is raising an error at this point, so that none waits for this one."""
    return getattr(error, "is_shared", False)


peers = Peers("training")
"""For the thread that runs the training step."""
