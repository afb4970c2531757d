"""The forward pass with a cache of keys and values.

S counts its slots, N their heads, G the query heads that share one, and C a head's channels.
The model's layers must be unrolled, so that each layer's cache is updated in place.
"""

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from yalm_jax.model.ops.plain_attention import repeat_heads, xla_attention
from yalm_jax.model.ops.precision import matmul
from yalm_jax.model.ops.rotary import rotate
from yalm_jax.model.transformer import YaLM

LayerCache = tuple[jax.Array, jax.Array]
"""A layer's keys and values, [B, N, S, C]. Slot s holds position s."""
Cache = list[LayerCache]
CACHE_AXES = ("batch", "heads", None, None)


def prefill(model: YaLM, tokens_BT: jax.Array, slots: int) -> Cache:
    """The cache of some prompts. A short row's padding is overwritten before any token sees it."""

    def keep(x_BTNC: jax.Array) -> jax.Array:
        padding = (0, 0), (0, 0), (0, slots - x_BTNC.shape[1]), (0, 0)
        x_BNTC = repeat_heads(x_BTNC, model.compute.ways("heads")).swapaxes(1, 2)
        return model.compute.constrain(jnp.pad(x_BNTC, padding), CACHE_AXES)

    def attention(
        _cache: None, q: jax.Array, k: jax.Array, v: jax.Array, _key: None
    ) -> tuple[jax.Array, LayerCache]:
        q, k = rotate(model.architecture, q), rotate(model.architecture, k)
        return xla_attention(q, k, v), (keep(k), keep(v))

    return model.run_blocks(model.embed(tokens_BT), Partial(attention))[1]


def extend(model: YaLM, cache: Cache, tokens_B: jax.Array, positions_B: jax.Array) -> tuple[jax.Array, Cache]:
    """The logits [B, V] that follow one more token in each row, and the cache with that token in it."""
    slots = cache[0][0].shape[2]
    visible_BS = jnp.arange(slots) <= positions_B[:, None]

    def write(kept: jax.Array, x_B1NC: jax.Array) -> jax.Array:
        insert = jax.vmap(lambda row, x, slot: jax.lax.dynamic_update_index_in_dim(row, x[0], slot, 1))
        return model.compute.constrain(
            insert(kept, repeat_heads(x_B1NC, kept.shape[1]), positions_B), CACHE_AXES
        )

    def attention(
        cache: LayerCache, q: jax.Array, k: jax.Array, v: jax.Array, _key: None
    ) -> tuple[jax.Array, LayerCache]:
        q, k = (rotate(model.architecture, x, positions_B[:, None], slots) for x in (q, k))
        keys, values = map(write, cache, (k, v))
        q_BNGC = q.reshape(*keys.shape[:2], -1, q.shape[-1])
        scores = matmul("bngc,bnsc->bngs", q_BNGC, keys, to_fp32=True) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(scores, where=visible_BS[:, None, None])
        return matmul("bngs,bnsc->bngc", weights.astype(values.dtype), values), (keys, values)

    stream_B1H, cache, _ = model.run_blocks(model.embed(tokens_B[:, None]), Partial(attention), cache)
    return model.logits(model.read_out(stream_B1H))[:, 0], cache
