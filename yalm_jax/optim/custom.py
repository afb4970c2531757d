"""Users' own Optax transformations as optimizers."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from yalm_jax.errors import UserError, first_line, require
from yalm_jax.model.layers import Params, ParamSpec
from yalm_jax.optim.config import OptimizerConfig
from yalm_jax.optim.optimizer import RATE, Optimizer, OptimizerState, Transformations

MakeTransformation = Callable[[OptimizerConfig], optax.GradientTransformation]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Registered(Optimizer):
    """A transformation at the learning rate 1, which takes the config's clipping and schedule."""

    make: MakeTransformation

    def chain(self) -> Transformations:
        own = _layer_by_layer(self.make(self.config), self.specs)
        # The rate is positive, since Optax's optimizers have already turned the gradient around.
        return {"clip": self.clipping(), "custom": own, RATE: optax.scale_by_schedule(self.schedule)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Given(Optimizer):
    """A whole optimizer with its own learning rate. No key of the config acts on it."""

    transformation: optax.GradientTransformation

    def chain(self) -> Transformations:
        own = _layer_by_layer(self.transformation, self.specs)
        return {"custom": own, RATE: optax.scale_by_schedule(optax.constant_schedule(1))}

    def learning_rate(self, state: OptimizerState) -> ArrayLike | None:
        return None

    def lr_factor(self, spec: ParamSpec) -> float:
        return 1.0


def _layer_by_layer(own: optax.GradientTransformation, specs: Params) -> optax.GradientTransformation:
    """Shows a transformation each layer's parameters apart, and keeps its state in stacks like theirs.

    On a stack, a norm or a factorisation would span all layers, and a bias would pass for a matrix.
    """
    require(
        hasattr(own, "init") and hasattr(own, "update"),
        f"An optimizer must be an Optax transformation such as optax.lion(1e-4), not {own!r:.80}.",
    )
    own = optax.with_extra_args_support(own)
    stacked = [key for key, tree in specs.items() if all(spec.stacked for spec in jax.tree.leaves(tree))]
    layers = [f"layer_{index}" for index in range(jax.tree.leaves(specs[stacked[0]])[0].shape[0])]

    def split(stacks: Any) -> dict[str, Any]:
        return {name: jax.tree.map(lambda stack, i=i: stack[i], stacks) for i, name in enumerate(layers)}

    def are_like_layers(node: Any) -> bool:
        """False too where a mask treats some layers differently. Their state is then stored apart."""
        if not (isinstance(node, dict) and node.keys() == set(layers)):
            return False
        layouts = (jax.tree.flatten(node[name]) for name in layers)
        return len({(tree, *((a.shape, a.dtype) for a in arrays)) for arrays, tree in layouts}) == 1

    def join(tree: Any) -> Any:
        def stack(node: Any) -> Any:
            if not are_like_layers(node):
                return node
            return jax.tree.map(lambda *arrays: jnp.stack(arrays), *(node[name] for name in layers))

        return jax.tree.map(stack, tree, is_leaf=are_like_layers)

    def apart(params: Params) -> Params:
        return params | {key: split(params[key]) for key in stacked}

    @_explaining_failure()
    def init(params: Params) -> optax.OptState:
        return join(own.init(apart(params)))

    @_explaining_failure()
    def update(updates: Params, state: Any, params: Params, **extra: Any) -> tuple[Params, optax.OptState]:
        params = apart(params)
        state = jax.tree.map(
            lambda node, stored: split(stored) if are_like_layers(node) else stored,
            jax.eval_shape(own.init, params),
            state,
            is_leaf=are_like_layers,
        )
        return join(own.update(apart(updates), state, params, **extra))

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            "The optimizer cannot run on this model. It sees each layer apart, as in blocks/layer_0/qkv, so "
            "give masks and labels as functions of the parameters, and not as trees. It is given the loss as "
            f"`value`, and no `value_fn`. ({type(error).__name__}: {first_line(error):.200})"
        ) from error
