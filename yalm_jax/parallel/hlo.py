"""Reads the text of a compiled XLA program: which instructions run, how often, and on what sizes."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) (?:\(.*)?\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(, .*)?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\]")


class Array(NamedTuple):
    """The type of one of an instruction's results."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """One line of HLO. `attributes` is the text after its operands."""

    name: str
    opcode: str
    results: list[Array]
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    @property
    def scope(self) -> str:
        """The named scopes of the JAX operation that it came from."""
        return self.find(r'op_name="([^"]*)"')

    def find(self, pattern: str) -> str:
        """The first group of a pattern in the attributes, or an empty string."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    def callee(self, role: str) -> str:
        """The name of the computation in an attribute such as `body` or `calls`."""
        return self.find(rf"\b{role}=%?([\w.\-]+)")


class Program:
    """A compiled program, parsed from `Compiled.as_text()`."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, Instruction]] = {}
        current: dict[str, Instruction] = {}
        for line in text.splitlines():
            if header := _HEADER.match(line):
                current = self.computations[header[2]] = {}
                if header[1]:
                    self._entry = header[2]
            elif match := _INSTRUCTION.match(line):
                name, result, opcode, operands, attributes = match.groups("")
                arrays = [
                    Array(dtype, tuple(map(int, re.findall(r"\d+", shape))))
                    for dtype, shape in _ARRAY.findall(result)
                ]
                names = re.findall(r"%([\w.\-]+)", operands) if "%" in operands else [operands]
                current[name] = Instruction(name, opcode, arrays, names, attributes)
        self.instructions = {
            name: instruction for body in self.computations.values() for name, instruction in body.items()
        }

    def executed(self, computation: str | None = None, times: int = 1) -> Iterator[tuple[Instruction, int]]:
        """Each instruction outside fusions, in order, with the number of times that it runs."""
        for instruction in self.computations[computation or self._entry].values():
            if instruction.opcode == "while":
                yield from self.executed(instruction.callee("body"), times * self._trips(instruction))
            elif instruction.opcode == "call":
                yield from self.executed(instruction.callee("to_apply"), times)
            else:
                yield instruction, times

    def inside(self, instruction: Instruction) -> list[Instruction]:
        """What a fusion or an asynchronous call consists of, root last."""
        return list(self.computations.get(instruction.callee("calls"), {}).values())

    def _trips(self, loop: Instruction) -> int:
        if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        # TPU programs do not say, but a scan counts from 0 up to the one constant in its condition.
        condition = self.computations[loop.callee("condition")].values()
        limits = [i.operands[0] for i in condition if i.opcode == "constant" and i.operands[0].isdigit()]
        return int(limits[0]) if limits else 1
