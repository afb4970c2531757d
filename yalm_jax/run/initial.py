"""A model's weights at step 0. They follow from the seed, so a checkpoint need not store them."""

import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from yalm_jax import excp
from yalm_jax.config.parse import load_config
from yalm_jax.model.layers import Params, ParamSpec
from yalm_jax.model.ops.precision import ComputeContext
from yalm_jax.model.specs import tensor_name
from yalm_jax.model.transformer import Transformer
from yalm_jax.run.corpus import with_known_vocabulary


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


def init_model(config: str | Path, *overrides: str) -> Transformer:
    """A new model as a Flax NNX module, with the weights that `yalm train` starts from its seed.

    The module needs no mesh. `init.path` is ignored: `yalm_jax.load(path).module` has those weights.
    A call is deterministic. After `train()` and until `eval()`, it applies any `model.dropout`.

    Args:
      config: a YAML file, or the name of a shipped config.
      *overrides: as on the command line, such as "seed=1" or "model.layers=4".

    Example:
      >>> model = yalm_jax.init_model("tiny", "seed=1")
      >>> model(jnp.array([[1, 2, 3]])).shape
      (1, 3, 384)
    """
    run = with_known_vocabulary(load_config(config, overrides))
    model = Transformer(run.model, ComputeContext(precision=run.precision), nnx.Rngs(dropout=run.seed))
    return model.bind(jax.jit(lambda: draw_weights(model.specs(), run.seed))())
