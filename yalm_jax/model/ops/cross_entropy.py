"""The output layer and its cross-entropy, a few tokens' logits at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from yalm_jax.errors import require
from yalm_jax.model.ops.precision import (
    EMBEDDING_AXES,
    MATMUL_AXES,
    ComputeContext,
    Matrix,
    cotangent,
    matmul,
    weight_gradient,
)

LOGIT_AXES = ("batch", "sequence", "vocab")


class Objective(NamedTuple):
    """What a token pays."""

    z_loss: float = 0.0
    """Times the squared logarithm of its softmax's denominator, as in PaLM."""
    token_loss: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    """A function of the logits and the targets, in place of the cross-entropy."""


class Chunk(NamedTuple):
    """The tokens whose logits exist at one time."""

    features: jax.Array
    targets: jax.Array
    weights: jax.Array


class Watched(NamedTuple):
    """What the loss shows to the thermometers. It has no gradient."""

    row_sums: jax.Array
    """Each row's part of the loss."""
    largest_logit: jax.Array
    """Of the tokens that have weight."""


def output_logits(
    features: jax.Array, table: jax.Array, bias: jax.Array, compute: ComputeContext
) -> jax.Array:
    """fp32 logits, from what `fetch_output_layer` gives."""
    return compute.constrain(matmul("bte,ve->btv", features, table, to_fp32=True) + bias, LOGIT_AXES)


def fetch_output_layer(
    table: Matrix, bias: jax.Array, compute: ComputeContext
) -> tuple[jax.Array, jax.Array]:
    """The output embedding and the fp32 bias, gathered for `output_logits`."""
    return compute.fetch(table, EMBEDDING_AXES), compute.gather(bias, ("vocab",))


def chunked_loss(
    features: jax.Array,
    table: Matrix,
    bias: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    compute: ComputeContext,
    chunk_tokens: int,
    objective: Objective,
) -> tuple[jax.Array, Watched]:
    """The sum over tokens of weight times loss.

    When it is differentiated, the matmul's result is rounded to the working type, as in Megatron.
    The bias and the softmax are fp32 either way.
    """
    chunks = _in_chunks(Chunk(features, targets, weights), compute, chunk_tokens)
    if (token_loss := objective.token_loss) and compute.has_mesh and compute.layout.mesh.manual_axes:
        # Indexing a split vocabulary aborts XLA's partitioner inside a partly manual `shard_map`.
        objective = objective._replace(
            token_loss=lambda logits, ids: token_loss(compute.constrain(logits, MATMUL_AXES), ids)
        )
    return _chunked_loss(compute, objective, chunks, table, bias)


def token_cross_entropies(
    features: jax.Array,
    table: Matrix,
    bias: jax.Array,
    targets: jax.Array,
    compute: ComputeContext,
    chunk_tokens: int,
) -> jax.Array:
    """Each token's cross-entropy."""
    output_layer, (rows, length) = fetch_output_layer(table, bias, compute), targets.shape
    losses = jax.lax.map(
        lambda chunk: _token_losses(output_logits(chunk.features, *output_layer, compute), chunk)[0],
        _in_chunks(Chunk(features, targets, jnp.ones(targets.shape)), compute, chunk_tokens),
    )
    return jnp.moveaxis(losses, 0, 2).reshape(rows, -1)[:, :length]


