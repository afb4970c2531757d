"""The layers of the transformer.

Modules are built abstract: each parameter is a shape that knows its logical axes and its initial
value. Nothing is allocated until real weights are bound, so those can be created already sharded.
"""

import dataclasses
import itertools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from yalm_jax.model.architecture import Activation, Architecture
from yalm_jax.model.ops.norm import normalise
from yalm_jax.model.ops.precision import ComputeContext, Matrix, add_bias, add_projection, project
from yalm_jax.model.ops.tape import NO_TAPE, Tape
from yalm_jax.parallel.layout import Axes

Params = dict[str, Any]
"""A value for each parameter, as nested dictionaries. That is also the weights' layout in a checkpoint."""

Kind = Literal["matrix", "embedding", "vector"]


@dataclasses.dataclass(frozen=True)
class ParamSpec:
    """A parameter's shape and logical axes. It starts as noise if `std` is positive, or else as `fill`."""

    shape: tuple[int, ...]
    axes: Axes
    kind: Kind
    """A matrix lies in the last two dimensions. Any before them count matrices, as layers or experts do."""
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
        """Whether it is a matrix or an embedding. Those take weight decay, and the matmuls' type."""
        return self.kind != "vector"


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
    """A linear map. With `parts`, it is several that share their input and their storage."""

    def __init__(
        self,
        shape: tuple[int, int],
        axes: Axes,
        std: float,
        layers: int | None = None,
        has_bias: bool = True,
        parts: tuple[int, ...] = (),
    ) -> None:
        self.axes, self.parts = axes, parts
        self.kernel = declare(ParamSpec(shape, axes, "matrix", std=std, parts=parts), layers)
        self.bias = (
            declare(ParamSpec(shape[1:], axes[1:], "vector", parts=parts), layers) if has_bias else None
        )

    def __call__(self, x: jax.Array, compute: ComputeContext, tape: Tape = NO_TAPE) -> jax.Array:
        return self._apply([self.kernel.get_value()], [_value(self.bias)], x, compute, tape)[0]

    def in_parts(self, x: jax.Array, compute: ComputeContext, tape: Tape = NO_TAPE) -> list[jax.Array]:
        """Each part's result. A working copy holds their weights apart, which saves copying these."""
        if type(kernels := self.kernel.get_value()) is tuple:
            return self._apply(list(kernels), _value(self.bias) or [None] * len(kernels), x, compute, tape)
        joined = compute.constrain(self(x, compute, tape), ("batch", "sequence", self.axes[1]))
        return list(split_parts(joined, self.parts))

    def add_to(self, stream: jax.Array, x: jax.Array, compute: ComputeContext) -> jax.Array:
        """The residual stream plus the map's result."""
        kernel, bias = self.kernel.get_value(), _value(self.bias)
        return add_projection(compute, self.axes, stream, x.astype(compute.dtype), kernel, bias)

    def _apply(
        self, kernels: list[Matrix], biases: list[Any], x: jax.Array, compute: ComputeContext, tape: Tape
    ) -> list[jax.Array]:
        # The products are kept without their biases, because cuBLAS cannot add one as it writes to a stack.
        products = project(compute, self.axes, x.astype(compute.dtype), kernels)
        products = [tape.product(product, ("batch", "sequence", self.axes[1])) for product in products]
        return [
            product if bias is None else add_bias(compute, self.axes[1:], product, bias)
            for product, bias in zip(products, biases, strict=True)
        ]


class Norm(nnx.Module):
    """LayerNorm or RMSNorm, with fp32 statistics and parameters. RMSNorm neither centres nor has a bias."""

    def __init__(self, shape: Architecture, width: int, axis: str | None, layers: int | None = None) -> None:
        self.axes, self.epsilon = (axis,), shape.norm_epsilon
        self.scale = declare(ParamSpec((width,), self.axes, "vector", fill=1.0), layers)
        self.bias = (
            declare(ParamSpec((width,), self.axes, "vector"), layers) if shape.norm == "layer" else None
        )

    def __call__(self, x: jax.Array, compute: ComputeContext, dtype: DTypeLike | None = None) -> jax.Array:
        """The result has the matmuls' type, or else `dtype`."""
        weights = self.scale.get_value(), _value(self.bias)
        scale, bias = jax.tree.map(lambda weight: compute.gather(weight, self.axes), weights)
        with jax.named_scope("norm"):
            return normalise(dtype or compute.dtype, self.epsilon, compute.scanned, x, scale, bias)


def _value(param: nnx.Param | None) -> Any:
    return None if param is None else param.get_value()


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU, in fp32. In bf16, 1 + erf would cancel to nothing for negative inputs."""
    x32 = x.astype(jnp.float32)
    return (0.5 * x32 * (1 + jax.lax.erf(x32 * 0.5**0.5))).astype(x.dtype)


def activate(kind: Activation, hidden: jax.Array, gate: jax.Array | None) -> jax.Array:
    """The feed-forward's nonlinearity, times the linear branch if there is one."""
    active = (
        jax.nn.silu(hidden.astype(jnp.float32)).astype(hidden.dtype) if kind == "swiglu" else gelu(hidden)
    )
    return active if gate is None else active * gate


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    if key is None:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)
