"""The optimizer: LAMB (arXiv 1904.00962) for stacked layers, AdamW, Muon, or any Optax transformation."""

import collections
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from yalm_jax.model.layers import Params, ParamSpec
from yalm_jax.optim.config import OptimizerConfig
from yalm_jax.optim.muon import scale_by_muon
from yalm_jax.optim.schedules import scheduled_rate
from yalm_jax.parallel.layout import Layout

OptimizerState = collections.OrderedDict[str, optax.OptState]
"""Each transformation's state. Their names are paths in every checkpoint."""
RATE = "rate"
"""The last transformation. It also counts skipped steps, so that the rate depends on the step alone."""
VECTOR_MIN_RMS = 0.02
"""The floor under the size of a norm's or a bias's parameters, in the trust ratio."""


class Update(NamedTuple):
    """What an optimizer step gives. Only LAMB has trust ratios."""

    updates: Params
    state: OptimizerState
    trust_ratios: Params | None


class Optimizer:
    """A chain of named Optax transformations, whose state a skipped step leaves untouched.

    Args:
      config: chooses the transformations and the schedule.
      steps: the length of the schedule.
      specs: a `ParamSpec` for each parameter.
      custom: a whole optimizer with its own learning rate, such as `optax.lion(1e-4)`, to use instead.
      layout: the devices that share Muon's matmuls.
      dtype: the type of those.
    """

    def __init__(
        self,
        config: OptimizerConfig,
        steps: int,
        specs: Params,
        custom: optax.GradientTransformation | None = None,
        layout: Layout | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.schedule, self._specs = learning_rate(config, steps), specs
        self._is_lamb = custom is None and config.name == "lamb"
        if custom is not None:
            self._chain = {"custom": custom, RATE: optax.scale_by_schedule(optax.constant_schedule(1))}
            return
        matrices = jax.tree.map(lambda spec: spec.is_matrix, specs)
        direction = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
        if config.name == "muon":
            assert layout
            direction = scale_by_muon(config, specs, layout, dtype)
        self._chain = {
            "clip": clip_to_norm(config.clip, specs) if config.clip else optax.identity(),
            "muon" if config.name == "muon" else "adam": direction,
            "decay": optax.add_decayed_weights(config.weight_decay, matrices),
            "trust": scale_by_trust(specs) if self._is_lamb else optax.identity(),
            RATE: optax.scale_by_learning_rate(self.schedule),
        }

    def init(self, params: Params) -> OptimizerState:
        return collections.OrderedDict((name, one.init(params)) for name, one in self._chain.items())

    def update(
        self, updates: Params, state: OptimizerState, params: Params, accepted: ArrayLike = True
    ) -> Update:
        """Turns gradients into updates, which the caller must drop unless the step is `accepted`."""
        state, ratios = state.copy(), None
        for name, transformation in self._chain.items():
            if name == "trust" and self._is_lamb:  # XLA computes these and the transformation's own only once
                ratios = trust_ratios(updates, params, self._specs)
            updates, updated = transformation.update(updates, state[name], params)
            state[name] = updated if name == RATE else optax.tree.where(accepted, updated, state[name])
        return Update(updates, state, ratios)

    @staticmethod
    def steps_taken(state: OptimizerState) -> jax.Array:
        return state[RATE].count


def learning_rate(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """The rate of the update that follows `count` finished ones. Even the first is above zero."""
    return lambda count: scheduled_rate(config, steps, jnp.asarray(count, jnp.float32) + 1, jnp)


def trust_ratios(updates: Params, params: Params, specs: Params) -> Params:
    """φ(‖w‖) / ‖u‖ for each tensor w of each layer and its update u, or 1 if either is zero.

    For vectors, φ(z) = max(z, VECTOR_MIN_RMS · √size) is the paper's lower clip. Without it, one that
    starts at zero could only grow by the learning rate times its own, still tiny, size.
    """

    def ratio(update: jax.Array, weight: jax.Array, spec: ParamSpec) -> jax.Array:
        axes = _axes_of_a_layer(spec)
        weight_rms, update_rms = (jnp.sqrt(jnp.square(x).mean(axes, keepdims=True)) for x in (weight, update))
        trust = weight_rms if spec.is_matrix else jnp.maximum(weight_rms, VECTOR_MIN_RMS)
        return jnp.where((trust > 0) & (update_rms > 0), trust / update_rms, 1)

    return jax.tree.map(ratio, updates, params, specs)


def scale_by_trust(specs: Params) -> optax.GradientTransformation:
    """Scales by `trust_ratios`. Optax's own would give all the layers of a stack one ratio."""
    return optax.stateless(
        lambda updates, params: optax.tree.mul(updates, trust_ratios(updates, params, specs))
    )


def squares_by_layer(gradients: Params, specs: Params) -> Params:
    """Each tensor's sum of squares; for a stack, one for each layer."""
    return jax.tree.map(lambda x, spec: jnp.square(x).sum(_axes_of_a_layer(spec)), gradients, specs)


def global_norm(gradients: Params, specs: Params) -> jax.Array:
    """The gradient's norm, from the sums that the thermometers take too, so that one pass serves both."""
    return jnp.sqrt(optax.tree.sum(squares_by_layer(gradients, specs)))


def clip_to_norm(limit: float, specs: Params) -> optax.GradientTransformation:
    """Scales the gradient down, if its `global_norm` is above `limit`."""

    def clip(gradients: Params, _params: Params) -> Params:
        norm = global_norm(gradients, specs)
        return optax.tree.scale(jnp.where(norm < limit, 1, limit / norm), gradients)

    return optax.stateless(clip)


def _axes_of_a_layer(spec: ParamSpec) -> tuple[int, ...]:
    return tuple(range(1 if spec.stacked else 0, len(spec.shape)))
