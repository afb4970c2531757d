"""Takes a run back to an earlier step, for the guard or for a person."""

import dataclasses
import math

from yalm_jax import excp
from yalm_jax.config.schema import Config
from yalm_jax.data.tokenizer import load_tokenizer
from yalm_jax.errors import UserError, require
from yalm_jax.excp.chain.retention import needs_of
from yalm_jax.paths import copy_tree, folder_at, is_vacant
from yalm_jax.run.batches import locate_batch
from yalm_jax.run.checkpoints import EXACT
from yalm_jax.run.folder import ABANDONED, RunFolder, last_row_until
from yalm_jax.run.ledger import MAX_POSITION, Ledger
from yalm_jax.train.guard import Alarm
from yalm_jax.train.saver import drop_exact, set_aside

MIN_TROUBLE_STEPS = 100
"""An alarm this soon after the last one, or within one checkpoint's interval, is the same trouble."""
TRIES_AT_ONE_STEP = 3


class DivergedError(UserError):
    exit_status = 3


def choose_target(folder: RunFolder, ledger: Ledger, alarm: Alarm, config: Config, blame_data: bool) -> int:
    """Counts the try, and gives the step to go back to. 0 is the seed."""
    if alarm.step > ledger.trouble_step + max(MIN_TROUBLE_STEPS, config.checkpoint.every):
        ledger.tries = 0
    ledger.tries, ledger.trouble_step = ledger.tries + 1, max(alarm.step, ledger.trouble_step)
    if ledger.tries > config.guard.tries:
        folder.record_event("diverged", tries=config.guard.tries, **dataclasses.asdict(alarm))
        folder.record_ledger(dataclasses.replace(ledger, tries=0))
        raise DivergedError(
            f"The run stops at step {alarm.step} after {config.guard.tries} rollback(s): {alarm}. "
            f"Look at `yalm report`, then go back with `yalm rollback {folder.address} --to STEP`."
        )
    healthy_until = alarm.onset - 1 - config.guard.patience
    if ledger.tries > 1 and (blame_data or ledger.tries % TRIES_AT_ONE_STEP != 1):
        healthy_until = max(healthy_until, ledger.target)  # trouble right after it does not yet condemn it
    return max((step for step in folder.steps() if step <= healthy_until), default=0)


def rewind(folder: RunFolder, ledger: Ledger, target: int, keep_exact: bool) -> None:
    ledger.rollbacks, ledger.target, ledger.pending = ledger.rollbacks + 1, target, True
    folder.record_ledger(ledger)
    finish_rewind(folder, ledger, keep_exact)


def finish_rewind(folder: RunFolder, ledger: Ledger, keep_exact: bool = True) -> None:
    """Moves the later steps to abandoned/. If it is interrupted, the next launch does it again."""
    if ledger.pending and folder.is_writer:
        name = f"{ABANDONED}/{ledger.rollbacks}"
        folder.keep_logs_until(ledger.target, shelter=folder.path / name)
        for number, step in reversed(folder.steps().items()):
            if number > ledger.target:
                if step.has(EXACT) and not keep_exact:
                    drop_exact(step, folder)
                set_aside(step, folder, folder.root / name / "checkpoints" / step.name)
        folder.record_ledger(dataclasses.replace(ledger, pending=False))
    ledger.pending = False


def roll_back_by_hand(
    address: str, target: int | None, skips: list[tuple[int, int]], lr_factor: float | None, fork: str | None
) -> RunFolder:
    """`skips` are first and last steps. With `fork`, the run itself stays as it is."""
    folder = RunFolder(address)
    folder.read_config()
    require(lr_factor is None or 0 < lr_factor < math.inf, f"--lr-factor must be positive, not {lr_factor}.")
    if fork is None:
        with excp.lock(folder.checkpoints):
            folder.fetch_logs()
            finish_rewind(folder, ledger := folder.read_ledger())
            target = _amend(folder, ledger, target, skips, lr_factor)
            rewind(folder, ledger, target, keep_exact=True)
    else:
        folder.fetch_logs()
        target = _amend(folder, ledger := folder.read_ledger(), target, skips, lr_factor)
        folder = _fork(folder, fork, target)
        ledger.rollbacks, ledger.target, ledger.pending = 0, target, False
    details = {"skips": ledger.skips, "lr_factor": ledger.lr_factor, "cause": "by_hand"}
    if fork is None:
        folder.record_event("rollback", step=target, to_step=target, rollback=ledger.rollbacks, **details)
    else:
        folder.record_event("fork", step=target, source=RunFolder(address).address, **details)
    folder.record_ledger(ledger)
    return folder


def _amend(
    folder: RunFolder,
    ledger: Ledger,
    target: int | None,
    skips: list[tuple[int, int]],
    lr_factor: float | None,
) -> int:
    steps = [step for step in folder.steps() if not ledger.pending or step <= ledger.target]
    target = max(steps, default=0) if target is None else target
    require(
        target == 0 or target in steps,
        f"{folder.address} has no step {target}. `yalm ckpt ls` lists those that it has; 0 is the seed.",
    )
    for first, last in skips:
        require(
            target < first <= last,
            f"--skip {first}:{last} must be a rising range after step {target}, from which the run goes on.",
        )
        (start, _), (position, shape) = locate_batch(folder, first), locate_batch(folder, last)
        ledger.skip(start, min(position + shape.tokens, MAX_POSITION))
    ledger.lr_factor, ledger.tries, ledger.decision = lr_factor or ledger.lr_factor, 0, None
    return target


def _fork(source: RunFolder, address: str, target: int) -> RunFolder:
    fork, steps = RunFolder(address), source.steps()
    require(
        is_vacant(fork.root),
        f"{fork.address} already exists and is not an empty folder. Choose another --fork.",
    )
    if target:
        require(
            source.is_remote or not fork.is_remote,
            "A local run cannot be forked into a bucket. Fork it locally, and copy that folder.",
        )
        for number in sorted({target, *needs_of(steps[target])} & steps.keys()):
            copy_tree(folder_at(steps[number].directory), fork.checkpoints / steps[number].name)
    fork.path.mkdir(parents=True, exist_ok=True)
    for log_file in source.step_logs:
        if end := last_row_until(log_file, target)[1]:
            with log_file.open("rb") as original:
                (fork.path / log_file.name).write_bytes(original.read(end))
    # Last, so that a fork that was cut short is refused as no run folder.
    fork.record_setup(
        dataclasses.replace(source.read_config(), run_dir=fork.address), load_tokenizer(source.path)
    )
    return fork
