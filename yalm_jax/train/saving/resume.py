"""Restores a run's state at a launch or in a rollback. The folder changes only once that has succeeded."""

import functools
import logging
import secrets
from collections.abc import Iterable

from yalm_jax.config.schema import Config
from yalm_jax.errors import DamagedError, PeerError, UserError, require
from yalm_jax.excp.chain import Checkpoint, restore_item
from yalm_jax.parallel.peers import peers
from yalm_jax.run.archive import explain_archived, is_archived, is_only_archived
from yalm_jax.run.checkpoints import CHAIN, clear_unfinished, set_aside, tiers
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.phases import Phases
from yalm_jax.run.rewind import rewind
from yalm_jax.train.fine_tuning import first_state
from yalm_jax.train.setup import Setup
from yalm_jax.train.stability.loss_config_hash import loss_config_hash
from yalm_jax.train.state import RunState

log = logging.getLogger(__name__)


def saved_items(folder: RunFolder) -> dict[int, list[str]]:
    """Each step's items, oldest step first. Process 0 lists them for all."""
    return dict(peers.on_first(lambda: [(number, tiers(step)) for number, step in folder.steps().items()]))


def resume(setup: Setup) -> RunState:
    """The newest state that restores. It finishes an interrupted rollback, and sets damaged steps aside."""
    folder, rollback_log = setup.folder, setup.rollback_log
    saved = saved_items(folder)
    candidates = [step for step in reversed(saved) if not rollback_log.pending or step <= rollback_log.target]
    require(
        candidates or not (rollback_log.pending and rollback_log.target),
        f"{folder.address} was going back to step {rollback_log.target}, which is gone. Put it back into "
        f'{folder.checkpoints}. Or, to go on from the newest step, set "pending" to false and "decision" to '
        "null in rollbacks.json.",
    )
    if candidates and candidates[0] < setup.config.last_step:
        peers.on_first(lambda: _require_trainable(folder, candidates[0]))
    state = restore_first(setup, saved, candidates)
    if rollback_log.decision:
        skip_to_end_of_trouble(setup, state)
    with setup.watchdog.watching("Moving checkpoints"), peers.together():
        if rollback_log.pending or rollback_log.decision:
            rewind(folder, rollback_log)
            setup.listing.forget()
        if folder.is_writer:
            for name in clear_unfinished(folder.checkpoints, setup.listing.directories()):
                setup.listing.note_change(name)
            if candidates and candidates[0] != state.progress.step:
                shelter = f"{folder.address}/damaged/{candidates[0]}-{secrets.token_hex(4)}"
                set_aside(folder.steps(), state.progress.step, shelter)
                setup.listing.forget()
                log.warning("Moved the steps after %d to %s.", state.progress.step, shelter)
    return state


def _require_trainable(folder: RunFolder, step: int) -> None:
    """Refuses an archived step. To pass it over would set aside a sound history unasked."""
    if is_only_archived((steps := folder.steps())[step]):
        raise UserError(
            f"{explain_archived(step, folder.address, steps)} Go back with `yalm rollback {folder.address} "
            "--to STEP`, or choose another run_dir."
        )


def restore_first(setup: Setup, saved: dict[int, list[str]], candidates: Iterable[int]) -> RunState:
    """The first of these steps that restores, or the seed if there is no candidate at all.

    Only damage and the codec `archive` make it go on to the next. Storage that fails says nothing about a
    step, and is an error.
    """
    config, folder = setup.config, setup.folder
    problems: list[tuple[int, str]] = []
    archived = ""
    for step in candidates:
        for item in saved[step] if prefers_exact(config, setup.phases, step) else reversed(saved[step]):
            directory, target = f"{folder.checkpoints}/{step}/{item}", setup.programs.abstract_state
            is_trained_on = item == CHAIN and step < config.last_step
            if is_trained_on and peers.on_first(functools.partial(is_archived, directory)):
                archived = "What the codec `archive` stored is too noisy to train on. "
                continue
            with setup.watchdog.watching("Restoring a checkpoint"), peers.together():
                try:
                    tree = restore_item(directory, RunState.new(config, target).to_tree())
                except (DamagedError, PeerError) as error:
                    log.warning("Step %d cannot be restored from its item `%s`: %s", step, item, error)
                    problems.append((step, str(error)))
                    continue
                manifest = Checkpoint(directory).manifest
                state = RunState.from_tree(config, tree, manifest.kind)
                state.dropped = manifest.dropped()
            for damaged, problem in problems:
                folder.record_event("damaged_checkpoint", step=damaged, problem=problem)
            fidelity = (
                "exact" if state.kind == "exact" else f"lossy, from a {state.kind} of the compressed chain"
            )
            log.info("Resuming from step %d (%s).", step, fidelity)
            return state
        if not saved[step]:
            problems.append((step, f"Step {step} has lost its files."))
    with peers.together():
        if problems or archived:
            damage = f"{problems[0][1]} " if problems else ""
            raise UserError(
                f"No checkpoint of {folder.address} restores. {damage}{archived}"
                f"Put the damaged files back, or move {folder.checkpoints} away to start again."
            )
    return RunState.new(config, first_state(setup.programs))


def prefers_exact(config: Config, phases: Phases, step: int) -> bool:
    """Whether a step's exact tier is tried before its link in the chain."""
    return bool(config.checkpoint.exact_steps or config.checkpoint.exact_every) or phases.is_milestone(step)


def skip_to_end_of_trouble(setup: Setup, state: RunState) -> None:
    """Adds to the ledger's decision the part that needs the restored state: where its skip begins."""
    rollback_log, position = setup.rollback_log, state.progress.position
    assert rollback_log.decision
    rollback_log.target, rollback_log.decision["kind"] = state.progress.step, state.kind
    if position < rollback_log.decision["skip_until"]:
        rollback_log.skip(position, rollback_log.decision["skip_until"])


def settle_guard(setup: Setup, phases: Phases, state: RunState) -> None:
    """Tells the guard of the reasons for which the loss may move now."""
    setting = loss_config_hash(setup.config, phases, state.progress.step + 1)
    state.guard.expect(setting, setup.equivalent_setting)
    if state.kind in ("key", "delta"):
        # Trouble that a rollback has not cured must not become the new level.
        state.guard.settle(
            bounded=setup.rollback_log.tries > 0 and setup.rollback_log.target == state.progress.step
        )
