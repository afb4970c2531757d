"""Thermometers: statistics of each layer's activations and gradients, taken inside the step.

The end of a reading's name says how two of them combine.
"""

import jax
import jax.numpy as jnp

from yalm_jax.model.layers import Params
from yalm_jax.model.ops.context import LOSS, METRIC
from yalm_jax.model.ops.cross_entropy import Watched

Readings = dict[str, jax.Array]
ATTENTION_LOGIT, OUTPUT_LOGIT = "attention_logit_max", "output_logit_max"
EASIEST_ROW, HARDEST_ROW = "row_loss_min", "row_loss_max"
EXPERT_CHOICES, ROUTER_ENTROPY = "expert_choices_sum", "router_entropy_sum"
EXPERT_LOAD = "expert_load"
"""[layers, experts]: each expert's tokens, over the mean of its layer."""
_COUNT, _TARGETS = "tokens", "targets"


def split_reported(readings: Readings) -> tuple[Readings, Readings]:
    """The thermometers, and apart from them the losses and metrics that parts have reported."""
    reported = {name: value for name, value in readings.items() if name.startswith((LOSS, METRIC))}
    return {name: value for name, value in readings.items() if name not in reported}, reported


@jax.named_scope("thermometers")
def read_block(stride: int, *streams: jax.Array) -> Readings:
    """Statistics of every Nth token, from the stream before, between and after a block's two branches.

    They stay per token, so that a layer needs no collective for them.
    """
    before, between, after = (_sample(jax.lax.stop_gradient(x), stride).astype(jnp.float32) for x in streams)
    readings: Readings = {}
    for name, sample in {"attention": between - before, "ffn": after - between, "stream": after}.items():
        readings |= {
            f"{name}_min": sample.min(-1),
            f"{name}_max": sample.max(-1),
            f"{name}_square": jnp.square(sample).sum(-1) / sample.shape[-1],
        }
    return readings


@jax.named_scope("thermometers")
def over_tokens(stride: int, by_token: Readings, loss_mask: jax.Array) -> Readings:
    """Reduces [layers, rows, tokens or heads] to [layers], over the tokens that count toward the loss."""
    sampled = _sample(loss_mask, stride)

    def reduce(name: str, values: jax.Array) -> jax.Array:
        if name.endswith("_sum"):
            return values.sum(1)
        where = loss_mask.any(-1, keepdims=True) if name == ATTENTION_LOGIT else sampled
        if name.endswith("_square"):
            return values.sum((1, 2), where=where)
        if name.endswith("_min"):
            return values.min((1, 2), where=where, initial=jnp.inf)
        return values.max((1, 2), where=where, initial=-jnp.inf)

    counts = {_COUNT: sampled.sum()} | ({_TARGETS: loss_mask.sum()} if EXPERT_CHOICES in by_token else {})
    return {name: reduce(name, values) for name, values in by_token.items()} | counts


@jax.named_scope("thermometers")
def read_loss(watched: Watched, weights: jax.Array) -> Readings:
    """The largest logit, and the mean loss of the easiest and of the hardest row."""
    row_weights = weights.sum(1)
    counts = row_weights > 0
    means = watched.row_sums / jnp.where(counts, row_weights, 1)
    return {
        OUTPUT_LOGIT: watched.largest_logit,
        EASIEST_ROW: means.min(where=counts, initial=jnp.inf),
        HARDEST_ROW: means.max(where=counts, initial=-jnp.inf),
    }


@jax.named_scope("thermometers")
def over_micro_batches(stacked: Readings) -> Readings:
    """Combines the micro-batches' readings into the step's."""
    readings, stacked = Readings(), dict(stacked)
    count = jnp.maximum(stacked.pop(_COUNT).sum(), 1)
    if EXPERT_CHOICES in stacked:
        readings = _read_experts(
            *(stacked.pop(name).sum(0) for name in (EXPERT_CHOICES, ROUTER_ENTROPY, _TARGETS))
        )
    for name, values in stacked.items():
        if name.endswith("_square"):
            readings[name.replace("_square", "_rms")] = jnp.sqrt(values.sum(0) / count)
        else:
            readings[name] = values.min(0) if name.endswith("_min") else values.max(0)
    return readings


@jax.named_scope("thermometers")
def read_gradients(squares: Params, specs: Params) -> Readings:
    """The norm of each layer's gradient, from each tensor's sums of squares."""
    pairs = zip(jax.tree.leaves(squares), jax.tree.leaves(specs), strict=True)
    return {"layer_grad_norm": jnp.sqrt(sum(square for square, spec in pairs if spec.stacked))}


def _read_experts(choices_LE: jax.Array, entropy_L: jax.Array, targets: jax.Array) -> Readings:
    load_LE = choices_LE * choices_LE.shape[1] / choices_LE.sum(1, keepdims=True).clip(1)
    return {
        EXPERT_LOAD: load_LE,
        "expert_load_max": load_LE.max(1),
        "dead_experts": (choices_LE == 0).sum(1, dtype=jnp.float32),
        "router_entropy": entropy_L / targets.clip(1),
    }


def _sample(values: jax.Array, stride: int) -> jax.Array:
    return jax.lax.slice_in_dim(values, 0, None, stride, axis=1)
