"""The working copy of the weights, which a step makes once for all its micro-batches.

It is cast to the matmuls' type, and padded. Unrolled layers are separate arrays in it, and so
are their query, key and value projections, so that a matmul reads its weight and adds to its gradient in
place. None of this shows in the master weights.
"""

from typing import Any

import jax
import jax.numpy as jnp

from yalm_jax.model.layers import Params, ParamSpec, split_parts
from yalm_jax.model.precision import CastMatrix
from yalm_jax.model.transformer import YaLM


@jax.named_scope("weights")
def working_copy(model: YaLM, params: Params, cast: bool = True) -> Params:
    """The working copy of the master weights. Without `cast`, it stays fp32, as its gradient does."""
    layout = model.compute.layout

    def one(spec: ParamSpec, master: jax.Array) -> jax.Array | list[Any]:
        weight = master.astype(model.compute.dtype) if cast and spec.is_matrix else master
        stored, shape = layout.stored(spec.shape, spec.axes), layout.padded(spec.shape, spec.axes)
        padding = [(0, padded - size) for padded, size in zip(shape, spec.shape, strict=True)]
        # Cast and pad where it lies, and only then move it.
        weight = jax.lax.with_sharding_constraint(jnp.pad(weight, padding), stored)
        weight = layout.constrain(weight, spec.axes)
        if model.config.scan or not spec.stacked:
            return weight
        return [split_parts(layer, spec.parts) if spec.parts else layer for layer in jnp.unstack(weight)]

    if cast and "output_embedding" in params:
        params = params | {"output_embedding": model.centred(params["output_embedding"])}
    return jax.tree.map(one, model.specs(), params)


def with_fp32_gradients(working: Params, fp32: Params) -> Params:
    """Weights that have the values of `working`, and whose gradients go to `fp32`."""
    return jax.tree.map(lambda w, f: f if w.dtype == f.dtype else CastMatrix(w, f), working, fp32)
