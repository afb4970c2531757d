"""How the processes of a job agree, on values and on whether all have succeeded.

They talk through JAX's coordination service. No device takes part, so any thread may do so on a `Line` of
its own while the training step runs its collectives. All processes must make the same calls in order.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import json
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
import zstandard

from yalm_jax.errors import PeerError, exit_status

MAX_WAIT_MILLISECONDS = 4 * 3600 * 1000
"""For a process that lives but never arrives. One that dies ends the wait within `--peer-timeout`."""
FOR_EVER_MILLISECONDS = 10 * 365 * 24 * 3600 * 1000
RELEASE_SECONDS = 10
_VALUE, _FAILURE = b"v", b"f"

T = TypeVar("T")
Combine = Callable[[Iterable[bytes]], bytes]
"""Takes the processes' messages one at a time, since all together may not fit in memory."""


class Line:
    """A thread's line to the same thread of the other processes. The thread that trains has one by default.

    Lines without a name are matched by the order in which they are made, so make them on that thread.
    """

    _numbers = itertools.count()

    def __init__(self, name: str = "") -> None:
        self._name, self._rounds = f"yalm/line/{name or next(self._numbers)}", itertools.count()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Has this module's functions use the line, outside any `together` of the caller's."""
        line_token, block_token = _line.set(self), _block.set(None)
        try:
            yield
        finally:
            _line.reset(line_token)
            _block.reset(block_token)

    def exchange(self, message: bytes, combine: Combine) -> bytes:
        """Sends a message to process 0, and returns what that makes of everyone's."""
        client, number = _client(), next(self._rounds)
        key = f"{self._name}/{number}"

        def receive(name: str) -> bytes:
            content = client.blocking_key_value_get_bytes(f"{key}/{name}", MAX_WAIT_MILLISECONDS)
            return zstandard.decompress(content)

        if jax.process_index():
            client.key_value_set_bytes(f"{key}/from/{jax.process_index()}", zstandard.compress(message))
        # Unlike a wait for a key, a barrier ends when a process dies. The service keeps one for each name.
        client.wait_at_barrier(self._name, MAX_WAIT_MILLISECONDS)
        if jax.process_index():
            return receive("all")
        others = (receive(f"from/{process}") for process in range(1, jax.process_count()))
        answer = combine(itertools.chain([message], others))
        client.key_value_delete(f"{key}/from")
        client.key_value_delete(f"{self._name}/{number - 1}")  # all have read it, since all have gone on
        client.key_value_set_bytes(f"{key}/all", zstandard.compress(answer))
        return answer


@dataclasses.dataclass
class _Block:
    action: str
    failure: PeerError | None = None
    """Once it is known that another process has left the block, which then takes no more exchanges."""


_block: contextvars.ContextVar[_Block | None] = contextvars.ContextVar("block", default=None)
_line = contextvars.ContextVar("line", default=Line("training"))  # noqa: B039


@contextlib.contextmanager
def together(action: str = "") -> Iterator[None]:
    """A block that succeeds on every process or raises on every one. Blocks may nest.

    A process that fails says so in place of its next message, and raises its own error. The others raise
    `PeerError` with its exit status, saying that it could not `action`. So the errors differ in type: code
    that catches some must lie within another block. Call `raise_if_peer_failed` before a device's collective.
    """
    raise_if_peer_failed()  # in an enclosing block, whose failure this one must not take for its own
    is_outermost = _block.get() is None
    token = _block.set(block := _Block(action))
    try:
        yield
        raise_if_peer_failed()
    except Exception as error:
        if block.failure is None and jax.process_count() > 1:
            _line.get().exchange(_failure_message(error), _unless_failed(b"".join))
        # Within another block, some processes may yet catch theirs.
        vars(error)["shared_on"] = _line.get() if is_outermost else None
        raise
    finally:
        _block.reset(token)


def is_shared(error: BaseException) -> bool:
    """Whether this thread of every process is raising an error, so that none waits for this one."""
    return vars(error).get("shared_on") is _line.get()


