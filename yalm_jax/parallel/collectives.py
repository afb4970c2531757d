"""How the processes of a job agree, on values and on whether all have succeeded.

They talk through JAX's coordination service. No device takes part, so any thread may do so while the
training step runs its own collectives.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np
import orbax.checkpoint as ocp
import zstandard

from yalm_jax.errors import PeerError

MAX_WAIT_MILLISECONDS = 4 * 3600 * 1000
"""For a process that lives but never arrives. JAX itself ends a job of which one has died."""
_VALUE, _FAILURE = b"v", b"f"
_line_numbers = itertools.count()

Combine = Callable[[Iterable[bytes]], bytes]
"""Takes the processes' messages one at a time, since all together may not fit in memory."""


class Line:
    """A thread's line to the same thread of the other processes. All must make the same calls on it.

    Lines are matched by the order in which they are made, so make them on the thread that trains.
    """

    def __init__(self) -> None:
        self._name, self._rounds = f"excp/{next(_line_numbers)}", itertools.count()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Has this module's functions use the line, outside any `all_or_none` of the caller's."""
        tokens = _line.set(self), _block.set(None)
        try:
            yield
        finally:
            _line.reset(tokens[0])
            _block.reset(tokens[1])

    def exchange(self, message: bytes, combine: Combine) -> bytes:
        """Sends a message to process 0, and returns what that makes of everyone's, which it must all take."""
        client, number = ocp.multihost.get_jax_distributed_client(), next(self._rounds)
        key = f"{self._name}/{number}"

        def receive(name: str) -> bytes:
            return zstandard.decompress(
                client.blocking_key_value_get_bytes(f"{key}/{name}", MAX_WAIT_MILLISECONDS)
            )

        if jax.process_index():
            client.key_value_set_bytes(f"{key}/from/{jax.process_index()}", zstandard.compress(message))
            return receive("all")
        answer = combine(
            itertools.chain([message], (receive(f"from/{n}") for n in range(1, jax.process_count())))
        )
        client.key_value_delete(f"{key}/from")
        client.key_value_delete(f"{self._name}/{number - 1}")  # all have read it, since all have gone on
        client.key_value_set_bytes(f"{key}/all", zstandard.compress(answer))
        return answer


@dataclasses.dataclass
class _Block:
    action: str
    has_failed: bool = False
    """Whether all know that one has failed. The block then takes no more exchanges."""


_block: contextvars.ContextVar[_Block | None] = contextvars.ContextVar("block", default=None)
_line = contextvars.ContextVar("line", default=Line())  # noqa: B039


@contextlib.contextmanager
def all_or_none(action: str) -> Iterator[None]:
    """A block that succeeds on every process or raises on every one. Blocks may nest.

    A process that fails says so in place of its next message, and raises its own error. The others raise
    `PeerError`, saying that it could not `action`. Call `raise_if_peer_failed` before a device's collective.
    """
    raise_if_peer_failed()  # in an enclosing block, whose failure this one must not take for its own
    token = _block.set(block := _Block(action))
    try:
        yield
        raise_if_peer_failed()
    except Exception as error:
        if not block.has_failed and jax.process_count() > 1:
            problem = (str(error) or type(error).__name__).encode(errors="replace")
            _line.get().exchange(_FAILURE + problem, _unless_failed(b"".join))
        raise
    finally:
        _block.reset(token)


def raise_if_peer_failed() -> None:
    """Raises `PeerError` if another process has failed. Outside `all_or_none` it does nothing."""
    if _block.get():
        _exchange(b"", b"".join)


def all_sum(own: np.ndarray) -> np.ndarray:
    """The sum over all processes. Each gets the same bits."""

    def add(parts: Iterable[bytes]) -> bytes:
        return functools.reduce(np.add, (np.frombuffer(part, own.dtype) for part in parts)).tobytes()

    return np.frombuffer(_exchange(own.tobytes(), add), own.dtype).reshape(own.shape)


def on_any_process(flag: bool) -> bool:
    """Whether the flag is true on any process."""
    return bool(all_sum(np.array(flag, np.int64)))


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


def _exchange(value: bytes, combine: Combine) -> bytes:
    if jax.process_count() == 1:
        return combine([value])
    answer = _line.get().exchange(_VALUE + value, _unless_failed(combine))
    if answer.startswith(_VALUE):
        return answer[1:]
    process, problem = json.loads(answer[1:])
    block = _block.get() or _Block("go on")
    block.has_failed = True
    raise PeerError(f"Process {process} could not {block.action}: {problem}")


def _unless_failed(combine: Combine) -> Combine:
    """Answers with the first failure, if a process sends one or the values cannot be combined."""

    def answer(messages: Iterable[bytes]) -> bytes:
        failures: list[tuple[int, str]] = []

        def values() -> Iterator[bytes]:
            for process, message in enumerate(messages):
                if message.startswith(_FAILURE):
                    failures.append((process, message[1:].decode()))
                elif not failures:
                    yield message[1:]

        remaining = values()
        try:
            combined = combine(remaining)
        except Exception as error:
            failures.append((0, repr(error)))
            list(remaining)
        return _FAILURE + json.dumps(failures[0]).encode() if failures else _VALUE + combined

    return answer
