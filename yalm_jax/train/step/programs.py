"""The programs that run on the devices: initialisation, the training step and evaluation."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from yalm_jax import excp
from yalm_jax.config.curriculum import Shape
from yalm_jax.config.schema import Config
from yalm_jax.model.attention import choose_kernel
from yalm_jax.model.layers import ParamSpec
from yalm_jax.model.specs import tensor_name
from yalm_jax.model.thermometers import read_gradients, read_trust
from yalm_jax.model.transformer import Params, YaLM
from yalm_jax.parallel.compiler import compiler_options
from yalm_jax.train.step.batches import Batch
from yalm_jax.train.step.blueprint import Blueprint
from yalm_jax.train.step.gradients import accumulate, mean_loss
from yalm_jax.train.step.optimizer import build_optimizer, global_norm, learning_rate, squares_by_layer

State = dict[str, Any]
"""`params`, the fp32 master weights, and `opt_state`."""
COMPILER_THREADS = 4


class Controls(NamedTuple):
    """What the host tells a step. They are inputs, so changing them compiles nothing."""

    min_loss: Any = -math.inf
    max_loss: Any = math.inf
    loss_scale: Any = 1.0
    lr_factor: Any = 1.0
    stop: Any = 0
    """The signal that this process has got. The step returns the highest of any."""


class TrainingPrograms:
    """Nothing compiles until asked, and nothing twice."""

    def __init__(
        self, config: Config, mesh: Mesh, platform: str | None = None, end_of_document: int = 0
    ) -> None:
        self.blueprint = blueprint = Blueprint(config, mesh, end_of_document)
        self.config, self.layout, self.batcher = blueprint.config, blueprint.layout, blueprint.batcher
        self.model, self.specs = blueprint.model, blueprint.specs
        platform = platform or mesh.devices.flat[0].platform
        self.kernels = {
            length: choose_kernel(config.model, self.model.compute, platform, length)
            for length in sorted({shape.seq_len for shape in blueprint.shapes})
        }
        self.optimizer = build_optimizer(config.optimizer, config.steps, self.specs)
        self.initial_params = jax.tree.map_with_path(self._initial_value, self.specs)

        self._compiled: dict[tuple[int, ...], jax.stages.Compiled] = {}
        self._replicated = self.layout.sharding(())
        by_device = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
        self._controls = jax.ShapeDtypeStruct((mesh.size, len(Controls())), "float32", sharding=by_device)
        params = jax.tree.map(lambda spec: self.layout.stored(spec.shape, spec.axes), self.specs)
        abstract = jax.eval_shape(self._initialize)
        moments = optax.tree.map_params(
            self.optimizer,
            lambda _, sharding: sharding,
            abstract["opt_state"],
            params,
            transform_non_params=lambda _: self._replicated,
        )
        self._shardings = {"params": params, "opt_state": moments}
        self.abstract_state = jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            abstract,
            self._shardings,
        )
        self.initial_state: Callable[[], State] = jax.jit(self._initialize, out_shardings=self._shardings)
        """Each device draws only its own shards."""
        self.state_around = jax.jit(self._around, donate_argnums=0, out_shardings=self._shardings)
        """The state of a run that starts from these weights."""

    def place_controls(self, controls: Controls = Controls()) -> jax.Array:  # noqa: B008
        row = np.array([controls], np.float32)
        return jax.make_array_from_callback(self._controls.shape, self._controls.sharding, lambda _: row)

    def trace_step(self, shape: Shape) -> jax.stages.Traced:
        """(state, batch, controls) -> (state, metrics). The state is donated."""
        step = jax.jit(self._step, donate_argnums=0, out_shardings=(self._shardings, self._replicated))
        return step.trace(self.abstract_state, self.batcher.abstract(shape), self._controls)

    def compile_step(self, shape: Shape) -> jax.stages.Compiled:
        if shape not in self._compiled:
            self.compile_all([shape], [])
        return self._compiled[shape]

    def evaluate(self, params: Params, batch: Batch) -> jax.Array:
        """The mean loss of the live tokens."""
        if batch.inputs.shape not in self._compiled:
            self.compile_all([], [batch])
        return self._compiled[batch.inputs.shape](params, batch)

    def compile_all(self, shapes: Iterable[Shape], evaluated: Iterable[Batch]) -> None:
        """Each program compiles, or loads from the cache, while the next is traced."""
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

    def _trace(self, shape: Shape, evaluated: Batch | None) -> jax.stages.Traced:
        if evaluated is None:
            return self.trace_step(shape)
        return jax.jit(self._evaluate).trace(self.abstract_state["params"], evaluated)

    def _step(self, state: State, batch: Batch, by_device: jax.Array) -> tuple[State, dict[str, Any]]:
        config, controls = self.config, Controls(*by_device.max(0))
        params, count = state["params"], state["opt_state"]["rate"].count
        key = jax.random.fold_in(jax.random.key(config.seed), count)
        scale = controls.loss_scale if config.precision == "fp16" else None
        loss, readings, gradients = accumulate(self._model_for(batch), params, batch, key, scale)
        with jax.named_scope("optimizer"):
            norm = global_norm(gradients, self.specs)
            sound = jnp.isfinite(loss + norm) & (controls.min_loss <= loss) & (loss <= controls.max_loss)
            accepted = sound if config.guard.enabled else True if scale is None else jnp.isfinite(norm)
            updates, opt_state = self.optimizer.update(
                gradients,
                state["opt_state"],
                params,
                accepted=accepted,
                on_trust=lambda ratios: readings.update(read_trust(ratios)),
            )
            params = jax.tree.map(
                lambda weight, update: jnp.where(accepted, weight + controls.lr_factor * update, weight),
                params,
                updates,
            )
        metrics = {
            "loss": loss,
            "lr": controls.lr_factor * learning_rate(config.optimizer, config.steps)(count),
            "grad_norm": norm,
            "skipped": jnp.logical_not(accepted),
            "stop": controls.stop.astype(jnp.int32),
        }
        if scale is not None:
            metrics["loss_scale"] = scale
        if config.thermometers.enabled:
            metrics["thermometers"] = readings | read_gradients(squares_by_layer(gradients, self.specs))
        return {"params": params, "opt_state": opt_state}, metrics

    def _evaluate(self, params: Params, batch: Batch) -> jax.Array:
        return mean_loss(self._model_for(batch), params, batch)

    def _model_for(self, batch: Batch) -> YaLM:
        kernel = self.kernels[batch.inputs.shape[-1]]
        return YaLM(dataclasses.replace(self.config.model, attention=kernel), self.model.compute)

    def _initialize(self) -> State:
        def draw(initial: excp.Normal | float, spec: ParamSpec) -> jax.Array:
            return initial(spec.shape) if callable(initial) else jnp.full(spec.shape, initial, jnp.float32)

        return self._around(jax.tree.map(draw, self.initial_params, self.specs))

    def _around(self, params: Params) -> State:
        return {"params": params, "opt_state": self.optimizer.init(params)}

    def _initial_value(self, path: Any, spec: ParamSpec) -> excp.Normal | float:
        seed = self.config.seed << 32 | zlib.crc32(tensor_name(path).encode())
        return excp.Normal(seed, spec.std) if spec.std else spec.fill
