"""Reads the text of a compiled XLA program: which instructions run, how often, and on what sizes."""

import collections
import dataclasses
import functools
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
        self.roots: dict[str, Instruction] = {}
        current: dict[str, Instruction] = {}
        for line in text.splitlines():
            if header := _HEADER.match(line):
                computation = header[2]
                current = self.computations[computation] = {}
                if header[1]:
                    self.entry = computation
            elif match := _INSTRUCTION.match(line):
                name, result, opcode, operands, attributes = match.groups("")
                arrays = [
                    Array(dtype, tuple(map(int, re.findall(r"\d+", shape))))
                    for dtype, shape in _ARRAY.findall(result)
                ]
                names = re.findall(r"%([\w.\-]+(?:#\d+)?)", operands) if "%" in operands else [operands]
                current |= {one: _element(one, current) for one in names if "%" in operands and "#" in one}
                current[name] = Instruction(name, opcode, arrays, names, attributes)
                if line.lstrip().startswith("ROOT "):
                    self.roots[computation] = current[name]
        self.instructions = {
            name: instruction for body in self.computations.values() for name, instruction in body.items()
        }

    def executed(self, open_turns: int = 0) -> Iterator[tuple[Instruction, int]]:
        """Each instruction outside fusions, in order, with the number of times that it runs.

        Args:
          open_turns: those of a loop that the data ends. The experts' loop over tiles has none at even loads.
        """

        def walk(computation: str, times: int) -> Iterator[tuple[Instruction, int]]:
            for instruction in self.computations[computation].values():
                if instruction.opcode == "while":
                    turns = self._turns(instruction)
                    yield from walk(
                        instruction.callee("body"), times * (open_turns if turns is None else turns)
                    )
                elif instruction.opcode == "call":
                    yield from walk(instruction.callee("to_apply"), times)
                else:
                    yield instruction, times

        return walk(self.entry, 1)

    def inside(self, instruction: Instruction) -> list[Instruction]:
        """What a fusion or an asynchronous call consists of, root last."""
        return list(self.computations.get(instruction.callee("calls"), {}).values())

    def unfused(self, instruction: Instruction) -> Iterator[Instruction]:
        """An instruction, and all that it consists of."""
        yield instruction
        if not instruction.opcode.endswith("-done"):
            for inner in self.inside(instruction):
                yield from self.unfused(inner)

    def parameters(self, computation: str) -> list[Instruction]:
        found = (one for one in self.computations[computation].values() if one.opcode == "parameter")
        return sorted(found, key=lambda one: int(one.operands[0]))

    def users(self, instruction: Instruction) -> list[Instruction]:
        return self._users[instruction]

    def whole_scope(self, instruction: Instruction) -> str:
        """Its scope after those of its callers. Until XLA has inlined a call, the scopes in it start anew."""
        caller = self._callers.get(instruction)
        return f"{self.whole_scope(caller)}/{instruction.scope}" if caller else instruction.scope

    def matmul_flops(self, instruction: Instruction) -> int:
        """Those of the dots and the calls to cuBLAS that an instruction is or holds."""
        flops = 0
        for one in self.unfused(instruction):
            found = re.search(r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d,"]*)', one.attributes)
            if found:
                left = self.instructions[one.operands[0]].results[0].shape
                contracted = math.prod(left[int(axis)] for axis in re.findall(r"\d+", found[1]))
                flops += 2 * math.prod(one.results[0].shape) * contracted
        return flops

    @functools.cached_property
    def _callers(self) -> dict[Instruction, Instruction]:
        calls = (one for one in self.instructions.values() if one.opcode == "call")
        return {
            inner: call for call in calls for inner in self.computations[call.callee("to_apply")].values()
        }

    @functools.cached_property
    def _users(self) -> dict[Instruction, list[Instruction]]:
        users = collections.defaultdict(list)
        for body in self.computations.values():
            for instruction in body.values():
                for name in body.keys() & instruction.operands:
                    users[body[name]].append(instruction)
        return users

    def _turns(self, loop: Instruction) -> int | None:
        if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        # A TPU and the partitioner do not say, but a scan counts up to the one constant in its condition.
        condition = self.computations[loop.callee("condition")].values()
        limits = [i.operands[0] for i in condition if i.opcode == "constant" and i.operands[0].isdigit()]
        return int(limits[0]) if limits else None


def _element(name: str, body: dict[str, Instruction]) -> Instruction:
    """The instruction that a dump of JAX 0.11 leaves out when it writes a tuple's element as `%tuple#2`."""
    whole, _, place = name.partition("#")
    results = body[whole].results[int(place) :][:1]
    return body.get(name) or Instruction(name, "get-tuple-element", results, [whole], f", index={place}")
