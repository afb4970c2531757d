"""Drops steps from a folder without harming the ones that stay."""

import contextlib
import dataclasses

from yalm_jax.excp.chain.retention import needs_of
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.excp.errors import CheckpointError, DamagedError
from yalm_jax.excp.format.steps import find_steps, remove_step


@dataclasses.dataclass
class Thinning:
    dropped: list[int]
    needed: list[int]
    """Not asked for, but kept because a kept step is decoded from files in their directories."""


def thin(directory: str, keep_last: int, keep_every: int | None, dry_run: bool = False) -> Thinning:
    """A step that is not committed may still be being written, so it is left alone."""
    steps = {n: step for n, step in find_steps(directory).items() if step.is_committed() and step.items()}
    if not steps:
        raise CheckpointError(
            f"{directory} has no step that a CheckpointManager committed, so none is dropped."
        )
    wanted = {*list(steps)[-keep_last:], *(n for n in steps if keep_every and n % keep_every == 0)}
    staying, verifier = set(wanted), Verifier()
    for number, step in reversed(find_steps(directory).items()):
        if number in staying:
            for item in step.items():
                if problem := verifier.problem(f"{step.directory}/{item}"):
                    raise CheckpointError(f"Nothing was dropped, because step {number} is damaged: {problem}")
        if number in staying or number not in steps:
            with contextlib.suppress(DamagedError):  # only an unfinished step can be, by now
                staying |= needs_of(step)
    dropped = [number for number in steps if number not in staying]
    if not dry_run:
        for number in reversed(dropped):  # newest first, so an interruption leaves no orphan
            remove_step(steps[number])
    return Thinning(dropped, sorted(staying - wanted))
