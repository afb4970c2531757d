"""Drops steps from a folder without harming the ones that stay.

Everything is read and decided before anything is removed, so a failure of the storage until then changes
nothing.
"""

import contextlib
import dataclasses
from collections.abc import Callable

from yalm_jax import storage
from yalm_jax.errors import CheckpointError, DamagedError
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.excp.format.steps import TEMPORARY, Step, find_steps, remove_step
from yalm_jax.excp.history.retention import needs_of

JOURNAL = ".thinning"
"""Names the steps being removed. Nothing else tells half of one from a whole one that lost its marker."""


@dataclasses.dataclass
class Thinning:
    """What `thin_series` did with the steps that were not asked for."""

    dropped: list[int]
    needed: list[int]
    """The steps that stay because a kept step, or the next save, is decoded from their files."""
    spared: list[int]
    """The steps that stay for their exact state."""


def thin_series(
    folder: str,
    keep_last: int,
    keep_every: int | None,
    dry_run: bool = False,
    exact_item: str | None = None,
    is_milestone: Callable[[int], bool] | None = None,
    is_passing: Callable[[Step], bool] = lambda _: False,
) -> Thinning:
    """Drops the committed steps that are not asked for, and clears what an interrupted call left.

    `exact_item` names the item in which a trainer keeps the states that a rollback may need. Those stay,
    and so do its milestones. A step that `is_passing` takes none of the places of `keep_last`.
    """
    every = find_steps(folder)
    steps = {number: step for number, step in every.items() if step.is_committed() and step.items()}
    if not steps:
        raise CheckpointError(f"{folder} has no step that a CheckpointManager committed, so none is dropped.")
    journal = _read_journal(folder)
    remains = {
        n for n, step in every.items() if step.name in journal and not step.is_committed() and n < max(steps)
    }

    lasting = [number for number, step in steps.items() if not is_passing(step)]
    wanted = {max(steps), *lasting[-keep_last:], *(n for n in steps if keep_every and n % keep_every == 0)}
    spared = _exact_steps(steps, exact_item) - wanted if exact_item else set()
    spared |= {n for n in steps if is_milestone and is_milestone(n)} - wanted
    newest_of_each_item = {item: number for number, step in steps.items() for item in step.items()}
    staying, verifier = {*wanted, *spared, *newest_of_each_item.values()}, Verifier()
    for number, step in reversed(every.items()):
        if number in staying:
            for item in step.items():
                if problem := verifier.problem(f"{step.directory}/{item}"):
                    raise CheckpointError(f"Nothing was dropped, because step {number} is damaged: {problem}")
        # A step that is not committed may still be being written, so it keeps what it needs.
        if number in staying or not (number in steps or number in remains):
            with contextlib.suppress(DamagedError):  # only an unfinished step can be, by now
                staying |= needs_of(step)

    dropped = {n: step for n, step in every.items() if (n in steps or n in remains) and n not in staying}
    if not dry_run:
        _remove(folder, list(dropped.values()), steps[max(steps)])
    return Thinning(list(dropped), sorted(staying - wanted - spared), sorted(spared))


def _exact_steps(steps: dict[int, Step], item: str) -> set[int]:
    """The steps that have the exact item. A run that is saved only losslessly keeps its newest two."""
    newest, holders = steps[max(steps)], {number for number, step in steps.items() if step.has(item)}
    if newest.has(item) or Checkpoint(f"{newest.directory}/{newest.items()[0]}").manifest.kind != "exact":
        return holders
    return holders | set(list(steps)[-2:])


def _read_journal(folder: str) -> list[str]:
    try:
        return storage.read(f"{folder}/{JOURNAL}").decode(errors="replace").splitlines()
    except FileNotFoundError:
        return []


def _remove(folder: str, dropped: list[Step], newest: Step) -> None:
    # A save in progress has a temporary name too, but is later than the newest step.
    prefix = newest.name.rstrip("0123456789")
    for name in storage.children(folder):
        digits = name.removeprefix(prefix).removesuffix(TEMPORARY)
        if name == prefix + digits + TEMPORARY and digits.isdecimal() and int(digits) < (newest.number or 0):
            storage.remove_tree(f"{folder}/{name}")
    if dropped:
        storage.write(f"{folder}/{JOURNAL}", "\n".join(step.name for step in dropped).encode())
    for step in reversed(dropped):  # newest first, so that an interruption leaves no step without its parent
        remove_step(step)
    storage.remove(f"{folder}/{JOURNAL}")
