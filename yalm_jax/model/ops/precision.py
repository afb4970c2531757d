"""Operations that read fp32 master weights, compute in bf16 and give fp32 weight gradients.

Plain `x @ w.astype(bf16)` would sum the weight gradient across devices in bf16, although the result's
type is fp32. These rules make the product itself fp32, so the reduction is too.
"""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from yalm_jax.errors import UserError
from yalm_jax.parallel.layout import Layout
from yalm_jax.parallel.rules import Axes

Precision = Literal["bf16", "fp16", "fp32"]
DTYPES = {"bf16": jnp.bfloat16, "fp16": jnp.float16, "fp32": jnp.float32}
EMBEDDING_AXES = ("vocab", "embed")
STREAM_AXES, MATMUL_AXES = ("batch", "stream", None), ("batch", "sequence", None)


class CastMatrix(NamedTuple):
    """A matrix that was cast once for the whole step. `fp32` is never read: it only takes the gradient."""

    value: jax.Array
    fp32: jax.Array

    def __getitem__(self, index: Any) -> NoReturn:
        """As a tuple, it would give a user's `self.weight[0]` the whole matrix, and no gradient."""
        raise UserError("A part must take a matrix's values through self.ctx.read or self.ctx.einsum.")


Matrix = jax.Array | CastMatrix


def value_of(matrix: Matrix) -> jax.Array:
    return matrix.value if isinstance(matrix, CastMatrix) else matrix


def cotangent(matrix: Matrix, gradient: jax.Array) -> Matrix:
    """An fp32 gradient, in the form that a custom VJP must return for this matrix."""
    if isinstance(matrix, CastMatrix):
        return type(matrix)(jnp.zeros_like(matrix.value), gradient)
    return gradient.astype(matrix.dtype)


@dataclasses.dataclass(frozen=True)
class ComputeContext:
    """The layout and the precision in which a model runs. Without a mesh, it constrains no sharding."""

    layout: Layout = Layout(None)
    precision: Precision = "bf16"
    thermometer_stride: int = 1
    rematerialized: bool = False
    """Whether this is a layer whose forward pass is run again just before its backward one."""
    scanned: bool = False
    """Whether this is a layer of a scan, whose weights and activations are slices of stacks."""

    @property
    def dtype(self) -> DTypeLike:
        return DTYPES[self.precision]

    @property
    def has_mesh(self) -> bool:
        return self.layout.mesh is not None

    def of(self, param: Any) -> "ComputeContext":
        """The context in which to fetch a parameter and sum its gradient, since a rule may name it."""
        return dataclasses.replace(self, layout=self.layout.of(param.spec.name))

    def ways(self, axis: str | None) -> int:
        """The number of shards along a logical axis."""
        return self.layout.ways(axis) if self.has_mesh else 1

    def constrain(self, x: jax.Array, axes: Axes) -> jax.Array:
        return self.layout.constrain(x, axes) if self.has_mesh else x

    def for_matmul(self, normed: jax.Array) -> jax.Array:
        """Under sequence parallelism, gathers the positions once they have the matmuls' type."""
        return self.constrain(self.constrain(normed, STREAM_AXES), MATMUL_AXES)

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


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU, in fp32. In bf16, 1 + erf would cancel to nothing for negative inputs."""
    x32 = x.astype(jnp.float32)
    return (0.5 * x32 * (1 + jax.lax.erf(x32 * 0.5**0.5))).astype(x.dtype)


def silu(x: jax.Array) -> jax.Array:
    return jax.nn.silu(x.astype(jnp.float32)).astype(x.dtype)


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    if key is None:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def weight_gradient(left: jax.Array, right: jax.Array) -> jax.Array:
    """The sum over all tokens of the outer products, in fp32."""
    return matmul("bti,bto->io", left, right, to_fp32=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def project(compute: ComputeContext, axes: Axes, x: jax.Array, kernels: list[Matrix]) -> list[jax.Array]:
    """x @ kernel for each kernel. `axes` are the kernels' logical axes."""
    return _project_forward(compute, axes, x, kernels)[0]


def _project_forward(
    compute: ComputeContext, axes: Axes, x: jax.Array, kernels: list[Matrix]
) -> tuple[list[jax.Array], Any]:
    fetched = [compute.fetch(kernel, axes) for kernel in kernels]
    # Keeping the sharded kernel and gathering it again means that no device accumulates whole layers.
    saved = x, kernels, fetched if compute.rematerialized else None
    return [matmul("bti,io->bto", x, kernel) for kernel in fetched], saved


def _project_backward(
    compute: ComputeContext, axes: Axes, saved: Any, dys: list[jax.Array]
) -> tuple[jax.Array, list[Matrix]]:
    x, kernels, fetched = saved
    if not compute.scanned:  # or a CPU would compute x again as it transposes it, an entry at a time
        x = jax.lax.optimization_barrier(x)
    fetched = fetched or [compute.fetch(kernel, axes) for kernel in kernels]
    d_kernels = [compute.constrain(weight_gradient(x, dy), axes) for dy in dys]
    dxs = [matmul("bto,io->bti", dy, kernel) for dy, kernel in zip(dys, fetched, strict=True)]
    # With the new product on the left, cuBLAS does each addition inside the matmul.
    return functools.reduce(lambda total, dx: dx + total, dxs), list(map(cotangent, kernels, d_kernels))


