"""Has a model write text at temperature 1. Shapes in names: B rows, H hidden, V vocabulary."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.convert.probe.forward import embed
from yalm_jax.convert.probe.names import Names
from yalm_jax.convert.probe.weights import FP32_BYTES, Arrays, CannotRun, Tensors, Weights, bind, spare_memory
from yalm_jax.model.architecture import Architecture
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.decoding import extend_layer, key_slots

FREE = -1
"""Stands where the model is to choose the token."""
CACHE_SHARE, MIN_CACHE_BYTES = 0.4, 1 << 30
"""Of the spare memory. Rows whose keys and values need more are written in several turns."""


def complete(
    config: ModelConfig, names: Names, tensors: Tensors, rows: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The rows, with a sample in each `FREE` place. Each must have its first token."""
    slots, spare = rows.shape[1] - 1, spare_memory(config)
    row_bytes = FP32_BYTES * sum(
        math.prod(shape) for layer in _cache_shapes(config, 1, slots) for shape in layer
    )
    at_once = min(len(rows), max(1, int(max(CACHE_SHARE * spare, MIN_CACHE_BYTES) // row_bytes)))
    turns = math.ceil(len(rows) / at_once)
    weights = Weights(config, names, tensors, spare - math.ceil(len(rows) / turns) * row_bytes)
    chances = rng.random((*rows.shape, 2), np.float32)
    parts = zip(np.array_split(rows, turns), np.array_split(chances, turns), strict=True)
    return np.concatenate([_write(weights, *part) for part in parts])


def draw(probabilities: jax.Array, chances: jax.Array) -> jax.Array:
    """Draws an id from each distribution [..., V], given two numbers [..., 2] that are uniform in [0, 1).

    It picks a run of ids and then one of those, which costs far less than noise or a running sum for all.
    """
    *leading, size = probabilities.shape
    run = 1 << (size.bit_length() // 2)
    padding = [(0, 0)] * len(leading) + [(0, -size % run)]
    runs = jnp.pad(probabilities, padding).reshape(*leading, -1, run)
    chosen = _pick(runs.sum(-1), chances[..., 0])
    within = jnp.take_along_axis(runs, chosen[..., None, None], -2)[..., 0, :]
    return jnp.minimum(chosen * run + _pick(within, chances[..., 1]), size - 1)


def _pick(masses: jax.Array, chances: jax.Array) -> jax.Array:
    sums = jnp.cumsum(masses, -1)
    return (sums[..., :-1] <= chances[..., None] * sums[..., -1:]).sum(-1)


def _write(weights: Weights, rows: np.ndarray, chances: np.ndarray) -> np.ndarray:
    config, rows, slots = weights.config, rows.copy(), rows.shape[1] - 1
    cache = [list(map(jnp.zeros, layer)) for layer in _cache_shapes(config, len(rows), slots)]
    archs = config.architecture.each_layer
    for position in range(slots):
        x_B1H = embed(config, weights.ends, weights.embeddings(rows[:, position, None]))
        for index, arch in enumerate(archs):
            arrays = weights.layer(index)
            x_B1H.block_until_ready()  # or the weights of many layers would wait in the device's queue
            x_B1H, cache[index] = _extend(config, arch, slots, index, arrays, x_B1H, cache[index], position)
        drawn, is_finite = _next_tokens(config, weights.ends | weights.output, x_B1H, chances[:, position])
        if not is_finite:
            raise CannotRun("its model's predictions are not finite")
        given = rows[:, position + 1]
        rows[:, position + 1] = np.where(given == FREE, drawn, given)
    return rows


def _cache_shapes(config: ModelConfig, rows: int, slots: int) -> list[list[tuple[int, int, int, int]]]:
    """Those of each layer's keys and values."""
    archs = config.architecture.each_layer
    return [2 * [(rows, arch.kv_heads, key_slots(arch, slots), arch.head_size)] for arch in archs]


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=6)
def _extend(
    config: ModelConfig,
    arch: Architecture,
    slots: int,
    index: jax.Array,
    arrays: Arrays,
    x_B1H: jax.Array,
    cache: list[jax.Array],
    position: jax.Array,
) -> tuple[jax.Array, list[jax.Array]]:
    positions_B = jnp.full(len(x_B1H), position)
    return extend_layer(bind(config, arrays), x_B1H, index, arch, cache, positions_B, slots)


@functools.partial(jax.jit, static_argnums=0)
def _next_tokens(
    config: ModelConfig, head: Arrays, x_B1H: jax.Array, chances: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A draw for each row, and whether all logits are finite."""
    model = bind(config, head)
    logits_BV = model.logits(model.read_out(x_B1H))[:, 0]
    return draw(jax.nn.softmax(logits_BV), chances), jnp.isfinite(logits_BV).all()
