"""Measures how far bf16 moves a stored model's predictions, with one layer in memory at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.excp.arrays import boxes
from yalm_jax.model.architecture import Architecture
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.layers import Params, ParamSpec
from yalm_jax.model.ops.cross_entropy import output_logits
from yalm_jax.model.ops.precision import ComputeContext, Precision
from yalm_jax.model.ops.stack import stored_row
from yalm_jax.model.specs import model_specs, tensor_name
from yalm_jax.model.transformer import Transformer, build_model
from yalm_jax.parallel.compiler import frugal_options
from yalm_jax.parallel.mesh import device_memory

Read = Callable[[str, boxes.Box], np.ndarray]

PRECISIONS: tuple[Precision, ...] = ("fp32", "bf16")
TOKENS = 128
TABLE_ENTRIES = 1 << 24
"""Of an embedding, at one time."""
BYTES_AN_ENTRY = 10
"""Of a layer, with its casts. A layer of YaLM-100B in fp16 takes 6.5."""


def has_room(config: ModelConfig) -> bool:
    """Whether the default device can hold a layer as `bf16_divergence` runs it."""
    entries = sum(math.prod(spec.unstacked.shape) for spec in jax.tree.leaves(model_specs(config)["blocks"]))
    return BYTES_AN_ENTRY * entries <= device_memory(jax.sharding.Mesh(jax.local_devices()[:1], ("one",)), 1)


def trial_tokens(vocab_size: int) -> np.ndarray:
    """A row that needs no tokenizer. Drawn by Zipf's law, its ids give about the figure that text does."""
    return (vocab_size ** np.random.default_rng(0).random(TOKENS)).astype(int) - 1


def bf16_divergence(config: ModelConfig, read: Read) -> float:
    """The KL divergence of the predictions in bf16 from those in fp32, in nats a token.

    It is the tokens' mean, but for a mixture their median. There any rounding sends a few tokens to another
    expert that nearly tied, and the mean would depend on whether the trial has one of those.
    """
    config = dataclasses.replace(config, attention="xla", dropout=0.0)
    specs, arch, tokens = model_specs(config), config.architecture, trial_tokens(config.vocab_size)
    models = [build_model(config, ComputeContext(precision=precision)) for precision in PRECISIONS]

    stacks = {name: group for name, group in specs.items() if jax.tree.leaves(group)[0].stacked}
    large = "blocks", "embedding", "output_embedding"
    ends = _weights(read, {name: group for name, group in specs.items() if name not in large})
    rows = np.empty((TOKENS, arch.embed), np.float32)
    for first, table in _table(read, "embedding", config):
        is_here = (first <= tokens) & (tokens < first + len(table))
        rows[is_here] = table[tokens[is_here] - first]
    streams = _for_each(models, Transformer.embed)(
        ends | {"embedding": rows}, [np.arange(TOKENS)[None]] * len(models)
    )

    cycle = [_for_each(models, functools.partial(_layer, arch=own)) for own in arch.cycle]
    for layer in range(arch.layers):
        streams = cycle[layer % len(cycle)](_weights(read, stacks, layer), streams, layer)

    read_out = _for_each(models, _logits)
    logits = np.empty((len(models), TOKENS, arch.vocab_size), np.float32)
    for first, table in _table(read, "embedding" if arch.tied_head else "output_embedding", config):
        logits[..., first : first + len(table)] = read_out(ends, streams, table)
    logits += np.asarray(ends.get("vocab_bias", 0.0))
    typical = np.median if arch.experts else np.mean
    return float(typical([_divergence(pair) for pair in logits.swapaxes(0, 1)]))


def _for_each(
    models: list[Transformer], function: Callable[..., jax.Array]
) -> Callable[..., list[jax.Array]]:
    """Compiles a function of a model and its stream. The result takes weights, and each model's stream."""

    def bound(model: Transformer, weights: Params, *arguments: Any) -> jax.Array:
        return function(model.bind(weights), *arguments)

    programs = [jax.jit(functools.partial(bound, one), compiler_options=frugal_options()) for one in models]

    def run(weights: Params, streams: list[jax.Array], *more: Any) -> list[jax.Array]:
        pairs = zip(programs, streams, strict=True)
        return [jax.block_until_ready(program(weights, stream, *more)) for program, stream in pairs]

    return run


def _weights(read: Read, specs: Params, layer: int | None = None) -> Params:
    """Reads tensors, or one layer of each. Matrices keep their stored type, which is often narrow."""

    def one(path: Any, spec: ParamSpec) -> jax.Array:
        box = boxes.whole(spec.shape)
        name = tensor_name(path)
        if layer is None:
            values = read(name, box)
        else:
            row = stored_row(name, layer, spec.shape[0])
            values = read(name, ((row, row + 1), *box[1:]))[0]
        return jax.block_until_ready(jax.device_put(values if spec.is_matrix else values.astype(np.float32)))

    return jax.tree.map_with_path(one, specs)


def _table(read: Read, name: str, config: ModelConfig) -> Iterator[tuple[int, np.ndarray]]:
    """An embedding in runs of rows, each with its first id."""
    size, width = config.vocab_size, config.architecture.embed
    for first in range(0, size, at_once := max(1, TABLE_ENTRIES // width)):
        yield first, read(name, ((first, min(first + at_once, size)), (0, width)))


def _layer(model: Transformer, stream: jax.Array, layer: jax.Array, arch: Architecture) -> jax.Array:
    return model.stack.run_one(model, stream, layer, arch)[0]


def _logits(model: Transformer, stream: jax.Array, table: jax.Array) -> jax.Array:
    compute = model.compute
    return output_logits(model.read_out(stream), table.astype(compute.dtype), jnp.zeros(()), compute)[0]


def _divergence(logits: np.ndarray) -> float:
    """One token's, from its logits in both precisions."""
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
        true, rounded = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
        return float(np.exp(true) @ (true - rounded))
