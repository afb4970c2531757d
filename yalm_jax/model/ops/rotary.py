"""The rotary embedding (RoPE), and the scalings that stretch it over a longer context."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.model.architecture import Architecture


def frequencies(arch: Architecture) -> np.ndarray:
    """The angle by which each pair of channels turns from one position to the next.

    Linear scaling slows every pair alike. Llama 3's and YaRN slow those that made few turns within the
    original length, and spare the quick. Between the two, one goes by a pair's turns and one by its number.
    """
    pairs = np.arange(arch.rotary_size // 2)
    plain, slowed = arch.rotary_base ** (-pairs / len(pairs)), 1 / arch.rotary_scale
    if arch.rotary_scaling == "linear":
        return plain * slowed
    if arch.rotary_scaling == "llama3":
        turns = plain * arch.rotary_original_length / (2 * np.pi)
        return plain * np.interp(turns, (arch.rotary_low_turns, arch.rotary_high_turns), (slowed, 1))

    def pair_with(turns: float) -> float:
        return len(pairs) * math.log(arch.rotary_original_length / (2 * math.pi * turns), arch.rotary_base)

    # The ramp ends at whole pairs, within the limits of YaRN's own code.
    first = max(math.floor(pair_with(arch.yarn_high_turns)), 0)
    last = min(math.ceil(pair_with(arch.yarn_low_turns)), arch.rotary_size - 1)
    return plain * (1 + (slowed - 1) * np.clip((pairs - first) / (last - first or 1), 0, 1))


def gain(arch: Architecture) -> float:
    """What the rotated channels are multiplied by. YaRN sharpens attention with it."""
    return (arch.yarn_gain or 1 + 0.1 * math.log(arch.rotary_scale)) if arch.rotary_scaling == "yarn" else 1.0


@functools.partial(jax.jit, static_argnums=(0, 3))  # or the program would hold the tables once for each layer
def rotate(
    arch: Architecture, x: jax.Array, positions: jax.Array | None = None, length: int | None = None
) -> jax.Array:
    """Rotates the first d channels of [batch, length, heads, channels], pairing channel i with i + d/2.

    Positions count from 0, unless each token is given its own, below `length`.
    """
    angles = np.arange(length or x.shape[1])[:, None, None, None] * frequencies(arch)
    tables = (
        (gain(arch) * table).astype(np.float32) for table in (np.cos(angles), np.sin(angles) * [[-1], [1]])
    )
    cos, signed_sin = (table if positions is None else jnp.asarray(table)[positions] for table in tables)
    turning, still = x[..., : arch.rotary_size], x[..., arch.rotary_size :]
    halves = turning.reshape(*x.shape[:-1], 2, -1).astype(jnp.float32)
    turned = (halves * cos + jnp.flip(halves, -2) * signed_sin).astype(x.dtype).reshape(turning.shape)
    return jnp.concatenate([turned, still], -1) if still.size else turned
