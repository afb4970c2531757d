"""An estimate of a step's traffic between devices, and of its time from the makers' figures."""

import collections
import itertools
import math
from collections.abc import Container

import jax

from yalm_jax.config.curriculum import Shape
from yalm_jax.parallel.hardware import Target
from yalm_jax.parallel.mesh import MESH_AXES, across_islands
from yalm_jax.train.sharding_plan import ShardingPlan

Traffic = dict[str, collections.Counter[str]]
"""Bytes by purpose, and then by mesh axis."""
LAYER_WEIGHTS, REPLICAS, ACTIVATIONS, OPTIMIZER = "layer weights", "replicas", "activations", "optimizer"
SUSTAINED = 0.7
"""The share of a nominal speed that matmuls, memory and links are taken to reach."""
UPDATE_BYTES, ACCUMULATION_BYTES = 54, 8
"""Memory traffic for each weight, as compiled for an H100: in a step, and in each micro-batch."""
EXPERT_ACCUMULATION_BYTES = 24
"""No matmul adds an expert's gradient to its sum in place."""
FP32_SLOWDOWN = {"gpu": 15, "tpu": 6}
TPU_ROWS = 16
"""The rows in a TPU's tile of bf16."""


def traffic(sharding_plan: ShardingPlan, shape: Shape) -> Traffic:
    """The bytes that one device sends along each mesh axis in a step, if collectives run as rings."""
    layout, itemsize = sharding_plan.layout, sharding_plan.working_itemsize
    micro_batches = sharding_plan.batcher.dimensions(shape)[0]
    sent: Traffic = {
        purpose: collections.Counter() for purpose in (LAYER_WEIGHTS, REPLICAS, ACTIVATIONS, OPTIMIZER)
    }

    def add(purpose: str, axes: Container[str], whole: float) -> None:
        """One gather or reduce-scatter of `whole` bytes, an axis at a time. An all-reduce is two."""
        for axis in reversed(MESH_AXES):
            if axis in axes and (ways := layout.mesh.shape[axis]) > 1:
                sent[purpose][axis] += int(whole * (ways - 1) / ways)
                whole /= ways

    token_axes = {*layout.rules.batch, *layout.rules.sequence}
    tokens = sharding_plan.device_tokens(shape)
    # A table's gathers in a micro-batch, and the sums of its gradient. Each chunk of the loss has one.
    chunks = math.ceil(tokens / micro_batches / sharding_plan.config.model.loss_chunk)
    tables = {"embedding": (1, 1), "output_embedding": (1, chunks)}
    if sharding_plan.config.model.architecture.tied_head:
        tables = {"embedding": (2, 1 + chunks)}
    for spec in jax.tree.leaves(sharding_plan.specs):
        sizes = sharding_plan.sizes(spec)
        stored, working, in_use = (
            set(itertools.chain(*mesh_axes(sharding)))
            for sharding in (
                layout.stored(spec.shape, spec.axes),
                layout.sharding(spec.axes),
                layout.gathered(spec.axes),
            )
        )
        # Gathered for the forward and for the backward pass; the gradient goes back in fp32.
        gathers, sums = tables.get(spec.name, (2, 1))
        add(LAYER_WEIGHTS, working - in_use, micro_batches * sizes.gathered * (gathers * itemsize + sums * 4))
        if spec.name == "embedding":  # the lookup takes the whole table
            add(LAYER_WEIGHTS, in_use, micro_batches * math.prod(spec.shape) * itemsize)
        deferred = set(layout.replica_axes())
        add(LAYER_WEIGHTS, token_axes - working - deferred, micro_batches * sums * 2 * 4 * sizes.working)
        add(REPLICAS, deferred - stored, 2 * 4 * sizes.working)
        # XLA all-reduces a gradient that it must join from pieces before it can take its shard.
        is_in_pieces = spec.parts or (spec.stacked and not sharding_plan.config.model.scan)
        add(REPLICAS, deferred & stored, ((8 if is_in_pieces else 4) + itemsize) * sizes.working)

    for exchanged, whole in sharding_plan.optimizer.costs().exchanges:
        add(OPTIMIZER, exchanged, whole)

    for axis, per_token in sharding_plan.token_costs(shape.seq_len).exchanged_bytes.items():
        axes = set(layout.rules.mesh_axes(axis))
        add(ACTIVATIONS, axes if axis in ("sequence", "experts") else axes - token_axes, tokens * per_token)
    return sent


def by_axis(sent: Traffic) -> dict[str, int]:
    return {axis: sum(part[axis] for part in sent.values()) for axis in MESH_AXES}


def mesh_axes(sharding: jax.NamedSharding) -> list[tuple[str, ...]]:
    """The mesh axes that split each dimension."""
    return [(names,) if isinstance(names, str) else names or () for names in sharding.spec]


def step_seconds(sharding_plan: ShardingPlan, target: Target, shape: Shape) -> float:
    """The time of one step. A layer's weights travel while the one before computes; nothing else overlaps."""
    chip, costs = target.chip, sharding_plan.token_costs(shape.seq_len, target.platform)
    micro_batches, tokens = sharding_plan.batcher.dimensions(shape)[0], sharding_plan.device_tokens(shape)
    flops = tokens * costs.flops + sharding_plan.optimizer.costs().flops
    if sharding_plan.config.precision == "fp32":
        flops *= FP32_SLOWDOWN[chip.platform]
    moved = tokens * costs.moved_bytes
    for spec in jax.tree.leaves(sharding_plan.specs):
        size = sharding_plan.sizes(spec)
        accumulation = EXPERT_ACCUMULATION_BYTES if "experts" in spec.axes else ACCUMULATION_BYTES
        moved += UPDATE_BYTES * size.stored + micro_batches * accumulation * size.gathered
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
    return bool(target.platform == "tpu" and sharding_plan.gathers_layers and share % TPU_ROWS)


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
