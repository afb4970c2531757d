"""LAMB (You et al., arXiv 1904.00962) for stacked layers, and the learning-rate schedule."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from yalm_jax.config.schema import OptimizerConfig

VECTOR_MIN_RMS = 0.02
"""The floor under the size of a norm's or a bias's parameters, in the trust ratio."""


def learning_rate(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """The rate of the update that follows `count` finished ones. Even the first is above zero."""

    def schedule(count: Any) -> jax.Array:
        step = jnp.asarray(count, jnp.float32) + 1
        progress = jnp.clip((step - config.warmup) / max(1, steps - config.warmup), 0, 1)
        left = 0.5 + 0.5 * jnp.cos(jnp.pi * progress) if config.decay == "cosine" else 1 - progress
        decayed = config.final_lr_fraction + (1 - config.final_lr_fraction) * left
        return config.lr * jnp.minimum(1, step / max(1, config.warmup)) * decayed

    return schedule


def scale_by_layer_trust(stacked: Any, min_rms: Any) -> optax.GradientTransformation:
    """Scales each tensor's update u by φ(‖w‖) / ‖u‖, or by 1 if either is zero.

    φ(z) = max(z, min_rms · √size) is the paper's lower clip. Without it a tensor that starts at zero
    could only grow by the learning rate times its own, still tiny, size.

    Args:
      stacked: for each leaf, whether its first dimension counts layers. Each then has its own ratio.
      min_rms: the floor for each leaf.

    Its `update` passes the ratios to `on_trust`, if that is given.
    """

    def ratio(update: jax.Array, weight: jax.Array, is_stacked: bool, floor: float) -> jax.Array:
        axes = tuple(range(is_stacked, weight.ndim))
        weight_rms, update_rms = (jnp.sqrt(jnp.square(x).mean(axes, keepdims=True)) for x in (weight, update))
        trust = jnp.maximum(weight_rms, floor)
        return jnp.where((trust > 0) & (update_rms > 0), trust / update_rms, 1)

    def update(
        updates: Any, state: Any, params: Any = None, on_trust: Callable[[Any], None] | None = None, **_: Any
    ) -> tuple[Any, Any]:
        ratios = jax.tree.map(ratio, updates, params, stacked, min_rms)
        if on_trust:
            on_trust(ratios)
        return jax.tree.map(jnp.multiply, updates, ratios), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def scale_by_guarded_adam(config: OptimizerConfig) -> optax.GradientTransformation:
    """Adam, whose moments stay as they are unless its `update` is told that the step is `accepted`.

    The update is taken from the moments that are kept, so that the choice costs no pass over memory.
    """

    def update(
        gradients: Any, state: Any, params: Any = None, accepted: Any = True, **_: Any
    ) -> tuple[Any, Any]:
        state = optax.tree.where(accepted, adam.update(gradients, state)[1], state)
        count = jnp.maximum(state.count, 1)
        first = optax.tree.bias_correction(state.mu, config.beta1, count)
        second = optax.tree.bias_correction(state.nu, config.beta2, count)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + config.eps), first, second), state

    adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
    return optax.GradientTransformationExtraArgs(adam.init, update)


def squares_by_layer(gradients: Any, specs: Any) -> Any:
    """Each tensor's sum of squares; for a stack, one for each layer."""
    return jax.tree.map(lambda x, spec: jnp.square(x).sum(range(spec.stacked, x.ndim)), gradients, specs)


def global_norm(gradients: Any, specs: Any) -> jax.Array:
    """From the sums that the thermometers take too, so that one pass over the gradient serves both."""
    return jnp.sqrt(optax.tree.sum(squares_by_layer(gradients, specs)))


def clip_to_norm(limit: float, specs: Any) -> optax.GradientTransformation:
    def clip(gradients: Any, _params: Any) -> Any:
        norm = global_norm(gradients, specs)
        return jax.tree.map(lambda x: jnp.where(norm < limit, x, x / norm * limit), gradients)

    return optax.stateless(clip)


def build_optimizer(config: OptimizerConfig, steps: int, specs: Any) -> optax.GradientTransformationExtraArgs:
    """`specs` has a `ParamSpec` for each parameter. AdamW is the same chain without the trust ratio."""
    trust = scale_by_layer_trust(
        stacked=jax.tree.map(lambda spec: spec.stacked, specs),
        min_rms=jax.tree.map(lambda spec: 0.0 if spec.is_matrix else VECTOR_MIN_RMS, specs),
    )
    # The names are paths in every checkpoint.
    return optax.named_chain(
        ("clip", clip_to_norm(config.clip, specs) if config.clip else optax.identity()),
        ("adam", scale_by_guarded_adam(config)),
        (
            "decay",
            optax.add_decayed_weights(config.weight_decay, jax.tree.map(lambda spec: spec.is_matrix, specs)),
        ),
        ("trust", trust if config.name == "lamb" else optax.identity()),
        ("rate", optax.scale_by_learning_rate(learning_rate(config, steps))),
    )
