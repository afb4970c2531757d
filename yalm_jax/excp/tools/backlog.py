"""Compares a source with its history: which steps are new, which were caught half-written or rolled back."""

import dataclasses
import logging
from collections.abc import Collection, Mapping

from yalm_jax import storage
from yalm_jax.errors import CheckpointError
from yalm_jax.excp.format.steps import COMMIT_MARKER, Step, list_steps
from yalm_jax.excp.history.folder import History
from yalm_jax.excp.tools.compress import SourceStep
from yalm_jax.excp.tools.origin import (
    FINGERPRINT,
    Change,
    Origin,
    Taken,
    change_between,
    custom_metadata,
    folder_id,
    origin_in,
)

ABANDONED = "abandoned"
"""In a history. It has a numbered folder of steps for each rollback."""

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Source:
    folder: str
    steps: Mapping[int, SourceStep]
    """Oldest first."""
    is_followed: bool = False
    """Whether the user has said that a trainer writes there, which explains any step that is written anew."""
    newly_written: Collection[int] = ()
    """The steps that are known to be new, even if `thin` or a rollback has taken their like away."""


@dataclasses.dataclass
class Backlog:
    """What a history lacks of its source."""

    numbers: list[int]
    taken: Taken
    superseded: str | None = None
    """The folder with a half-written form of the first of them, which may go once that is committed."""


@dataclasses.dataclass
class Stored:
    """A step that `compress` wrote."""

    step: Step
    fingerprint: str
    origin: Origin | None

    @classmethod
    def of(cls, step: Step) -> "Stored | None":
        custom = custom_metadata(step)
        return cls(step, custom[FINGERPRINT], origin_in(custom, step)) if FINGERPRINT in custom else None

    def change_to(self, source: SourceStep) -> Change:
        if self.origin:
            return change_between(self.origin.digests, source.digests())
        return Change.NONE if source.fingerprint() == self.fingerprint else Change.REWRITTEN


def find_backlog(source: Source, history: History) -> Backlog:
    """Makes a history ready for the steps that it lacks, or refuses the source before anything is changed.

    It clears what an interrupted call left, and sets aside the steps that no longer stand.
    """
    abandoned = [list_steps(f"{history.folder}/{path}") for path in abandoned_histories(history.folder)]
    stored, unfinished = _own_steps(history, abandoned)
    newest = max(stored, default=-1)
    changes = {n: stored[n].change_to(step) for n, step in source.steps.items() if n in stored}
    taken = _taken(stored[newest]) if stored else Taken([])
    new = [
        number
        for number, step in source.steps.items()
        if number not in stored
        and (
            number in source.newly_written or not (number in taken or _is_abandoned(number, step, abandoned))
        )
    ]
    anew = [number for number, change in changes.items() if change is Change.REWRITTEN]
    if stored and source.steps:
        _require_same_run(source, history, stored, changes, anew)
    if inserted := [number for number in new if number < newest]:
        if not source.is_followed:
            raise CheckpointError(
                f"{history.folder} lacks step {inserted[0]}, but has later ones. If the trainer has gone "
                "back, add --follow, which sets those aside. Otherwise choose an empty folder."
            )
        anew += filter(taken.has_any_before, inserted)
    for step in unfinished:
        history.drop_unfinished(step.directory)

    is_half = not anew and changes.get(newest) is Change.GROWN
    first = min(anew, default=newest if is_half else newest + 1)
    _warn_of_omissions(
        [n for n in new if n < first], [n for n in changes if n < first and changes[n] is Change.GROWN]
    )
    again = [number for number in changes if number == first or (number > first and number in anew)]
    backlog = Backlog(sorted(number for number in [*new, *again] if number >= first), taken.before(first))
    if first <= newest:
        folder = _next_abandoned_folder(history)
        history.set_aside(first - 1, folder)
        if is_half and _has_all_files(source.steps[newest], stored[newest]):
            log.warning("Step %d was caught half-written, and is done again.", newest)
            backlog.superseded = folder
        else:
            log.warning("Step %d was written anew. The steps from there on are moved to %s.", first, folder)
    return backlog


