"""`yalm plan --compile`: compiles the real step ahead of time, and reads its memory and collectives."""

import collections
import dataclasses
import re
import time
from collections.abc import Iterator
from typing import NamedTuple, NotRequired, TypedDict

import jax

from yalm_jax.config.schema import Config
from yalm_jax.parallel.hardware import Target
from yalm_jax.parallel.hlo import Array, Instruction, Program
from yalm_jax.parallel.mesh import MeshConfig, build_mesh
from yalm_jax.plan.estimate import lay_out
from yalm_jax.plan.topologies import absent_devices
from yalm_jax.train.memory import HEADROOM, compiled_bytes, estimate_bytes
from yalm_jax.train.programs import TrainingPrograms

_KINDS = re.compile(r"(all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?")
_FUSED_ATTENTION = {
    "cudnn": (
        r'custom_call_target="__cudnn\$fmha\w*Softmax"',
        r'custom_call_target="__cudnn\$fmha\w*Backward"',
    ),
    "splash": ("splash_mha_fwd", "splash_mha_dkv"),
}
"""The patterns of each kernel's forward and backward calls in a compiled program."""


class CollectiveTotal(TypedDict):
    kind: str
    type: str
    count: int
    result_bytes: int


class CompiledPlan(TypedDict):
    """The compiler's figures for a step. If the step does not fit, a TPU's gives only a `problem`."""

    fits: bool
    problem: NotRequired[str]
    mesh: NotRequired[dict[str, int]]
    step_bytes: NotRequired[int]
    estimate_error: NotRequired[float]
    attention: NotRequired[str]
    rematerialized: NotRequired[int]
    """The instructions that XLA repeats on its own to save memory, beyond `model.remat`."""
    seconds: NotRequired[float]
    collectives: NotRequired[list[CollectiveTotal]]


class Collective(NamedTuple):
    """One array that a collective of the step produces."""

    kind: str
    array: Array
    """Its result on one device."""
    times: int
    is_async: bool
    scope: str


def programs_for(config: Config, target: Target) -> TrainingPrograms:
    """The trainer's programs on absent devices, with the mesh that the quick plan has."""
    planned = lay_out(config, target)
    # Absent GPUs all claim to be in one node, so mesh.fsdp=node must be settled first.
    config = dataclasses.replace(planned.config, mesh=MeshConfig(**planned.layout.mesh.shape))
    return TrainingPrograms(config, build_mesh(config.mesh, absent_devices(target)))


def compile_plan(config: Config, target: Target) -> CompiledPlan:
    """Compiles the step at its final shape, and reads its memory, attention kernel and collectives."""
    programs, start = programs_for(config, target), time.perf_counter()
    estimate = estimate_bytes(programs.sharding_plan, target.chip.platform)
    try:
        needed = compiled_bytes(programs)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"fits": False, "problem": str(error).strip().splitlines()[0]}
    counts, sizes = collections.Counter[tuple[str, str]](), collections.Counter[tuple[str, str]]()
    text = programs.compile_step(config.stages().final).as_text() or ""
    program = Program(text)
    for one in collectives(program):
        counts[one.kind, one.array.dtype] += one.times
        sizes[one.kind, one.array.dtype] += one.times * one.array.bytes
    return {
        "fits": needed <= HEADROOM * target.chip.usable_bytes,
        "mesh": dict(programs.layout.mesh.shape),
        "step_bytes": needed,
        "estimate_error": estimate.total / needed - 1,
        "attention": attention_kernel(text),
        "rematerialized": sum(".remat" in name for name in program.instructions),
        "seconds": time.perf_counter() - start,
        "collectives": [
            {"kind": kind, "type": dtype, "count": counts[kind, dtype], "result_bytes": size}
            for (kind, dtype), size in sizes.most_common()
        ],
    }


def attention_kernel(program_text: str) -> str:
    """The fused kernel whose forward and backward calls are both in a compiled program, or else `xla`."""
    for kernel, calls in _FUSED_ATTENTION.items():
        if all(re.search(call, program_text) for call in calls):
            return kernel
    return "xla"


def collectives(program: Program) -> Iterator[Collective]:
    """Each array that a collective of the step gives. Several may share one call."""
    seen: set[str] = set()
    for outer, times in program.executed():
        for instruction in _unfused(program, outer):
            match = _KINDS.fullmatch(instruction.opcode)
            # A TPU repeats a running collective in each fusion that it overlaps.
            identity = instruction.find(r"chain_id=\"?(\d+)") or instruction.name
            if not match or identity in seen:
                continue
            seen.add(identity)
            kind, results = match[1], instruction.results
            if outer.callee("calls").startswith("all-reduce-scatter"):  # a TPU's form of it
                kind, results = "reduce-scatter", outer.results
            elif match[2] and kind != "all-reduce":  # it lists its operands first
                results = results[len(instruction.operands) : 2 * len(instruction.operands)]
            is_async = bool(match[2]) or "async" in outer.opcode + outer.name
            yield from (
                Collective(kind, array, times, is_async, instruction.scope or outer.scope)
                for array in results
            )


def _unfused(program: Program, instruction: Instruction) -> Iterator[Instruction]:
    yield instruction
    if not instruction.opcode.endswith("-done"):
        for inner in program.inside(instruction):
            yield from _unfused(program, inner)
