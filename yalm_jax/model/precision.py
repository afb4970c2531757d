"""Operations that read fp32 master weights, compute in bf16 and give fp32 weight gradients.

Plain `x @ w.astype(bf16)` would sum the weight gradient across devices in bf16, although the result's
type is fp32. These rules make the product itself fp32, so the reduction is too.
"""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from yalm_jax.parallel.layout import Axes, Layout

Precision = Literal["bf16", "fp16", "fp32"]
DTYPES = {"bf16": jnp.bfloat16, "fp16": jnp.float16, "fp32": jnp.float32}
EMBEDDING_AXES = ("vocab", "embed")


class CastMatrix(NamedTuple):
    """A matrix that was cast once for the whole step. `fp32` is never read: it only takes the gradient."""

    value: jax.Array
    fp32: jax.Array


Matrix = jax.Array | CastMatrix
LinearMaps = list[tuple[Matrix, jax.Array | None]]
"""A kernel for each, and any bias."""


def value_of(matrix: Matrix) -> jax.Array:
    return matrix.value if isinstance(matrix, CastMatrix) else matrix


def cotangent(matrix: Matrix, gradient: jax.Array) -> Matrix:
    """An fp32 gradient, in the form that a custom VJP must return for this matrix."""
    if isinstance(matrix, CastMatrix):
        return CastMatrix(jnp.zeros_like(matrix.value), gradient)
    return gradient.astype(matrix.dtype)


@dataclasses.dataclass(frozen=True)
class ComputeContext:
    """The layout and the precision in which a model runs. Without a mesh, it constrains no sharding."""

    layout: Layout = Layout(None)
    precision: Precision = "bf16"
    thermometer_stride: int = 1
    rematerialized: bool = False
    """Whether this is a layer whose forward pass is run again just before its backward one."""

    @property
    def dtype(self) -> DTypeLike:
        return DTYPES[self.precision]

    @property
    def has_mesh(self) -> bool:
        return self.layout.mesh is not None

    def ways(self, axis: str) -> int:
        """The number of shards along a logical axis."""
        return self.layout.ways(axis) if self.has_mesh else 1

    def constrain(self, x: jax.Array, axes: Axes) -> jax.Array:
        return self.layout.constrain(x, axes) if self.has_mesh else x

    def gather(self, weight: jax.Array, axes: Axes) -> jax.Array:
        return self.layout.gather(weight, axes) if self.has_mesh else weight

    def fetch(self, weight: Matrix, axes: Axes) -> jax.Array:
        """A weight ready for a matmul. It is cast first, so that the gather moves half the bytes."""
        return self.gather(value_of(weight).astype(self.dtype), axes)


def matmul(subscripts: str, left: jax.Array, right: jax.Array, to_fp32: bool = False) -> jax.Array:
    """An einsum, with an fp32 result if `to_fp32`. Operands in fp32 are never rounded to TF32."""
    precision = "highest" if left.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts, left, right, precision=precision, preferred_element_type=jnp.float32 if to_fp32 else None
    )


def weight_gradient(left: jax.Array, right: jax.Array) -> jax.Array:
    """The sum over all tokens of the outer products, in fp32."""
    return matmul("bti,bto->io", left, right, to_fp32=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def affine(compute: ComputeContext, axes: Axes, x: jax.Array, weights: LinearMaps) -> list[jax.Array]:
    """x @ kernel + bias for each pair of weights. `axes` are the kernels' logical axes."""
    return _affine_forward(compute, axes, x, weights)[0]


def _affine_forward(
    compute: ComputeContext, axes: Axes, x: jax.Array, weights: LinearMaps
) -> tuple[list[jax.Array], Any]:
    kernels = [compute.fetch(kernel, axes) for kernel, _ in weights]
    ys = []
    for kernel, (_, bias) in zip(kernels, weights, strict=True):
        product = matmul("bti,io->bto", x, kernel)
        ys.append(product if bias is None else product + compute.fetch(bias, axes[1:]))
    # Keeping the sharded kernel and gathering it again means that no device accumulates whole layers.
    return ys, (x, weights, kernels if compute.rematerialized else None)


def _affine_backward(
    compute: ComputeContext, axes: Axes, saved: Any, dys: list[jax.Array]
) -> tuple[jax.Array, LinearMaps]:
    x, weights, kernels = saved
    kernels = kernels or [compute.fetch(kernel, axes) for kernel, _ in weights]
    d_weights = []
    for (kernel, bias), dy in zip(weights, dys, strict=True):
        d_kernel = compute.constrain(weight_gradient(x, dy), axes)
        d_bias = compute.constrain(dy.sum((0, 1), dtype=jnp.float32), axes[1:])
        d_weights.append((cotangent(kernel, d_kernel), None if bias is None else d_bias.astype(bias.dtype)))
    dxs = [matmul("bto,io->bti", dy, kernel) for dy, kernel in zip(dys, kernels, strict=True)]
    # With the new product on the left, cuBLAS does each addition inside the matmul.
    return functools.reduce(lambda total, dx: dx + total, dxs), d_weights


affine.defvjp(_affine_forward, _affine_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def lookup(compute: ComputeContext, table: Matrix, tokens: jax.Array) -> jax.Array:
    """Rows of the embedding's working copy, cast to fp32."""
    return _lookup_forward(compute, table, tokens)[0]


def _lookup_forward(compute: ComputeContext, table: Matrix, tokens: jax.Array) -> tuple[jax.Array, Any]:
    # Indexing a table that is still split aborts XLA's partitioner inside a partly manual `shard_map`.
    rows = compute.constrain(compute.fetch(table, EMBEDDING_AXES), (None, None))[tokens]
    return compute.constrain(rows, ("batch", "sequence", None)).astype(jnp.float32), (table, tokens)


def _lookup_backward(compute: ComputeContext, saved: Any, d_rows: jax.Array) -> tuple[Matrix, None]:
    table, tokens = saved
    d_table = jnp.zeros(value_of(table).shape, jnp.float32).at[tokens].add(d_rows)
    if compute.has_mesh:
        # Each device sums its own tokens first. Otherwise the partitioner gathers every token's gradient.
        # In a partly manual `shard_map`, a scatter into a split table aborts it as indexing does.
        axes = (None, None) if compute.layout.mesh.manual_axes else EMBEDDING_AXES
        d_table = jax.lax.with_sharding_constraint(d_table, compute.layout.gathered(axes))
    return cotangent(table, compute.constrain(d_table, EMBEDDING_AXES)), None


lookup.defvjp(_lookup_forward, _lookup_backward)


@jax.custom_vjp
def attention_scores(q: jax.Array, k: jax.Array) -> jax.Array:
    """q · k in fp32. Its gradient is cast to q's type, or the backward matmuls would run in fp32."""
    return _scores_forward(q, k)[0]


def _scores_forward(q: jax.Array, k: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return matmul("bqhc,bkhc->bhqk", q, k, to_fp32=True), (q, k)


def _scores_backward(saved: tuple[jax.Array, jax.Array], d_scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    q, k = saved
    d_scores = d_scores.astype(q.dtype)
    return matmul("bhqk,bkhc->bqhc", d_scores, k), matmul("bhqk,bqhc->bkhc", d_scores, q)


attention_scores.defvjp(_scores_forward, _scores_backward)
