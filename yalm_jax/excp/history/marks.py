"""Small files that say what a step is to its run. They lie in the step, and so go wherever it is copied."""

import json

import msgspec

from yalm_jax import storage
from yalm_jax.errors import DamagedError, UserError
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.format.steps import CHAIN, EXACT_COPY, Step
from yalm_jax.storage.records import parse_record

MILESTONE = "milestone.json"
"""The step stays, with its exact copy. A damaged mark holds too."""
FIRST = "first.json"
"""The run saved no earlier step, except by the clock."""
BY_CLOCK = f"{EXACT_COPY}/by_clock.json"
"""The step is no part of the history, and goes once a later one replaces it."""
VERSION = 1
MAX_BYTES = 1 << 10


class _ClockMarkV1(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    id: str
    """That of the exact copy's manifest, so that a stale mark holds for no other."""


def write(step_directory: str, mark: str, **fields: str) -> None:
    storage.write(f"{step_directory}/{mark}", json.dumps({"version": VERSION, **fields}).encode() + b"\n")


def seems_clock_step(step: Step) -> bool:
    """Judges by the listing alone, which is enough to pass a step over, but not to delete it."""
    return BY_CLOCK in step.files and MILESTONE not in step.files and not step.has(CHAIN)


def is_clock_step(step: Step) -> bool:
    """Whether it surely is. A mark that is damaged, or from a later release, makes an ordinary step."""
    if not seems_clock_step(step):
        return False
    file = f"{step.directory}/{BY_CLOCK}"
    try:
        mark = parse_record(storage.read(file), file, {1: _ClockMarkV1}, "", MAX_BYTES)
        return mark.id == Checkpoint(f"{step.directory}/{EXACT_COPY}").manifest.id
    except (UserError, DamagedError):
        return False
