"""The quick plan: arithmetic on shapes, with no devices and no compiler."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import AbstractMesh

from yalm_jax.config.schema import Config
from yalm_jax.errors import UserError, require
from yalm_jax.excp.codecs.tiled.budget import GOALS
from yalm_jax.model.specs import model_specs, tensor_name
from yalm_jax.parallel.hardware import Target
from yalm_jax.parallel.mesh import AXIS_TYPES, MESH_AXES
from yalm_jax.plan.roofline import TPU_ROWS, is_ragged, step_seconds, training_days
from yalm_jax.plan.traffic import by_axis, mesh_axes, traffic
from yalm_jax.train.step.blueprint import Blueprint
from yalm_jax.train.step.memory import HEADROOM, estimate_bytes, largest_estimated

LARGE_TENSOR = 1 << 24
STOCK_BYTES, EXACT_BYTES, KEYFRAME_BYTES, PAPER_BYTES = 12, 10, 4, 0.6
"""For each parameter. The last three are as measured on small runs, rounded up."""


def lay_out(config: Config, target: Target) -> Blueprint:
    shape = config.mesh.shape(target.size, target.island_size)
    require(
        math.prod(shape) == target.size,
        f"The mesh uses {math.prod(shape)} of the {target.size} devices. Set mesh.data or mesh.fsdp to -1.",
    )
    mesh = AbstractMesh(shape, MESH_AXES, AXIS_TYPES)
    if config.micro_batch == "auto":
        rows = largest_estimated(config, mesh, target.chip.platform, memory_limit(target))
        config = dataclasses.replace(config, micro_batch=rows or 1)
    return Blueprint(config, mesh)


def memory_limit(target: Target) -> int:
    return int(HEADROOM * target.chip.usable_bytes)


def make_plan(config: Config, target: Target) -> dict[str, Any]:
    """If the mesh does not suit the target, `problem` says why, and the figures that need it are absent."""
    parameters = sum(math.prod(spec.shape) for spec in jax.tree.leaves(model_specs(config.model)))
    plan = {"target": str(target), "parameters": parameters, "checkpoints": _storage(config, parameters)}
    try:
        blueprint = lay_out(config, target)
    except UserError as error:
        return plan | {"fits": False, "problem": f"{error} --search finds the meshes that do suit it."}
    final, needs = config.stages().final, estimate_bytes(blueprint, target.chip.platform)
    seconds, tensors = step_seconds(blueprint, target, final), _tensors(blueprint)
    return plan | {
        "fits": needs.total <= memory_limit(target),
        "mesh": dict(blueprint.layout.mesh.shape),
        "micro_batch": blueprint.micro_batch,
        "micro_batches": blueprint.micro_batches,
        "tensors": tensors,
        "memory": dataclasses.asdict(needs)
        | {"step": needs.step, "total": needs.total, "limit": memory_limit(target)},
        "traffic": by_axis(traffic(blueprint, final)),
        "estimate": {
            "step_seconds": seconds,
            "tokens_per_second": final.tokens / seconds,
            "mfu": final.tokens
            * config.model.flops_per_token(final.seq_len)
            / seconds
            / target.size
            / target.chip.flops,
            "days": training_days(blueprint, target),
        },
        "warnings": list(_warnings(blueprint, target, tensors)),
    }


def _tensors(blueprint: Blueprint) -> list[dict[str, Any]]:
    layout = blueprint.layout

    def splits(sharding: jax.NamedSharding) -> list[list[str]]:
        return [[name for name in names if layout.mesh.shape[name] > 1] for names in mesh_axes(sharding)]

    return [
        {
            "name": tensor_name(path),
            "shape": spec.shape,
            "sharding": splits(layout.stored(spec.shape, spec.axes)),
            "working_shape": layout.padded(spec.shape, spec.axes),
            "working_sharding": splits(layout.sharding(spec.axes)),
            "bytes_per_device": 4 * blueprint.sizes(spec).stored,
        }
        for path, spec in jax.tree.leaves_with_path(blueprint.specs)
    ]


def _warnings(blueprint: Blueprint, target: Target, tensors: list[dict[str, Any]]) -> Iterator[str]:
    layout = blueprint.layout
    for tensor in tensors:
        if target.size > 1 and math.prod(tensor["shape"]) >= LARGE_TENSOR and not any(tensor["sharding"]):
            held = 3 * tensor["bytes_per_device"] / 2**30
            yield (
                f"{tensor['name']} is replicated: every device holds {held:.2f} GiB of it and its moments. "
                "zero1 or zero3 would split them."
            )
    if layout.ways("heads") > target.island_size:
        yield f"mesh.tensor={layout.ways('heads')} reaches outside a node or slice, over the slow network."
    if is_ragged(blueprint, target):
        yield (
            f"A device's share of model.hidden is no multiple of {TPU_ROWS}, so a TPU may gather and scatter "
            "weights by all-reduces, which send twice as much. Lower mesh.fsdp."
        )
    if idle := blueprint.micro_batches * blueprint.micro_batch - blueprint.device_rows:
        yield (
            f"A device's {blueprint.device_rows} rows are filled up with {idle} idle one(s). "
            "Choose a micro_batch that divides them."
        )


def _storage(config: Config, parameters: int) -> dict[str, int]:
    options = config.checkpoint
    count = math.ceil(config.steps / options.every)
    if options.codec == "lossless":
        ours = count * EXACT_BYTES * 1.0
    else:
        delta = (options.bits or GOALS[options.codec].bits) / 8 if options.codec in GOALS else PAPER_BYTES
        keyframes = (count - 1) // options.keyframe_every
        ours = (
            (count - keyframes) * delta + keyframes * KEYFRAME_BYTES + min(options.exact, count) * EXACT_BYTES
        )
    return {
        "count": count,
        "stock_bytes": count * STOCK_BYTES * parameters,
        "excp_bytes": int(ours * parameters),
    }
