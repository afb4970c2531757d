"""A run's two tiers of checkpoint.

Each step has the item `default`, its link in the ExCP chain, and the newest also have the lossless item
`exact`. They commit one after the other, so for a while, or after a failure, a step has only one.
"""

import logging

from yalm_jax import storage
from yalm_jax.errors import DamagedError
from yalm_jax.excp.format import (
    COMMIT_MARKER,
    Step,
    copy_step,
    is_temporary,
    list_directories,
    move_step,
    remove_item,
)
from yalm_jax.excp.history import needs_of

CHAIN, EXACT = "default", "exact"

log = logging.getLogger(__name__)


def tiers(step: Step) -> list[str]:
    """The items that a step has, the exact one first."""
    return [item for item in (EXACT, CHAIN) if step.has(item)]


def is_step(directory: Step) -> bool:
    """Whether a save got as far as a manifest, which the trainer writes once all else is stored."""
    return directory.is_committed() or bool(tiers(directory))


def clear_unfinished(checkpoints: str, listed: list[Step] | None = None) -> list[str]:
    """Removes what interrupted saves and deletions left, none of which has a manifest in its place.

    `listed` spares it listing the folder's directories. It returns the names of those that it has changed.
    """
    changed = []
    for directory in list_directories(checkpoints) if listed is None else listed:
        is_ours = directory.name.isdecimal()
        if is_temporary(directory.name) or (is_ours and not is_step(directory)):
            storage.remove_tree(directory.directory)
            changed.append(directory.name)
        elif is_ours:
            unfinished = {CHAIN, EXACT}.intersection(directory.all_items()).difference(tiers(directory))
            for item in unfinished:
                remove_item(directory, item)
            if not directory.is_committed():
                storage.write(f"{directory.directory}/{COMMIT_MARKER}", b"")
            if unfinished or not directory.is_committed():
                changed.append(directory.name)
    return changed


def copy_ancestors(steps: dict[int, Step], numbers: list[int], folder: str) -> None:
    """Copies the other steps that these are decoded from. With hard links there are none."""
    needed: set[int] = set()
    for number in numbers:
        try:
            needed |= needs_of(steps[number])
        except DamagedError as error:
            log.warning("The ancestors of step %d are unknown: %s", number, error)
    for number in sorted(needed.intersection(steps).difference(numbers)):
        copy_step(steps[number], folder, without=EXACT)


def set_aside(steps: dict[int, Step], after: int, folder: str) -> None:
    """Moves the steps after one into another folder, where they restore as before."""
    later = [number for number in steps if number > after]
    copy_ancestors(steps, later, folder)
    for number in reversed(later):  # newest first, so that none that stays behind has lost an ancestor
        move_step(steps[number], folder)
