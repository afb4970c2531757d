"""Causal attention from XLA's own operations, for devices and settings that have no fused kernel.

Like those kernels, it keeps no scores for the backward pass, and skips a part of those that are masked.
Shapes in subscripts: b rows, h heads, q queries, k keys, c channels.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from yalm_jax.model.ops.precision import dropout, matmul

MIN_BLOCK = 64
"""Rows with room for two blocks of this many queries are halved. More blocks were no faster on a CPU."""


def repeat_heads(x: jax.Array, multiple: int) -> jax.Array:
    """Repeats each head of keys or values, until their number is a multiple of this one."""
    times = math.lcm(x.shape[2], multiple) // x.shape[2]
    return x if times == 1 else jnp.repeat(x, times, axis=2)


def within_reach(queries: jax.Array, keys: jax.Array, window: int | None) -> jax.Array:
    """Whether queries at some positions see keys at others. A window includes the query's own token."""
    return queries >= keys if window is None else (queries >= keys) & (queries - keys < window)


def causal_scores(
    q: jax.Array, k: jax.Array, documents: jax.Array | None, window: int | None, block: slice
) -> jax.Array:
    """The scaled fp32 logits of a block of queries for the keys up to its end, with -inf where masked.

    Here q and k are [batch, heads, length, channels].
    """
    visible = within_reach(jnp.arange(block.start, block.stop)[:, None], jnp.arange(block.stop), window)
    if documents is not None:
        visible &= documents[:, None, block, None] == documents[:, None, None, : block.stop]
    products = matmul("bhqc,bhkc->bhqk", q[:, :, block], k[:, :, : block.stop], to_fp32=True)
    return jnp.where(visible, products * q.shape[-1] ** -0.5, -jnp.inf)


def xla_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    documents: jax.Array | None = None,
    window: int | None = None,
    rate: float = 0.0,
    key: jax.Array | None = None,
) -> jax.Array:
    """Attention of tensors [batch, length, heads, channels], with dropout if a key is given."""
    heads_first = (repeat_heads(x, q.shape[2]).swapaxes(1, 2) for x in (q, k, v))
    return _attend(window, rate, *heads_first, documents, key).swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    window: int | None, rate: float, q: jax.Array, k: jax.Array, v: jax.Array, documents: Any, key: Any
) -> jax.Array:
    mixed = []
    for block, block_key in _blocks(q.shape[2], key):
        weights = dropout(jax.nn.softmax(causal_scores(q, k, documents, window, block)), rate, block_key)
        mixed.append(matmul("bhqk,bhkc->bhqc", weights.astype(v.dtype), v[:, :, : block.stop]))
    return jnp.concatenate(mixed, 2)


def _forward(window: int | None, rate: float, *arguments: Any) -> tuple[jax.Array, Any]:
    return _attend(window, rate, *arguments), arguments


def _backward(window: int | None, rate: float, saved: Any, d_mixed: jax.Array) -> tuple[Any, ...]:
    q, k, v, documents, key = saved
    q, k, v, d_mixed = jax.lax.optimization_barrier((q, k, v, d_mixed))  # or XLA would keep the scores
    dq, dk, dv = [], [], []
    for block, block_key in _blocks(q.shape[2], key):
        weights = jax.nn.softmax(causal_scores(q, k, documents, window, block))
        d_block, keys, values = d_mixed[:, :, block], k[:, :, : block.stop], v[:, :, : block.stop]
        d_weights = dropout(matmul("bhqc,bhkc->bhqk", d_block, values, to_fp32=True), rate, block_key)
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
        d_products = (d_scores * q.shape[-1] ** -0.5).astype(q.dtype)
        dropped = dropout(weights, rate, block_key).astype(v.dtype)
        later_keys = (0, 0), (0, 0), (0, q.shape[2] - block.stop), (0, 0)
        dq.append(matmul("bhqk,bhkc->bhqc", d_products, keys))
        dk.append(jnp.pad(matmul("bhqk,bhqc->bhkc", d_products, q[:, :, block]), later_keys))
        dv.append(jnp.pad(matmul("bhqk,bhqc->bhkc", dropped, d_block), later_keys))
    return jnp.concatenate(dq, 2), sum(dk[1:], dk[0]), sum(dv[1:], dv[0]), None, None


_attend.defvjp(_forward, _backward)


def _blocks(length: int, key: jax.Array | None) -> list[tuple[slice, jax.Array | None]]:
    """Each block of queries, with its key for dropout."""
    blocks = (
        [slice(0, length)] if length < 2 * MIN_BLOCK else [slice(0, length // 2), slice(length // 2, length)]
    )
    return [(block, None if key is None else jax.random.fold_in(key, block.start)) for block in blocks]
