"""What the compiler makes of the real step, for hardware that is not there."""

import collections
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from yalm_jax.config.schema import Config
from yalm_jax.parallel.hardware import Target
from yalm_jax.parallel.hlo import Array, Instruction, Program
from yalm_jax.parallel.mesh import build_mesh
from yalm_jax.plan.estimate import lay_out, memory_limit
from yalm_jax.plan.topologies import absent_devices
from yalm_jax.train.step.memory import compiled_bytes, estimate_bytes
from yalm_jax.train.step.programs import Programs

_KINDS = re.compile(r"(all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?")


class Collective(NamedTuple):
    kind: str
    array: Array
    """Its result on one device."""
    times: int
    is_async: bool
    scope: str


def programs_for(config: Config, target: Target) -> Programs:
    config = lay_out(config, target).config
    return Programs(config, build_mesh(config.mesh, absent_devices(target)))


def compile_plan(config: Config, target: Target) -> dict[str, Any]:
    programs, start = programs_for(config, target), time.perf_counter()
    estimate = estimate_bytes(programs, target.chip.platform)
    try:
        needed = compiled_bytes(programs)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"fits": False, "problem": str(error).strip().splitlines()[0]}
    counts, sizes = collections.Counter[tuple[str, str]](), collections.Counter[tuple[str, str]]()
    for one in collectives(Program(programs.compile_step(config.stages().final).as_text() or "")):
        counts[one.kind, one.array.dtype] += one.times
        sizes[one.kind, one.array.dtype] += one.times * one.array.bytes
    return {
        "fits": needed + estimate.checkpoint <= memory_limit(target),
        "step_bytes": needed,
        "estimate_error": estimate.step / needed - 1,
        "attention": programs.kernels[config.seq_len],
        "seconds": time.perf_counter() - start,
        "collectives": [
            {"kind": kind, "type": dtype, "count": counts[kind, dtype], "result_bytes": size}
            for (kind, dtype), size in sizes.most_common()
        ],
    }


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
