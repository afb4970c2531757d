"""Compiles the real step for absent or simulated devices, and reads its memory and collectives."""

import dataclasses
import re
import tempfile
import time
from pathlib import Path

import jax

from yalm_jax.config.schema import Config
from yalm_jax.model.specs import tensor_name
from yalm_jax.optim.optimizer import mirrored_parameters
from yalm_jax.parallel.compiler import cache_if_safe, compiler_options
from yalm_jax.parallel.hardware import Target
from yalm_jax.parallel.hlo import Program
from yalm_jax.parallel.mesh import MeshConfig, build_mesh
from yalm_jax.plan.collectives import Collective, as_on_an_accelerator, collectives
from yalm_jax.plan.estimate import CollectivePlan, CompiledPlan, Plan, lay_out, make_plan, outline
from yalm_jax.plan.origins import find_origins
from yalm_jax.plan.topologies import absent_devices
from yalm_jax.train.memory import HEADROOM, estimate_bytes, fit_micro_batch, step_bytes, unmodelled_rules
from yalm_jax.train.monitor.profile import PARTS
from yalm_jax.train.programs import TrainingPrograms

_FUSED_ATTENTION = {
    "cudnn": (
        r'custom_call_target="__cudnn\$fmha\w*Softmax"',
        r'custom_call_target="__cudnn\$fmha\w*Backward"',
    ),
    "splash": ("splash_mha_fwd", "splash_mha_dkv"),
}
"""The patterns of each kernel's forward and backward calls in a compiled program."""


def plan_by_compiling(config: Config, target: Target) -> Plan:
    """A plan whose verdict is the compiler's. It has estimates too, where those can be trusted."""
    plan = outline(config, target)
    if "problem" in plan:
        return plan
    programs = programs_for(config, target)
    config = dataclasses.replace(config, micro_batch=programs.config.micro_batch)
    plan = (outline if target.is_simulated or plan["unmodelled"] else make_plan)(config, target)
    compiled = compile_plan(programs, target)
    return plan | {"fits": compiled["fits"], "compiled": compiled}


def programs_for(config: Config, target: Target) -> TrainingPrograms:
    """The trainer's programs on absent devices, with the mesh that the quick plan has."""
    planned = lay_out(config, target)
    # Absent GPUs all claim to be in one node, so mesh.fsdp=node must be settled first.
    config = dataclasses.replace(planned.config, mesh=MeshConfig(**planned.layout.mesh.shape))
    mesh = build_mesh(config.mesh, absent_devices(target))
    programs = TrainingPrograms(config, mesh)
    if config.micro_batch != "auto":
        return programs
    room = None if target.is_simulated else target.chip.usable_bytes
    return fit_micro_batch(programs, lambda one: TrainingPrograms(one, mesh), room)


def compile_plan(programs: TrainingPrograms, target: Target) -> CompiledPlan:
    """Compiles the step at its final shape, and reads its memory, attention kernel and collectives."""
    start, mesh = time.perf_counter(), dict(programs.layout.mesh.shape)
    try:
        if target.is_simulated:
            step, text = compile_with_partitioned(programs)
        else:
            step = programs.compile_step(programs.config.stages().final)
            text = step.as_text() or ""
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"fits": False, "problem": str(error).strip().splitlines()[0]}
    program, memory, needed = Program(text), step.memory_analysis(), step_bytes(step, target.platform)
    assert memory is not None
    found = list(collectives(program))
    if target.is_simulated:
        found = [as_on_an_accelerator(one, program, mesh) for one in found]
    listed = _by_tensor(found, program, programs)
    compiled: CompiledPlan = {
        "fits": target.is_simulated or needed <= HEADROOM * target.chip.usable_bytes,
        "mesh": mesh,
        "step_bytes": needed,
        "temporary_bytes": needed - memory.argument_size_in_bytes,
        "attention": attention_kernel(text),
        "rematerialized": sum(".remat" in name for name in program.instructions),
        "seconds": time.perf_counter() - start,
        "sent_bytes": sum(one["sent_bytes"] for one in listed),
        "collectives": listed,
    }
    if not unmodelled_rules(programs.sharding_plan):
        compiled["estimate_error"] = (
            estimate_bytes(programs.sharding_plan, target.platform).total / needed - 1
        )
    return compiled


def compile_with_partitioned(programs: TrainingPrograms) -> tuple[jax.stages.Compiled, str]:
    """The step, and its text as XLA's partitioner left it. A CPU's later passes widen bf16 to fp32."""
    mesh, lowered = programs.layout.mesh, programs.trace_step(programs.config.stages().final).lower()
    with tempfile.TemporaryDirectory() as folder, cache_if_safe(mesh):
        dump = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"} if mesh.size > 1 else {}
        step = lowered.compile(compiler_options(mesh) | dump)  # type: ignore[arg-type]
        if not dump:
            return step, step.as_text() or ""
        (file,) = Path(folder).glob("*after_spmd-partitioning*.txt")
        return step, file.read_text()


def attention_kernel(program_text: str) -> str:
    """The fused kernel whose forward and backward calls are both in a compiled program, or else `xla`."""
    for kernel, calls in _FUSED_ATTENTION.items():
        if all(re.search(call, program_text) for call in calls):
            return kernel
    return "xla"


def _by_tensor(found: list[Collective], program: Program, programs: TrainingPrograms) -> list[CollectivePlan]:
    """Joins the collectives that do the same to one tensor. Those that send most come first."""
    mesh, mirrored = programs.layout.mesh.shape, mirrored_parameters(programs.abstract_state, programs.specs)
    origins = find_origins(program, [tensor_name(path or ()) for path in mirrored])
    joined: dict[str, CollectivePlan] = {}
    for one in found:
        if not (axes := one.axes(mesh)):
            continue
        parts = [word for word in re.split(r"[/():]", one.scope) if word in PARTS]
        part = parts[-1] if parts else "stream"
        tensor, role = origins.get((one.instruction, one.place), (part, "activations"))
        if part in ("optimizer", "thermometers"):
            role = {"gradient": "update", "activations": "sums"}.get(role, role)
        new: CollectivePlan = {
            "kind": one.kind,
            "tensor": tensor,
            "role": role,
            "axes": axes,
            "type": one.array.dtype,
            "shape": one.array.shape,
            "bytes": one.array.bytes,
            "count": 0,
            "result_bytes": 0,
            "sent_bytes": 0,
        }
        entry = joined.setdefault(str(new), new)
        entry["count"] += one.times
        entry["result_bytes"] += one.times * one.array.bytes
        entry["sent_bytes"] += one.sent_bytes(mesh)
    return sorted(joined.values(), key=lambda entry: -entry["sent_bytes"])
