"""An estimate of a step's time from the makers' figures. No run on real hardware has checked it."""

import math

import jax

from yalm_jax.config.curriculum import Shape
from yalm_jax.parallel.hardware import Target
from yalm_jax.parallel.mesh import MESH_AXES, across_islands
from yalm_jax.plan.traffic import ACTIVATIONS, LAYER_WEIGHTS, REPLICAS, traffic
from yalm_jax.train.step.blueprint import Blueprint

SUSTAINED = 0.7
"""The share of a nominal speed that matmuls, memory and links are taken to reach."""
STREAM_BYTES, HEAD_BYTES, FFN_BYTES, LOGIT_BYTES, UPDATE_BYTES = 100, 30, 16, 18, 60
"""Memory traffic outside the matmuls, for each channel of a token or each weight, as compiled for an H100."""
FP32_SLOWDOWN = {"gpu": 15, "tpu": 6}
TPU_ROWS = 16
"""In a tile of bf16."""


def step_seconds(blueprint: Blueprint, target: Target, shape: Shape) -> float:
    """A layer's weights travel while the one before it computes. Nothing else overlaps."""
    config, model, chip, ways = blueprint.config, blueprint.config.model, target.chip, blueprint.layout.ways
    micro_batches, rows, length = blueprint.batcher.dimensions(shape)
    tokens = micro_batches * rows * length / ways("batch") / ways("sequence")
    again = {"none": 0, "matmuls": 0, "full": 1 / 3}[model.remat]
    flops = tokens * model.flops_per_token(length) * (1 + again) / min(ways("heads"), ways("ffn"))
    if config.precision == "fp32":
        flops *= FP32_SLOWDOWN[chip.platform]

    layer = model.hidden * (STREAM_BYTES * ways("sequence") / ways("stream") + HEAD_BYTES / ways("heads"))
    layer = (layer + FFN_BYTES * model.ffn / ways("ffn")) * (1 + (model.remat != "none") / 3)
    sizes = [blueprint.sizes(spec) for spec in jax.tree.leaves(blueprint.specs)]
    moved = tokens * (
        model.layers * layer + LOGIT_BYTES * blueprint.sizes(blueprint.specs["vocab_bias"]).gathered
    )
    moved += sum(UPDATE_BYTES * size.stored + micro_batches * 8 * size.gathered for size in sizes)
    computing = flops / chip.flops + moved / (chip.memory_speed * 1e9)

    speeds = axis_speeds(blueprint, target)
    sending = {
        purpose: sum(sent / speeds[axis] for axis, sent in axes.items())
        for purpose, axes in traffic(blueprint, shape).items()
    }
    sending[LAYER_WEIGHTS] *= 1 + is_ragged(blueprint, target)
    return (max(computing + sending[ACTIVATIONS], sending[LAYER_WEIGHTS]) + sending[REPLICAS]) / SUSTAINED


def is_ragged(blueprint: Blueprint, target: Target) -> bool:
    share = blueprint.config.model.hidden // blueprint.layout.ways("hidden")
    return bool(target.chip.torus and blueprint.gathers_layers and share % TPU_ROWS)


def training_days(blueprint: Blueprint, target: Target) -> float:
    """With the curriculum, and with no failure, evaluation or save."""
    stretches = blueprint.config.stages().stretches(1, blueprint.config.steps)
    return sum(count * step_seconds(blueprint, target, shape) for shape, count in stretches) / 86_400


def axis_speeds(blueprint: Blueprint, target: Target) -> dict[str, float]:
    """Bytes a second for one device. A ring that leaves its island uses all its members' ports there."""
    chip, shape = target.chip, [blueprint.layout.mesh.shape[axis] for axis in MESH_AXES]
    spans = across_islands(shape, target.islands)
    inside = [size // span for size, span in zip(shape, spans, strict=True)]
    speeds: dict[str, float] = {}
    for axis, span, local in zip(MESH_AXES, spans, inside, strict=True):
        # An axis that covers several dimensions of a torus has the links of each.
        links = chip.link_speed * max(1, chip.torus * math.log(local) / math.log(max(2, target.island_size)))
        speeds[axis] = 1e9 * (links if span == 1 else min(links, chip.network_speed * local))
    return speeds
