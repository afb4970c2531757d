"""The programs that run on the devices: initialisation, the training step and evaluation."""

import dataclasses
import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from yalm_jax import excp
from yalm_jax.model.attention import choose_kernel
from yalm_jax.model.layers import ParamSpec
from yalm_jax.model.precision import Compute
from yalm_jax.model.transformer import Params, YaLM
from yalm_jax.parallel.layout import Layout
from yalm_jax.train.batches import Batch, Batcher
from yalm_jax.train.config import Config
from yalm_jax.train.curriculum import Shape
from yalm_jax.train.optimizer import build_optimizer, learning_rate

State = dict[str, Any]
"""`params`, the fp32 master weights, and `opt_state`."""


class Programs:
    """Building it checks that the model and its batches fit the mesh. Nothing compiles until asked."""

    def __init__(self, config: Config, mesh: Mesh, platform: str | None = None) -> None:
        self.config, self.layout = config, Layout(mesh, config.sharding)
        self._compute = Compute(self.layout, config.precision)
        self.model = YaLM(config.model, self._compute)
        self._specs = self.model.specs()
        shapes = [*config.stages().shapes(1, config.steps), config.stages().final]
        self._require_fit(shapes)

        platform = platform or mesh.devices.flat[0].platform
        lengths = sorted({shape.seq_len for shape in shapes})
        self.kernels = {
            length: choose_kernel(config.model, self._compute, platform, length) for length in lengths
        }
        self.batcher = Batcher(
            self.layout, config.micro_batch or config.batch_size // self.layout.ways("batch")
        )
        self.optimizer = build_optimizer(config.optimizer, config.steps, self._specs)
        self.initial_params = jax.tree.map_with_path(self._initial_value, self._specs)

        self._evaluations: dict[tuple[int, ...], jax.stages.Compiled] = {}
        self._replicated = self.layout.sharding(())
        params = jax.tree.map(lambda spec: self.layout.sharding(spec.axes), self._specs)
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

    def initial_state(self) -> State:
        """Each device draws only its own shards."""
        return jax.jit(self._initialize, out_shardings=self._shardings)()

    def trace_step(self, shape: Shape) -> jax.stages.Traced:
        """(state, batch) -> (state, metrics). The state is donated."""
        step = jax.jit(self._step, donate_argnums=0, out_shardings=(self._shardings, self._replicated))
        return step.trace(self.abstract_state, self.batcher.abstract(shape))

    def compile_step(self, shape: Shape) -> jax.stages.Compiled:
        return self.trace_step(shape).lower().compile()

    def compile_evaluation(self, batch: Batch) -> jax.stages.Compiled:
        """(params, batch) -> the mean loss of the live tokens."""
        shape = batch.inputs.shape
        if shape not in self._evaluations:
            self._evaluations[shape] = (
                jax.jit(self._evaluate).lower(self.abstract_state["params"], batch).compile()
            )
        return self._evaluations[shape]

    def evaluate(self, params: Params, batch: Batch) -> jax.Array:
        return self.compile_evaluation(batch)(params, batch)

    def _step(self, state: State, batch: Batch) -> tuple[State, dict[str, jax.Array]]:
        params, count = state["params"], state["opt_state"]["rate"].count
        loss, gradients = self._accumulate(
            params, batch, jax.random.fold_in(jax.random.key(self.config.seed), count)
        )
        with jax.named_scope("optimizer"):
            updates, opt_state = self.optimizer.update(gradients, state["opt_state"], params)
            params = optax.apply_updates(params, updates)
        rate = learning_rate(self.config.optimizer, self.config.steps)(count)
        metrics = {"loss": loss, "lr": rate, "grad_norm": optax.tree.norm(gradients)}
        return {"params": params, "opt_state": opt_state}, metrics

    def _accumulate(self, params: Params, batch: Batch, key: jax.Array) -> tuple[jax.Array, Params]:
        """Every live token of the whole batch weighs the same, however the batch is cut."""
        micro_batches = (
            batch.inputs,
            batch.targets,
            _token_weights(batch),
            jax.random.split(key, len(batch.inputs)),
        )

        def differentiate(micro_batch: Any) -> tuple[jax.Array, Params]:
            loss, gradients = jax.value_and_grad(self._loss)(params, *micro_batch)
            return loss, jax.lax.with_sharding_constraint(gradients, self._shardings["params"])

        if len(batch.inputs) == 1:  # a loop would hold a second copy of the gradients
            return differentiate([array[0] for array in micro_batches])
        zeros = jnp.zeros(()), optax.tree.zeros_like(params)
        return jax.lax.scan(
            lambda sums, one: (optax.tree.add(sums, differentiate(one)), None), zeros, micro_batches
        )[0]

    def _evaluate(self, params: Params, batch: Batch) -> jax.Array:
        micro_batches = batch.inputs, batch.targets, _token_weights(batch)
        return jax.lax.map(lambda micro_batch: self._loss(params, *micro_batch), micro_batches).sum()

    def _loss(self, params: Params, inputs: jax.Array, *rest: jax.Array) -> jax.Array:
        config = dataclasses.replace(self.config.model, attention=self.kernels[inputs.shape[1]])
        return YaLM(config, self._compute).bind(params).loss(inputs, *rest)

    def _initialize(self) -> State:
        def draw(initial: excp.Normal | float, spec: ParamSpec) -> jax.Array:
            return initial(spec.shape) if callable(initial) else jnp.full(spec.shape, initial, jnp.float32)

        params = jax.tree.map(draw, self.initial_params, self._specs)
        return {"params": params, "opt_state": self.optimizer.init(params)}

    def _initial_value(self, path: Any, spec: ParamSpec) -> excp.Normal | float:
        seed = self.config.seed << 32 | zlib.crc32(_name(path).encode())
        return excp.Normal(seed, spec.std) if spec.std else spec.fill

    def _require_fit(self, shapes: list[Shape]) -> None:
        self.layout.require_divisible_heads(self.config.model.heads)
        for path, spec in jax.tree.leaves_with_path(self._specs):
            self.layout.require_divisible(f"The model's {_name(path)}", spec.shape, spec.axes)
        for shape in shapes:
            what = f"A batch with batch_size={shape.batch_size} and seq_len={shape.seq_len}"
            self.layout.require_divisible(what, shape, ("batch", "sequence"))


def _token_weights(batch: Batch) -> jax.Array:
    return batch.live.astype(jnp.float32) / batch.live.sum().astype(jnp.float32)


_name = functools.partial(jax.tree_util.keystr, simple=True, separator="/")
