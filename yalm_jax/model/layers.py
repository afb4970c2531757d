"""Parameters, and the modules that parts are made of.

Modules are built abstract: each parameter is a shape that knows its logical axes and its initial
value. Nothing is allocated until real weights are bound, so those can be created already sharded.
"""

import contextlib
import dataclasses
import inspect
import itertools
import math
import typing
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from yalm_jax.errors import UserError, require
from yalm_jax.model.architecture import INIT_STD, Architecture, Options
from yalm_jax.model.ops.context import Context
from yalm_jax.model.ops.norm import normalise
from yalm_jax.model.ops.precision import MATMUL_AXES, STREAM_AXES, Matrix, add_bias, add_projection, project
from yalm_jax.model.ops.tape import NO_TAPE, Tape
from yalm_jax.parallel.rules import WEIGHT_AXES, Axes
from yalm_jax.registry import Registry

Params = dict[str, Any]
"""A value for each parameter, as nested dictionaries. That is also the weights' layout in a checkpoint."""
Path = tuple[str, ...]
Kind = Literal["matrix", "embedding", "vector", "balance"]
"""The last is a router's bias: a vector that the experts' loads move, in place of the optimizer."""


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
    name: str = ""
    """Its path in a checkpoint, by which a sharding rule names it. The model fills it in."""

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
        return self.kind in ("matrix", "embedding")


def parameter(
    shape: tuple[int, ...],
    axes: Axes,
    kind: Kind,
    std: float = 0.0,
    fill: float = 0.0,
    parts: tuple[int, ...] = (),
) -> nnx.Param:
    """Declares a parameter. A part uses it through `ctx.read` or `ctx.einsum`.

    Args:
      shape: its dimensions.
      axes: for each, what it is split like over a mesh: "hidden", "ffn", "heads", "experts", or None.
      kind: "matrix", which may have leading axes, "embedding" or "vector". Only vectors stay in fp32 and
        have no weight decay. Muon takes matrices.
      std: the deviation of the noise that it starts as.
      fill: its initial value, if `std` is 0.
      parts: see `ParamSpec`.
    """
    require(
        len(axes) == len(shape) > 0 and set(axes) <= {None, *WEIGHT_AXES},
        f"A parameter of shape {shape} needs at least one dimension, and for each an axis: hidden, ffn, "
        f"heads, experts or None. It has {axes}.",
    )
    require(
        kind in typing.get_args(Kind) and (kind in ("vector", "balance") or len(shape) > 1),
        f"A parameter is a vector, or with two dimensions or more a matrix or an embedding. "
        f"One of shape {shape} has the kind {kind!r}.",
    )
    spec = ParamSpec(tuple(shape), tuple(axes), kind, std, fill, parts)
    return nnx.Param(jax.ShapeDtypeStruct(spec.shape, jnp.float32), spec=spec)


def set_name(param: nnx.Param, path: Path) -> None:
    param.set_metadata(spec=dataclasses.replace(param.spec, name="/".join(path)))


def parameters(module: nnx.Module) -> dict[Path, nnx.Param]:
    """A module's parameters by their paths. It may have no other state, but for the whole model's `rngs`."""
    found = {
        tuple(map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable) and path[0] != "rngs"
    }
    for path, variable in found.items():
        require(
            "spec" in variable.get_metadata(),
            f"{'.'.join(path)} is not a declared parameter. Make a part of Linear, Norm and parameter from "
            "yalm_jax.extend, which say how a weight is split and how it starts. It can have no other "
            "state, and no random numbers of its own.",
        )
    return typing.cast(dict[Path, nnx.Param], found)


class Part(nnx.Module):
    """A module that runs in a layer. While it is called, `self.ctx` is that layer's `Context`."""

    ctx: Context

    def __call__(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    def flops_per_token(self, length: int) -> float:
        """The forward FLOPs of a token in a row of `length`, without attention's scores.

        By default each token meets each matrix once.
        """
        specs = (param.spec for param in parameters(self).values())
        return 2 * sum(math.prod(spec.shape) for spec in specs if spec.kind == "matrix")

    def extra_bytes_per_token(self, length: int) -> int:
        """What the backward pass keeps of a token, besides the inputs and results of the matrices."""
        return 0


def attach(module: nnx.Module, ctx: Context) -> None:
    """Gives every part of a module its context."""
    for _, inner in list(nnx.iter_graph(module)):
        if isinstance(inner, Part):
            inner.ctx = ctx


def build_part(registry: Registry[type[Part]], key: str, arch: Architecture) -> Part:
    """The part that `model.KEY` names, with the options of `model.KEY_options`."""
    name, options = getattr(arch, key), getattr(arch, f"{key}_options")
    part, what = registry[name], f"model.{key}={name}"
    require(isinstance(part, type) and issubclass(part, Part), f"{what} must be a subclass of extend.Part.")
    require_options(part.__init__, options, what, key)
    return part(arch, **options)  # type: ignore[call-arg]


def require_options(function: Callable[..., Any], options: Options, what: str, key: str) -> None:
    """Refuses options that a function does not take after its first two arguments."""
    signature = inspect.signature(function)
    try:
        signature.bind(None, None, **options)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[2:]) or "none"
        raise UserError(f"{what} does not fit model.{key}_options: {error}. Its options: {known}.") from None


