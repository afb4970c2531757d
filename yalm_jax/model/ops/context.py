"""What a part may ask of the layer that it runs in, as `self.ctx`.

Shapes in names: B rows, T positions, S the positions that can be attended to, N heads, C channels.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from yalm_jax.errors import require
from yalm_jax.model.architecture import Architecture
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.ops.attention import attend
from yalm_jax.model.ops.plain_attention import within_reach
from yalm_jax.model.ops.precision import STREAM_AXES, ComputeContext, contract, dropout, widen
from yalm_jax.model.ops.rotary import rotate
from yalm_jax.model.ops.tape import NO_TAPE, Tape

LOSS, METRIC = "loss/", "metric/"
"""How the names of what parts report begin, in metrics.jsonl too."""


class Rows(NamedTuple):
    """What every layer is told of a batch, besides the residual stream."""

    segments: jax.Array | None = None
    """A number for each token, which then attends only to those with its own."""
    mask: jax.Array | None = None
    """Whether each token counts toward the loss. None is all of them."""
    positions: jax.Array | None = None
    """Each token's position. None counts from 0."""
    key: jax.Array | None = None
    """For dropout."""


@dataclasses.dataclass(eq=False)
class Context:
    """One layer's pass over whole rows. The decoder's subclasses add a cache.

    Users' parts may use `index`, `mask`, `positions`, `visible`, and the methods up to `add_metric`.
    """

    config: ModelConfig
    compute: ComputeContext
    arch: Architecture
    """With this layer's options."""
    rows: Rows = Rows()
    shape: tuple[int, ...] = ()
    """[B, T]."""
    index: ArrayLike = 0
    """The layer's number, from 0. It is traced, so use it in arithmetic and not in an `if`."""
    is_first: bool | jax.Array = False
    """Whether that is 0. Only in a scan is it traced."""
    layer_tape: Tape = NO_TAPE
    cache: Any = None

    def __post_init__(self) -> None:
        self.reported: dict[str, jax.Array] = {}
        self.sums: list[jax.Array] = []
        """The stream after each branch."""
        self.largest_logits: jax.Array | None = None
        self.new_cache: list[jax.Array] = []
        self._last_projection: tuple[Any, Any] = None, None
        self._trace = get_opaque_trace_state() if self.shape else None
        key = None if self.rows.key is None else jax.random.fold_in(self.rows.key, self.index)
        self._attention_key, *self._branch_keys = split_key(key, 3)

    @property
    def mask(self) -> jax.Array:
        """[B, T]: whether each token counts toward the loss. Rows that only pad a batch do not."""
        return jnp.ones(self.shape, bool) if self.rows.mask is None else self.rows.mask

    @property
    def positions(self) -> jax.Array:
        """[B, T]: each token's place in its row."""
        given = self.rows.positions
        return jnp.broadcast_to(jnp.arange(self.shape[1]), self.shape) if given is None else given

    @property
    def visible(self) -> jax.Array:
        """[B, T, S]: whether each token may attend to each position of what `remember` returns."""
        visible = within_reach(self.positions[..., None], jnp.arange(self.length), self.arch.window)
        segments = self.rows.segments
        return visible if segments is None else visible & (segments[:, :, None] == segments[:, None])

    def read(self, param: nnx.Param) -> jax.Array:
        """A parameter's values in fp32. A matrix has been rounded to the matmuls' type."""
        return self.compute.of(param).gather(widen(param.get_value()), param.spec.axes)

    def einsum(self, subscripts: str, x: jax.Array, param: nnx.Param) -> jax.Array:
        """An einsum of an activation and a parameter, in the matmuls' type, with an fp32 weight gradient."""
        found = re.fullmatch(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)", subscripts.replace(" ", ""))
        require(
            found and all(subscripts.count(letter) > 1 for letter in filter(str.isalpha, subscripts)),
            f'ctx.einsum takes subscripts such as "bth,ehf->btef", with each letter in two places or three, '
            f"not {subscripts!r}.",
        )
        assert found
        (of_x, of_weight, of_result), compute = found.groups(), self.compute.of(param)
        y = contract(compute, found.groups(), param.spec.axes, x.astype(compute.dtype), param.get_value())
        by_letter = dict(zip(of_x, ("batch", "sequence"), strict=False))
        by_letter |= dict(zip(of_weight, param.spec.axes, strict=True))
        axes = tuple(map(by_letter.get, of_result))
        return y if "hidden" in axes else self.tape.product(y, axes)  # as `Linear` does

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, rotary: bool = True) -> jax.Array:
        """Causal attention of tensors [B, T, N, C] by the fastest kernel. It gives [B, T, N * C].

        It follows the layer's window and scale of scores. It rotates only if the layer does.
        """
        arch = self.arch
        if arch.attention_scalar != arch.head_size:  # the kernels divide by the root of a head's size
            q = q.astype(jnp.float32) * math.sqrt(arch.head_size / arch.attention_scalar)
        q, k, v = (x.astype(self.compute.dtype) for x in (q, k, v))
        mixed = self._attend(q, k, v, rotary and arch.is_rotary)
        with jax.named_scope("attention_out"):
            return self.compute.constrain(mixed.reshape(*q.shape[:2], -1), ("batch", "sequence", "heads"))

    def rotate(self, x_BTNC: jax.Array) -> jax.Array:
        """Applies any rotary embedding of the layer's, for an attention that does not use `attend`."""
        return rotate(self.arch, x_BTNC, self.rows.positions, self.length) if self.arch.is_rotary else x_BTNC

    def remember(self, x: jax.Array) -> jax.Array:
        """From values [B, T, ...] of these tokens, those [B, S, ...] of their whole rows.

        In training that is `x` itself. In generation the earlier tokens' come from a cache.
        """
        return x

    def add_loss(self, name: str, values: ArrayLike) -> None:
        """Adds to the training loss: a value for each token, [B, T], or one for them all. Layers add up."""
        self.require_outermost("add_loss")
        self._report(LOSS, name, values)

    def add_metric(self, name: str, values: ArrayLike) -> None:
        """Logs the mean over tokens and layers of a value for each token, [B, T], or of one for them all."""
        self.require_outermost("add_metric")
        self._report(METRIC, name, jax.lax.stop_gradient(values))

    def add_readings(self, by_row: dict[str, jax.Array]) -> None:
        """Adds thermometers that are sums over each row's tokens, [B, ...]."""
        self.require_outermost("add_readings")
        require(not by_row.keys() & self.reported.keys(), "A layer can have only one mixture of experts.")
        self.reported |= jax.lax.stop_gradient(by_row)

    @property
    def length(self) -> int:
        """S, the number of positions that can be attended to."""
        return self.shape[1]

    @property
    def tape(self) -> Tape:
        """Inside a part's own `vmap` or `cond`, nothing can be kept, and so it is computed again."""
        return self.layer_tape if self._is_outermost() else NO_TAPE

    def branch(self, output: jax.Array, norm: Callable[[jax.Array], jax.Array] | None = None) -> "Branch":
        return Branch(self, output, norm)

    def offer_sum(self, projection: jax.Array, add_to: Callable[[jax.Array], jax.Array]) -> None:
        """Notes a quicker way to add a matmul's result to the stream, in case it ends its branch."""
        self._last_projection = projection, add_to

    def add_branch(
        self, stream: jax.Array, output: jax.Array, norm: Callable[[jax.Array], jax.Array] | None
    ) -> jax.Array:
        require(
            getattr(output, "shape", None) == stream.shape,
            f"A block's part must return one array of its input's shape, {stream.shape}, "
            f"not {jax.tree.map(jnp.shape, output)}.",
        )
        output = output if norm is None else norm(output)
        key, (projection, add_to) = self._branch_keys[len(self.sums)], self._last_projection
        if output is projection and key is None:
            total = add_to(stream)  # and the compiler drops the matmul that made `output`
        else:
            total = stream + dropout(self.compute.constrain(output, STREAM_AXES), self.config.dropout, key)
        if not self.sums and not self.arch.parallel_residual:  # the backward pass of the next norm reads it
            total = self.tape.product(total, STREAM_AXES)
        self.sums.append(total)
        return total

    def _attend(self, q: jax.Array, k: jax.Array, v: jax.Array, rotary: bool) -> jax.Array:
        self.require_outermost("attend")
        segments, key = self.rows.segments, self._attention_key
        mixed, self.largest_logits = self.tape.attention(
            lambda q, k, v: attend(q, k, v, self.arch, rotary, segments, self.config, self.compute, key),
            q,
            k,
            v,
        )
        return mixed

    def _report(self, prefix: str, name: str, values: ArrayLike) -> None:
        require(re.fullmatch(r"\w+", name), f"Name a loss or a metric with letters, digits and _: {name!r}.")
        require(prefix + name not in self.reported, f"A layer reports {prefix}{name} twice. Use two names.")
        require(
            jnp.shape(values) in ((), self.shape),
            f"{prefix}{name} must be a number or one for each token {self.shape}, not {jnp.shape(values)}.",
        )
        self.reported[prefix + name] = jnp.broadcast_to(jnp.asarray(values, jnp.float32), self.shape)

    def require_outermost(self, method: str) -> None:
        require(self._is_outermost(), f"Call ctx.{method} outside a part's own vmap, cond, scan or jit.")

    def _is_outermost(self) -> bool:
        return self._trace is not None and self._trace == get_opaque_trace_state()


@dataclasses.dataclass(frozen=True)
class Branch:
    """A part's output on its way into the residual stream: `stream + branch` is their sum."""

    ctx: Context
    output: jax.Array
    norm: Callable[[jax.Array], jax.Array] | None

    def __radd__(self, stream: jax.Array) -> jax.Array:
        return self.ctx.add_branch(stream, self.output, self.norm)


@functools.cache  # so that two models with one config are pytrees of one structure
def ends_context(config: ModelConfig, compute: ComputeContext) -> Context:
    """The context of the modules before and after the blocks."""
    return Context(config, compute, config.architecture)


def split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))
