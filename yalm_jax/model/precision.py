"""Operations that read fp32 master weights, compute in bf16 and give fp32 weight gradients.

Plain `x @ w.astype(bf16)` would sum the weight gradient across devices in bf16, although the result's
type is fp32. These rules make the product itself fp32, so the reduction is too.
"""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp

from yalm_jax.parallel.layout import Axes, Layout

Precision = Literal["bf16", "fp32"]
DTYPES = {"bf16": jnp.bfloat16, "fp32": jnp.float32}
EMBEDDING_AXES = ("vocab", "embed")


@dataclasses.dataclass(frozen=True)
class Compute:
    """Where the model runs, and in which type."""

    layout: Layout
    precision: Precision = "bf16"

    @property
    def dtype(self) -> Any:
        return DTYPES[self.precision]

    def fetch(self, weight: jax.Array, axes: Axes) -> jax.Array:
        """The working copy of a weight: narrowed first, so that the gather moves half the bytes."""
        return self.layout.gather(weight.astype(self.dtype), axes)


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
def affine(compute: Compute, axes: Axes, x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    return matmul("bti,io->bto", x, compute.fetch(kernel, axes)) + compute.fetch(bias, axes[1:])


def _affine_forward(
    compute: Compute, axes: Axes, x: jax.Array, kernel: jax.Array, bias: jax.Array
) -> tuple[jax.Array, Any]:
    # Keeping the sharded kernel and gathering it again means that no device accumulates whole layers.
    return affine.fun(compute, axes, x, kernel, bias), (x, kernel, bias)


def _affine_backward(compute: Compute, axes: Axes, saved: Any, dy: jax.Array) -> tuple[jax.Array, ...]:
    x, kernel, bias = saved
    d_kernel = compute.layout.constrain(weight_gradient(x, dy), axes)
    d_bias = compute.layout.constrain(dy.sum((0, 1), dtype=jnp.float32), axes[1:])
    dx = matmul("bto,io->bti", dy, compute.fetch(kernel, axes))
    return dx, d_kernel.astype(kernel.dtype), d_bias.astype(bias.dtype)


affine.defvjp(_affine_forward, _affine_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def lookup(compute: Compute, table: jax.Array, tokens: jax.Array) -> jax.Array:
    """Rows of the embedding's working copy, widened to fp32."""
    rows = compute.fetch(table, EMBEDDING_AXES)[tokens]
    return compute.layout.constrain(rows, ("batch", "sequence", None)).astype(jnp.float32)


def _lookup_forward(compute: Compute, table: jax.Array, tokens: jax.Array) -> tuple[jax.Array, Any]:
    return lookup.fun(compute, table, tokens), (table, tokens)


def _lookup_backward(compute: Compute, saved: Any, d_rows: jax.Array) -> tuple[jax.Array, None]:
    table, tokens = saved
    d_table = jnp.zeros(table.shape, jnp.float32).at[tokens].add(d_rows)
    # Each device sums its own tokens first. Otherwise the partitioner gathers every token's gradient.
    d_table = jax.lax.with_sharding_constraint(d_table, compute.layout.gathered(EMBEDDING_AXES))
    return compute.layout.constrain(d_table, EMBEDDING_AXES).astype(table.dtype), None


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
