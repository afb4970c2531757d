"""The collectives of a compiled program: how often each runs, along which mesh axes, and what it sends."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from yalm_jax.parallel.hlo import Array, Instruction, Program

_KINDS = re.compile(r"(all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?")


class Collective(NamedTuple):
    """One array that a collective of the step produces."""

    kind: str
    array: Array
    """Its result on one device."""
    times: int
    is_async: bool
    scope: str
    instruction: Instruction
    place: int
    """Among the instruction's arrays."""

    def axes(self, mesh: Mapping[str, int]) -> list[str]:
        """The mesh axes along which the devices that it joins differ."""
        groups = [np.unravel_index(group, tuple(mesh.values())) for group in self._groups(mesh)]
        return [name for axis, name in enumerate(mesh) if any(np.ptp(group[axis]) for group in groups)]

    def ways(self, mesh: Mapping[str, int]) -> int:
        return len(self._groups(mesh)[0])

    def sent_bytes(self, mesh: Mapping[str, int]) -> int:
        """What one device sends in a step, if it runs as a ring."""
        ways = self.ways(mesh)
        share = {"all-reduce": 2 * (ways - 1) / ways, "reduce-scatter": ways - 1, "collective-permute": 1}
        return round(self.times * self.array.bytes * share.get(self.kind, (ways - 1) / ways))

    def _groups(self, mesh: Mapping[str, int]) -> list[list[int]]:
        return device_groups(self.instruction.attributes) or [list(range(math.prod(mesh.values())))]


def collectives(program: Program) -> Iterator[Collective]:
    """Each array that a collective of the step gives. Several may share one call."""
    seen: set[str] = set()
    for outer, times in program.executed():
        for instruction in program.unfused(outer):
            match = _KINDS.fullmatch(instruction.opcode)
            # A TPU repeats a running collective in each fusion that it overlaps.
            identity = instruction.find(r"chain_id=\"?(\d+)") or instruction.name
            if not match or identity in seen:
                continue
            seen.add(identity)
            kind, results = match[1], instruction.results
            if outer.callee("calls").startswith("all-reduce-scatter"):  # a TPU's form of it
                kind, results = "reduce-scatter", outer.results
            elif match[2] and len(results) > len(instruction.operands):  # it lists its operands first
                results = results[len(instruction.operands) : 2 * len(instruction.operands)]
            is_async = bool(match[2]) or "async" in outer.opcode + outer.name
            for place, array in enumerate(results):
                scope = program.whole_scope(instruction) or outer.scope
                yield Collective(kind, array, times, is_async, scope, instruction, place)


def as_on_an_accelerator(one: Collective, program: Program, mesh: Mapping[str, int]) -> Collective:
    """The partitioner writes a reduce-scatter as an all-reduce and a slice, which later passes join."""
    users = program.users(one.instruction)
    while len(users) == 1 and users[0].opcode in ("reshape", "copy"):
        users = program.users(users[0])
    if one.kind != "all-reduce" or [user.opcode for user in users] != ["dynamic-slice"]:
        return one
    (kept,) = users[0].results
    is_scatter = kept.bytes * one.ways(mesh) == one.array.bytes
    return one._replace(kind="reduce-scatter", array=kept) if is_scatter else one


def device_groups(attributes: str) -> list[list[int]]:
    """The devices that talk to each other, by their places in the mesh. XLA has three spellings of them."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", attributes):
        return [_numbers(group) for group in listed[1].split("},")]
    if counted := re.search(r"replica_groups=\[(\d+),\d+\]<=(\[[\d,]+\](?:T\([\d,]+\))?)", attributes):
        return _devices(counted[2]).reshape(int(counted[1]), -1).tolist()
    named = re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", attributes)
    if not named:
        return []
    sizes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", named[1])}
    grid = _devices(named[2] or f"[{math.prod(sizes.values())}]").reshape(*sizes.values())
    # 'x':(2)4 is the part of the axis x that has four devices, after an outer part of two.
    members, steps = np.zeros(1, int), dict(zip(sizes, np.array(grid.strides) // grid.itemsize, strict=True))
    for name, outer, size in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", named[3]):
        count = int(size or sizes[name])
        step = steps[name] * sizes[name] // (int(outer or 1) * count)
        members = (members[:, None] + step * np.arange(count)).ravel()
    return [grid.ravel()[members].tolist()]  # the others are like the first


def _devices(text: str) -> np.ndarray:
    """A list of numbers, or [2,4]T(1,0): the numbers up to 8 in that shape, transposed."""
    if not text.startswith("["):
        return np.array(_numbers(text))
    shape, _, order = map(_numbers, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or range(len(shape))).flatten()


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
