"""The forward pass with a cache of keys and values. S counts its slots, N the heads and C their channels.

The model's layers must be unrolled, so that each layer's cache is updated in place.
"""

import jax
import jax.numpy as jnp

from yalm_jax.model.attention import rotate, xla_attention
from yalm_jax.model.precision import matmul
from yalm_jax.model.transformer import YaLM

LayerCache = tuple[jax.Array, jax.Array]
"""A layer's keys and values, [B, N, S, C]. Slot s holds position s."""
Cache = list[LayerCache]
CACHE_AXES = ("batch", "heads", None, None)


def prefill(model: YaLM, tokens_BT: jax.Array, slots: int) -> Cache:
    """The cache of some prompts. A short row's padding is overwritten before any token sees it."""

    def keep(x_BTNC: jax.Array) -> jax.Array:
        padding = (0, 0), (0, 0), (0, slots - x_BTNC.shape[1]), (0, 0)
        return model.compute.constrain(jnp.pad(x_BTNC.swapaxes(1, 2), padding), CACHE_AXES)

    def attention(
        _cache: None, q: jax.Array, k: jax.Array, v: jax.Array, _key: None
    ) -> tuple[jax.Array, LayerCache]:
        q, k = rotate(q), rotate(k)
        return xla_attention(q, k, v), (keep(k), keep(v))

    return model.run_blocks(model.embed(tokens_BT), attention)[1]


def extend(model: YaLM, cache: Cache, tokens_B: jax.Array, positions_B: jax.Array) -> tuple[jax.Array, Cache]:
    """The logits [B, V] that follow one more token in each row, and the cache with that token in it."""
    slots = cache[0][0].shape[2]
    visible_BS = jnp.arange(slots) <= positions_B[:, None]

    def write(kept: jax.Array, x_B1NC: jax.Array) -> jax.Array:
        insert = jax.vmap(lambda row, x, slot: jax.lax.dynamic_update_index_in_dim(row, x[0], slot, 1))
        return model.compute.constrain(insert(kept, x_B1NC, positions_B), CACHE_AXES)

    def attention(
        cache: LayerCache, q: jax.Array, k: jax.Array, v: jax.Array, _key: None
    ) -> tuple[jax.Array, LayerCache]:
        q, k = (rotate(x, positions_B[:, None], slots) for x in (q, k))
        keys, values = map(write, cache, (k, v))
        scores = matmul("bnc,bnsc->bns", q[:, 0], keys, to_fp32=True) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(scores, where=visible_BS[:, None])
        return matmul("bns,bnsc->bnc", weights.astype(values.dtype), values), (keys, values)

    stream_B1H, cache, _ = model.run_blocks(model.embed(tokens_B[:, None]), attention, cache)
    return model.logits(model.read_out(stream_B1H))[:, 0], cache
