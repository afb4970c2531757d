"""Finds the history and the steps that a command names, and minds the run that they may belong to."""

import contextlib
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from yalm_jax import storage
from yalm_jax.config.parse import LAST_LAUNCH
from yalm_jax.errors import UserError, require
from yalm_jax.excp.format.steps import Step, step_number
from yalm_jax.excp.history import History, Retention, marks
from yalm_jax.excp.tools.backlog import abandoned_histories
from yalm_jax.excp.tools.copy import Copied, copy_folder
from yalm_jax.excp.tools.thin import thin_series
from yalm_jax.run.folder import ABANDONED, CONFIG, RunFolder
from yalm_jax.run.record import read_phases
from yalm_jax.storage.portable import INDEX, open_folder, require_changeable

_PART = re.compile(r"(?P<first>[0-9]{0,18})(\s*:\s*(?P<last>[0-9]{0,18}))?")


def open_history(folder: str) -> History:
    """The history of a run's folder, or that which is a manager's directory or a portable copy."""
    address = storage.absolute(open_folder(folder))
    names = storage.children(address)
    require(names, f"{folder} is not a folder, or is empty. Give a run folder or its checkpoints.")
    if "checkpoints" in names and INDEX not in names:
        return History(f"{address}/checkpoints", prefix=None)
    if any(Step(address, name).items() for name in reversed(names) if step_number(name) is not None):
        return History(address, prefix=None)
    step = Step(*posixpath.split(address))
    require(not step.items(), f"{folder} is a single step. Give the folder that holds it, {step.folder}.")
    raise UserError(
        f"{folder} holds no ExCP checkpoints. `yalm ckpt compress` makes them from other checkpoints."
    )


def select_steps(
    wanted: str | Sequence[int] | None, present: Iterable[int], owner: str, has_start: bool = False
) -> list[int]:
    """The steps among `present` that `wanted` names, in rising order.

    Args:
        wanted: Step numbers, or text with parts between commas. A part is a step (500), a range with both
            its ends (100:900), an open range (100: or :900), or `all`. Each part must match some step.
            None means the newest.
        present: The steps that there are. If it maps them to their `Step`, a range takes those that the clock
            saved only when it has no others, since a live run may delete them before their turn comes.
        owner: What holds them, for error messages.
        has_start: Whether there is a step 0 that was never saved. No wider range takes it.
    """
    steps = sorted(present)
    require(steps, f"{owner} has no checkpoint yet.")
    parts = wanted.split(",") if isinstance(wanted, str) else list(map(str, () if wanted is None else wanted))
    passing = {n for n in steps if isinstance(present, Mapping) and marks.seems_clock_step(present[n])}
    chosen = set() if parts else {steps[-1]}
    for part in (part.strip().lower() for part in parts):
        match = _PART.fullmatch(":" if part == "all" else part)
        if not part or not match:
            raise UserError(f"--steps takes 500, 100,200, 100:900 or all, not {wanted!r}.")
        first = int(match["first"] or 0)
        last = first if match["last"] is None else int(match["last"] or steps[-1])
        matching = [0] if has_start and last == 0 == first else [n for n in steps if first <= n <= last]
        require(matching, f"{owner} has no step {part}. {_describe(steps)}")
        chosen.update(set(matching) - passing or matching)
    return sorted(chosen)


def _describe(steps: list[int]) -> str:
    if len(steps) == 1:
        return f"Its only step is {steps[0]}."
    return f"Its steps lie between {steps[0]} and {steps[-1]}, and `yalm ckpt ls` lists them."


def choose_steps(folder: str, wanted: str | None, item: str | None) -> dict[int, Step]:
    """The committed steps that `--steps` and `--item` name."""
    every = open_history(folder).numbered()
    steps = {number: step for number, step in every.items() if step.is_committed() and not step.is_stock()}
    # A run's step may hold one copy alone. If no step has the item, the export says which there are.
    steps = {number: step for number, step in steps.items() if item in step.items()} or steps
    return {number: steps[number] for number in select_steps(wanted, steps, folder)}


def copy_history(source: str, target: str) -> Iterator[Copied]:
    """Copies a manager's directory or a whole run, with the histories that its rollbacks abandoned."""
    address = storage.absolute(source)
    is_run = open_history(source).folder != address

    def histories() -> list[str]:
        if not is_run:
            return ["", *abandoned_histories(address)]
        rollbacks = storage.children(f"{address}/{ABANDONED}")
        return ["checkpoints", *(f"{ABANDONED}/{name}/checkpoints" for name in rollbacks)]

    return copy_folder(address, target, histories)


def thin_history(
    folder: str, keep_last: int, keep_every: int | None, dry_run: bool, drop_exact: bool
) -> Retention:
    history = open_history(folder)
    require_changeable(history.folder)
    run = RunFolder(posixpath.dirname(history.folder))
    is_run = run.has(CONFIG)
    with contextlib.nullcontext() if dry_run else history.held():
        require(
            not (is_run and run.read_rollback_log().pending),
            f"A rollback of {folder} was interrupted. Launch the run or repeat the rollback, "
            "and then thin it.",
        )
        # Another trainer may have a config.yaml too.
        is_milestone = read_phases(run).is_milestone if run.has(LAST_LAUNCH) and not drop_exact else None
        return thin_series(history, keep_last, keep_every, dry_run, drop_exact, is_run, is_milestone)
