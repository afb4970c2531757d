"""What every optimizer shares: a chain of named Optax transformations, and the gradient's norm."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath
from jax.typing import ArrayLike, DTypeLike

from yalm_jax.model.layers import Params, ParamSpec
from yalm_jax.model.thermometers import Readings
from yalm_jax.optim.config import OptimizerConfig
from yalm_jax.optim.schedules import scheduled_rate
from yalm_jax.parallel.layout import Layout

Transformations = dict[str, optax.GradientTransformation]
OptimizerState = collections.OrderedDict[str, optax.OptState]
"""Each transformation's state. Their names are paths in every checkpoint."""
RATE = "rate"
"""The last transformation. It also counts skipped steps, so that the rate depends on the step alone."""
STARVED = 0.01
"""Of the mean gradient of a layer's experts. Below that, an expert's normalised update fades."""


class Update(NamedTuple):
    updates: Params
    state: OptimizerState
    readings: Readings


class Moments(NamedTuple):
    """The subtrees of the state that hold a parameter's moments, each as a path with "/" between keys."""

    first: str
    second: str | None = None
    momentum_decay: float | None = None
    """Set if the first is the sum m = decay * m + gradient, whose square can stand in for a second."""


class Costs(NamedTuple):
    """What an update takes on one device, beyond a pass over the weights and the state."""

    flops: int = 0
    scratch_bytes: int = 0
    exchanges: Sequence[tuple[tuple[str, ...], int]] = ()
    """The mesh axes of each collective, and the bytes that a gather as costly would give."""


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """Turns gradients into updates. A subclass gives the transformations that come before the rate.

    Attributes:
      config: the keys under `optimizer`.
      steps: the length of the schedule.
      specs: a `ParamSpec` for each parameter.
      layout: the devices, for an optimizer that shares matmuls among them. Its state needs none.
      dtype: the type of such matmuls.
    """

    config: OptimizerConfig
    steps: int
    specs: Params
    layout: Layout | None = None
    dtype: DTypeLike = jnp.float32

    normalises: ClassVar[bool] = False
    """Whether a matrix's update has the same size however little is left of its gradient."""

    def transformations(self) -> Transformations:
        raise NotImplementedError

    def moments(self, spec: ParamSpec) -> Moments | None:
        """Where a parameter's moments are, which checkpoints compress. None leaves that to be found out."""
        return None

    def costs(self) -> Costs:
        return Costs()

    def readings(self, name: str, updates: Params, params: Params) -> Readings:
        """Thermometers of the updates that enter the transformation of this name."""
        return {}

    def learning_rate(self, state: OptimizerState) -> ArrayLike | None:
        """The rate of the next update, or None if it is not known."""
        return self.schedule(steps_taken(state))

    def lr_factor(self, spec: ParamSpec) -> float:
        """A parameter's learning rate over that of the matrices."""
        factors = {"embedding": self.config.embedding_lr_factor, "vector": self.config.vector_lr_factor}
        return factors.get(spec.kind, 1.0)

    def schedule(self, count: ArrayLike) -> jax.Array:
        """The rate of the update that follows `count` finished ones. Even the first is above zero."""
        return scheduled_rate(self.config, self.steps, jnp.asarray(count, jnp.float32) + 1, jnp)

    def chain(self) -> Transformations:
        return self.transformations() | {RATE: optax.scale_by_learning_rate(self.schedule)}

    def init(self, params: Params) -> OptimizerState:
        return collections.OrderedDict((name, one.init(params)) for name, one in self.chain().items())

    def update(
        self,
        updates: Params,
        state: OptimizerState,
        params: Params,
        loss: ArrayLike = 0.0,
        accepted: ArrayLike = True,
        counts: ArrayLike = True,
    ) -> Update:
        """Turns gradients into updates, which the caller must drop unless the step is `accepted`.

        The schedule moves on if the step `counts`, accepted or not. Some transformations read the `loss`.
        """
        gradients, state, readings = updates, state.copy(), Readings()
        for name, transformation in self.chain().items():
            readings |= self.readings(name, updates, params)
            transformation = optax.with_extra_args_support(transformation)
            updates, updated = transformation.update(updates, state[name], params, value=loss)
            state[name] = optax.tree.where(counts if name == RATE else accepted, updated, state[name])
        if self.normalises:
            updates = jax.tree.map(_faded_where_starved, updates, gradients, self.specs)
        updates = jax.tree.map(lambda update, spec: update * self.lr_factor(spec), updates, self.specs)
        return Update(updates, state, readings)

    def abstract_state(self) -> OptimizerState:
        """The state's shapes and types."""
        params = jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, jnp.float32), self.specs)
        return jax.eval_shape(self.init, params)

    def clipping(self) -> optax.GradientTransformation:
        """Scales the gradient down, if its `global_norm` is above `optimizer.clip`."""
        limit = self.config.clip

        def clip(gradients: Params, _params: Params) -> Params:
            norm = global_norm(gradients, self.specs)
            return optax.tree.scale(jnp.where(norm < limit, 1, limit / norm), gradients)

        return optax.stateless(clip) if limit else optax.identity()


def mirrored_parameters(tree: Any, specs: Params) -> list[KeyPath | None]:
    """For each leaf, the path of the parameter whose shape it has and in whose path its own ends, if any.

    Such a leaf, as a moment is, is split over the devices like that parameter. No other is split.
    """
    shapes = {path: spec.shape for path, spec in jax.tree.leaves_with_path(specs)}

    def find(path: KeyPath, leaf: Any) -> KeyPath | None:
        endings = (path[start:] for start in range(len(path)))
        return next((ending for ending in endings if shapes.get(ending) == leaf.shape), None)

    return [find(path, leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def steps_taken(state: OptimizerState) -> jax.Array:
    return state[RATE].count


def squares_by_layer(gradients: Params, specs: Params) -> Params:
    """Each tensor's sum of squares; for a stack, one for each layer."""

    def squares(gradient: jax.Array, spec: ParamSpec) -> jax.Array:
        return jnp.square(gradient).sum(range(1 if spec.stacked else 0, gradient.ndim))

    return jax.tree.map(squares, gradients, specs)


def global_norm(gradients: Params, specs: Params) -> jax.Array:
    """The gradient's norm, from the sums that the thermometers take too, so that one pass serves both."""
    return jnp.sqrt(optax.tree.sum(squares_by_layer(gradients, specs)))


def _faded_where_starved(update: jax.Array, gradient: jax.Array, spec: ParamSpec) -> jax.Array:
    """Scales down the updates of experts that have next to no gradient. One that has none stays as it is.

    Normalising would blow its weight decay or its stale momentum up to a whole step, again and again.
    """
    if not (spec.is_matrix and "experts" in spec.axes[:-2]):
        return update
    norms = jnp.linalg.norm(gradient, axis=(-2, -1), keepdims=True)
    enough = STARVED * norms.mean(spec.axes.index("experts"), keepdims=True)
    return update * jnp.where(norms > enough, 1, norms / jnp.where(enough > 0, enough, 1))
