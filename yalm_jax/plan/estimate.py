"""The quick plan: arithmetic on shapes, with no devices and no compiler."""

import dataclasses
import math
from typing import NotRequired, TypedDict

import jax
from jax.sharding import AbstractMesh

from yalm_jax.config.schema import Config
from yalm_jax.errors import UserError, require
from yalm_jax.model.costs import flops_per_token
from yalm_jax.model.ops.attention import MAX_AMPERE_HEAD_SIZE
from yalm_jax.model.specs import count_active_parameters, count_parameters, require_named_tensors, tensor_name
from yalm_jax.parallel.hardware import GIB, Target
from yalm_jax.parallel.mesh import AXIS_TYPES, MESH_AXES
from yalm_jax.plan.advice import layout_warnings, ways_to_save_memory
from yalm_jax.plan.roofline import by_axis, mesh_axes, step_seconds, traffic, training_days
from yalm_jax.plan.storage import Grace, checkpoint_storage, exact_bytes, needed_grace
from yalm_jax.train.memory import HEADROOM, estimate_bytes, largest_estimated, unmodelled_rules
from yalm_jax.train.sharding_plan import ShardingPlan

SCHEDULED_SHARE = 0.8
"""What XLA's scheduler plans with, of a GPU. The trainer's share is larger, which covers a low estimate."""


class TensorPlan(TypedDict):
    """One tensor's master copy and working copy. A sharding lists the mesh axes of each dimension."""

    name: str
    shape: tuple[int, ...]
    sharding: list[list[str]]
    working_shape: tuple[int, ...]
    working_sharding: list[list[str]]
    bytes_per_device: int


class CollectivePlan(TypedDict):
    """The collectives of one kind that move one tensor along some mesh axes."""

    kind: str
    tensor: str
    """A parameter's name, or else the part of the step that the values belong to."""
    role: str
    """A parameter's weight, gradient or update. Or activations, or the sums behind norms and metrics."""
    axes: list[str]
    type: str
    shape: tuple[int, ...]
    bytes: int
    """Of one result on one device, as `shape` is."""
    count: int
    """In a step, as the bytes below are."""
    result_bytes: int
    sent_bytes: int


class CompiledPlan(TypedDict):
    """The compiler's figures for a step. If the step does not fit, a TPU's gives only a `problem`."""

    fits: bool
    problem: NotRequired[str]
    mesh: NotRequired[dict[str, int]]
    step_bytes: NotRequired[int]
    temporary_bytes: NotRequired[int]
    """The part of those that is neither the state nor the batch."""
    estimate_error: NotRequired[float]
    attention: NotRequired[str]
    rematerialized: NotRequired[int]
    """The instructions that XLA repeats on its own to save memory, beyond `model.remat`."""
    seconds: NotRequired[float]
    sent_bytes: NotRequired[int]
    collectives: NotRequired[list[CollectivePlan]]


class Plan(TypedDict):
    """What `yalm plan --json` prints. If the mesh does not suit the target, it ends with `problem`."""

    target: str
    parameters: int
    active_parameters: int
    checkpoints: dict[str, int]
    fits: bool
    problem: NotRequired[str]
    mesh: NotRequired[dict[str, int]]
    micro_batch: NotRequired[int]
    micro_batches: NotRequired[int]
    tensors: NotRequired[list[TensorPlan]]
    unmodelled: NotRequired[list[str]]
    """The rules that rule out an estimate. With any, or on simulated devices, the next five are absent."""
    memory: NotRequired[dict[str, int]]
    traffic: NotRequired[dict[str, int]]
    estimate: NotRequired[dict[str, float]]
    grace: NotRequired[Grace]
    clock_save_bytes: NotRequired[int]
    """The room that saves by the clock take while the run lasts, beside `checkpoints`."""
    warnings: NotRequired[list[str]]
    ways_to_save_memory: NotRequired[list[str]]
    compiled: NotRequired[CompiledPlan]


