"""An estimate of a step's time from the makers' figures."""

import math

import jax

from yalm_jax.config.curriculum import Shape
from yalm_jax.parallel.hardware import Target
from yalm_jax.parallel.mesh import MESH_AXES, across_islands
from yalm_jax.plan.traffic import ACTIVATIONS, LAYER_WEIGHTS, OPTIMIZER, REPLICAS, traffic
from yalm_jax.train.sharding_plan import ShardingPlan

SUSTAINED = 0.7
"""The share of a nominal speed that matmuls, memory and links are taken to reach."""
UPDATE_BYTES, ACCUMULATION_BYTES = 54, 8
"""Memory traffic for each weight, as compiled for an H100: in a step, and in each micro-batch."""
FP32_SLOWDOWN = {"gpu": 15, "tpu": 6}
TPU_ROWS = 16
"""The rows in a TPU's tile of bf16."""


def step_seconds(sharding_plan: ShardingPlan, target: Target, shape: Shape) -> float:
    """The time of one step. A layer's weights travel while the one before computes; nothing else overlaps."""
    chip, costs = target.chip, sharding_plan.model.token_costs(shape.seq_len, target.chip.platform)
    micro_batches, tokens = sharding_plan.batcher.dimensions(shape)[0], sharding_plan.device_tokens(shape)
    flops = tokens * costs.flops + sharding_plan.optimizer.costs().flops
    if sharding_plan.config.precision == "fp32":
        flops *= FP32_SLOWDOWN[chip.platform]
    moved = tokens * costs.moved_bytes
    for size in map(sharding_plan.sizes, jax.tree.leaves(sharding_plan.specs)):
        moved += UPDATE_BYTES * size.stored + micro_batches * ACCUMULATION_BYTES * size.gathered
    computing = flops / chip.flops + moved / (chip.memory_speed * 1e9)

    speeds = axis_speeds(sharding_plan, target)
    sending = {
        purpose: sum(sent / speeds[axis] for axis, sent in axes.items())
        for purpose, axes in traffic(sharding_plan, shape).items()
    }
    if is_ragged(sharding_plan, target):
        sending[LAYER_WEIGHTS] *= 2
    layers = max(computing + sending[ACTIVATIONS], sending[LAYER_WEIGHTS])
    return (layers + sending[REPLICAS] + sending[OPTIMIZER]) / SUSTAINED


def is_ragged(sharding_plan: ShardingPlan, target: Target) -> bool:
    """Whether a TPU gathers shards of weights that end inside a tile, which is slow."""
    share = sharding_plan.config.model.hidden // sharding_plan.layout.ways("hidden")
    return bool(target.chip.torus and sharding_plan.gathers_layers and share % TPU_ROWS)


def training_days(sharding_plan: ShardingPlan, target: Target) -> float:
    """The whole run's time, with the curriculum, and with no failure, evaluation or save."""
    stretches = sharding_plan.config.stages().stretches(1, sharding_plan.config.steps)
    return sum(count * step_seconds(sharding_plan, target, shape) for shape, count in stretches) / 86_400


def axis_speeds(sharding_plan: ShardingPlan, target: Target) -> dict[str, float]:
    """The bytes a second that one device can send along each mesh axis.

    A ring that leaves a node or slice uses the network ports of all its members there.
    """
    chip, shape = target.chip, [sharding_plan.layout.mesh.shape[axis] for axis in MESH_AXES]
    spans = across_islands(shape, target.islands)
    inside = [size // span for size, span in zip(shape, spans, strict=True)]
    speeds: dict[str, float] = {}
    for axis, span, local in zip(MESH_AXES, spans, inside, strict=True):
        # An axis that covers several dimensions of a torus has the links of each.
        links = chip.link_speed * max(1, chip.torus * math.log(local) / math.log(max(2, target.island_size)))
        speeds[axis] = 1e9 * (links if span == 1 else min(links, chip.network_speed * local))
    return speeds
