"""The tied output layer and its cross-entropy, a few tokens' logits at a time."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from yalm_jax.model.precision import EMBEDDING_AXES, Compute, matmul, weight_gradient


def output_logits(features: jax.Array, table: jax.Array, bias: jax.Array, compute: Compute) -> jax.Array:
    """fp32 logits, from the working copies of the embedding and its bias."""
    logits = matmul("bte,ve->btv", features, table, wide=True) + bias
    return compute.layout.constrain(logits, ("batch", "sequence", "vocab"))


def fetch_output_layer(table: jax.Array, bias: jax.Array, compute: Compute) -> tuple[jax.Array, jax.Array]:
    return compute.fetch(table, EMBEDDING_AXES), compute.layout.gather(bias, ("vocab",))


def cross_entropy(
    features: jax.Array,
    table: jax.Array,
    bias: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    compute: Compute,
    chunk_tokens: int,
) -> jax.Array:
    """The sum over tokens of weight times cross-entropy."""
    rows, length = targets.shape
    sequence_ways = compute.layout.ways("sequence")
    local_rows = math.ceil(rows / compute.layout.ways("batch"))
    chunks = math.ceil(length / sequence_ways / max(1, chunk_tokens // local_rows))

    def chunked(x: jax.Array) -> jax.Array:
        # A chunk takes every n-th position, so it is spread over devices as the whole sequence is.
        padding = [(0, 0), (0, -length % (chunks * sequence_ways))] + [(0, 0)] * (x.ndim - 2)
        return jnp.moveaxis(jnp.pad(x, padding).reshape(rows, -1, chunks, *x.shape[2:]), 2, 0)

    return _chunked_loss(compute, chunked(features), table, bias, chunked(targets), chunked(weights))


def _weighted_loss(logits: jax.Array, targets: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The loss of one chunk, and its gradient with respect to the logits."""
    shifted = logits - logits.max(-1, keepdims=True)
    odds = jnp.exp(shifted)
    total = odds.sum(-1)
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    losses = jnp.log(total) - jnp.where(is_target, shifted, 0).sum(-1)
    gradient = odds * (weights / total)[..., None] - jnp.where(is_target, weights[..., None], 0)
    return (losses * weights).sum(), gradient


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked_loss(
    compute: Compute,
    features: jax.Array,
    table: jax.Array,
    bias: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    table, bias = fetch_output_layer(table, bias, compute)

    def chunk_loss(chunk: tuple[jax.Array, ...]) -> jax.Array:
        return _weighted_loss(output_logits(chunk[0], table, bias, compute), *chunk[1:])[0]

    return jax.lax.map(chunk_loss, (features, targets, weights)).sum()


def _forward(
    compute: Compute,
    features: jax.Array,
    table: jax.Array,
    bias: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
) -> tuple[jax.Array, Any]:
    """Takes the gradients while each chunk's logits exist, so they are neither kept nor computed twice."""
    working_table, working_bias = fetch_output_layer(table, bias, compute)

    def add_chunk(sums: tuple[jax.Array, ...], chunk: tuple[jax.Array, ...]) -> tuple[Any, jax.Array]:
        logits = output_logits(chunk[0], working_table, working_bias, compute)
        loss, d_logits = _weighted_loss(logits, *chunk[1:])
        narrow = d_logits.astype(compute.dtype)
        d_table = compute.layout.constrain(weight_gradient(narrow, chunk[0]), EMBEDDING_AXES)
        d_features = matmul("btv,ve->bte", narrow, working_table)
        return jax.tree.map(jnp.add, sums, (loss, d_table, d_logits.sum((0, 1)))), d_features

    zeros = tuple(jnp.zeros(shape, jnp.float32) for shape in ((), table.shape, bias.shape))
    (loss, d_table, d_bias), d_features = jax.lax.scan(add_chunk, zeros, (features, targets, weights))
    return loss, (d_features, d_table.astype(table.dtype), d_bias.astype(bias.dtype))


def _backward(compute: Compute, gradients: Any, d_loss: jax.Array) -> tuple[jax.Array | None, ...]:
    return *((gradient * d_loss).astype(gradient.dtype) for gradient in gradients), None, None


_chunked_loss.defvjp(_forward, _backward)
