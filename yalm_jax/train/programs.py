"""The programs that run on the devices: initialisation, the training step and evaluation."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from yalm_jax.config.curriculum import Shape
from yalm_jax.config.schema import Config
from yalm_jax.model.layers import Params
from yalm_jax.model.ops.attention import choose_kernel
from yalm_jax.model.thermometers import EASIEST_ROW, HARDEST_ROW, Readings, read_gradients, read_trust
from yalm_jax.model.transformer import YaLM, build_model
from yalm_jax.optim.optimizer import Optimizer, OptimizerState, global_norm, squares_by_layer
from yalm_jax.parallel.compiler import compiler_options, release_compiler_memory
from yalm_jax.run.initial import draw_weights, initial_values
from yalm_jax.train.batches import Batch
from yalm_jax.train.gradients import accumulate, token_losses
from yalm_jax.train.sharding_plan import ShardingPlan

Metrics = dict[str, ArrayLike | Readings]
"""A step's scalars by name, and its `thermometers`."""
COMPILER_THREADS = 4


class State(TypedDict):
    """The arrays that a step updates. The keys are paths in every checkpoint."""

    params: Params
    """The fp32 master weights."""
    opt_state: OptimizerState


class Controls(NamedTuple):
    """What the host tells a step. They are inputs, so changing them compiles nothing."""

    min_loss: ArrayLike = -math.inf
    max_loss: ArrayLike = math.inf
    """The step is skipped if every row's loss is below the one, or every row's is above the other."""
    loss_scale: ArrayLike = 1.0
    lr_factor: ArrayLike = 1.0
    probes: ArrayLike = 0
    """How many probes this process's saves have asked for. The step returns the highest of any."""
    save: ArrayLike = 0
    """Whether this process's clock calls for a save. Likewise."""
    guarded: ArrayLike = 1
    """`guard.enabled`. As an input, it leaves one program, which rounds alike with and without the guard."""


