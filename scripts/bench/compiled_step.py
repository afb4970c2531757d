"""The step as XLA compiles it for an absent GPU: its memory, and the bytes that it moves between matmuls.

Each kernel is taken to read its inputs and write its results once. These are counts, not timings.
"""

import argparse
import collections
import functools
import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import recipe
from tables import print_table

from yalm_jax.config.parse import load_config
from yalm_jax.parallel.hardware import parse_target
from yalm_jax.parallel.hlo import Instruction, Program
from yalm_jax.plan.compiled import programs_for
from yalm_jax.train.monitor.profile import part_of
from yalm_jax.train.step.memory import compiled_bytes

FREE = "parameter", "tuple", "get-tuple-element", "bitcast", "constant"
PICKING = "slice", "dynamic-slice", "gather"
IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}
"""Each with the operand that it writes."""


def moved_bytes(instruction: Instruction, program: Program) -> int:
    inside = program.inside(instruction)
    if not inside:
        read = sum(
            program.instructions[name].bytes for name in instruction.operands if name in program.instructions
        )
        return instruction.bytes + (instruction.bytes if instruction.opcode in PICKING else read)

    @functools.cache
    def share_needed(value: Instruction) -> float:
        def by(user: Instruction) -> float:
            if user.operands[0] == value.name and user.opcode in (*PICKING, *IN_PLACE):
                return user.bytes / value.bytes * (user.opcode in PICKING)
            return share_needed(user) if user.opcode not in ("reduce", "broadcast", "tuple") else 1

        users = [user for user in inside if value.name in user.operands]
        return min(1, sum(map(by, users))) if users else 1

    untouched = sum(
        one.bytes - program.instructions[one.operands[IN_PLACE[one.opcode]]].bytes
        for one in inside
        if one.opcode in IN_PLACE
    )
    read = sum(one.bytes * share_needed(one) for one in inside if one.opcode == "parameter")
    return int(instruction.bytes - untouched + read)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--target", default="h100")
    parser.add_argument("--without", choices=["fp32"])
    arguments = parser.parse_intermixed_args()
    config = load_config(arguments.config, ["curriculum=[]", *arguments.overrides])
    programs = programs_for(config, parse_target(arguments.target))
    with recipe.without(arguments.without):
        program = Program(programs.compile_step(config.stages().final).as_text())
    moved, kernels = collections.Counter(), 0
    for instruction, times in program.executed():
        kernels += times * (instruction.opcode not in FREE)
        if instruction.opcode not in (*FREE, "custom-call"):
            moved[part_of(instruction, program)] += times * moved_bytes(instruction, program)
    print_table(["Part", "GB a step"], [[part, f"{size / 1e9:.1f}"] for part, size in moved.most_common()])
    print(f"\n{moved.total() / 1e9:.1f} GB outside cuBLAS and cuDNN, {kernels:,} kernels a step")
    print(f"{compiled_bytes(programs) / 2**30:.2f} GiB of memory")


if __name__ == "__main__":
    main()
