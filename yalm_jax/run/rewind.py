"""Takes a run's folder back to an earlier step, or forks it there. Nothing is deleted on the way."""

import dataclasses

from yalm_jax import storage
from yalm_jax.config.schema import Config
from yalm_jax.data.tokenizer import load_tokenizer
from yalm_jax.errors import CheckpointError, UserError, require
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.excp.format.steps import Step
from yalm_jax.excp.history import Copies, is_archived
from yalm_jax.run.folder import ABANDONED, CONFIG, ROLLBACKS, RunFolder, new_event
from yalm_jax.run.logs import json_line, last_row_until
from yalm_jax.run.phases import Phases
from yalm_jax.run.record import RunRecord, read_phases, read_record
from yalm_jax.run.rollback_log import RollbackLog
from yalm_jax.run.schemas import MAX_POSITION
from yalm_jax.run.weights import require_trainable
from yalm_jax.storage.paths import parse_address

MAX_LR_FACTOR = 1000


def rewind(folder: RunFolder, rollback_log: RollbackLog, **timing: object) -> None:
    """Carries out the rollback log's pending rollback, whose target is known to restore.

    The rollback log is recorded first, so after an interruption the next launch calls this again.
    """
    if folder.is_writer:
        folder.record_rollback_log(rollback_log)
        folder.record_phases(read_phases(folder), rollback_log.rollbacks)
        name = f"{ABANDONED}/{rollback_log.rollbacks}"
        for log in (folder.metrics, folder.thermometers):
            log.cut_after(rollback_log.target, shelter=folder.path / name / log.path.name)
        folder.history.set_aside(rollback_log.target, f"{folder.address}/{name}/checkpoints")
        if rollback_log.decision and not _is_logged(folder, rollback_log.rollbacks):
            outcome = {key: getattr(rollback_log, key) for key in ("tries", "skips", "lr_factor")}
            outcome |= {"to_step": rollback_log.target, "rollback": rollback_log.rollbacks}
            folder.record_event("rollback", **rollback_log.decision | outcome, **timing)
        folder.publish()
    rollback_log.pending, rollback_log.decision = False, None
    folder.record_rollback_log(rollback_log)


def roll_back_by_hand(
    address: str, target: int | None, skips: list[tuple[int, int]], lr_factor: float | None, fork: str | None
) -> RunFolder:
    """Does what `yalm rollback` is asked, and returns the folder that goes on. It may be repeated.

    `skips` are first and last steps. With `fork`, the run itself stays as it is.
    """
    folder = RunFolder(address)
    config = folder.read_config()  # which refuses a folder that is no run
    require(
        lr_factor is None or 0 < lr_factor <= MAX_LR_FACTOR,
        f"--lr-factor must be positive and at most {MAX_LR_FACTOR}, not {lr_factor}.",
    )
    if fork is not None:
        folder.fetch()
        record = read_record(folder)
        wanted = requested_rollback(folder, record, target, skips, lr_factor)
        return write_fork(folder, RunFolder(parse_address(fork)), config, record.phases, wanted)
    with folder.history.held():
        folder.fetch()
        record = read_record(folder)
        rollback_log = record.rollback_log
        if rollback_log.pending:
            rewind(folder, rollback_log)
            record = read_record(folder)
        # Steps are numbered anew past a skip, so the same words again would skip other data.
        done = rollback_log.skipped_steps if target in (None, rollback_log.target) else []
        new_skips = [skip for skip in skips if skip not in done]
        wanted = requested_rollback(folder, record, target, new_skips, lr_factor)
        wanted.rollbacks, wanted.pending = rollback_log.rollbacks + 1, True
        wanted.skipped_steps = sorted({*done, *skips})
        wanted.decision = {
            "step": wanted.target,
            "cause": "by_hand",
            "skipped_steps": wanted.skipped_steps,
            "skip_until": 0,
        }
        rewind(folder, wanted)
    return folder