def lay_out(config: Config, target: Target) -> ShardingPlan:
    """The config on an abstract mesh of the target. An estimate, if one holds, settles micro_batch=auto."""
    shape = config.mesh.shape(target.size, target.island_size)
    require(
        math.prod(shape) == target.size,
        f"The mesh uses {math.prod(shape)} of the {target.size} devices. Set mesh.data or mesh.fsdp to -1.",
    )
    mesh, model = AbstractMesh(shape, MESH_AXES, AXIS_TYPES), config.model
    is_ampere = target.platform == "gpu" and target.chip.capability.startswith("8.")
    if is_ampere and model.attention == "auto" and model.architecture.head_size > MAX_AMPERE_HEAD_SIZE:
        config = dataclasses.replace(config, model=dataclasses.replace(model, attention="xla"))
    sharding_plan = ShardingPlan(config, mesh)
    if config.micro_batch != "auto" or target.is_simulated or unmodelled_rules(sharding_plan):
        return sharding_plan
    rows = largest_estimated(sharding_plan, target.chip.platform, memory_limit(target))
    return sharding_plan.with_micro_batch(rows or 1)


def memory_limit(target: Target) -> int:
    """The bytes that the estimate may come to on one device."""
    chip = target.chip
    return int(HEADROOM * (chip.usable_bytes if chip.torus else SCHEDULED_SHARE * chip.memory_gib * GIB))


def outline(config: Config, target: Target) -> Plan:
    """What follows from the rules alone: the mesh, the micro-batches and each tensor's shards."""
    parameters = count_parameters(config.model)
    plan = Plan(
        target=str(target),
        parameters=parameters,
        active_parameters=count_active_parameters(config.model),
        checkpoints=checkpoint_storage(config, parameters),
        fits=False,
    )
    require_named_tensors(config.sharding, config.model)  # no other mesh would mend that
    try:
        sharding_plan = lay_out(config, target)
    except UserError as error:
        advice = "" if target.is_simulated else " --search finds the meshes that do suit it."
        return plan | {"problem": f"{error}{advice}"}
    return plan | {
        "mesh": dict(sharding_plan.layout.mesh.shape),
        "micro_batch": sharding_plan.micro_batch,
        "micro_batches": sharding_plan.micro_batches,
        "tensors": _tensors(sharding_plan),
        "unmodelled": unmodelled_rules(sharding_plan),
        "warnings": list(layout_warnings(sharding_plan, target)),
        "ways_to_save_memory": ways_to_save_memory(sharding_plan),
    }


def make_plan(config: Config, target: Target) -> Plan:
    """Estimates a run's memory, traffic, speed and storage on the target, or refuses to guess."""
    plan = outline(config, target)
    if "problem" in plan:
        return plan
    require(
        not plan["unmodelled"],
        f"The estimate does not model {' or '.join(plan['unmodelled'])}. Compile the step to see its cost: "
        f"add --compile, or use --target cpu:{target.size}, which needs no plugin.",
    )
    sharding_plan = lay_out(config, target)
    final, needs = config.stages().final, estimate_bytes(sharding_plan, target.chip.platform)
    seconds = step_seconds(sharding_plan, target, final)
    flops = final.tokens * flops_per_token(config.model, final.seq_len)
    return plan | {
        "fits": needs.total <= memory_limit(target),
        "memory": dataclasses.asdict(needs) | {"total": needs.total, "limit": memory_limit(target)},
        "traffic": by_axis(traffic(sharding_plan, final)),
        "estimate": {
            "step_seconds": seconds,
            "tokens_per_second": final.tokens / seconds,
            "mfu": flops / seconds / (target.size * target.chip.flops),
            "days": training_days(sharding_plan, target),
        },
        "grace": needed_grace(config, target, seconds),
        # One goes only after the next has committed.
        "clock_save_bytes": 2 * exact_bytes(config) if config.checkpoint.minutes else 0,
    }


def _tensors(sharding_plan: ShardingPlan) -> list[TensorPlan]:
    layout = sharding_plan.layout

    def splits(sharding: jax.NamedSharding) -> list[list[str]]:
        return [[name for name in names if layout.mesh.shape[name] > 1] for names in mesh_axes(sharding)]

    return [
        {
            "name": tensor_name(path),
            "shape": spec.shape,
            "sharding": splits(layout.of(spec.name).stored(spec.shape, spec.axes)),
            "working_shape": layout.padded(spec.shape, spec.axes),
            "working_sharding": splits(layout.of(spec.name).sharding(spec.axes)),
            "bytes_per_device": 4 * sharding_plan.sizes(spec).stored,
        }
        for path, spec in jax.tree.leaves_with_path(sharding_plan.specs)
    ]
