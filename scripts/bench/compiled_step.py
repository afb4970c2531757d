"""The step as XLA compiles it for an absent GPU: its memory, and the bytes that it moves between matmuls.

Each kernel is taken to read its inputs and write its results once. These are counts, not timings.
"""

import argparse
import collections
import functools
import json
import os
import sys
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
sys.path.append(str(Path(__file__).resolve().parents[2]))  # so that it also runs by its path

from scripts.bench import recipe
from scripts.bench.tables import print_table
from yalm_jax.config.parse import load_config
from yalm_jax.parallel.hardware import parse_target
from yalm_jax.parallel.hlo import Instruction, Program
from yalm_jax.plan.compiled import programs_for
from yalm_jax.train.memory import compiled_bytes
from yalm_jax.train.monitor.profile import part_of

FREE = "parameter", "tuple", "get-tuple-element", "bitcast", "constant"
SLICING = "slice", "dynamic-slice", "gather"
IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}
"""Each with the index of the operand that it writes."""


def read_bytes(instruction: Instruction, program: Program) -> int:
    operands = (program.instructions.get(name) for name in instruction.operands)
    return sum(operand.bytes for operand in operands if operand)


def kernel_bytes(instruction: Instruction, program: Program) -> int:
    """What one of XLA's own kernels reads and writes. A slice touches only its share of a buffer."""
    inside = program.inside(instruction)
    if not inside:
        if instruction.opcode in SLICING:
            return 2 * instruction.bytes
        return instruction.bytes + read_bytes(instruction, program)

    @functools.cache
    def share_read(value: Instruction) -> float:
        def by(user: Instruction) -> float:
            if user.operands[0] == value.name and user.opcode in IN_PLACE:
                return 0
            if user.operands[0] == value.name and user.opcode in SLICING:
                return user.bytes / value.bytes * share_read(user)
            return 1 if user.opcode in ("reduce", "broadcast", "tuple") else share_read(user)

        users = [user for user in inside if value.name in user.operands]
        return min(1, sum(map(by, users))) if users else 1

    untouched = sum(
        one.bytes - program.instructions[one.operands[IN_PLACE[one.opcode]]].bytes
        for one in inside
        if one.opcode in IN_PLACE
    )
    read = sum(one.bytes * share_read(one) for one in inside if one.opcode == "parameter")
    # The fusion's root, since the result of an asynchronous start also lists its operands.
    return int(inside[-1].bytes - untouched + read)


def library_bytes(call: Instruction, program: Program) -> int:
    """The operands and results of a call to cuBLAS or cuDNN, without its workspace."""
    results = [array for array in call.results if array.dtype not in ("s8", "u8")]
    return sum(array.bytes for array in results) + read_bytes(call, program)


def count(program: Program, tiles: int = 0) -> dict:
    """A step's work. The libraries' share is given too, so that work which only moves there shows.

    Each layer's experts are taken to need `tiles` beyond their batched matmul. Even loads need none.
    """
    moved, flops, in_libraries, kernels = collections.Counter(), collections.Counter(), 0, 0
    for instruction, times in program.executed(tiles):
        if instruction.opcode in FREE or instruction.opcode.endswith("-done"):
            continue
        kernels += times
        # XLA wraps a call that reads or writes a slice in place in a fusion.
        calls = [one for one in (instruction, *program.inside(instruction)) if one.opcode == "custom-call"]
        if calls:
            in_libraries += times * sum(library_bytes(call, program) for call in calls)
            flops[part_of(instruction, program)] += times * program.matmul_flops(instruction)
        else:
            moved[part_of(instruction, program)] += times * kernel_bytes(instruction, program)
    return {
        "gb_moved": moved.total() / 1e9,
        "gb_by_part": {part: size / 1e9 for part, size in moved.most_common()},
        "gb_in_libraries": in_libraries / 1e9,
        "matmul_tflop": flops.total() / 1e12,
        "tflop_by_part": {part: count / 1e12 for part, count in flops.most_common() if count},
        "kernels": kernels,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--target", default="h100")
    parser.add_argument("--without", choices=["fp32"])
    parser.add_argument("--tiles", type=int, default=0, help="that a layer's experts need on a device")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args()
    config = load_config(arguments.config, ["curriculum=[]", *arguments.overrides])
    programs = programs_for(config, parse_target(arguments.target))
    with recipe.without(arguments.without):
        counts = count(Program(programs.compile_step(config.stages().final).as_text()), arguments.tiles)
    counts["memory_gib"] = compiled_bytes(programs) / 2**30
    if arguments.json:
        print(json.dumps(counts))
        return
    print_table(["Part", "GB a step"], [[part, f"{gb:.1f}"] for part, gb in counts["gb_by_part"].items()])
    print(
        "\n{gb_moved:.1f} GB outside cuBLAS and cuDNN, and {gb_in_libraries:.1f} GB of their operands\n"
        "{matmul_tflop:.1f} TFLOP in cuBLAS, {kernels:,} kernels, {memory_gib:.2f} GiB".format(**counts)
    )


if __name__ == "__main__":
    main()