def raise_if_peer_failed() -> None:
    """Raises `PeerError` if another process has failed. Outside `together` it does nothing."""
    if _block.get():
        barrier()


def barrier() -> None:
    _exchange(b"", b"".join)


def broadcast(content: bytes) -> bytes:
    """Process 0's bytes."""
    return _exchange(b"" if jax.process_index() else content, b"".join)


def gather(content: bytes) -> list[bytes]:
    """On process 0, every process's bytes in order. The others get none."""
    gathered: list[bytes] = []

    def keep(parts: Iterable[bytes]) -> bytes:
        gathered.extend(parts)
        return b""

    _exchange(content, keep)
    return gathered


def all_sum(own: np.ndarray) -> np.ndarray:
    """The sum over all processes. Each gets the same bits."""

    def add(parts: Iterable[bytes]) -> bytes:
        return functools.reduce(np.add, (np.frombuffer(part, own.dtype) for part in parts)).tobytes()

    return np.frombuffer(_exchange(own.tobytes(), add), own.dtype).reshape(own.shape)


def on_any_process(flag: bool) -> bool:
    """Whether the flag is true on any process."""
    return bool(all_sum(np.array(flag, np.int64)))


def all_gather(value: T) -> list[T]:
    """Every process's value as JSON would carry it, by process index."""
    return json.loads(b"[%b]" % _exchange(json.dumps(value).encode(), b",".join))


def any_of(value: T | None) -> T | None:
    """The value of the first process that has one, as JSON would carry it."""
    return next((one for one in all_gather(value) if one is not None), None)


def on_first(work: Callable[[], T]) -> T:
    """Runs `work` on process 0 alone, and gives every process its result as JSON would carry it."""
    with together():
        result = json.dumps(work(), default=vars) if jax.process_index() == 0 else ""
        return json.loads(broadcast(result.encode()))


def _exchange(value: bytes, combine: Combine) -> bytes:
    if jax.process_count() == 1:
        return combine([value])
    block = _block.get() or _Block("")
    if block.failure is None:
        answer = _line.get().exchange(_VALUE + value, _unless_failed(combine))
        if answer.startswith(_VALUE):
            return answer[1:]
        process, problem, status = json.loads(answer[1:])
        where = f"Process {process} could not {block.action}" if block.action else f"In process {process}"
        block.failure = PeerError(f"{where}: {problem}")
        block.failure.exit_status = status
    raise block.failure


def _unless_failed(combine: Combine) -> Combine:
    """Answers with the first failure, if a process sends one or the values cannot be combined."""

    def answer(messages: Iterable[bytes]) -> bytes:
        failures: list[bytes] = []

        def values() -> Iterator[bytes]:
            for message in messages:
                if message.startswith(_FAILURE):
                    failures.append(message)
                    return
                yield message[1:]

        try:
            combined = combine(values())
        except Exception as error:
            failures.append(_failure_message(error))
        return failures[0] if failures else _VALUE + combined

    return answer


def _failure_message(error: Exception) -> bytes:
    failure = jax.process_index(), str(error) or type(error).__name__, exit_status(error)
    return _FAILURE + json.dumps(failure).encode()


def _client() -> Any:
    return ocp.multihost.get_jax_distributed_client()


class Notice:
    """One message, which any process may post at any moment, and all hear. The first to be posted holds.

    Notices are matched by the order in which they are made, so make them on the thread that trains.
    """

    _numbers = itertools.count()

    def __init__(self) -> None:
        name = f"notice/{next(self._numbers)}"
        self._key = f"yalm/{name}/message"
        self._client = _client() if jax.process_count() > 1 else None
        self._own: Future[str] = Future()
        self.replies = Line(name)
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
        self._client, self._seen = _client(), None

    def beat(self) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # the coordinator is gone
            self._client.key_value_set(f"{self._FOLDER}/last", secrets.token_hex(8), allow_overwrite=True)

    def has_beaten(self) -> bool:
        """Whether any process has given one since the last call."""
        before = self._seen
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._seen = self._client.key_value_dir_get(self._FOLDER) or None
        return self._seen != before
