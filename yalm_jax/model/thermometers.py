"""The sizes of each layer's activations. The end of a reading's name says how two of them combine."""

from typing import Any

import jax
import jax.numpy as jnp

Readings = dict[str, jax.Array]
ATTENTION_LOGIT, OUTPUT_LOGIT = "attention_logit_max", "output_logit_max"
_COUNT = "tokens"


@jax.named_scope("thermometers")
def read_block(stride: int, largest_logits: jax.Array, **activations: jax.Array) -> Readings:
    """For every `stride`-th token by itself, so that inside a layer no device waits for another."""
    readings = {ATTENTION_LOGIT: largest_logits}
    for name, values in activations.items():
        sample = _sample(jax.lax.stop_gradient(values), stride).astype(jnp.float32)
        readings |= {
            f"{name}_min": sample.min(-1),
            f"{name}_max": sample.max(-1),
            f"{name}_square": jnp.square(sample).sum(-1) / sample.shape[-1],
        }
    return readings


@jax.named_scope("thermometers")
def over_tokens(stride: int, by_token: Readings, live: jax.Array) -> Readings:
    """From [layers, rows, tokens or heads] to [layers], leaving out the tokens that are not live."""
    sampled = _sample(live, stride)

    def reduce(name: str, values: jax.Array) -> jax.Array:
        where = live.any(-1, keepdims=True) if name == ATTENTION_LOGIT else sampled
        if name.endswith("_square"):
            return values.sum((1, 2), where=where)
        if name.endswith("_min"):
            return values.min((1, 2), where=where, initial=jnp.inf)
        return values.max((1, 2), where=where, initial=-jnp.inf)

    return {name: reduce(name, values) for name, values in by_token.items()} | {_COUNT: sampled.sum()}


@jax.named_scope("thermometers")
def over_micro_batches(stacked: Readings) -> Readings:
    readings, stacked = {}, dict(stacked)
    count = jnp.maximum(stacked.pop(_COUNT).sum(), 1)
    for name, values in stacked.items():
        if name.endswith("_square"):
            readings[name.replace("_square", "_rms")] = jnp.sqrt(values.sum(0) / count)
        else:
            readings[name] = values.min(0) if name.endswith("_min") else values.max(0)
    return readings


@jax.named_scope("thermometers")
def read_gradients(squares: dict[str, Any]) -> Readings:
    """The norm of each layer's gradient, from each tensor's sums of squares."""
    return {"layer_grad_norm": jnp.sqrt(sum(jax.tree.leaves([squares["blocks"], squares["stream_norms"]])))}


def read_trust(ratios: dict[str, Any]) -> Readings:
    """LAMB's trust ratio for each matrix."""
    blocks = {name: part["kernel"].ravel() for name, part in ratios["blocks"].items() if "kernel" in part}
    ends = {"embedding": ratios["embedding"].squeeze(), "head": ratios["head"]["kernel"].squeeze()}
    return {f"{name}_trust": ratio for name, ratio in (blocks | ends).items()}


def _sample(values: jax.Array, stride: int) -> jax.Array:
    return jax.lax.slice_in_dim(values, 0, None, stride, axis=1)
