"""The small parts of the transformer.

Modules are built abstract: each parameter is a shape that knows its logical axes and its starting
value. Nothing is allocated until real weights are bound, so they can be born sharded.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from yalm_jax.model.precision import ComputeContext, affine
from yalm_jax.parallel.layout import Axes

NORM_EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class ParamSpec:
    """A parameter starts as normal noise if `std` is positive, and otherwise as the constant `fill`."""

    shape: tuple[int, ...]
    axes: Axes
    std: float = 0.0
    fill: float = 0.0

    @property
    def stacked(self) -> bool:
        """Whether the first dimension counts layers."""
        return self.axes[0] == "layers"

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) - self.stacked == 2


def declare(spec: ParamSpec, layers: int | None = None) -> nnx.Param:
    """An abstract parameter; with `layers`, one for each layer, stacked."""
    if layers is not None:
        spec = dataclasses.replace(spec, shape=(layers, *spec.shape), axes=("layers", *spec.axes))
    return nnx.Param(jax.ShapeDtypeStruct(spec.shape, jnp.float32), spec=spec)


class Linear(nnx.Module):
    def __init__(self, shape: tuple[int, int], axes: Axes, std: float, layers: int | None = None) -> None:
        self.axes = axes
        self.kernel = declare(ParamSpec(shape, axes, std=std), layers)
        self.bias = declare(ParamSpec(shape[1:], axes[1:]), layers)

    def __call__(self, x: jax.Array, compute: ComputeContext) -> jax.Array:
        return affine(compute, self.axes, x.astype(compute.dtype), self.kernel.get_value(), self.bias[...])


class LayerNorm(nnx.Module):
    """Its statistics and parameters are fp32. The result is rounded for a matmul, unless told otherwise."""

    def __init__(self, width: int, axis: str, layers: int | None = None) -> None:
        self.axes = (axis,)
        self.scale = declare(ParamSpec((width,), self.axes, fill=1.0), layers)
        self.bias = declare(ParamSpec((width,), self.axes), layers)

    def __call__(self, x: jax.Array, compute: ComputeContext, dtype: Any = None) -> jax.Array:
        scale, bias = (compute.layout.gather(param[...], self.axes) for param in (self.scale, self.bias))
        with jax.named_scope("norm"):
            return _normalise(dtype or compute.dtype, x, scale, bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalise(dtype: Any, x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return _normalise_forward(dtype, x, scale, bias)[0]


def _normalise_forward(dtype: Any, x: jax.Array, scale: jax.Array, bias: jax.Array) -> tuple[jax.Array, Any]:
    wide = x.astype(jnp.float32)
    mean = wide.mean(-1, keepdims=True)
    inverse = jax.lax.rsqrt(jnp.square(wide - mean).mean(-1, keepdims=True) + NORM_EPSILON)
    return ((wide - mean) * inverse * scale + bias).astype(dtype), (x, mean, inverse, scale)


def _normalise_backward(dtype: Any, saved: Any, dy: jax.Array) -> tuple[jax.Array, ...]:
    """Each half reads the inputs afresh. XLA would otherwise write the terms that they share out in fp32."""

    def terms(x: jax.Array, mean: jax.Array, inverse: jax.Array, dy: jax.Array) -> tuple[jax.Array, ...]:
        return (x - mean) * inverse, dy.astype(jnp.float32)

    x, mean, inverse, scale = saved
    inputs = jax.lax.optimization_barrier((x, mean, inverse, dy))
    normalised, dy = terms(*inputs)
    scaled = dy * scale
    dx = scaled - scaled.mean(-1, keepdims=True) - normalised * (scaled * normalised).mean(-1, keepdims=True)
    normalised, dy = terms(*jax.lax.optimization_barrier(inputs))
    return (dx * inverse).astype(x.dtype), (dy * normalised).sum((0, 1)), dy.sum((0, 1))


_normalise.defvjp(_normalise_forward, _normalise_backward)


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU. In bf16, 1 + erf would cancel to nothing for negative inputs."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


@functools.partial(jax.checkpoint, prevent_cse=False)  # or a scan would keep its fp32 terms for every layer
def geglu(hidden: jax.Array, gate: jax.Array) -> jax.Array:
    return gelu(hidden) * gate


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    if key is None:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)
