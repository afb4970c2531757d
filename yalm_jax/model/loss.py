"""The training loss: that of each token, any z-loss, and the auxiliary losses of the blocks."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from yalm_jax.model.config import ModelConfig
from yalm_jax.model.layers import require_options
from yalm_jax.model.ops.context import LOSS, METRIC
from yalm_jax.model.ops.cross_entropy import Objective, chunked_loss
from yalm_jax.model.ops.precision import ComputeContext, Matrix, value_of
from yalm_jax.model.thermometers import Readings, over_tokens, read_loss, split_reported
from yalm_jax.registry import Registry

LOSSES = Registry[Callable[..., jax.Array]]("loss")
"""What `model.loss` chooses from."""


@LOSSES.register("cross_entropy")
def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Each token's cross-entropy, from fp32 logits [..., vocabulary] and target ids [...]."""
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    return jax.nn.logsumexp(logits, -1) - logits.sum(-1, where=is_target)


def objective(config: ModelConfig) -> Objective:
    """Looks up the loss that a config names. Only training needs it."""
    function = LOSSES[config.loss]
    require_options(function, config.loss_options, f"The loss `{config.loss}`", "loss")
    if function is cross_entropy:  # whose gradient is written out, and takes fewer passes over the logits
        return Objective(config.z_loss)
    return Objective(config.z_loss, functools.partial(function, **config.loss_options))


def training_loss(
    config: ModelConfig,
    compute: ComputeContext,
    features: jax.Array,
    table: Matrix,
    bias: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    by_token: Readings,
) -> tuple[jax.Array, Readings]:
    """The weighted sum of the tokens' losses, and the readings. `by_token` is what the layers reported."""
    if value_of(table).dtype == jnp.float32:  # a working copy is centred already
        table = centred(config, compute, table)
    with jax.named_scope("loss"):
        loss, watched = chunked_loss(
            features, table, bias, targets, weights, compute, config.loss_chunk, objective(config)
        )
    thermometers, reported = split_reported(by_token)
    readings = over_tokens(compute.thermometer_stride, thermometers, weights > 0)
    for name, by_layer in reported.items():
        rows = (weights * by_layer).sum(-1, where=weights > 0)
        if name.startswith(LOSS):
            readings[name] = rows.sum()
            loss += readings[name]
            # The guard compares the rows' losses with the level of the whole loss.
            watched = watched._replace(row_sums=watched.row_sums + rows.sum(0))
        elif name.startswith(METRIC):
            readings[name] = rows.sum() / len(by_layer)
    return loss, readings | read_loss(watched, weights)


def centred(config: ModelConfig, compute: ComputeContext, table: Matrix) -> Matrix:
    """An untied fp32 output embedding less its mean row, if the loss is to round it to a narrower type.

    That changes no probability. But the mean drifts: Pythia's logits are near 1,050, where bf16's step
    is 8. A z-loss needs the true logits, and holds them near 0 itself. A user's loss may need them too.
    """
    needs_true_logits = config.z_loss or config.loss != ModelConfig.loss
    if config.architecture.tied_head or needs_true_logits or compute.precision == "fp32":
        return table
    return value_of(table) - jax.lax.stop_gradient(value_of(table).mean(0))
