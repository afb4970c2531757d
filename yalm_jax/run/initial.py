"""A model's weights at step 0. They follow from the seed, so a checkpoint need not store them."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp

from yalm_jax import excp
from yalm_jax.model.layers import Params, ParamSpec
from yalm_jax.model.specs import tensor_name


def initial_values(specs: Params, seed: int) -> Params:
    """How each parameter starts, in the form that `excp.Chain` takes: noise or a constant."""

    def initial(path: tuple[Any, ...], spec: ParamSpec) -> excp.Normal | float:
        own_seed = seed << 32 | zlib.crc32(tensor_name(path).encode())
        return excp.Normal(own_seed, spec.std) if spec.std else spec.fill

    return jax.tree.map_with_path(initial, specs)


def draw_weights(specs: Params, seed: int) -> Params:
    """The fp32 weights themselves."""

    def draw(initial: excp.Normal | float, spec: ParamSpec) -> jax.Array:
        return initial(spec.shape) if callable(initial) else jnp.full(spec.shape, initial, jnp.float32)

    return jax.tree.map(draw, initial_values(specs, seed), specs)