class TrainingPrograms:
    """A run's compiled programs. Each compiles when first asked for, and only once.

    Args:
      config: the run.
      mesh: its devices, which may be absent ones.
      platform: chooses the attention kernel; by default the mesh's own.
      end_of_document: the token after which `data.mask_documents` cuts.
      optimizer: any Optax transformation, in place of the one that `config` describes.
    """

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        platform: str | None = None,
        end_of_document: int = 0,
        optimizer: optax.GradientTransformation | None = None,
    ) -> None:
        self.sharding_plan = sharding_plan = ShardingPlan(config, mesh, end_of_document)
        self.config, self.layout, self.batcher = (
            sharding_plan.config,
            sharding_plan.layout,
            sharding_plan.batcher,
        )
        self.model, self.specs = sharding_plan.model, sharding_plan.specs
        platform = platform or mesh.devices.flat[0].platform
        self.kernels = {
            length: choose_kernel(config.model, self.model.compute, platform, length)
            for length in sorted({shape.seq_len for shape in sharding_plan.shapes})
        }
        dtype = jnp.float32 if config.precision == "fp32" else jnp.bfloat16
        self.optimizer = Optimizer(config.optimizer, config.steps, self.specs, optimizer, self.layout, dtype)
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

    def token_losses(self, params: Params, batch: Batch) -> np.ndarray:
        """The loss of each unmasked token."""
        _, losses, mask = self._compile_evaluation(batch)(params, batch)
        return np.asarray(losses)[np.asarray(mask)]

    def compile_all(self, shapes: Iterable[Shape], evaluated: Iterable[Batch]) -> None:
        """Compiles steps and evaluations, each while the next is traced."""
        options = compiler_options(self.layout.mesh, profiling=bool(self.config.profile.range))
        wanted: dict[Any, Any] = dict.fromkeys(shapes) | {b.inputs.shape: b for b in evaluated}
        # The processes of a GPU job share the tuning of each program, so they must keep one order.
        with ThreadPoolExecutor(COMPILER_THREADS if jax.process_count() == 1 else 1, "compiler") as pool:
            compiling = {
                key: pool.submit(self._trace(key, batch).lower().compile, options)
                for key, batch in wanted.items()
                if key not in self._compiled
            }
        self._compiled |= {key: future.result() for key, future in compiling.items()}
        release_compiler_memory()

    def _compile_evaluation(self, batch: Batch) -> jax.stages.Compiled:
        if batch.inputs.shape not in self._compiled:
            self.compile_all([], [batch])
        return self._compiled[batch.inputs.shape]

    def _trace(self, shape: Shape, evaluated: Batch | None) -> jax.stages.Traced:
        if evaluated is None:
            return self.trace_step(shape)
        return jax.jit(self._evaluate, out_shardings=self._replicated).trace(
            self.abstract_state["params"], evaluated
        )

    def _step(self, state: State, batch: Batch, by_device: jax.Array) -> tuple[State, Metrics]:
        config, controls = self.config, Controls(*by_device.max(0))
        params, count = state["params"], self.optimizer.steps_taken(state["opt_state"])
        key = jax.random.fold_in(jax.random.key(config.seed), count)
        scale = jnp.asarray(controls.loss_scale) if config.precision == "fp16" else None
        loss, readings, gradients = accumulate(self._model_for(batch), params, batch, key, scale)
        with jax.named_scope("optimizer"):
            norm = global_norm(gradients, self.specs)
            accepted = self._accepts(loss, norm, readings, controls)
            updates, opt_state, ratios = self.optimizer.update(
                gradients, state["opt_state"], params, accepted
            )
            params = optax.tree.where(
                accepted, optax.tree.add_scale(params, controls.lr_factor, updates), params
            )
        metrics: Metrics = {
            "loss": loss,
            "lr": controls.lr_factor * self.optimizer.schedule(count),
            "grad_norm": norm,
            "skipped": jnp.logical_not(accepted),
            "probes": jnp.int32(controls.probes),
            "save": jnp.int32(controls.save),
        }
        if scale is not None:
            metrics["loss_scale"] = scale
        if config.thermometers.enabled:
            readings |= read_gradients(squares_by_layer(gradients, self.specs), self.specs)
            metrics["thermometers"] = readings | (read_trust(ratios, self.specs) if ratios else {})
        return {"params": params, "opt_state": opt_state}, metrics

    def _accepts(self, loss: jax.Array, norm: jax.Array, readings: Readings, controls: Controls) -> ArrayLike:
        is_odd = (readings[HARDEST_ROW] < controls.min_loss) | (readings[EASIEST_ROW] > controls.max_loss)
        unguarded = jnp.isfinite(norm) if self.config.precision == "fp16" else True
        return jnp.where(controls.guarded, jnp.isfinite(loss + norm) & ~is_odd, unguarded)

    def _evaluate(self, params: Params, batch: Batch) -> tuple[jax.Array, ...]:
        losses = token_losses(self._model_for(batch), params, batch)
        return losses.mean(where=batch.loss_mask), losses, batch.loss_mask

    def _model_for(self, batch: Batch) -> YaLM:
        kernel = self.kernels[batch.inputs.shape[-1]]
        return build_model(dataclasses.replace(self.config.model, attention=kernel), self.model.compute)

    def _initialize(self) -> State:
        return self._around(draw_weights(self.specs, self.config.seed))

    def _around(self, params: Params) -> State:
        return {"params": params, "opt_state": self.optimizer.init(params)}

    def _with_shardings(self, state: State) -> State:
        """A leaf with a parameter's path and shape, such as a moment, is split like it. No other is split."""
        specs = dict(jax.tree.leaves_with_path(self.specs))

        def place(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            spec = next((specs[path[start:]] for start in range(len(path)) if path[start:] in specs), None)
            sharding = self._replicated
            if spec and spec.shape == leaf.shape:
                sharding = self.layout.stored(spec.shape, spec.axes)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(place, state)
