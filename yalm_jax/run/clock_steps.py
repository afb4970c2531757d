"""The mark of a step that was saved only by the clock, and so is no part of the run's history."""

import json

from yalm_jax import storage
from yalm_jax.excp.chain import Checkpoint
from yalm_jax.excp.format import Step
from yalm_jax.run.checkpoints import CHAIN, EXACT

MARK = "by_clock.json"
FORMAT_VERSION = 1


def write_mark(directory: str, checkpoint_id: str) -> None:
    """Marks an exact item before its manifest is written. By the id, a stale mark holds for no other."""
    storage.write(f"{directory}/{MARK}", json.dumps(_mark(checkpoint_id)).encode() + b"\n")


def remove_mark(directory: str) -> None:
    storage.remove(f"{directory}/{MARK}")


def seems_clock_step(step: Step) -> bool:
    """By the listing alone, which is enough to pass a step over, and not to delete it."""
    return f"{EXACT}/{MARK}" in step.files and not step.has(CHAIN)


def is_clock_step(step: Step) -> bool:
    """Whether it surely is. A mark that is damaged, or from a later release, makes an ordinary step."""
    if not seems_clock_step(step):
        return False
    directory = f"{step.directory}/{EXACT}"
    try:
        mark = json.loads(storage.read(f"{directory}/{MARK}"))
        return mark == _mark(Checkpoint(directory).manifest.id)
    except (ValueError, RecursionError):
        return False


def _mark(checkpoint_id: str) -> dict[str, object]:
    return {"version": FORMAT_VERSION, "id": checkpoint_id}
