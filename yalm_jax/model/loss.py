"""The tied output layer and its cross-entropy, a few tokens' logits at a time."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from yalm_jax.model.precision import (
    EMBEDDING_AXES,
    ComputeContext,
    Matrix,
    cotangent,
    matmul,
    weight_gradient,
)


def output_logits(
    features: jax.Array, table: jax.Array, bias: jax.Array, compute: ComputeContext
) -> jax.Array:
    """fp32 logits, from the working copies of the embedding and its bias."""
    logits = matmul("bte,ve->btv", features, table, wide=True) + bias
    return compute.layout.constrain(logits, ("batch", "sequence", "vocab"))


def fetch_output_layer(
    table: Matrix, bias: jax.Array, compute: ComputeContext
) -> tuple[jax.Array, jax.Array]:
    return compute.fetch(table, EMBEDDING_AXES), compute.layout.gather(bias, ("vocab",))


def cross_entropy(
    features: jax.Array,
    table: Matrix,
    bias: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    compute: ComputeContext,
    chunk_tokens: int,
) -> tuple[jax.Array, jax.Array]:
    """The sum over tokens of weight times cross-entropy, and the largest logit of a token that has weight."""
    rows, length = targets.shape
    sequence_ways = compute.layout.ways("sequence")
    local_rows = math.ceil(rows / compute.layout.ways("batch"))
    chunks = math.ceil(length / sequence_ways / max(1, chunk_tokens // local_rows))

    def chunked(x: jax.Array) -> jax.Array:
        # A chunk takes every n-th position, so it is spread over devices as the whole sequence is.
        padding = [(0, 0), (0, -length % (chunks * sequence_ways))] + [(0, 0)] * (x.ndim - 2)
        return jnp.moveaxis(jnp.pad(x, padding).reshape(rows, -1, chunks, *x.shape[2:]), 2, 0)

    return _chunked_loss(compute, chunked(features), table, bias, chunked(targets), chunked(weights))


def _weighted_loss(logits: jax.Array, targets: jax.Array, weights: jax.Array) -> tuple[jax.Array, ...]:
    """The loss of one chunk, its largest logit, and the gradient with respect to the logits."""
    largest = logits.max(-1)
    shifted = logits - largest[..., None]
    odds = jnp.exp(shifted)
    total = odds.sum(-1)
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    losses = jnp.log(total) - jnp.where(is_target, shifted, 0).sum(-1)
    gradient = odds * (weights / total)[..., None] - jnp.where(is_target, weights[..., None], 0)
    return (losses * weights).sum(), largest.max(where=weights > 0, initial=-jnp.inf), gradient


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked_loss(
    compute: ComputeContext,
    features: jax.Array,
    table: Matrix,
    bias: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    working_table, working_bias = fetch_output_layer(table, bias, compute)

    def chunk_loss(chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return _weighted_loss(output_logits(chunk[0], working_table, working_bias, compute), *chunk[1:])[:2]

    losses, largest = jax.lax.map(chunk_loss, (features, targets, weights))
    return losses.sum(), largest.max()


def _forward(
    compute: ComputeContext,
    features: jax.Array,
    table: Matrix,
    bias: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    """Takes the gradients while each chunk's logits exist, so they are neither kept nor computed twice."""
    working_table, working_bias = fetch_output_layer(table, bias, compute)

    def add_chunk(sums: tuple[jax.Array, ...], chunk: tuple[jax.Array, ...]) -> tuple[Any, Any]:
        logits = output_logits(chunk[0], working_table, working_bias, compute)
        losses, largest, d_logits = _weighted_loss(logits, *chunk[1:])
        narrow = d_logits.astype(compute.dtype)
        d_table = compute.layout.constrain(weight_gradient(narrow, chunk[0]), EMBEDDING_AXES)
        d_features = matmul("btv,ve->bte", narrow, working_table)
        return jax.tree.map(jnp.add, sums, (d_table, d_logits.sum((0, 1)))), (losses, largest, d_features)

    zeros = tuple(jnp.zeros(weight.shape, jnp.float32) for weight in (working_table, bias))
    (d_table, d_bias), (losses, largest, d_features) = jax.lax.scan(
        add_chunk, zeros, (features, targets, weights)
    )
    return (losses.sum(), largest.max()), (d_features, cotangent(table, d_table), d_bias.astype(bias.dtype))


def _backward(
    compute: ComputeContext, gradients: Any, cotangents: tuple[jax.Array, jax.Array]
) -> tuple[Any, ...]:
    d_loss, _ = cotangents  # the largest logit is only looked at
    return *jax.tree.map(lambda gradient: (gradient * d_loss).astype(gradient.dtype), gradients), None, None


_chunked_loss.defvjp(_forward, _backward)
