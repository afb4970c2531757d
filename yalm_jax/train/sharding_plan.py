"""A configuration laid out on a mesh. It needs no devices, so the planner shares it with the trainer."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh

from yalm_jax.config.curriculum import Shape
from yalm_jax.config.schema import Config
from yalm_jax.model.costs import TokenCosts, token_costs
from yalm_jax.model.layers import ParamSpec
from yalm_jax.model.loss import objective
from yalm_jax.model.ops.precision import DTYPES, ComputeContext
from yalm_jax.model.specs import model_specs, require_divisible_model
from yalm_jax.model.transformer import Transformer, build_model
from yalm_jax.optim.table import make_optimizer
from yalm_jax.parallel.layout import Layout
from yalm_jax.train.batches import Batcher


class ShardSizes(NamedTuple):
    """A tensor's entries on one device: of the master, of the working copy, and of that once gathered."""

    stored: int
    working: int
    gathered: int


class ShardingPlan:
    """How a run's model and batches are split over a mesh. Building it refuses those that do not divide."""

    def __init__(
        self,
        config: Config,
        mesh: Mesh | AbstractMesh,
        optimizer: optax.GradientTransformation | None = None,
    ) -> None:
        self.layout = Layout(mesh, config.sharding).fitted_to_vocabulary(config.model.architecture.vocab_size)
        self.specs = model_specs(config.model)
        objective(config.model)  # refuses an unknown loss before anything is written
        self.gathers_layers = any(
            spec.stacked and spec.is_matrix and self.layout.of(spec.name).is_gathered(spec.axes)
            for spec in jax.tree.leaves(self.specs)
        )
        # Given unrolled layers, XLA keeps all their gathered weights at once.
        model = dataclasses.replace(config.model, scan=config.model.is_scanned or self.gathers_layers)
        self.config = dataclasses.replace(config, model=model)
        self.shapes = [*config.stages().shapes(1, config.steps), config.stages().final]
        require_divisible_model(self.layout, config.model)
        for shape in self.shapes:
            what = f"A batch with batch_size={shape.batch_size} and seq_len={shape.seq_len}"
            self.layout.require_divisible(what, shape, ("batch", "stream"))

        self.compute = ComputeContext(self.layout, config.precision, config.thermometers.stride)
        self.working_itemsize = np.dtype(DTYPES[config.precision]).itemsize
        self.given_optimizer = optimizer
        dtype = jnp.float32 if config.precision == "fp32" else jnp.bfloat16
        self.optimizer = make_optimizer(
            config.optimizer, config.steps, self.specs, self.layout, dtype, optimizer
        )
        self.device_rows = config.batch_size // self.layout.ways("batch")
        limit = config.micro_batch if isinstance(config.micro_batch, int) else self.device_rows
        self.batcher = Batcher(self.layout, limit * config.seq_len, has_segments=config.data.mask_documents)
        self.micro_batches, rows, _ = self.batcher.dimensions(config.stages().final)
        self.micro_batch = rows // self.layout.ways("batch")

    @functools.cached_property
    def model(self) -> Transformer:
        return build_model(self.config.model, self.compute)

    def token_costs(self, length: int, platform: str = "gpu") -> TokenCosts:
        """Without building the model, since a search asks thousands of times."""
        return _token_costs(
            self.config.model, self.compute, length, platform, self.config.data.mask_documents
        )

    def with_micro_batch(self, rows: int) -> "ShardingPlan":
        config = dataclasses.replace(self.config, micro_batch=rows)
        return ShardingPlan(config, self.layout.mesh, optimizer=self.given_optimizer)

    def device_tokens(self, shape: Shape) -> float:
        """The tokens that one device takes in a step, with those of any padding rows."""
        return (
            math.prod(self.batcher.dimensions(shape))
            / self.layout.ways("batch")
            / self.layout.ways("sequence")
        )

    def sizes(self, spec: ParamSpec) -> ShardSizes:
        return _sizes(self.layout.of(spec.name), spec)


_token_costs = functools.lru_cache(64)(token_costs)


@functools.lru_cache(1024)
def _sizes(layout: Layout, spec: ParamSpec) -> ShardSizes:
    padded = layout.padded(spec.shape, spec.axes)
    return ShardSizes(
        math.prod(layout.stored(spec.shape, spec.axes).shard_shape(spec.shape)),
        *(
            math.prod(sharding(spec.axes).shard_shape(padded))
            for sharding in (layout.sharding, layout.gathered)
        ),
    )
