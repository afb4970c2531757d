"""AdamW, and LAMB (arXiv 1904.00962), which scales each tensor's AdamW update to the tensor's own size."""

import jax
import jax.numpy as jnp
import optax

from yalm_jax.model.layers import Params, ParamSpec
from yalm_jax.model.thermometers import Readings
from yalm_jax.optim.optimizer import Moments, Optimizer, Transformations

VECTOR_MIN_RMS = 0.02
"""The floor under the size of a norm's or a bias's parameters, in the trust ratio."""


class AdamW(Optimizer):
    """Adam, with decoupled weight decay on the matrices and the embeddings."""

    def transformations(self) -> Transformations:
        config = self.config
        decayed = jax.tree.map(lambda spec: spec.is_matrix, self.specs)
        return {
            "clip": self.clipping(),
            **self.direction(),
            "decay": optax.add_decayed_weights(config.weight_decay, decayed),
            "trust": self.scaling(),
        }

    def direction(self) -> Transformations:
        return {"adam": optax.scale_by_adam(self.config.beta1, self.config.beta2, self.config.eps)}

    def scaling(self) -> optax.GradientTransformation:
        return optax.identity()

    def moments(self, spec: ParamSpec) -> Moments:
        return Moments("adam/mu", "adam/nu")


class Lamb(AdamW):
    """Optax's own would give all the layers of a stack one trust ratio, and all of a layer's experts."""

    normalises = True

    def scaling(self) -> optax.GradientTransformation:
        def scale(updates: Params, params: Params) -> Params:
            return optax.tree.mul(updates, jax.tree.map(trust_ratio, updates, params, self.specs))

        return optax.stateless(scale)

    def readings(self, name: str, updates: Params, params: Params) -> Readings:
        """Each layer's trust ratio for each matrix, named after its module."""
        if name != "trust":
            return {}
        readings = {}
        ratios = jax.tree.map(trust_ratio, updates, params, self.specs)  # XLA shares them with `scaling`
        for (path, ratio), spec in zip(
            jax.tree.leaves_with_path(ratios), jax.tree.leaves(self.specs), strict=True
        ):
            if spec.is_matrix:
                module = "_".join(key.key for key in path if key.key not in ("blocks", "kernel"))
                # A starved expert's ratio is huge and unused, and would be all that a mean showed.
                typical = jnp.median if "experts" in spec.axes else jnp.mean
                readings[f"{module}_trust"] = typical(ratio, tuple(range(int(spec.stacked), ratio.ndim)))
        return readings


def trust_ratio(update: jax.Array, weight: jax.Array, spec: ParamSpec) -> jax.Array:
    """φ(‖w‖) / ‖u‖ for each matrix or vector w in a tensor and its update u, or 1 if either is zero.

    For vectors, φ(z) = max(z, VECTOR_MIN_RMS · √size) is the paper's lower clip. Without it, one that
    starts at zero could only grow by the learning rate times its own, still tiny, size.
    """
    axes = (-2, -1) if spec.is_matrix else range(1 if spec.stacked else 0, weight.ndim)
    weight_rms, update_rms = (jnp.sqrt(jnp.square(x).mean(axes, keepdims=True)) for x in (weight, update))
    trust = weight_rms if spec.is_matrix else jnp.maximum(weight_rms, VECTOR_MIN_RMS)
    return jnp.where((trust > 0) & (update_rms > 0), trust / update_rms, 1)