def _own_steps(history: History, abandoned: list[dict[int, Step]]) -> tuple[dict[int, Stored], list[Step]]:
    """The committed steps, and what is left of one that was being written or moved."""
    steps, stored, unfinished = history.numbered(), {}, []
    for number, step in steps.items():
        own = Stored.of(step)
        is_moved = any(number in others and others[number].is_committed() for others in abandoned)
        # A kill in the middle of a step's first file leaves nothing that tells whose it is, or that matters.
        is_ours = own or is_moved or all(map(storage.is_partial, step.files))
        if own and step.is_committed():
            stored[number] = own
        elif step.is_committed() or not is_ours:
            raise CheckpointError(
                f"{history.folder} already holds a step {number} from elsewhere. Choose an empty folder."
            )
        elif number == max(steps):
            unfinished.append(step)
        else:
            raise CheckpointError(f"{step.directory} has lost its {COMMIT_MARKER}. Choose an empty folder.")
    return stored, unfinished


def _require_same_run(
    source: Source, history: History, stored: dict[int, Stored], changes: dict[int, Change], anew: list[int]
) -> None:
    origin = stored[max(stored)].origin
    is_same_folder = origin is not None and origin.folder == folder_id(source.folder)
    in_common = [
        n for n in changes if n not in anew and (not stored[n].origin or source.steps[n].digests().tensors)
    ]
    if source.is_followed and (is_same_folder or in_common):
        return
    # Unless it is followed, only the step that a trainer has resumed from tells a rollback from another run.
    if anew and not (is_same_folder and in_common and max(in_common) < min(anew)):
        advice = "If the trainer has gone back, add --follow, which sets it aside. Otherwise choose"
        raise CheckpointError(
            f"{history.folder} already holds a step {min(anew)} from elsewhere, or from before it was "
            f"written anew. {advice if is_same_folder else 'Choose'} an empty folder."
        )
    if not (is_same_folder or in_common):
        raise CheckpointError(
            f"Nothing shows that {history.folder} was made from {source.folder}, which has none of its "
            "steps. If it is the same run, put one of them back. Otherwise choose an empty folder."
        )


def _taken(newest: Stored) -> Taken:
    return Taken(newest.origin.taken if newest.origin else [(0, (newest.step.number or 0) + 1, 1)])


def _has_all_files(source: SourceStep, stored: Stored) -> bool:
    return bool(stored.origin and stored.origin.digests.every().keys() <= source.digests().every().keys())


def _is_abandoned(number: int, step: SourceStep, abandoned: list[dict[int, Step]]) -> bool:
    """Whether it is from before a rollback. A trainer leaves such steps until it gets to them again."""
    earlier = [Stored.of(steps[number]) for steps in abandoned if number in steps]
    return any(
        one and one.step.is_committed() and one.change_to(step) in (Change.NONE, Change.SHRUNK)
        for one in earlier
    )


def abandoned_histories(folder: str) -> list[str]:
    """Those that rollbacks have left in a history, relative to it."""
    return [f"{ABANDONED}/{name}" for name in storage.children(f"{folder}/{ABANDONED}") if name.isdecimal()]


def _next_abandoned_folder(history: History) -> str:
    numbers = [int(path.partition("/")[2]) for path in abandoned_histories(history.folder)]
    return f"{history.folder}/{ABANDONED}/{max(numbers, default=0) + 1}"


def _warn_of_omissions(too_old: list[int], grown: list[int]) -> None:
    for number in too_old:
        log.warning("Step %d is older than the history, and stays only in the source.", number)
    for number in grown:
        log.warning("Step %d has gained files since it was compressed. They stay only in the source.", number)
