"""How the processes of a job agree, on numbers and on whether all have succeeded.

Call these from the thread that runs the training step: a collective that races the step's own gives wrong
sums without any error. Under JAX 0.12, programs traced from different lines do not meet, and hang. So each
is compiled once and kept, and its first use must come from the same line on every process.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from yalm_jax.excp.errors import PeerError

_MAX_NAME = 1024
_LIMB_BITS = 16
_LIMB_SHIFTS = np.arange(3) * _LIMB_BITS


@dataclasses.dataclass
class _Block:
    action: str
    failed: list[int] = dataclasses.field(default_factory=list)
    """The processes that have reported an error. Once there is one, the block takes no more collectives."""


_block: contextvars.ContextVar[_Block | None] = contextvars.ContextVar("block", default=None)


@contextlib.contextmanager
def all_or_none(action: str) -> Iterator[None]:
    """A block that succeeds on every process or raises on every one. Blocks may nest.

    Each collective in it, and its end, first asks whether anyone has failed. A process that fails answers
    that question from wherever it was and raises its own error. The others raise `PeerError`, saying that
    it could not `action`. Call `raise_if_peer_failed` before any collective that is not this module's.
    """
    raise_if_peer_failed()  # in an enclosing block, whose answer this one must not take
    if jax.process_count() > 1:
        _summation((jax.process_count(),))  # compiled here, since a failure comes to it from another line
    token = _block.set(block := _Block(action))
    try:
        yield
        raise_if_peer_failed()
    except Exception:
        if not block.failed:
            _who_failed(True)
        raise
    finally:
        _block.reset(token)


def raise_if_peer_failed() -> None:
    """Raises `PeerError` if another process has failed. Outside `all_or_none` it does nothing."""
    if block := _block.get():
        block.failed = block.failed or _who_failed(False)
        if block.failed:
            raise PeerError(
                f"Another process could not {block.action}. "
                f"The log of process {block.failed[0]} names the cause."
            )


def all_sum(counts: np.ndarray) -> np.ndarray:
    """The sum over all processes of non-negative integers below 2**48."""
    raise_if_peer_failed()
    return _all_sum(counts)


def on_any_process(flag: bool) -> bool:
    """Whether the flag is true on any process."""
    return bool(all_sum(np.array([flag], np.int64))[0])


def broadcast(name: str) -> str:
    """Sends process 0's string, of at most 1,024 characters, to every process."""
    codes = [ord(char) for char in name] if jax.process_index() == 0 else []
    shared = all_sum(np.pad(np.array(codes, np.int64), (0, _MAX_NAME - len(codes))))
    return "".join(chr(code) for code in shared if code)


def all_gather(own: np.ndarray) -> np.ndarray:
    """Gathers floats, as fp32, of which each is given by one process and is zero on the others."""
    with np.errstate(over="ignore"):
        bits = own.astype(np.float32).view(np.uint32)
    return all_sum(bits.astype(np.int64)).astype(np.uint32).view(np.float32).astype(np.float64)


def reshard(array: jax.Array | np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """`jax.device_put`, which is a collective if the array is not yet laid out that way."""
    if not (isinstance(array, jax.Array) and array.sharding.is_equivalent_to(sharding, array.ndim)):
        raise_if_peer_failed()
    return jax.device_put(array, sharding)


def _who_failed(has_failed: bool) -> list[int]:
    flags = np.zeros(jax.process_count(), np.int64)
    flags[jax.process_index()] = has_failed
    return np.flatnonzero(_all_sum(flags)).tolist()


def _all_sum(counts: np.ndarray) -> np.ndarray:
    return counts if jax.process_count() == 1 else _summation(counts.shape)(counts)


@functools.cache
def _summation(shape: tuple[int, ...]) -> Callable[[np.ndarray], np.ndarray]:
    mesh = Mesh(np.array(jax.devices()), ("devices",))
    by_device, replicated = (
        NamedSharding(mesh, PartitionSpec("devices")),
        NamedSharding(mesh, PartitionSpec()),
    )
    rows = jax.ShapeDtypeStruct((mesh.size, *shape, len(_LIMB_SHIFTS)), np.int32, sharding=by_device)
    with jax.set_mesh(mesh):
        program = jax.jit(_sum_rows, out_shardings=replicated).lower(rows).compile()

    def run(counts: np.ndarray) -> np.ndarray:
        # Devices have no 64-bit integers by default, so the counts travel in small limbs.
        limbs = ((counts[None, ..., None] >> _LIMB_SHIFTS) % (1 << _LIMB_BITS)).astype(np.int32)
        first, *others = jax.local_devices()
        with jax.set_mesh(mesh):
            parts = [jax.device_put(limbs, first), *(jax.device_put(0 * limbs, device) for device in others)]
            total = program(jax.make_array_from_single_device_arrays(rows.shape, by_device, parts))
        return (np.asarray(total).astype(np.int64) << _LIMB_SHIFTS).sum(-1)

    return run


def _sum_rows(rows: jax.Array) -> jax.Array:
    return rows.sum(0, dtype=np.int32)
