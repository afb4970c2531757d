"""A scan over stacked layers, whose backward pass is a second loop of our own.

Differentiating `jax.lax.scan` copies every activation into a stack and out again, and makes a new stack of
gradients for each micro-batch. That more than doubles a layer's memory traffic. Here kernels write their
results straight into the stacks, and each gradient is added to its running sum in place.

A layer marks what is worth keeping on a `Tape`. The backward loop runs the layer again under `jax.vjp`, with
the kept values in place of the computed ones, and the compiler drops the work whose results nobody reads.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from yalm_jax.model.config import Remat
from yalm_jax.model.ops.precision import STREAM_AXES, CastMatrix, Matrix, cotangent
from yalm_jax.model.ops.tape import NO_TAPE, Player, Recorder, Slot, Survey, Tape, read_layer, write_layer
from yalm_jax.parallel.layout import Layout

Layer = Callable[[Tape, jax.Array, Any, Any, jax.Array], tuple[jax.Array, Any]]
"""(tape, stream, the layer's weights, the inputs that all layers share, index) -> (stream, other outputs)."""


class RunningSum(CastMatrix):
    """A stack of matrices with their gradient so far in `fp32`, whose cotangent is that plus the new one."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def scan_layers(
    layer: Layer, remat: Remat, layout: Layout, stream: jax.Array, weights: Any, shared: Any
) -> tuple[jax.Array, Any]:
    """Runs the stream through every layer, and stacks their other outputs. `shared` gets no gradient."""

    def run(stream: jax.Array, index: jax.Array) -> tuple[jax.Array, Any]:
        return layer(NO_TAPE, stream, read_layer(weights, index), shared, index)

    return jax.lax.scan(run, stream, jnp.arange(_count(weights)))


def _forward(
    layer: Layer, remat: Remat, layout: Layout, stream: jax.Array, weights: Any, shared: Any
) -> tuple[Any, Any]:
    """Keeps each layer's input, and what it marks."""
    count, survey = _count(weights), Survey(remat, layout)
    _, output_shapes = jax.eval_shape(
        lambda index: layer(survey, stream, read_layer(weights, index), shared, index), jnp.int32(0)
    )

    def run(index: jax.Array, carry: Any) -> Any:
        streams, stacks, outputs = carry
        tape = Recorder(remat, stacks, index)
        stream, output = layer(tape, read_layer(streams, index), read_layer(weights, index), shared, index)
        return write_layer(streams, stream, index + 1), tape.stacks, write_layer(outputs, output, index)

    streams = _allocate(layout, count + 1, Slot(stream.shape, stream.dtype, layout.spec(STREAM_AXES)))
    streams = write_layer(streams, stream, 0)
    stacks = jax.tree.map(functools.partial(_allocate, layout, count), survey.slots)
    outputs = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), output_shapes)
    streams, stacks, outputs = jax.lax.fori_loop(0, count, run, (streams, stacks, outputs))
    return (streams[-1], outputs), (streams, stacks, weights, shared)


def _backward(layer: Layer, remat: Remat, layout: Layout, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    (streams, stacks, weights, shared), (d_stream, d_outputs) = saved, cotangents
    count = _count(weights)

    def run(turn: jax.Array, carry: Any) -> Any:
        (d_stream, sums), index = carry, count - 1 - turn
        tape = Player(remat, read_layer(stacks, index))
        _, pull_back = jax.vjp(
            lambda stream, own: layer(tape, stream, own, shared, index),
            read_layer(streams, index),
            read_layer(weights, index),
        )
        d_stream, d_weights = pull_back((d_stream, read_layer(d_outputs, index)))
        added = jax.tree.map(jnp.add, read_layer(sums, index), _differentiable(d_weights))
        return d_stream, write_layer(sums, added, index)

    def first_sum(stack: Matrix) -> jax.Array:
        return stack.fp32 if isinstance(stack, RunningSum) else jnp.zeros_like(_differentiable(stack))

    sums = jax.tree.map(first_sum, weights, is_leaf=_is_cast)
    d_stream, sums = jax.lax.fori_loop(0, count, run, (d_stream, sums))
    return d_stream, jax.tree.map(cotangent, weights, sums, is_leaf=_is_cast), None


scan_layers.defvjp(_forward, _backward)


def _allocate(layout: Layout, layers: int, slot: Slot) -> jax.Array:
    """A stack, which is left unfilled on a GPU. A TPU's compiler drops the filling by itself."""
    zeros = functools.partial(jnp.zeros, dtype=slot.dtype)
    if layout.mesh is None or slot.spec is None:
        return zeros((layers, *slot.shape))
    ways = [layout.count(tuple(jax.tree.leaves(names))) for names in slot.spec]
    share, remainders = zip(*map(divmod, slot.shape, ways), strict=True)
    if any(remainders):
        return zeros((layers, *slot.shape))

    def own_share() -> jax.Array:
        shape = (layers, *share)
        return jax.lax.platform_dependent(
            cuda=lambda: jax.lax.empty(shape, slot.dtype), default=lambda: zeros(shape)
        )

    # XLA cannot partition an empty array, and would give every device the whole of it.
    return jax.shard_map(
        own_share,
        mesh=layout.mesh,
        in_specs=(),
        out_specs=jax.P(None, *slot.spec),
        axis_names=set(layout.mesh.auto_axes),
        check_vma=False,
    )()


def _differentiable(weights: Any) -> Any:
    """Of each weight, the array that takes its gradient."""
    return jax.tree.map(lambda weight: weight.fp32 if _is_cast(weight) else weight, weights, is_leaf=_is_cast)


def _is_cast(node: Any) -> bool:
    return isinstance(node, CastMatrix)


def _count(weights: Any) -> int:
    return len(jax.tree.leaves(weights)[0])
