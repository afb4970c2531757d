"""Traces a few steps, and adds the devices' time up by part of the model."""

import collections
import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from yalm_jax.parallel.hlo import Instruction, Program

PARTS = (
    "embedding",
    "norm",
    "qkv",
    "rotary",
    "attention",
    "attention_out",
    "router",
    "ffn",
    "head",
    "loss",
    "weights",
    "optimizer",
    "thermometers",
)
"""The step's named scopes."""
COMMUNICATION, OTHER = "communication", "other"
_COLLECTIVE = re.compile(r"all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute")
_SEARCH_DEPTH = 4
_CONTAINERS = ("while", "call", "conditional")


log = logging.getLogger(__name__)


class Profiler:
    """Traces `steps` into `folder`, for as long as they have one shape. Without a folder it does nothing."""

    def __init__(self, steps: range, folder: Path | None) -> None:
        self._steps, self._folder = steps if folder else range(0), folder or Path()
        self._traced: list[int] = []
        self._program: jax.stages.Compiled

    @contextlib.contextmanager
    def step(self, number: int, program: jax.stages.Compiled, state: Callable[[], Any]) -> Iterator[None]:
        """Goes round a step's launch. `state` gives what the newest step returned."""
        if self._traced and program is not self._program:
            self.close()
        if number in self._steps and not self._traced:
            self._program, self._state, self._earlier = program, state, self._traces()
            jax.block_until_ready(state())
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # it would slow the host down
            jax.profiler.start_trace(self._folder, profiler_options=options)
        if number not in self._steps:
            yield
            return
        self._traced.append(number)
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            yield
        if number == self._steps[-1]:
            self.close()

    def close(self) -> None:
        if not self._traced:
            return
        traced, self._traced, self._steps = self._traced, [], range(0)
        try:
            jax.block_until_ready(self._state())
        finally:
            jax.profiler.stop_trace()
        totals = _time_by_part(self._traces() - self._earlier, self._program.as_text() or "")
        by_part = {part: nanoseconds / 1e9 / len(traced) for part, nanoseconds in totals.most_common()}
        lines = [
            f"  {part:<14}{1e3 * seconds:10.2f} ms {seconds / sum(by_part.values()):7.1%}"
            for part, seconds in by_part.items()
        ]
        log.info("Device time of a step, over steps %d to %d:\n%s", traced[0], traced[-1], "\n".join(lines))
        log.info("The trace is in %s.", self._folder)

    def _traces(self) -> set[Path]:
        return set(self._folder.glob("plugins/profile/*/*.xplane.pb"))


def _time_by_part(traces: set[Path], text: str) -> collections.Counter[str]:
    program, module = Program(text), text.partition(",")[0].removeprefix("HloModule ")
    by_name: collections.Counter[str] = collections.Counter()
    for trace in traces:
        for name, nanoseconds in _operations(trace, module):
            by_name[name] += nanoseconds
    by_part: collections.Counter[str] = collections.Counter()
    for name, nanoseconds in by_name.items():
        instruction = program.instructions.get(name)
        if instruction is None or instruction.opcode not in _CONTAINERS:
            by_part[part_of(instruction, program) if instruction else OTHER] += nanoseconds
    return by_part


def part_of(instruction: Instruction, program: Program, depth: int = _SEARCH_DEPTH) -> str:
    """The innermost scope. A fusion that spans several counts for its matmul's, or else its result's."""
    inside = program.inside(instruction)
    if any(_COLLECTIVE.match(one.opcode) for one in (instruction, *inside)):
        return COMMUNICATION if depth == _SEARCH_DEPTH else OTHER
    matmuls = [one for one in inside if one.opcode in ("dot", "convolution")]
    for source in (*matmuls, instruction, *reversed(inside)):
        if parts := [word for word in re.split(r"[/()]", source.scope) if word in PARTS]:
            return parts[-1]
    # Some of XLA's rewrites drop the scope. The last operand is mostly the nearest work.
    operand = program.instructions.get(instruction.operands[-1])
    return part_of(operand, program, depth - 1) if operand and depth else OTHER


def _operations(trace: Path, module: str) -> Iterator[tuple[str, int]]:
    """The name and duration of each of the module's instructions that ran."""
    planes = list(jax.profiler.ProfileData.from_file(str(trace)).planes)
    # Beside an accelerator, the host's threads show only the launches.
    for plane in [plane for plane in planes if plane.name.startswith("/device:")] or planes:
        lines = list(plane.lines)
        for line in [line for line in lines if line.name == "XLA Ops"] or lines:
            for event in line.events:
                stats = dict(event.stats)
                if stats.get("hlo_module", module) == module and (
                    line.name == "XLA Ops" or "hlo_op" in stats
                ):
                    name = stats.get("hlo_op") or event.name.partition(" = ")[0].lstrip("%")
                    yield name, int(event.duration_ns)
