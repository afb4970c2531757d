"""The only collective.

Call it from the thread that runs the training step: one that races the step's own collectives gives wrong
sums without any error. Reach it from the same line on every process, whether that process has failed or
not: under JAX 0.12, programs traced from different places do not meet, and hang.
"""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_MAX_NAME = 1024
_LIMB_BITS = 16
_LIMB_SHIFTS = np.arange(3) * _LIMB_BITS


def add_up(counts: np.ndarray) -> np.ndarray:
    """The sum over all processes of non-negative integers below 2**48."""
    if jax.process_count() == 1:
        return counts
    # Devices have no 64-bit integers by default, so the counts travel in small limbs.
    limbs = ((counts[None, ..., None] >> _LIMB_SHIFTS) % (1 << _LIMB_BITS)).astype(np.int32)
    mesh = Mesh(np.array(jax.devices()), ("devices",))
    first, *others = jax.local_devices()
    with jax.set_mesh(mesh):
        parts = [jax.device_put(limbs, first), *(jax.device_put(0 * limbs, device) for device in others)]
        stacked = jax.make_array_from_single_device_arrays(
            (mesh.size, *limbs.shape[1:]), NamedSharding(mesh, PartitionSpec("devices")), parts
        )
        total = jax.jit(_sum_rows, out_shardings=NamedSharding(mesh, PartitionSpec()))(stacked)
    return (np.asarray(total).astype(np.int64) << _LIMB_SHIFTS).sum(-1)


def from_first(name: str) -> str:
    """Process 0's name, on every process. It may be as long as a file's."""
    codes = [ord(char) for char in name] if jax.process_index() == 0 else []
    shared = add_up(np.pad(np.array(codes, np.int64), (0, _MAX_NAME - len(codes))))
    return "".join(chr(code) for code in shared if code)


def collect(own: np.ndarray) -> np.ndarray:
    """Merges floats of which each is given by one process, and is zero on the others. They travel as fp32."""
    with np.errstate(over="ignore"):
        bits = own.astype(np.float32).view(np.uint32)
    return add_up(bits.astype(np.int64)).astype(np.uint32).view(np.float32).astype(np.float64)


def anywhere(flag: bool) -> bool:
    return bool(add_up(np.array([flag], np.int64))[0])


def _sum_rows(rows: jax.Array) -> jax.Array:
    return rows.sum(0, dtype=np.int32)
