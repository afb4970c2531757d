"""Warnings about a wasteful layout, and ways to save memory."""

import math
from collections.abc import Iterator

import jax

from yalm_jax.model.specs import tensor_name
from yalm_jax.parallel.hardware import GIB, Target
from yalm_jax.plan.roofline import TPU_ROWS, is_ragged
from yalm_jax.train.memory import optimizer_bytes
from yalm_jax.train.sharding_plan import ShardingPlan

LARGE_TENSOR = 1 << 24
"""The number of entries from which a replicated tensor gets a warning."""


def layout_warnings(sharding_plan: ShardingPlan, target: Target) -> Iterator[str]:
    """A sentence for each way in which the layout wastes memory or time, with its fix."""
    layout = sharding_plan.layout
    yield from layout.unused_axis_warnings()
    if replicated := replicated_tensors(sharding_plan):
        state_axes = [name for name, size in layout.mesh.shape.items() if size > 1]
        if set(state_axes) <= set(layout.rules.state):
            fix = "Choose a mesh whose sizes divide one of its dimensions."
        else:
            fix = f"sharding.state=[{','.join(state_axes)}] would split them."
        for name, size in replicated.items():
            held = size / GIB
            yield f"{name} is replicated: every device holds {held:.2f} GiB of it and its moments. {fix}"
    for axis, mesh_axis in ("heads", "tensor"), ("experts", "expert"):
        if getattr(sharding_plan.config.model, axis) and layout.ways(axis) > target.island_size:
            yield (
                f"The {axis} are split {layout.ways(axis)} ways, which reaches outside a node or slice, "
                f"over the slow network. Lower mesh.{mesh_axis}."
            )
    if is_ragged(sharding_plan, target):
        axes = [f"mesh.{name}" for name in layout.rules.hidden if layout.mesh.shape[name] > 1]
        yield (
            f"A device's share of model.hidden is no multiple of {TPU_ROWS}, so a TPU may gather and scatter "
            f"weights by all-reduces, which send twice as much. Change {' or '.join(axes) or 'model.hidden'}."
        )
    if idle := sharding_plan.micro_batches * sharding_plan.micro_batch - sharding_plan.device_rows:
        yield (
            f"A device's {sharding_plan.device_rows} rows are filled up with {idle} idle one(s). "
            "Choose a micro_batch that divides them."
        )


def replicated_tensors(sharding_plan: ShardingPlan) -> dict[str, int]:
    """The bytes, with moments, of the large tensors whose master copy each of several devices holds whole."""
    moments = optimizer_bytes(sharding_plan.config.optimizer, sharding_plan.config.model)
    return {
        tensor_name(path): 4 * entries + moments[tensor_name(path)]
        for path, spec in jax.tree.leaves_with_path(sharding_plan.specs)
        if (entries := math.prod(spec.shape)) >= LARGE_TENSOR
        and sharding_plan.layout.mesh.size > 1
        and sharding_plan.sizes(spec).stored == entries
    }


def ways_to_save_memory(sharding_plan: ShardingPlan) -> list[str]:
    """The settings that would save memory and that the config does not use yet."""
    ways = []
    if sharding_plan.micro_batch > 1:
        ways.append("a lower micro_batch")
    if sharding_plan.config.model.remat != "full":
        ways.append("model.remat=full")
    return [*ways, "more devices"]
