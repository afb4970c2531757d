"""Chooses the next token from its logits."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import msgspec

from yalm_jax.errors import UserError, require

TRANSFORMERS_TOP_K = 50


@dataclasses.dataclass(frozen=True)
class Sampling:
    greedy: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 0.0

    def __post_init__(self) -> None:
        require(0 <= self.temperature < math.inf, f"temperature must be at least 0, not {self.temperature}.")
        require(self.top_k >= 0, f"top_k must be positive, or 0 for all tokens, not {self.top_k}.")
        require(0 <= self.top_p <= 1, f"top_p must be at most 1, or 0 for all tokens, not {self.top_p}.")

    def choose(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        if self.greedy or not self.temperature:
            return logits.argmax()
        return jax.random.categorical(key, self.filter(logits))

    def filter(self, logits: jax.Array) -> jax.Array:
        """Tempered logits, with -inf for the tokens that are ruled out. Ties stay or go together."""
        logits = (logits - logits.max()) / max(self.temperature, 1e-30)
        if 0 < self.top_k < logits.size:
            logits = jnp.where(logits < jax.lax.top_k(logits, self.top_k)[0][-1], -jnp.inf, logits)
        if 0 < self.top_p < 1:
            shares = jax.nn.softmax(logits)
            logits = jnp.where(shares < _least_share(shares, self.top_p), -jnp.inf, logits)
        return logits


class _Stated(msgspec.Struct):
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None


def stated_sampling(settings: dict[str, Any]) -> Sampling:
    """How transformers chooses, given a generation_config.json. It is greedy unless told to sample."""
    try:
        stated = msgspec.convert(settings, _Stated)
    except msgspec.ValidationError as error:
        raise UserError(
            f"The model's generation_config.json is wrong: {error}. Mend and import it."
        ) from None
    if not stated.do_sample:
        return Sampling(greedy=True)
    return Sampling(
        temperature=1.0 if stated.temperature is None else stated.temperature,
        top_k=TRANSFORMERS_TOP_K if stated.top_k is None else max(stated.top_k, 0),
        top_p=stated.top_p or 0.0,
    )


def _least_share(shares: jax.Array, top_p: float) -> jax.Array:
    """The least share above which at most `top_p` lies. It is found a bit at a time, which beats a sort."""

    def settle_bit(done: jax.Array, bits: jax.Array) -> jax.Array:
        # Positive floats are ordered as their bits are.
        lower = bits - (1 << 29 - done)
        return jnp.where(shares.sum(where=shares > lower.view(jnp.float32)) <= top_p, lower, bits)

    return jax.lax.fori_loop(0, 30, settle_bit, jnp.int32((1 << 30) - 1)).view(jnp.float32)