project.defvjp(_project_forward, _project_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def contract(
    compute: ComputeContext, subscripts: tuple[str, ...], axes: Axes, x: jax.Array, weight: Matrix
) -> jax.Array:
    """Any einsum of x and a weight. `subscripts` are those of the two and of the result."""
    return matmul("{},{}->{}".format(*subscripts), x, compute.fetch(weight, axes))


def _contract_forward(*arguments: Any) -> tuple[jax.Array, Any]:
    return contract(*arguments), arguments[-2:]


def _contract_backward(
    compute: ComputeContext, subscripts: tuple[str, ...], axes: Axes, saved: Any, dy: jax.Array
) -> tuple[jax.Array, Matrix]:
    (x, weight), (of_x, of_weight, of_y) = saved, subscripts
    d_weight = compute.constrain(matmul(f"{of_x},{of_y}->{of_weight}", x, dy, to_fp32=True), axes)
    return matmul(f"{of_y},{of_weight}->{of_x}", dy, compute.fetch(weight, axes)), cotangent(weight, d_weight)


contract.defvjp(_contract_forward, _contract_backward)


@jax.custom_vjp
def widen(weight: Matrix) -> jax.Array:
    """A weight's values in fp32."""
    return value_of(weight).astype(jnp.float32)


widen.defvjp(lambda weight: (widen(weight), weight), lambda weight, dy: (cotangent(weight, dy),))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def add_bias(compute: ComputeContext, axes: Axes, x: jax.Array, bias: jax.Array) -> jax.Array:
    """x + bias, in x's type."""
    return x + compute.gather(bias.astype(x.dtype), axes)


def _add_bias_forward(compute: ComputeContext, axes: Axes, x: jax.Array, bias: jax.Array) -> tuple[Any, Any]:
    return add_bias(compute, axes, x, bias), bias


def _add_bias_backward(
    compute: ComputeContext, axes: Axes, bias: jax.Array, dy: jax.Array
) -> tuple[Any, Any]:
    # Told that dy is rounded, XLA sums it in the kernel that writes it. Otherwise it may write an fp32 copy.
    rounded = jax.lax.reduce_precision(dy, jnp.finfo(dy.dtype).nexp, jnp.finfo(dy.dtype).nmant)
    return dy, compute.constrain(rounded.sum((0, 1), dtype=jnp.float32), axes).astype(bias.dtype)


add_bias.defvjp(_add_bias_forward, _add_bias_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def add_projection(
    compute: ComputeContext,
    axes: Axes,
    stream: jax.Array,
    x: jax.Array,
    kernel: Matrix,
    bias: jax.Array | None,
) -> jax.Array:
    """stream + x @ kernel + bias: the end of a residual branch."""
    return _add_projection_forward(compute, axes, stream, x, kernel, bias)[0]


def _add_projection_forward(
    compute: ComputeContext,
    axes: Axes,
    stream: jax.Array,
    x: jax.Array,
    kernel: Matrix,
    bias: jax.Array | None,
) -> tuple[jax.Array, Any]:
    fetched = compute.fetch(kernel, axes)
    # A product that crosses devices stays narrow, and cuBLAS cannot add a bias as it writes to a stack.
    if compute.ways(axes[0]) * compute.ways("stream") > 1 or compute.scanned:
        branch = compute.constrain(matmul("bti,io->bto", x, fetched), STREAM_AXES)
    else:
        # With an fp32 product, cuBLAS adds the stream inside the matmul. Unless both are matrices, XLA has it
        # overwrite the stream, which it must then copy first.
        branch = matmul("ti,io->to", x.reshape(-1, x.shape[-1]), fetched, to_fp32=True)
    branch = branch.astype(stream.dtype)
    if bias is not None:
        branch += compute.gather(bias.astype(stream.dtype), axes[1:])
    total = compute.constrain((stream.reshape(branch.shape) + branch).reshape(stream.shape), STREAM_AXES)
    return total, ((x, [kernel], [fetched] if compute.rematerialized else None), bias)


def _add_projection_backward(compute: ComputeContext, axes: Axes, saved: Any, d_stream: jax.Array) -> Any:
    projected, bias = saved
    # The barrier has one kernel write both, and keeps the matmuls from casting their own.
    d_stream, d_branch = jax.lax.optimization_barrier((d_stream, d_stream.astype(compute.dtype)))
    d_branch = compute.constrain(d_branch, STREAM_AXES)
    dx, (d_kernel,) = _project_backward(compute, axes, projected, [d_branch])
    d_bias = None if bias is None else _add_bias_backward(compute, axes[1:], bias, d_branch)[1]
    return d_stream, dx, d_kernel, d_bias


add_projection.defvjp(_add_projection_forward, _add_projection_backward)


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
