"""Drops steps from a folder without harming the ones that stay.

Everything is read and decided before anything is removed, so a failure of the storage until then changes
nothing.
"""

from collections.abc import Callable

from yalm_jax import storage
from yalm_jax.errors import CheckpointError, DamagedError, StorageError
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.excp.format.steps import EXACT_COPY, TEMPORARY, Step, is_disk_full, is_trainers
from yalm_jax.excp.history import marks
from yalm_jax.excp.history.copies import problems_of
from yalm_jax.excp.history.folder import History
from yalm_jax.excp.history.retention import Retention, retain

JOURNAL = ".thinning"
"""Names the steps being removed. Where directories cannot be renamed, nothing else tells half of one from a
whole one that lost its marker."""


def thin_series(
    history: History,
    keep_last: int,
    keep_every: int | None,
    dry_run: bool = False,
    drop_exact: bool = False,
    is_run: bool = False,
    is_milestone: Callable[[int], bool] | None = None,
) -> Retention:
    """Drops the committed steps that are not asked for, and clears what an interrupted call left.

    Without `drop_exact`, it spares a trainer's exact states, which a rollback may need, and its milestones.
    `is_milestone` names those that are not marked.
    """
    every = history.numbered()
    steps = {number: step for number, step in every.items() if step.is_committed() and step.items()}
    if not steps:
        raise CheckpointError(
            f"{history.folder} has no step that a CheckpointManager committed, so none is dropped."
        )
    journal, newest = _read_journal(history.folder), max(steps)
    remains = {n for n, step in every.items() if step.name in journal and not step.is_committed()}
    # Any other directory may still be being written, so it stays, with what it needs.
    spared = {n for n in every if n not in steps and (n not in remains or n > newest)}
    if not drop_exact:
        for number, step in steps.items():
            is_exact = step.has(EXACT_COPY) and (is_run or is_trainers(step))
            if is_exact or marks.MILESTONE in step.files or (is_milestone and is_milestone(number)):
                spared.add(number)
        if is_run and _is_lossless_run(steps[newest]):
            spared.update(list(steps)[-2:])

    try:
        retention = retain(every, keep_last, keep_every, spared)
    except DamagedError as error:
        raise CheckpointError(f"Nothing was dropped, because a step that stays is damaged: {error}") from None
    verifier, staying = Verifier(), set(steps).difference(retention.dropped).union(retention.needed)
    for number in sorted(staying, reverse=True):
        if problems := problems_of(every[number], verifier):
            raise CheckpointError(f"Nothing was dropped, because step {number} is damaged: {problems[0]}")
    if not dry_run:
        _remove(history, [every[number] for number in retention.dropped], steps[newest])
    return retention


def _is_lossless_run(newest: Step) -> bool:
    """Whether the run has no exact copy because its steps are themselves exact."""
    kind = Checkpoint(f"{newest.directory}/{newest.items()[0]}").manifest.kind
    return kind == "exact" and not newest.has(EXACT_COPY)


def _read_journal(folder: str) -> list[str]:
    try:
        return storage.read(f"{folder}/{JOURNAL}").decode(errors="replace").splitlines()
    except FileNotFoundError:
        return []


def _remove(history: History, dropped: list[Step], newest: Step) -> None:
    # A save in progress has a temporary name too, but is later than the newest step.
    folder, prefix = history.folder, newest.name.rstrip("0123456789")
    for name in storage.children(folder):
        digits = name.removeprefix(prefix).removesuffix(TEMPORARY)
        if name == prefix + digits + TEMPORARY and digits.isdecimal() and int(digits) < (newest.number or 0):
            storage.remove_tree(f"{folder}/{name}")
    try:
        if dropped:
            storage.write(f"{folder}/{JOURNAL}", "\n".join(step.name for step in dropped).encode())
    except StorageError as error:
        if not is_disk_full(error):  # without the journal, an interruption only leaves files behind
            raise
    for step in reversed(dropped):
        history.drop(step.name)
    storage.remove(f"{folder}/{JOURNAL}")