class Linear(Part):
    """A linear map of the last dimension, in the matmuls' type, with an fp32 weight gradient.

    Args:
      shape: [inputs, outputs].
      axes: as for `parameter`.
      std: of the kernel's initial noise. Use `arch.residual_std` where the result joins the stream.
      has_bias: whether to add one.
      scope: the line of a profile that its time goes to.
      parts: for a `FusedLinear`.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        axes: Axes,
        std: float = INIT_STD,
        has_bias: bool = False,
        scope: str | None = None,
        parts: tuple[int, ...] = (),
    ) -> None:
        self.axes, self.scope, self.parts = tuple(axes), scope, parts
        self.kernel = parameter(shape, axes, "matrix", std, parts=parts)
        self.bias = parameter(shape[1:], axes[1:], "vector", parts=parts) if has_bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        compute, kernel, bias = self.ctx.compute.of(self.kernel), self.kernel.get_value(), _value(self.bias)
        if x.ndim != 3:
            return self(x.reshape(len(x), -1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        x = x.astype(compute.dtype)
        if self.axes[1] not in ("hidden", "embed"):
            return self._apply([kernel], [bias], x, self.ctx.tape)[0]

        def add_to(stream: jax.Array) -> jax.Array:
            with self._scope():
                return add_projection(compute, self.axes, stream, x, kernel, bias)

        # What goes to the stream is split as that is, and the backward pass does not need it.
        y = compute.constrain(self._apply([kernel], [bias], x, NO_TAPE)[0], STREAM_AXES)
        self.ctx.offer_sum(y, add_to)
        return y

    def _apply(self, kernels: list[Matrix], biases: list[Any], x: jax.Array, tape: Tape) -> list[jax.Array]:
        compute = self.ctx.compute
        with self._scope():
            # The products are kept without their biases: cuBLAS cannot add one as it writes to a stack.
            products = project(compute.of(self.kernel), self.axes, x, kernels)
            products = [tape.product(product, ("batch", "sequence", self.axes[1])) for product in products]
            return [
                product if bias is None else add_bias(compute.of(self.bias), self.axes[1:], product, bias)
                for product, bias in zip(products, biases, strict=True)
            ]

    def _scope(self) -> contextlib.AbstractContextManager[Any]:
        return jax.named_scope(self.scope) if self.scope else contextlib.nullcontext()


class FusedLinear(Linear):
    """Several linear maps that share their input and their storage, with the widths `parts` in each turn."""

    def in_parts(self, x: jax.Array) -> list[jax.Array]:
        """Each map's result. A working copy holds their weights apart, which saves copying these."""
        compute, axes = self.ctx.compute, ("batch", "sequence", self.axes[1])
        if type(kernels := self.kernel.get_value()) is tuple:
            biases = _value(self.bias) or [None] * len(kernels)
            results = self._apply(list(kernels), biases, x.astype(compute.dtype), self.ctx.tape)
        else:
            results = list(split_parts(compute.constrain(self(x), axes), self.parts))
        return [compute.constrain(result, axes) for result in results]


def split_parts(x: jax.Array, parts: tuple[int, ...]) -> tuple[jax.Array, ...]:
    """Separates the projections that are interleaved along the last dimension."""
    groups = x.reshape(*x.shape[:-1], -1, sum(parts))
    pieces = jnp.split(groups, list(itertools.accumulate(parts[:-1])), axis=-1)
    return tuple(piece.reshape(*x.shape[:-1], -1) for piece in pieces)


class Norm(Part):
    """LayerNorm or RMSNorm of the last dimension, as `arch.norm` says. It computes in fp32."""

    def __init__(self, arch: Architecture, width: int, axis: str | None = None) -> None:
        self.axes, self.epsilon, self.has_offset = (axis,), arch.norm_epsilon, arch.norm_offset
        self.scale = parameter((width,), self.axes, "vector", fill=0.0 if self.has_offset else 1.0)
        self.bias = parameter((width,), self.axes, "vector") if arch.norm == "layer" else None

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        """The result has the matmuls' type, or else `dtype`."""
        compute = self.ctx.compute
        scale = compute.of(self.scale).gather(self.scale.get_value(), self.axes)
        bias = None if self.bias is None else compute.of(self.bias).gather(self.bias.get_value(), self.axes)
        with jax.named_scope("norm"):
            gain = 1 + scale.astype(jnp.float32) if self.has_offset else scale
            return normalise(dtype or compute.dtype, self.epsilon, compute.scanned, x, gain, bias)


class PreNorm(Norm):
    """The norm through which a branch reads the stream. The embedding's may serve for the first layer."""

    def __init__(self, arch: Architecture, skips_first_layer: bool = False) -> None:
        super().__init__(arch, arch.hidden, "hidden")
        self.skips_first_layer = skips_first_layer

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        ctx, normed = self.ctx, super().__call__(x, dtype)
        if self.skips_first_layer and not isinstance(ctx.is_first, bool):
            normed = jnp.where(ctx.is_first, x.astype(normed.dtype), normed)
        elif self.skips_first_layer and ctx.is_first:  # `where` would leave the norm in the gradient
            normed = x.astype(normed.dtype)
        return _branch_input(ctx, normed)


class NoPreNorm(Part):
    """Takes the place of a `PreNorm` where a branch reads the stream as it is."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return _branch_input(self.ctx, x.astype(self.ctx.compute.dtype))


class PostNorm(Norm):
    """The norm of a branch's output, on its way into the fp32 stream."""

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = jnp.float32) -> jax.Array:
        # Unless it is kept, the backward pass repeats the branch's last matmul for it.
        output = self.ctx.tape.product(self.ctx.compute.constrain(x, STREAM_AXES), STREAM_AXES)
        return super().__call__(output, dtype)


def _branch_input(ctx: Context, x: jax.Array) -> jax.Array:
    return ctx.tape.value(ctx.compute.for_matmul(x), MATMUL_AXES)


def _value(param: nnx.Param | None) -> Any:
    return None if param is None else param.get_value()
