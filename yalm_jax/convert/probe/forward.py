"""The forward pass, with one program for all layers. Shapes in names: B rows, T positions, H hidden."""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.convert.probe.names import EMBEDDING
from yalm_jax.convert.probe.weights import Arrays, Weights, bind
from yalm_jax.model.architecture import Architecture
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.thermometers import EXPERT_CHOICES

BATCH_ROWS = 2
"""They share a gradient, so more would make the curvature noisier."""

Stream = list[np.ndarray]
"""The residual stream [B, T, H] of each batch. It waits on the host."""


def batches(rows: np.ndarray) -> list[np.ndarray]:
    """Splits rows into batches of one size, so that one program serves them all."""
    return np.split(rows, len(rows) // math.gcd(len(rows), BATCH_ROWS))


def streams(
    weights: Weights, tokens: np.ndarray, expert_tokens: list[np.ndarray] | None = None
) -> Iterator[Stream]:
    """Yields the stream before each layer, and after the last.

    A layer with experts appends to `expert_tokens` how many tokens chose each.
    """
    config = weights.config
    stream = [np.asarray(embed(config, weights.ends, weights.embeddings(batch))) for batch in batches(tokens)]
    for index, arch in enumerate(config.architecture.each_layer):
        yield stream
        arrays = weights.layer(index)
        results = [jax.device_get(run_layer(config, arch, index, arrays, x_BTH)) for x_BTH in stream]
        stream = [x_BTH for x_BTH, _ in results]
        if arch.experts and expert_tokens is not None:
            expert_tokens.append(np.concatenate([choices_BE for _, choices_BE in results]).sum(0))
    yield stream


@functools.partial(jax.jit, static_argnums=0)
def embed(config: ModelConfig, ends: Arrays, embeddings_BTE: jax.Array) -> jax.Array:
    """The stream before the first layer. The tokens' own rows stand in for the whole table."""
    rows, length, width = embeddings_BTE.shape
    model = bind(config, ends | {EMBEDDING: [embeddings_BTE.reshape(-1, width)]})
    return model.embed(jnp.arange(rows * length).reshape(rows, length))


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_layer(
    config: ModelConfig, arch: Architecture, index: jax.Array, arrays: Arrays, x_BTH: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """The layer's result, and each row's tokens for each of any experts."""
    model = bind(config, arrays)
    x_BTH, report = model.stack.run_one(model, x_BTH, index, arch)
    return x_BTH, report.get(EXPERT_CHOICES)
