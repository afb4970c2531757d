"""The small parts of the transformer.

Modules are built abstract: each parameter is a shape that knows its logical axes and its starting
value. Nothing is allocated until real weights are bound, so they can be born sharded.
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from yalm_jax.model.precision import Compute, affine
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

    def __call__(self, x: jax.Array, compute: Compute) -> jax.Array:
        return affine(compute, self.axes, x.astype(compute.dtype), self.kernel[...], self.bias[...])


class LayerNorm(nnx.Module):
    """In fp32 throughout: its statistics, its parameters and its result."""

    def __init__(self, width: int, axis: str, layers: int | None = None) -> None:
        self.axes = (axis,)
        self.scale = declare(ParamSpec((width,), self.axes, fill=1.0), layers)
        self.bias = declare(ParamSpec((width,), self.axes), layers)

    def __call__(self, x: jax.Array, compute: Compute) -> jax.Array:
        x = x.astype(jnp.float32)
        centred = x - x.mean(-1, keepdims=True)
        normalised = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + NORM_EPSILON)
        scale, bias = (compute.layout.gather(param[...], self.axes) for param in (self.scale, self.bias))
        return normalised * scale + bias


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU. In bf16, 1 + erf would cancel to nothing for negative inputs."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    if key is None:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)