def requested_rollback(
    folder: RunFolder,
    record: RunRecord,
    target: int | None,
    skips: list[tuple[int, int]],
    lr_factor: float | None,
) -> RollbackLog:
    """The rollback log after the request, once that is found sound."""
    before, steps = record.rollback_log, folder.surviving_steps(record.rollback_log)
    target = max(steps, default=0) if target is None else target
    require(
        target == 0 or target in steps,
        f"{folder.address} has no step {target}. `yalm ckpt ls` lists those that it has.",
    )
    wanted = RollbackLog(
        skips=before.skips,
        lr_factor=lr_factor or before.lr_factor,
        rollbacks=before.rollbacks,
        target=target,
        forked_from=before.forked_from,
    )
    for first, last in skips:
        require(
            target < first <= last,
            f"--skip {first}:{last} must be a rising range after step {target}, from which the run goes on.",
        )
        (start, _), (position, shape) = record.locate_batch(first), record.locate_batch(last)
        wanted.skip(start, min(position + shape.tokens, MAX_POSITION))
    if target:
        require_trainable(folder.address, steps, target, "Choose another step.")
    if target and (problem := _problem_of(steps[target])):
        raise UserError(
            f"Step {target} does not restore, so nothing was changed. {problem} "
            "`yalm ckpt verify` lists the steps that do."
        )
    return wanted


def write_fork(
    source: RunFolder, fork: RunFolder, config: Config, phases: Phases, rollback_log: RollbackLog
) -> RunFolder:
    """Makes a run that goes on from the rollback log's target under this config."""
    target = rollback_log.target
    # rollbacks.json is written first and config.yaml last, which tells an interrupted fork from all else.
    begun = RollbackLog() if fork.has(CONFIG) else fork.read_rollback_log()
    require(
        (begun.forked_from, begun.target) == (source.address, target) or _is_vacant(fork.address),
        f"{fork.address} already exists and is not an empty folder. Choose another.",
    )
    fork.record_rollback_log(dataclasses.replace(rollback_log, rollbacks=0, forked_from=source.address))
    if target and not _copy_whole(source, rollback_log, fork):
        # The folder is left empty, so that it can take another step.
        storage.remove_tree(fork.checkpoints)
        storage.remove(f"{fork.address}/{ROLLBACKS}")
        raise UserError(
            f"Step {target} of {source.address} was dropped or changed while it was being copied, so "
            "there is no fork. Repeat the command, with a step that `yalm ckpt ls` still lists."
        )
    for original, copy in ((source.metrics, fork.metrics), (source.thermometers, fork.thermometers)):
        if end := last_row_until(original.path, target)[1]:
            storage.write(f"{fork.address}/{copy.path.name}", storage.read(str(original.path), slice(end)))
    outcome = {"skips": rollback_log.skips, "lr_factor": rollback_log.lr_factor}
    event = new_event("fork", step=target, source=source.address, cause="by_hand", **outcome)
    storage.write(f"{fork.address}/{fork.events.path.name}", json_line(event))
    facts = dataclasses.replace(phases.facts, start_location=None)  # it is relative to the source's folder
    fork.record_phases(dataclasses.replace(phases, facts=facts))
    fork.record_setup(dataclasses.replace(config, run_dir=fork.address), load_tokenizer(source.address))
    return fork


def _copy_whole(source: RunFolder, wanted: RollbackLog, fork: RunFolder) -> bool:
    """Copies the target, and tells whether that worked. A live run may drop or replace it at any moment."""
    try:
        source.history.fork(wanted.target, fork.checkpoints)
    except FileNotFoundError:
        return False
    copy = fork.history.steps().get(wanted.target)
    is_same_history = source.read_rollback_log().rollbacks == wanted.rollbacks
    return is_same_history and copy is not None and not _problem_of(copy)


def _problem_of(step: Step) -> str | None:
    """Why no copy of a step restores for training, or None if one does."""
    copies = Copies.of(step, in_run=True)

    def check(checkpoint: Checkpoint) -> None:
        if is_archived(checkpoint.directory):
            too_noisy = "Its compressed copy is of the codec `archive`, and too noisy to train on."
            raise CheckpointError(" ".join([*copies.problems, too_noisy]))
        Verifier().check(checkpoint.directory)

    try:
        copies.read(check)
    except CheckpointError as error:
        return str(error)
    return None


def _is_logged(folder: RunFolder, rollback: int) -> bool:
    """Whether an interrupted attempt at this rollback has already written its event."""
    events = list(folder.events.rows())
    return bool(events) and events[-1].get("rollback") == rollback


def _is_vacant(address: str) -> bool:
    return not storage.is_file(address) and all(map(storage.is_partial, storage.files(address)))
