"""The working copy of the weights, which a step makes once for all its micro-batches.

It is cast to the matmuls' type, and padded. Unrolled layers are separate arrays in it, and the query, key and
value projections always are, so that a matmul reads its weight and adds to its gradient in place. None of
this shows in the master weights.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from yalm_jax.model.layers import Params, ParamSpec, split_parts
from yalm_jax.model.loss import centred
from yalm_jax.model.ops.precision import CastMatrix, Matrix
from yalm_jax.model.transformer import Transformer


@jax.named_scope("weights")
def working_copy(model: Transformer, params: Params, cast: bool = True) -> Params:
    """The working copy of the master weights. Without `cast`, it stays fp32, as its gradient does."""
    layout = model.compute.layout

    def one(spec: ParamSpec, master: jax.Array) -> Any:
        weight = master.astype(model.compute.dtype) if cast and spec.is_matrix else master
        stored, shape = layout.stored(spec.shape, spec.axes), layout.padded(spec.shape, spec.axes)
        padding = [(0, padded - size) for padded, size in zip(shape, spec.shape, strict=True)]
        # Cast and pad where it lies, and only then move it.
        weight = jax.lax.with_sharding_constraint(jnp.pad(weight, padding), stored)
        weight = layout.constrain(weight, spec.axes)
        apart = functools.partial(split_parts, parts=spec.parts) if spec.parts else lambda whole: whole
        if model.config.scan or not spec.stacked:
            return apart(weight)
        return [apart(layer) for layer in jnp.unstack(weight)]

    if cast and "output_embedding" in params:
        table = centred(model.config, model.compute, params["output_embedding"])
        params = params | {"output_embedding": table}
    return jax.tree.map(one, model.specs(), params)


def with_fp32_gradient(working: jax.Array, fp32: jax.Array) -> Matrix:
    """A weight that has the values of `working`, and whose gradient goes to `fp32`."""
    return fp32 if working.dtype == fp32.dtype else CastMatrix(working, fp32)
