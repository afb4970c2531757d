"""The forward pass with a cache of what each layer needs of earlier tokens: as a rule, keys and values.

S counts its slots, N their heads, G the query heads that share one, and C a head's channels.
The model's layers must be unrolled, so that each layer's cache is updated in place.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from yalm_jax.model.architecture import Architecture
from yalm_jax.model.ops.context import Context, Rows
from yalm_jax.model.ops.plain_attention import repeat_heads, xla_attention
from yalm_jax.model.ops.precision import matmul
from yalm_jax.model.transformer import Transformer

Cache = list[list[jax.Array]]
"""Each layer's arrays [B, N, S, ...], in the order in which it kept them.

Position p lies in slot p % S. The keys and values of a layer with a window have no more slots than that.
"""
CACHE_TOLERANCE = 1e-3
"""Of the logits' deviation. Rounding in fp32 is about a hundred times less."""


def key_slots(arch: Architecture, slots: int) -> int:
    """The slots for the keys and values of a layer with this architecture, in rows of `slots` tokens."""
    return min(slots, arch.window or slots)


def prefill(model: Transformer, tokens_BT: jax.Array, lengths_B: jax.Array, slots: int) -> Cache:
    """The cache of some prompts, for rows of `slots` tokens. No later token sees a short prompt's padding."""
    rows = Rows(mask=jnp.arange(tokens_BT.shape[1]) < lengths_B[:, None])
    return model.stack.run(model, model.embed(tokens_BT), rows, functools.partial(_Prompts, slots))[2]


def extend(
    model: Transformer, cache: Cache, tokens_B: jax.Array, positions_B: jax.Array, slots: int
) -> tuple[jax.Array, Cache]:
    """The logits [B, V] that follow one more token in each row, and the cache with that token in it.

    The token must be the newest of its row in the cache, or the one after that.
    """
    context, rows = functools.partial(_NextToken, slots), Rows(positions=positions_B[:, None])
    x_B1H, _, cache = model.stack.run(model, model.embed(tokens_B[:, None]), rows, context, cache)
    return model.logits(model.read_out(x_B1H))[:, 0], cache


def extend_layer(
    model: Transformer,
    x_B1H: jax.Array,
    index: jax.Array,
    arch: Architecture,
    cache: list[jax.Array],
    positions_B: jax.Array,
    slots: int,
) -> tuple[jax.Array, list[jax.Array]]:
    """One layer's part of `extend`, for a model that holds only that layer."""
    context, rows = functools.partial(_NextToken, slots), Rows(positions=positions_B[:, None])
    return model.stack.run_one_cached(model, x_B1H, index, arch, rows, context, cache)


def cache_is_faithful(model: Transformer, tokens_BT: jax.Array) -> jax.Array:
    """Whether the last tokens get the same logits from a cache as from their whole rows. Give an fp32 model.

    They do not if a part reaches other tokens, or counts positions, without its `ctx`.
    """
    rows, length = tokens_BT.shape
    with jax.default_matmul_precision("highest"):
        last_B = jnp.full(rows, length - 1)
        cache = prefill(model, tokens_BT[:, :-1], last_B, length)
        if not any(cache):
            return jnp.array(False)
        cached, _ = extend(model, cache, tokens_BT[:, -1], last_B, length)
        whole = model(tokens_BT)[:, -1]
    return abs(cached - whole).max() <= CACHE_TOLERANCE * whole.std()


class _Caching(Context):
    def __init__(self, slots: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.slots = slots

    def _keep(self, kept_BNS: jax.Array, method: str) -> jax.Array:
        self.require_outermost(method)
        heads = "heads" if method == "attend" else None
        self.new_cache.append(self.compute.constrain(kept_BNS, ("batch", heads)))
        return self.new_cache[-1]

    def _heads_first(self, x_BTNC: jax.Array) -> jax.Array:
        return repeat_heads(x_BTNC, self.compute.ways("heads")).swapaxes(1, 2)


class _Prompts(_Caching):
    """Attends as training does, and fills the cache."""

    def remember(self, x: jax.Array) -> jax.Array:
        self._keep(self._in_slots(x[:, None], self.slots), "remember")
        return x

    def _attend(self, q: jax.Array, k: jax.Array, v: jax.Array, rotary: bool) -> jax.Array:
        q, k = (self.rotate(q), self.rotate(k)) if rotary else (q, k)
        for x in (k, v):
            self._keep(self._in_slots(self._heads_first(x), key_slots(self.arch, self.slots)), "attend")
        return xla_attention(q, k, v, window=self.arch.window)

    def _in_slots(self, x_BNT: jax.Array, slots: int) -> jax.Array:
        """Each prompt's last tokens, as many as there are slots."""
        if slots >= x_BNT.shape[2]:
            padding = [(0, 0)] * x_BNT.ndim
            padding[2] = 0, slots - x_BNT.shape[2]
            return jnp.pad(x_BNT, padding)
        last_B1 = self.mask.sum(1, keepdims=True) - 1
        positions_BS = jnp.maximum(last_B1 - (last_B1 - jnp.arange(slots)) % slots, 0)
        return jnp.take_along_axis(x_BNT, positions_BS[:, None, :, None], 2)


class _NextToken(_Caching):
    """Adds one token of each row to the cache, and attends to all that it holds."""

    @property
    def length(self) -> int:
        return self.slots

    def remember(self, x: jax.Array) -> jax.Array:
        return self._keep(self._inserted(x[:, None]), "remember")[:, 0]

    def _attend(self, q: jax.Array, k: jax.Array, v: jax.Array, rotary: bool) -> jax.Array:
        q, k = (self.rotate(q), self.rotate(k)) if rotary else (q, k)
        keys, values = (self._keep(self._inserted(self._heads_first(x)), "attend") for x in (k, v))
        q_BNGC = q.reshape(*keys.shape[:2], -1, q.shape[-1])
        scores = matmul("bngc,bnsc->bngs", q_BNGC, keys, to_fp32=True) * q.shape[-1] ** -0.5
        is_filled_B1S = self.positions[..., None] >= jnp.arange(keys.shape[2])
        weights = jax.nn.softmax(scores, where=is_filled_B1S[:, None])
        return matmul("bngs,bnsc->bngc", weights.astype(values.dtype), values)

    def _inserted(self, x_BN1: jax.Array) -> jax.Array:
        """The next array of the cache, with this token in its slot."""
        insert = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=1))
        kept_BNS = self.cache[len(self.new_cache)]
        return insert(kept_BNS, x_BN1, self.positions[:, 0] % kept_BNS.shape[2])
