"""The programs that run on the devices: initialisation, the training step and evaluation."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jax.tree_util import KeyPath

from yalm_jax.config.curriculum import Shape
from yalm_jax.config.schema import Config
from yalm_jax.excp.arrays import trees
from yalm_jax.excp.arrays.roles import StateRoles, WeightPaths
from yalm_jax.excp.guessing.guess import optax_roles
from yalm_jax.model.layers import Params, ParamSpec
from yalm_jax.model.ops.attention import choose_kernel
from yalm_jax.model.transformer import Transformer, build_model
from yalm_jax.optim.optimizer import mirrored_parameters
from yalm_jax.parallel.compiler import cache_if_safe, compiler_options, release_compiler_memory
from yalm_jax.run.initial import draw_weights, initial_values
from yalm_jax.train.batches import Batch
from yalm_jax.train.gradients import token_losses
from yalm_jax.train.sharding_plan import ShardingPlan
from yalm_jax.train.step import Controls, Metrics, State, train_step

COMPILER_THREADS = 4


class TrainingPrograms:
    """A run's compiled programs. Each compiles when first asked for, and only once.

    Args:
      config: the run.
      mesh: its devices, which may be absent ones.
      platform: chooses the attention kernel; by default the mesh's own.
      optimizer: any Optax transformation, in place of the one that `config` describes.
    """

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        platform: str | None = None,
        optimizer: optax.GradientTransformation | None = None,
    ) -> None:
        self.sharding_plan = sharding_plan = ShardingPlan(config, mesh, optimizer)
        self.config, self.layout = sharding_plan.config, sharding_plan.layout
        self.optimizer, self.batcher = sharding_plan.optimizer, sharding_plan.batcher
        self.model, self.specs = sharding_plan.model, sharding_plan.specs
        platform = platform or mesh.devices.flat[0].platform
        self.kernels = {
            length: choose_kernel(config.model, self.model.compute, platform, length)
            for length in sorted({shape.seq_len for shape in sharding_plan.shapes})
        }
        self.initial_params = initial_values(self.specs, config.seed)

        self._compiled: dict[tuple[int, ...], jax.stages.Compiled] = {}
        self._replicated = self.layout.sharding(())
        by_device = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
        self._controls = jax.ShapeDtypeStruct((mesh.size, len(Controls())), "float32", sharding=by_device)
        self.abstract_state = self._with_shardings(jax.eval_shape(self._initialize))
        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        self.initial_state: Callable[[], State] = jax.jit(self._initialize, out_shardings=self._shardings)
        """The state at step 0. Each device draws only its own shards."""
        self.state_around = jax.jit(self._around, donate_argnums=0, out_shardings=self._shardings)
        """The state of a run that starts from these weights."""

    @functools.cached_property
    def roles(self) -> StateRoles:
        """Which of the state's arrays are weights and which their moments, for checkpoints."""
        specs = {("params", *trees.path_of(keys)): one for keys, one in jax.tree.leaves_with_path(self.specs)}
        declared = [self._declared_paths(path, spec) for path, spec in specs.items()]
        roles = (
            StateRoles(list(filter(None, declared))) if all(declared) else optax_roles(self.abstract_state)
        )

        def marked(paths: WeightPaths) -> WeightPaths:
            spec = specs[paths.weight]
            return paths._replace(has_experts="experts" in spec.axes, is_exact=spec.kind == "balance")

        return dataclasses.replace(roles, weights=list(map(marked, roles.weights)))

    def place_controls(self, controls: Controls = Controls()) -> jax.Array:  # noqa: B008
        """The step's third argument: a row for each device, filled by the device's own process."""
        row = np.array([controls._replace(guarded=self.config.guard.enabled)], np.float32)
        return jax.make_array_from_callback(self._controls.shape, self._controls.sharding, lambda _: row)

    def trace_step(self, shape: Shape) -> jax.stages.Traced:
        """The step: (state, batch, controls) -> (state, metrics). The state is donated."""
        step = jax.jit(self._step, donate_argnums=0, out_shardings=(self._shardings, self._replicated))
        return step.trace(self.abstract_state, self.batcher.abstract(shape), self._controls)

    def compile_step(self, shape: Shape) -> jax.stages.Compiled:
        if shape not in self._compiled:
            self.compile_all([shape], [])
        return self._compiled[shape]

    def evaluate(self, params: Params, batch: Batch) -> jax.Array:
        """The mean loss of the unmasked tokens."""
        return self._compile_evaluation(batch)(params, batch)[0]

    def token_losses(self, params: Params, batch: Batch) -> tuple[np.ndarray, np.ndarray | None]:
        """The loss of each unmasked token, and in a mixture how many of them chose each expert."""
        _, losses, mask, expert_tokens = jax.device_get(self._compile_evaluation(batch)(params, batch))
        return losses[mask], expert_tokens

    def compile_all(self, shapes: Iterable[Shape], evaluated: Iterable[Batch]) -> None:
        """Compiles steps and evaluations, each while the next is traced."""
        options = compiler_options(self.layout.mesh, profiling=bool(self.config.profile.range))
        wanted: dict[Any, Any] = dict.fromkeys(shapes) | {_form(batch): batch for batch in evaluated}
        # The processes of a GPU job share the tuning of each program, so they must keep one order.
        threads = COMPILER_THREADS if jax.process_count() == 1 else 1
        with cache_if_safe(self.layout.mesh), ThreadPoolExecutor(threads, "compiler") as pool:
            compiling = {
                key: pool.submit(self._trace(key, batch).lower().compile, options)
                for key, batch in wanted.items()
                if key not in self._compiled
            }
        self._compiled |= {key: future.result() for key, future in compiling.items()}
        release_compiler_memory()

    def _declared_paths(self, weight: trees.Path, spec: ParamSpec) -> WeightPaths | None:
        if (moments := self.optimizer.moments(spec)) is None:
            return None
        first = ("opt_state", *moments.first.split("/"), *weight[1:])
        second = ("opt_state", *moments.second.split("/"), *weight[1:]) if moments.second else None
        return WeightPaths(weight, first, second, momentum_decay=moments.momentum_decay)

    def _compile_evaluation(self, batch: Batch) -> jax.stages.Compiled:
        if _form(batch) not in self._compiled:
            self.compile_all([], [batch])
        return self._compiled[_form(batch)]

    def _trace(self, shape: Shape, evaluated: Batch | None) -> jax.stages.Traced:
        if evaluated is None:
            return self.trace_step(shape)
        return jax.jit(self._evaluate, out_shardings=self._replicated).trace(
            self.abstract_state["params"], evaluated
        )

    def _step(self, state: State, batch: Batch, by_device: jax.Array) -> tuple[State, Metrics]:
        controls = Controls(*by_device.max(0))
        return train_step(self.config, self._model_for(batch), self.optimizer, state, batch, controls)

    def _evaluate(self, params: Params, batch: Batch) -> tuple[jax.Array | None, ...]:
        losses, expert_tokens = token_losses(self._model_for(batch), params, batch)
        return losses.mean(where=batch.loss_mask), losses, batch.loss_mask, expert_tokens

    def _model_for(self, batch: Batch) -> Transformer:
        kernel = self.kernels[batch.inputs.shape[-1]]
        return build_model(dataclasses.replace(self.config.model, attention=kernel), self.model.compute)

    def _initialize(self) -> State:
        return self._around(draw_weights(self.specs, self.config.seed))

    def _around(self, params: Params) -> State:
        return {"params": params, "opt_state": self.optimizer.init(params)}

    def _with_shardings(self, state: State) -> State:
        specs, (leaves, tree) = dict(jax.tree.leaves_with_path(self.specs)), jax.tree.flatten(state)

        def place(leaf: jax.ShapeDtypeStruct, parameter: KeyPath | None) -> jax.ShapeDtypeStruct:
            sharding = self._replicated
            if parameter:
                sharding = self.layout.of(specs[parameter].name).stored(leaf.shape, specs[parameter].axes)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.unflatten(tree, map(place, leaves, mirrored_parameters(state, self.specs)))


def _form(batch: Batch) -> tuple[int, ...]:
    """What an evaluation is compiled for. A set of conversations has segments even if the run has none."""
    return *batch.inputs.shape, batch.segments is not None
