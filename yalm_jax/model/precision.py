"""Operations that read fp32 master weights, compute in bf16 and give fp32 weight gradients.

Plain `x @ w.astype(bf16)` would sum the weight gradient across devices in bf16, although the result's
type is fp32. These rules make the product itself fp32, so the reduction is too.
"""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from yalm_jax.parallel.layout import Axes, Layout

Precision = Literal["bf16", "fp16", "fp32"]
DTYPES = {"bf16": jnp.bfloat16, "fp16": jnp.float16, "fp32": jnp.float32}
EMBEDDING_AXES = ("vocab", "embed")


class Narrowed(NamedTuple):
    """A matrix that was cast once for the whole step. `wide` is never read: it only takes the gradient."""

    value: jax.Array
    wide: jax.Array


Matrix = jax.Array | Narrowed


def value_of(matrix: Matrix) -> jax.Array:
    return matrix.value if isinstance(matrix, Narrowed) else matrix


def cotangent(matrix: Matrix, gradient: jax.Array) -> Matrix:
    if isinstance(matrix, Narrowed):
        return Narrowed(jnp.zeros_like(matrix.value), gradient)
    return gradient.astype(matrix.dtype)


@dataclasses.dataclass(frozen=True)
class ComputeContext:
    """Where the model runs, in which type, and how closely it is watched."""

    layout: Layout
    precision: Precision = "bf16"
    thermometer_stride: int = 1
    recomputing: bool = False
    """Whether this is a layer whose forward pass is run again just before its backward one."""

    @property
    def dtype(self) -> Any:
        return DTYPES[self.precision]

    def fetch(self, weight: Matrix, axes: Axes) -> jax.Array:
        """The working copy of a weight: narrowed first, so that the gather moves half the bytes."""
        return self.layout.gather(value_of(weight).astype(self.dtype), axes)


def matmul(subscripts: str, left: jax.Array, right: jax.Array, wide: bool = False) -> jax.Array:
    """An einsum, with an fp32 result if `wide`. Left alone, accelerators would round fp32 operands."""
    precision = "highest" if left.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts, left, right, precision=precision, preferred_element_type=jnp.float32 if wide else None
    )


def weight_gradient(left: jax.Array, right: jax.Array) -> jax.Array:
    """The sum over all tokens of the outer products, in fp32."""
    return matmul("bti,bto->io", left, right, wide=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def affine(compute: ComputeContext, axes: Axes, x: jax.Array, kernel: Matrix, bias: jax.Array) -> jax.Array:
    return _affine_forward(compute, axes, x, kernel, bias)[0]


def _affine_forward(
    compute: ComputeContext, axes: Axes, x: jax.Array, kernel: Matrix, bias: jax.Array
) -> tuple[jax.Array, Any]:
    gathered = compute.fetch(kernel, axes)
    y = matmul("bti,io->bto", x, gathered) + compute.fetch(bias, axes[1:])
    # Keeping the sharded kernel and gathering it again means that no device accumulates whole layers.
    return y, (x, kernel, bias, gathered if compute.recomputing else None)


def _affine_backward(compute: ComputeContext, axes: Axes, saved: Any, dy: jax.Array) -> tuple[Matrix, ...]:
    x, kernel, bias, gathered = saved
    d_kernel = compute.layout.constrain(weight_gradient(x, dy), axes)
    d_bias = compute.layout.constrain(dy.sum((0, 1), dtype=jnp.float32), axes[1:])
    dx = matmul("bto,io->bti", dy, compute.fetch(kernel, axes) if gathered is None else gathered)
    return dx, cotangent(kernel, d_kernel), d_bias.astype(bias.dtype)


affine.defvjp(_affine_forward, _affine_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def lookup(compute: ComputeContext, table: Matrix, tokens: jax.Array) -> jax.Array:
    """Rows of the embedding's working copy, widened to fp32."""
    # Indexing a table that is still split aborts XLA's partitioner inside a partly manual `shard_map`.
    rows = compute.layout.constrain(compute.fetch(table, EMBEDDING_AXES), (None, None))[tokens]
    return compute.layout.constrain(rows, ("batch", "sequence", None)).astype(jnp.float32)


def _lookup_forward(compute: ComputeContext, table: Matrix, tokens: jax.Array) -> tuple[jax.Array, Any]:
    return lookup.fun(compute, table, tokens), (table, tokens)


def _lookup_backward(compute: ComputeContext, saved: Any, d_rows: jax.Array) -> tuple[Matrix, None]:
    table, tokens = saved
    d_table = jnp.zeros(value_of(table).shape, jnp.float32).at[tokens].add(d_rows)
    # Each device sums its own tokens first. Otherwise the partitioner gathers every token's gradient.
    d_table = jax.lax.with_sharding_constraint(d_table, compute.layout.gathered(EMBEDDING_AXES))
    return cotangent(table, compute.layout.constrain(d_table, EMBEDDING_AXES)), None


lookup.defvjp(_lookup_forward, _lookup_backward)


@jax.custom_vjp
def attention_scores(q: jax.Array, k: jax.Array) -> jax.Array:
    """fp32 scores. Their gradient is narrowed again, or the backward matmuls would run in fp32."""
    return matmul("bqhc,bkhc->bhqk", q, k, wide=True)


def _scores_backward(saved: tuple[jax.Array, jax.Array], d_scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    q, k = saved
    d_scores = d_scores.astype(q.dtype)
    return matmul("bhqk,bkhc->bqhc", d_scores, k), matmul("bhqk,bqhc->bkhc", d_scores, q)


attention_scores.defvjp(lambda q, k: (attention_scores.fun(q, k), (q, k)), _scores_backward)
