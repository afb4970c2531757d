"""The training step: a pure function of the state, a batch and the host's controls."""

import math
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from yalm_jax.config.schema import Config
from yalm_jax.model.experts import rebalanced
from yalm_jax.model.layers import Params
from yalm_jax.model.thermometers import (
    EASIEST_ROW,
    EXPERT_LOAD,
    HARDEST_ROW,
    Readings,
    read_gradients,
    split_reported,
)
from yalm_jax.model.transformer import Transformer
from yalm_jax.optim.optimizer import Optimizer, OptimizerState, global_norm, squares_by_layer, steps_taken
from yalm_jax.train.batches import Batch
from yalm_jax.train.gradients import accumulate

MIN_TARGETS = 64

Metrics = dict[str, ArrayLike | Readings | None]
"""A step's scalars by name, and its `thermometers`."""


class State(TypedDict):
    """The arrays that a step updates. The keys are paths in every checkpoint."""

    params: Params
    """The fp32 master weights."""
    opt_state: OptimizerState


class Controls(NamedTuple):
    """What the host tells a step. They are inputs, so changing them compiles nothing."""

    min_loss: ArrayLike = -math.inf
    max_loss: ArrayLike = math.inf
    """The step is skipped if every row's loss is below the one, or every row's is above the other."""
    loss_scale: ArrayLike = 1.0
    """In fp16, it keeps small gradients from vanishing on their way back."""
    lr_factor: ArrayLike = 1.0
    probes: ArrayLike = 0
    """How many probes this process's saves have asked for. The step returns the highest of any."""
    save: ArrayLike = 0
    """Whether this process's clock calls for a save. Likewise."""
    guarded: ArrayLike = 1
    """`guard.enabled`. As an input, it leaves one program, which rounds alike with and without the guard."""
    dry_run: ArrayLike = 0
    """Whether the step only measures the batch, and leaves the whole state as it was."""


def train_step(
    config: Config, model: Transformer, optimizer: Optimizer, state: State, batch: Batch, controls: Controls
) -> tuple[State, Metrics]:
    """Trains on one batch, unless it is wholly masked, or its loss or its gradient is unsound."""
    params, opt_state, specs = state["params"], state["opt_state"], optimizer.specs
    key = jax.random.fold_in(jax.random.key(config.seed), steps_taken(opt_state))
    scale = jnp.asarray(controls.loss_scale) if config.precision == "fp16" else None
    loss, readings, gradients = accumulate(model, params, batch, key, scale)
    thermometers, reported = split_reported(readings)
    targets = batch.loss_mask.sum()

    with jax.named_scope("optimizer"):
        norm = global_norm(gradients, specs)
        counts = jnp.logical_not(controls.dry_run)
        is_odd = _is_beyond_limits(thermometers, controls) & ~are_too_few(targets, batch.loss_mask.size)
        is_sound = _is_sound(config, loss, norm, is_odd, controls)
        accepted = counts & (targets > 0) & is_sound
        update = optimizer.update(gradients, opt_state, params, loss, accepted, counts)
        updated = optax.tree.add_scale(params, controls.lr_factor, update.updates)
        if EXPERT_LOAD in thermometers:
            updated = rebalanced(updated, params, specs, thermometers[EXPERT_LOAD], config.model.balance_rate)
        params = optax.tree.where(accepted, updated, params)

    rate = optimizer.learning_rate(opt_state)
    metrics: Metrics = {
        "loss": jnp.where(targets > 0, loss, jnp.nan),
        "targets": targets,
        "lr": None if rate is None else controls.lr_factor * rate,
        "grad_norm": norm,
        "skipped": (targets > 0) & ~accepted,
        "probes": jnp.int32(controls.probes),
        "save": jnp.int32(controls.save),
        **reported,
    }
    if scale is not None:
        metrics["loss_scale"] = scale
    if config.thermometers.enabled:
        gradient_readings = read_gradients(squares_by_layer(gradients, specs), specs)
        metrics["thermometers"] = thermometers | gradient_readings | update.readings
    return {"params": params, "opt_state": update.state}, metrics


def are_too_few(targets: jax.Array, tokens: int) -> jax.Array:
    """Whether a mask has left so few of a batch's tokens that their loss says nothing of the model."""
    return targets < min(MIN_TARGETS, tokens / 4)


def _is_beyond_limits(readings: Readings, controls: Controls) -> jax.Array:
    return (readings[HARDEST_ROW] < controls.min_loss) | (readings[EASIEST_ROW] > controls.max_loss)


def _is_sound(
    config: Config, loss: jax.Array, norm: jax.Array, is_odd: jax.Array, controls: Controls
) -> jax.Array:
    """The guard's verdict. Without the guard, only an overflow of fp16's scaled gradient is skipped."""
    unguarded = jnp.isfinite(norm) if config.precision == "fp16" else True
    return jnp.where(controls.guarded, jnp.isfinite(loss + norm) & ~is_odd, unguarded)
