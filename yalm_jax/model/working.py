"""The working copy of the weights, which a step makes once for all its micro-batches.

It is narrow, padded, and laid out for the matmuls. Unrolled layers are separate arrays in it, so that a
matmul reads its weight and adds to its gradient in place, and so are their query, key and value
projections. None of this shows in the master weights.
"""

from typing import Any

import jax
import jax.numpy as jnp

from yalm_jax.model.layers import ParamSpec, split_parts
from yalm_jax.model.precision import Narrowed
from yalm_jax.model.transformer import Params, YaLM


@jax.named_scope("weights")
def working_copy(model: YaLM, params: Params, narrow: bool = True) -> Params:
    """The working copy of the master weights. Unless `narrow`, it stays fp32, as its gradient does."""
    layout = model.compute.layout

    def one(spec: ParamSpec, master: jax.Array) -> jax.Array | list[Any]:
        weight = master.astype(model.compute.dtype) if narrow and spec.is_matrix else master
        stored, shape = layout.stored(spec.shape, spec.axes), layout.padded(spec.shape, spec.axes)
        padding = [(0, wide - size) for wide, size in zip(shape, spec.shape, strict=True)]
        # Cast and pad where it lies, and only then move it.
        weight = jax.lax.with_sharding_constraint(jnp.pad(weight, padding), stored)
        weight = layout.constrain(weight, spec.axes)
        if model.config.scan or not spec.stacked:
            return weight
        return [split_parts(layer, spec.parts) if spec.parts else layer for layer in jnp.unstack(weight)]

    return jax.tree.map(one, model.specs(), params)


def with_wide_gradients(narrow: Params, wide: Params) -> Params:
    """Weights that have the values of `narrow`, and are differentiated as `wide`."""
    return jax.tree.map(lambda n, w: w if n.dtype == w.dtype else Narrowed(n, w), narrow, wide)
