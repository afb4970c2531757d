"""Initial weights that a seed gives again, bit for bit, on any backend and for any part of a tensor.

`jax.random.normal` promises neither. Here each entry is an integer hash of its position, times one
fp32 constant.
"""

import dataclasses
import hashlib
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import boxes

_WORDS = 3
_CENTRE = _WORDS * 0xFFFF
_SPREAD = math.sqrt(2 * _WORDS * (2**32 - 1) / 12)


@dataclasses.dataclass(frozen=True)
class Normal:
    """Initial weights that a chain can store as a seed. Each entry is a sum of six uniforms.

    Args:
      seed: an integer. Give each weight its own.
      std: the standard deviation.

    Example:
      >>> initial = excp.Normal(seed=1, std=0.02)
      >>> params = {"w": initial((64, 64))}
      >>> chain = excp.Chain(initial={"params": {"w": initial}})
    """

    seed: int
    std: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", operator.index(self.seed))
        object.__setattr__(self, "std", float(self.std))
        if not 1e-20 <= self.std <= 1e20:
            raise CheckpointError(
                f"std must be from 1e-20 to 1e20, not {self.std}. A plain number is a constant."
            )

    def __call__(self, shape: tuple[int, ...]) -> jax.Array:
        """The fp32 tensor. Under `jax.jit` with `out_shardings`, each device draws only its shard."""
        return self._draw(jnp, shape, boxes.whole(shape))

    def _draw(self, xp: Any, shape: tuple[int, ...], box: boxes.Box) -> Any:
        if not shape:
            return self._draw(xp, (1,), ((0, 1),)).reshape(())
        keys = np.frombuffer(hashlib.sha256(str(self.seed).encode()).digest(), "<u4")
        *leading, column = xp.meshgrid(
            *(xp.arange(start, stop, dtype=np.uint32) for start, stop in box), indexing="ij", sparse=True
        )
        row = xp.zeros((1,) * len(shape), np.uint32)
        for index, length in zip(leading, shape, strict=False):
            row = row * np.uint32(length) + index
        total = np.uint32(0)
        for row_key, column_key in keys[: 2 * _WORDS].reshape(_WORDS, 2):
            word = _mix(_mix(row ^ row_key) + _mix(column ^ column_key))
            total = total + (word >> 16) + (word & 0xFFFF)
        return (total.astype(np.int32) - _CENTRE).astype(np.float32) * np.float32(self.std / _SPREAD)


Initial = Normal | float
"""How a tensor starts: as noise, or as a constant."""


def initial_values(initial: Initial, shape: tuple[int, ...], box: boxes.Box) -> np.ndarray:
    """A box of a tensor's initial values, in fp32 on the host."""
    if isinstance(initial, Normal):
        return initial._draw(np, shape, box)
    return np.full(boxes.shape(box), initial, np.float32)


def _mix(word: Any) -> Any:
    """MurmurHash3's finalizer."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)
