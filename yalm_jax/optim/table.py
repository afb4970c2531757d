"""The optimizers by name: ours, and those that users register."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from yalm_jax.errors import UserError, require
from yalm_jax.model.layers import Params
from yalm_jax.optim.adam import AdamW, Lamb
from yalm_jax.optim.config import GIVEN, OptimizerConfig
from yalm_jax.optim.custom import Given, Registered
from yalm_jax.optim.muon import Muon
from yalm_jax.optim.optimizer import Optimizer
from yalm_jax.parallel.layout import Layout
from yalm_jax.registry import Registry

OPTIMIZERS: Registry[Any] = Registry("optimizer")
"""Each is an `Optimizer` class, or a user's function that makes an Optax transformation."""
OPTIMIZERS.register("lamb")(Lamb)
OPTIMIZERS.register("adamw")(AdamW)
OPTIMIZERS.register("muon")(Muon)


def register_optimizer(name: str) -> Callable[[Any], Any]:
    """Gives a decorator for a function that makes an Optax transformation at the learning rate 1."""
    require(name != GIVEN, f"The name `{GIVEN}` stands for an optimizer given to `fit`. Choose another name.")
    return OPTIMIZERS.register(name)


def make_optimizer(
    config: OptimizerConfig,
    steps: int,
    specs: Params,
    layout: Layout | None = None,
    dtype: DTypeLike = jnp.float32,
    given: optax.GradientTransformation | None = None,
) -> Optimizer:
    """The optimizer that the config names, or else the transformation that was `given` to `fit`."""
    if given is not None:
        return Given(config, steps, specs, transformation=given)
    if config.name == GIVEN:
        raise UserError(
            f"optimizer.name={GIVEN} stands for the transformation that a program gives to "
            "`yalm_jax.fit(..., optimizer=)`. Run that program. For commands, register the optimizer "
            "under another name."
        )
    part = OPTIMIZERS[config.name]
    if isinstance(part, type) and issubclass(part, Optimizer):
        return part(config, steps, specs, layout, dtype)
    return Registered(config, steps, specs, make=part)
