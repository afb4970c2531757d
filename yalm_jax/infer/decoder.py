"""The decode loop, which runs on the devices from the first new token to the last."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.infer.sampling import Sampling
from yalm_jax.infer.sharded_model import ShardedModel
from yalm_jax.infer.stopping import Stops
from yalm_jax.model.decoding import Cache, cache_is_faithful, extend, prefill
from yalm_jax.model.layers import Params
from yalm_jax.model.transformer import build_model

MIN_BUCKET = 16

log = logging.getLogger(__name__)


class Request(NamedTuple):
    number: int
    """The prompt's place in the input, which seeds its draws whatever the batch."""
    prompt: Sequence[int]
    limit: int
    """On the prompt and the new tokens together."""


class Rows(NamedTuple):
    """A batch while it is being decoded."""

    tokens: Any
    """[rows, slots]. Each row is filled from the left."""
    lengths: Any
    limits: Any
    numbers: Any
    broken: Any
    """Whether a row has met logits that are not finite."""


def bucket(length: int, most: int) -> int:
    """Rounds a length up to a power of two, at most `most`, so that few shapes are compiled."""
    return min(most, max(MIN_BUCKET, 1 << (length - 1).bit_length()))


class Decoder:
    def __init__(self, sharded: ShardedModel) -> None:
        self._sharded, tokenizer = sharded, sharded.tokenizer
        self.stops = Stops(tokenizer, sharded.source.carried)
        self._known_ids = (tokenizer or sharded.model.config).vocab_size
        self._prefill = sharded.jit(
            lambda params, *prompts: prefill(sharded.model.bind(params), *prompts), static_argnums=3
        )
        self._loop = sharded.jit(self._advance, static_argnums=0, donate_argnums=2)

    def run(
        self,
        requests: Sequence[Request],
        shape: tuple[int, int],
        sampling: Sampling,
        seed: int,
        recompute: bool = False,
        streaming: bool = False,
    ) -> Iterator[Rows]:
        """Yields the finished rows, or if `streaming` the rows after each token. `shape` is [rows, slots]."""
        count, slots = shape
        padded = [*requests, *[Request(0, [0], 1)] * (count - len(requests))]
        tokens = np.array([np.pad(one.prompt, (0, slots - len(one.prompt))) for one in padded], np.int32)
        lengths, limits, numbers = np.array(
            [(len(one.prompt), one.limit, one.number) for one in padded], np.int32
        ).T
        rows, params = Rows(tokens, lengths, limits, numbers, np.zeros(count, bool)), self._sharded.params
        cache = None
        if not recompute and self._can_cache:
            cache = self._prefill(params, tokens[:, : bucket(int(rows.lengths.max()), slots)], lengths, slots)
        steps = 1 if streaming or self.stops.strings else slots  # it takes the host to find a string
        while (rows.lengths < rows.limits).any():
            cache, rows = self._loop(sampling, params, cache, rows, np.uint32(seed), steps)
            rows = self._stopped_at_strings(jax.device_get(rows))
            if streaming or not (rows.lengths < rows.limits).any():
                yield rows

    def _stopped_at_strings(self, rows: Rows) -> Rows:
        texts = zip(rows.tokens, rows.lengths, strict=True)
        ends = [self.stops.completes_string(tokens[:length]) for tokens, length in texts]
        return rows._replace(limits=np.where(ends, rows.lengths, rows.limits))

    @functools.cached_property
    def _can_cache(self) -> bool:
        """Tries the cache on a user's parts, which may not keep to its rules."""
        sharded, config = self._sharded, self._sharded.model.config
        if not config.own_parts:
            return True
        model = build_model(config, dataclasses.replace(sharded.model.compute, precision="fp32"))
        tokens = np.random.default_rng(0).integers(self._known_ids, size=(sharded.batch_rows(2), MIN_BUCKET))
        trial = sharded.jit(lambda params, tokens: cache_is_faithful(model.bind(params), tokens))
        if trial(sharded.params, tokens):
            return True
        log.warning(
            "With %s, a cache would change the logits, so each token computes its whole row again. To be "
            "faster, have the part reach other tokens only by ctx.attend, ctx.remember and ctx.positions.",
            " and ".join(config.own_parts),
        )
        return False

    def _advance(
        self, sampling: Sampling, params: Params, cache: Cache | None, rows: Rows, seed: Any, steps: Any
    ) -> tuple[Cache | None, Rows]:
        model, key = self._sharded.model.bind(params), jax.random.key(seed)

        def draw(logits: jax.Array, number: jax.Array, length: jax.Array) -> jax.Array:
            return sampling.choose(logits, jax.random.fold_in(jax.random.fold_in(key, number), length))

        def add_token(carry: tuple[Any, Cache | None, Rows]) -> tuple[Any, Cache | None, Rows]:
            done, cache, rows = carry
            last = rows.lengths[:, None] - 1
            if cache is None:
                features = jnp.take_along_axis(model.features(rows.tokens)[0], last[..., None], 1)
                logits = model.logits(features)[:, 0]
            else:
                newest = jnp.take_along_axis(rows.tokens, last, 1)[:, 0]
                logits, cache = extend(model, cache, newest, last[:, 0], rows.tokens.shape[1])
            logits = model.compute.layout.constrain(logits, ("batch", None))[:, : self._known_ids]
            chosen, active = jax.vmap(draw)(logits, rows.numbers, rows.lengths), rows.lengths < rows.limits
            is_next = active[:, None] & (jnp.arange(rows.tokens.shape[1]) == last + 1)
            broken, lengths = rows.broken | active & ~jnp.isfinite(logits).all(-1), rows.lengths + active
            stops = (chosen[:, None] == np.array(self.stops.ids, np.int32)).any(-1)
            limits = jnp.where(active & (stops | broken), lengths, rows.limits)
            tokens = jnp.where(is_next, chosen[:, None], rows.tokens)
            return done + 1, cache, Rows(tokens, lengths, limits, rows.numbers, broken)

        def is_unfinished(carry: tuple[Any, Cache | None, Rows]) -> jax.Array:
            return (carry[0] < steps) & (carry[2].lengths < carry[2].limits).any()

        return jax.lax.while_loop(is_unfinished, add_token, (0, cache, rows))[1:]
