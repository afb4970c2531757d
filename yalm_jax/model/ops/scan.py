"""A scan over stacked layers, whose backward pass is a second loop of our own.

Differentiating `jax.lax.scan` copies every activation into a stack and out again, and makes a new stack of
gradients for each micro-batch. That more than doubles a layer's memory traffic. Here kernels write their
results straight into the stacks, and each gradient is added to its running sum in place.

A layer marks what is worth keeping on a `Tape`. The backward loop runs the layer again under `jax.vjp`, with
the kept values in place of the computed ones, and the compiler drops the work whose results nobody reads.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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


class Span(NamedTuple):
    """Neighbouring layers that one loop runs. Their options are static, so each turn runs a cycle of them."""

    start: int
    turns: int
    cycle: tuple[Layer, ...]

    def places(self, turn: Any) -> list[tuple[Layer, Any]]:
        """Each layer of a turn, with its index."""
        first = self.start + turn * len(self.cycle)
        return [(layer, first + place) for place, layer in enumerate(self.cycle)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def scan_layers(
    spans: tuple[Span, ...], remat: Remat, layout: Layout, stream: jax.Array, weights: Any, shared: Any
) -> tuple[jax.Array, list[list[Any]]]:
    """Runs the stream through every layer. `shared` gets no gradient.

    It also gives the layers' other outputs: for each span and each place in its cycle, a stack of them.
    """

    def run(span: Span, stream: jax.Array, turn: jax.Array) -> tuple[jax.Array, list[Any]]:
        outputs = []
        for layer, index in span.places(turn):
            stream, output = layer(NO_TAPE, stream, read_layer(weights, index), shared, index)
            outputs.append(output)
        return stream, outputs

    by_span = []
    for span in spans:
        stream, outputs = jax.lax.scan(functools.partial(run, span), stream, jnp.arange(span.turns))
        by_span.append(outputs)
    return stream, by_span


def _forward(
    spans: tuple[Span, ...], remat: Remat, layout: Layout, stream: jax.Array, weights: Any, shared: Any
) -> tuple[Any, Any]:
    """Keeps each layer's input, and what it marks."""

    def empty_stacks(layer: Layer, turns: int) -> tuple[Any, Any]:
        """Room for what the layers in one place of a cycle keep, and for their outputs."""
        survey = Survey(remat, layout)
        _, shapes = jax.eval_shape(
            lambda index: layer(survey, stream, read_layer(weights, index), shared, index), jnp.int32(0)
        )
        outputs = jax.tree.map(lambda x: jnp.zeros((turns, *x.shape), x.dtype), shapes)
        return jax.tree.map(functools.partial(_allocate, layout, turns), survey.slots), outputs

    def run(span: Span, turn: jax.Array, carry: Any) -> Any:
        (streams, places), written = carry, []
        for (layer, index), (stacks, outputs) in zip(span.places(turn), places, strict=True):
            tape = Recorder(remat, stacks, turn)
            x, output = layer(tape, read_layer(streams, index), read_layer(weights, index), shared, index)
            streams = write_layer(streams, x, index + 1)
            written.append((tape.stacks, write_layer(outputs, output, turn)))
        return streams, written

    slot = Slot(stream.shape, stream.dtype, layout.spec(STREAM_AXES))
    streams, kept, by_span = write_layer(_allocate(layout, _count(weights) + 1, slot), stream, 0), [], []
    for span in spans:
        places = [empty_stacks(layer, span.turns) for layer in span.cycle]
        streams, places = jax.lax.fori_loop(0, span.turns, functools.partial(run, span), (streams, places))
        kept.append([stacks for stacks, _ in places])
        by_span.append([outputs for _, outputs in places])
    return (streams[-1], by_span), (streams, kept, weights, shared)


def _backward(
    spans: tuple[Span, ...], remat: Remat, layout: Layout, saved: Any, cotangents: Any
) -> tuple[Any, ...]:
    (streams, kept, weights, shared), (d_stream, d_by_span) = saved, cotangents

    def through(layer: Layer, index: jax.Array, tape: Tape, d_stream: jax.Array, d_output: Any) -> Any:
        _, pull_back = jax.vjp(
            lambda stream, own: layer(tape, stream, own, shared, index),
            read_layer(streams, index),
            read_layer(weights, index),
        )
        return pull_back((d_stream, d_output))

    def run(span: Span, stacks: list[Any], d_outputs: list[Any], done: jax.Array, carry: Any) -> Any:
        (d_stream, sums), turn = carry, span.turns - 1 - done
        for place, (layer, index) in reversed(list(enumerate(span.places(turn)))):
            tape = Player(remat, read_layer(stacks[place], turn))
            d_stream, d_weights = through(layer, index, tape, d_stream, read_layer(d_outputs[place], turn))
            added = jax.tree.map(jnp.add, read_layer(sums, index), _differentiable(d_weights))
            sums = write_layer(sums, added, index)
        return d_stream, sums

    def first_sum(stack: Matrix) -> jax.Array:
        return stack.fp32 if isinstance(stack, RunningSum) else jnp.zeros_like(_differentiable(stack))

    sums = jax.tree.map(first_sum, weights, is_leaf=_is_cast)
    for span, stacks, d_outputs in reversed(list(zip(spans, kept, d_by_span, strict=True))):
        turn = functools.partial(run, span, stacks, d_outputs)
        d_stream, sums = jax.lax.fori_loop(0, span.turns, turn, (d_stream, sums))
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
