"""Drops steps from a folder without harming the ones that stay."""

import dataclasses
from collections.abc import Collection

from etils import epath

from yalm_jax.excp import folder, storage
from yalm_jax.excp.errors import CheckpointError
from yalm_jax.excp.retention import needs_of
from yalm_jax.excp.verify import Verifier


@dataclasses.dataclass
class Thinning:
    dropped: list[int]
    needed: list[int]
    """Not asked for, but kept because a kept step is decoded from files in their directories."""


def thin(directory: str, keep: Collection[int], dry_run: bool = False) -> Thinning:
    steps = {number: step for number, step in folder.list_steps(directory).items() if step.items()}
    staying = set(keep)
    verifier = Verifier()
    for number, step in reversed(steps.items()):
        if number in staying:
            for item in step.items():
                if problem := verifier.problem(f"{step.directory}/{item}"):
                    raise CheckpointError(f"Nothing was dropped, because step {number} is damaged: {problem}")
            staying |= needs_of(step)
    dropped = [number for number in steps if number not in staying]
    if not dry_run:
        for number in reversed(dropped):  # newest first, so an interruption leaves no orphan
            _remove(steps[number])
    return Thinning(dropped, sorted(staying - set(keep)))


def _remove(step: folder.Step) -> None:
    """First makes Orbax stop counting the step, so that half of one is never taken for a whole."""
    directory = epath.Path(step.directory)
    if storage.is_local(step.directory):
        directory = directory.rename(f"{step.directory}.orbax-checkpoint-tmp")
    else:
        (directory / folder.COMMIT_MARKER).unlink(missing_ok=True)
    directory.rmtree()
