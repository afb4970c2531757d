"""Rotary position embedding (RoPE)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.model.architecture import Architecture


def frequencies(arch: Architecture) -> np.ndarray:
    """The angle by which each pair of channels turns from one position to the next.

    Llama 3's scaling slows the pairs that made few turns within the original length, and spares the quick.
    """
    half = arch.rotary_size // 2
    plain = arch.rotary_base ** (-np.arange(half) / half)
    turns = plain * arch.rotary_original_length / (2 * np.pi)
    return plain * np.interp(
        turns, (arch.rotary_low_turns, arch.rotary_high_turns), (1 / arch.rotary_scale, 1)
    )


@functools.partial(jax.jit, static_argnums=(0, 3))  # or the program would hold the tables once for each layer
def rotate(
    arch: Architecture, x: jax.Array, positions: jax.Array | None = None, length: int | None = None
) -> jax.Array:
    """Rotates the first d channels of [batch, length, heads, channels], pairing channel i with i + d/2.

    Positions count from 0, unless each token is given its own, below `length`.
    """
    angles = np.arange(length or x.shape[1])[:, None, None, None] * frequencies(arch)
    tables = np.cos(angles).astype(np.float32), (np.sin(angles) * [[-1], [1]]).astype(np.float32)
    cos, signed_sin = (table if positions is None else jnp.asarray(table)[positions] for table in tables)
    turning, still = x[..., : arch.rotary_size], x[..., arch.rotary_size :]
    halves = turning.reshape(*x.shape[:-1], 2, -1).astype(jnp.float32)
    turned = (halves * cos + jnp.flip(halves, -2) * signed_sin).astype(x.dtype).reshape(turning.shape)
    return jnp.concatenate([turned, still], -1) if still.size else turned
