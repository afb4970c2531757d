"""The forward pass with a cache of keys and values. S counts its slots, N the heads and C their channels."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from yalm_jax.model.attention import rotate, xla_attention
from yalm_jax.model.precision import matmul
from yalm_jax.model.transformer import YaLM, layer_of

Cache = list[tuple[jax.Array, jax.Array]]
"""Each layer's keys and values, [B, N, S, C]. Slot s holds position s."""
CACHE_AXES = ("batch", "heads", None, None)


def prefill(model: YaLM, tokens_BT: jax.Array, slots: int) -> Cache:
    """A short row's padding fills slots too, but each of them is overwritten before any token sees it."""
    cache: Cache = []

    def keep(x_BTNC: jax.Array) -> jax.Array:
        padding = (0, 0), (0, 0), (0, slots - x_BTNC.shape[1]), (0, 0)
        return model.compute.layout.constrain(jnp.pad(x_BTNC.swapaxes(1, 2), padding), CACHE_AXES)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        q, k = rotate(q), rotate(k)
        cache.append((keep(k), keep(v)))
        return xla_attention(q, k, v)

    _run_blocks(model, tokens_BT, attend)
    return cache


def extend(model: YaLM, cache: Cache, tokens_B: jax.Array, positions_B: jax.Array) -> tuple[jax.Array, Cache]:
    """The logits [B, V] that follow one more token in each row, and the cache with that token in it."""
    slots, updated = cache[0][0].shape[2], list[tuple[jax.Array, jax.Array]]()
    visible_BS = jnp.arange(slots) <= positions_B[:, None]

    def write(kept: jax.Array, x_B1NC: jax.Array) -> jax.Array:
        insert = jax.vmap(lambda row, x, slot: jax.lax.dynamic_update_index_in_dim(row, x[0], slot, 1))
        return model.compute.layout.constrain(insert(kept, x_B1NC, positions_B), CACHE_AXES)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        q, k = (rotate(x, positions_B[:, None], slots) for x in (q, k))
        keys, values = map(write, cache[len(updated)], (k, v))
        updated.append((keys, values))
        scores = matmul("bnc,bnsc->bns", q[:, 0], keys, wide=True) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(scores, where=visible_BS[:, None])
        return matmul("bns,bnsc->bnc", weights.astype(values.dtype), values)

    stream_B1H = _run_blocks(model, tokens_B[:, None], attend)
    return model.logits(model.read_out(stream_B1H))[:, 0], updated


def _run_blocks(model: YaLM, tokens_BT: jax.Array, attend: Callable[..., jax.Array]) -> jax.Array:
    compute, stream_BTH = model.compute, model.embed(tokens_BT)
    for index in range(model.config.layers):
        block = layer_of(model.blocks, index)
        normed_BTH = layer_of(model.stream_norms, index - 1)(stream_BTH, compute) if index else stream_BTH
        mixed = attend(*jnp.split(block.project(normed_BTH, compute), 3, axis=-1))
        stream_BTH = block.finish(stream_BTH, mixed, compute)["stream"]
    return stream_BTH
