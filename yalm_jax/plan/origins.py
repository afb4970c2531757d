"""Tells which of a compiled step's values are a weight or its gradient, by following them to the state."""

import collections
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from yalm_jax.parallel.hlo import Instruction, Program

Value = tuple[Instruction, int]
"""One of an instruction's arrays."""

SEVERAL = "several tensors"
"""A GPU packs small tensors into one array before it sends them."""
_NEW_TENSOR = "dot", "convolution", "custom-call", "gather", "conditional"
"""These make another tensor out of their operands."""
_RESIZING = "broadcast", "reduce"
"""So do these, unless they only add or drop a dimension of 1."""
_JOINING = "concatenate", "dynamic-update-slice", "select"
"""With several operands, these still only move entries."""


def find_origins(program: Program, state: Sequence[str]) -> dict[Value, tuple[str, str]]:
    """The parameter that a value belongs to, and whether as its `weight` or its `gradient`.

    A weight is what comes from a master weight with nothing mixed in. A gradient, or an update, is whatever
    else reaches the new state without passing through a matmul or a sum.

    Args:
      program: a training step.
      state: for each of the step's first results, the parameter that it is or mirrors, or "".
    """
    onward, back = (
        collections.defaultdict[Value, list[Value]](list),
        collections.defaultdict[Value, list[Value]](list),
    )
    for body in program.computations.values():
        for instruction in body.values():
            for source, target, is_mixed in _flows(program, body, instruction):
                back[target].append(source)
                if not is_mixed:
                    onward[source].append(target)

    origins: dict[Value, tuple[str, str]] = {}

    def spread(start: Value, edges: Mapping[Value, list[Value]], origin: tuple[str, str]) -> None:
        waiting = [start]
        while waiting:
            value = waiting.pop()
            name, role = origins.get(value, ("", origin[1]))
            if role == origin[1] and name not in (origin[0], SEVERAL):
                origins[value] = (SEVERAL, role) if name else origin
                waiting += edges[value]

    for argument in program.parameters(program.entry):
        path = re.findall(r"\w+", argument.scope)
        if path[:2] == ["state", "params"]:
            spread((argument, 0), onward, ("/".join(path[2:]), "weight"))
    for place, name in enumerate(state):
        if name:
            spread((program.roots[program.entry], place), back, (name, "gradient"))
    return origins


def _flows(
    program: Program, body: dict[str, Instruction], instruction: Instruction
) -> Iterator[tuple[Value, Value, bool]]:
    """The values that become others of the same tensor here, and whether they are mixed with more."""

    def passed(source: Instruction, target: Instruction) -> Iterator[tuple[Value, Value, bool]]:
        return (((source, place), (target, place), False) for place in range(len(source.results)))

    opcode, operands = instruction.opcode, [body[name] for name in instruction.operands if name in body]
    called = instruction.callee("to_apply" if opcode == "call" else "body" if opcode == "while" else "calls")
    if opcode.endswith("-done"):
        yield from passed(operands[0], instruction)
    elif called:
        arguments = program.parameters(called)
        for operand, argument in zip(operands, arguments, strict=False):
            yield from passed(operand, argument)
        yield from passed(program.roots[called], instruction)
        if opcode == "while":
            yield from passed(program.roots[called], arguments[0])
    elif opcode == "get-tuple-element":
        yield (operands[0], int(instruction.find(r"index=(\d+)"))), (instruction, 0), False
    elif len(instruction.results) > 1 and opcode not in (*_NEW_TENSOR, *_RESIZING):
        values = [(operand, place) for operand in operands for place in range(len(operand.results))]
        yield from ((value, (instruction, place), False) for place, value in enumerate(values))
    elif opcode not in _NEW_TENSOR and not _is_resized(instruction, body):
        data = [one for one in operands[: 1 if opcode == "scatter" else None] if _is_data(one, body)]
        for operand in data:
            yield (operand, 0), (instruction, 0), len(data) > 1 and opcode not in _JOINING


def _is_data(operand: Instruction, body: dict[str, Instruction]) -> bool:
    """Whether it is a tensor of its own, and no index, mask or constant."""
    is_tensor = any(array.shape and "f" in array.dtype for array in operand.results)
    return is_tensor and not (operand.opcode == "broadcast" and _is_resized(operand, body))


def _is_resized(instruction: Instruction, body: dict[str, Instruction]) -> bool:
    if instruction.opcode not in _RESIZING:
        return False
    before, after = body[instruction.operands[0]].results[0], instruction.results[0]
    return math.prod(before.shape) != math.prod(after.shape)
