"""The layers of the transformer.

Modules are built abstract: each parameter is a shape that knows its logical axes and its initial
value. Nothing is allocated until real weights are bound, so those can be created already sharded.
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from yalm_jax.model.precision import ComputeContext, affine
from yalm_jax.parallel.layout import Axes

Params = dict[str, Any]
"""A value for each parameter, as nested dictionaries. That is also the weights' layout in a checkpoint."""

NORM_EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class ParamSpec:
    """A parameter's shape and logical axes. It starts as noise if `std` is positive, or else as `fill`."""

    shape: tuple[int, ...]
    axes: Axes
    std: float = 0.0
    fill: float = 0.0
    parts: tuple[int, ...] = ()
    """The widths of the projections that are interleaved along the last dimension, as q, k and v are."""

    @property
    def stacked(self) -> bool:
        """Whether the first dimension counts layers."""
        return self.axes[0] == "layers"

    @property
    def unstacked(self) -> "ParamSpec":
        """The spec of one layer's share."""
        return dataclasses.replace(self, shape=self.shape[1:], axes=self.axes[1:]) if self.stacked else self

    @property
    def is_matrix(self) -> bool:
        return len(self.unstacked.shape) == 2


def declare(spec: ParamSpec, layers: int | None = None) -> nnx.Param:
    """An abstract parameter; with `layers`, one for each layer, stacked."""
    if layers is not None:
        spec = dataclasses.replace(spec, shape=(layers, *spec.shape), axes=("layers", *spec.axes))
    return nnx.Param(jax.ShapeDtypeStruct(spec.shape, jnp.float32), spec=spec)


def split_parts(x: jax.Array, parts: tuple[int, ...]) -> tuple[jax.Array, ...]:
    """Separates the projections that are interleaved along the last dimension."""
    groups = x.reshape(*x.shape[:-1], -1, sum(parts))
    pieces = jnp.split(groups, list(itertools.accumulate(parts[:-1])), axis=-1)
    return tuple(piece.reshape(*x.shape[:-1], -1) for piece in pieces)


class Linear(nnx.Module):
    """A linear map with a bias. With `parts`, it is several that share their input and their storage."""

    def __init__(
        self,
        shape: tuple[int, int],
        axes: Axes,
        std: float,
        layers: int | None = None,
        parts: tuple[int, ...] = (),
    ) -> None:
        self.axes, self.parts = axes, parts
        self.kernel = declare(ParamSpec(shape, axes, std=std, parts=parts), layers)
        self.bias = declare(ParamSpec(shape[1:], axes[1:], parts=parts), layers)

    def __call__(self, x: jax.Array, compute: ComputeContext) -> jax.Array:
        weights = self.kernel.get_value(), self.bias.get_value()
        return affine(compute, self.axes, x.astype(compute.dtype), [weights])[0]

    def in_parts(self, x: jax.Array, compute: ComputeContext) -> list[jax.Array]:
        """Each part's result. A working copy may hold their weights apart, which saves copying these."""
        if isinstance(self.bias.get_value(), tuple):
            weights = zip(self.kernel.get_value(), self.bias.get_value(), strict=True)
            return affine(compute, self.axes, x.astype(compute.dtype), list(weights))
        joined = compute.constrain(self(x, compute), ("batch", "sequence", self.axes[1]))
        return list(split_parts(joined, self.parts))


class LayerNorm(nnx.Module):
    """LayerNorm with fp32 statistics and parameters. Its result has the matmuls' type, or else `dtype`."""

    def __init__(self, width: int, axis: str, layers: int | None = None) -> None:
        self.axes = (axis,)
        self.scale = declare(ParamSpec((width,), self.axes, fill=1.0), layers)
        self.bias = declare(ParamSpec((width,), self.axes), layers)

    def __call__(self, x: jax.Array, compute: ComputeContext, dtype: DTypeLike | None = None) -> jax.Array:
        scale, bias = (compute.gather(param[...], self.axes) for param in (self.scale, self.bias))
        with jax.named_scope("norm"):
            return _normalise(dtype or compute.dtype, x, scale, bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalise(dtype: DTypeLike, x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return _normalise_forward(dtype, x, scale, bias)[0]


def _normalise_forward(
    dtype: DTypeLike, x: jax.Array, scale: jax.Array, bias: jax.Array
) -> tuple[jax.Array, Any]:
    """Normalises in two passes: XLA takes the mean as it writes `x`, and then all else in one kernel.

    It makes that kernel only if nothing else reads the variance, so the backward pass takes its own.
    """
    mean = x.astype(jnp.float32).mean(-1, keepdims=True)
    x, mean = jax.lax.optimization_barrier((x, mean))
    return ((x - mean) * _inverse_deviation(x - mean) * scale + bias).astype(dtype), (x, mean, scale)


def _normalise_backward(dtype: DTypeLike, saved: Any, dy: jax.Array) -> tuple[jax.Array, ...]:
    """Takes the gradients in two passes: the means along each row, and then all else.

    The barriers make each pass read the inputs afresh. XLA would otherwise write out the terms they share.
    """
    (x, mean, scale), dy = jax.lax.optimization_barrier((saved, dy))
    means = [term.mean(-1, keepdims=True) for term in (dy * scale, dy * scale * (x - mean))]
    by_row = mean, _inverse_deviation(x - mean), *means
    x, dy, (mean, inverse, plain, weighted) = jax.lax.optimization_barrier((x, dy, by_row))
    normalised = (x - mean) * inverse
    dx = (dy * scale - plain - normalised * (weighted * inverse)) * inverse
    return dx.astype(x.dtype), (dy * normalised).sum((0, 1)), dy.sum((0, 1), dtype=jnp.float32)


def _inverse_deviation(centred: jax.Array) -> jax.Array:
    return jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + NORM_EPSILON)


_normalise.defvjp(_normalise_forward, _normalise_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def add_branch(dtype: DTypeLike, stream: jax.Array, branch: jax.Array) -> jax.Array:
    """The residual sum of the fp32 stream and a branch of type `dtype`."""
    return stream + branch


def _add_branch_backward(dtype: DTypeLike, _: None, d_stream: jax.Array) -> tuple[jax.Array, jax.Array]:
    # The barrier has one kernel write both, and keeps the branch's readers from casting their own.
    return jax.lax.optimization_barrier((d_stream, d_stream.astype(dtype)))


add_branch.defvjp(lambda _, stream, branch: (stream + branch, None), _add_branch_backward)


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU, in fp32. In bf16, 1 + erf would cancel to nothing for negative inputs."""
    x32 = x.astype(jnp.float32)
    return (0.5 * x32 * (1 + jax.lax.erf(x32 * 0.5**0.5))).astype(x.dtype)


@functools.partial(jax.checkpoint, prevent_cse=False)  # or a scan would keep its fp32 terms for every layer
def geglu(hidden: jax.Array, gate: jax.Array) -> jax.Array:
    return gelu(hidden) * gate


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    if key is None:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)