def _in_chunks(tokens: Chunk, compute: ComputeContext, chunk_tokens: int) -> Chunk:
    rows, length = tokens.targets.shape
    sequence_ways = compute.ways("sequence")
    local_rows = math.ceil(rows / compute.ways("batch"))
    chunks = math.ceil(length / sequence_ways / max(1, chunk_tokens // local_rows))

    def chunked(x: jax.Array) -> jax.Array:
        # A chunk takes every Nth position, so it is spread over devices as the whole sequence is.
        padding = [(0, 0), (0, -length % (chunks * sequence_ways))] + [(0, 0)] * (x.ndim - 2)
        return jnp.moveaxis(jnp.pad(x, padding).reshape(rows, -1, chunks, *x.shape[2:]), 2, 0)

    return jax.tree.map(chunked, tokens)


def _token_losses(logits: jax.Array, chunk: Chunk) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each token's loss, and its softmax's largest logit and denominator."""
    largest = logits.max(-1, keepdims=True)
    total = jnp.exp(logits - largest).sum(-1, keepdims=True)
    losses = jnp.log(total[..., 0]) - jnp.where(_is_target(logits, chunk), logits - largest, 0).sum(-1)
    return losses, largest, total


def _softmax_loss(logits: jax.Array, chunk: Chunk, objective: Objective) -> tuple[Watched, Any]:
    """A chunk's losses and largest logit, and each token's softmax statistics."""
    losses, largest, total = _token_losses(logits, chunk)
    if objective.token_loss:
        losses = objective.token_loss(logits, chunk.targets)
        require(
            jnp.shape(losses) == chunk.targets.shape,
            f"model.loss must give each token's loss, {chunk.targets.shape}, not {jnp.shape(losses)}.",
        )
        losses = jnp.where(chunk.weights > 0, losses, 0)
    if objective.z_loss:
        losses += objective.z_loss * jnp.square(largest + jnp.log(total))[..., 0]
    watched = largest[..., 0].max(where=chunk.weights > 0, initial=-jnp.inf)
    return Watched((losses * chunk.weights).sum(1), watched), (largest, total)


def _logit_gradient(
    logits: jax.Array, chunk: Chunk, objective: Objective, largest: jax.Array, total: jax.Array
) -> jax.Array:
    weights, z_loss = chunk.weights[..., None], objective.z_loss
    if objective.token_loss:
        gradient = jax.grad(lambda x: _softmax_loss(x, chunk, objective)[0].row_sums.sum())(logits)
        return jnp.where(weights > 0, gradient, 0)
    d_log_total = weights * (1 + 2 * z_loss * (largest + jnp.log(total))) if z_loss else weights
    d_logits = jnp.exp(logits - largest) * (d_log_total / total)
    return d_logits - jnp.where(_is_target(logits, chunk), weights, 0)


def _over_chunks(chunks: Watched) -> tuple[jax.Array, Watched]:
    row_sums = chunks.row_sums.sum(0)
    return row_sums.sum(), Watched(row_sums, chunks.largest_logit.max())


def _is_target(logits: jax.Array, chunk: Chunk) -> jax.Array:
    return jnp.arange(logits.shape[-1]) == chunk.targets[..., None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chunked_loss(
    compute: ComputeContext, objective: Objective, chunks: Chunk, table: Matrix, bias: jax.Array
) -> tuple[jax.Array, Watched]:
    output_layer = fetch_output_layer(table, bias, compute)

    def measure(chunk: Chunk) -> Watched:
        return _softmax_loss(output_logits(chunk.features, *output_layer, compute), chunk, objective)[0]

    return _over_chunks(jax.lax.map(measure, chunks))


def _forward(
    compute: ComputeContext, objective: Objective, chunks: Chunk, table: Matrix, bias: jax.Array
) -> tuple[tuple[jax.Array, Watched], Any]:
    """Takes the gradients while each chunk's logits exist, so they are neither kept nor computed twice."""
    working_table, working_bias = fetch_output_layer(table, bias, compute)

    def add_chunk(sums: tuple[jax.Array, ...], chunk: Chunk) -> tuple[Any, Any]:
        products = compute.constrain(matmul("bte,ve->btv", chunk.features, working_table), LOGIT_AXES)
        statistics = _softmax_loss(products + working_bias, chunk, objective)
        # The barrier makes the gradient's pass read the bf16 products again, and not fp32 terms.
        products, (measured, (largest, total)) = jax.lax.optimization_barrier((products, statistics))
        d_logits = _logit_gradient(products + working_bias, chunk, objective, largest, total)
        d_products = d_logits.astype(compute.dtype)
        d_table = compute.constrain(weight_gradient(d_products, chunk.features), EMBEDDING_AXES)
        d_features = matmul("btv,ve->bte", d_products, working_table)
        return jax.tree.map(jnp.add, sums, (d_table, d_logits.sum((0, 1)))), (measured, d_features)

    zeros = tuple(jnp.zeros(weight.shape, jnp.float32) for weight in (working_table, bias))
    (d_table, d_bias), (watched, d_features) = jax.lax.scan(add_chunk, zeros, chunks)
    return _over_chunks(watched), (d_features, cotangent(table, d_table), d_bias.astype(bias.dtype))


def _backward(
    compute: ComputeContext, objective: Objective, saved: Any, cotangents: tuple[jax.Array, Watched]
) -> tuple[Any, ...]:
    d_loss, _ = cotangents
    d_features, d_table, d_bias = jax.tree.map(lambda x: (x * d_loss).astype(x.dtype), saved)
    return Chunk(d_features, None, None), d_table, d_bias  # type: ignore[arg-type]


_chunked_loss.defvjp(_forward, _backward)
