"""Carries out a rollback after an alarm, or ends a run that rollbacks have not helped."""

import dataclasses
import logging
from typing import NoReturn

from yalm_jax.errors import UserError
from yalm_jax.parallel.peers import peers
from yalm_jax.run.phases import Phases
from yalm_jax.run.resolve import HARMLESS_KEYS
from yalm_jax.run.rewind import rewind
from yalm_jax.train.saving.resume import Restorer, skip_to_end_of_trouble
from yalm_jax.train.saving.saved import survey
from yalm_jax.train.setup import Setup
from yalm_jax.train.stability.guard import Alarm
from yalm_jax.train.stability.loss_config_hash import loss_config_hash
from yalm_jax.train.stability.remedies import Remedies
from yalm_jax.train.state import RunState

log = logging.getLogger(__name__)


class DivergedError(UserError):
    exit_status = 3


def roll_back(setup: Setup, restorer: Restorer, alarm: Alarm) -> RunState:
    """Restores an earlier state, and only then records the decision and moves the later steps aside."""
    rollback_log, remedies = setup.rollback_log, Remedies(setup.config, setup.rollback_log, alarm)
    saved = survey(setup.folder.history)
    remedies.count_try()
    if rollback_log.tries > setup.config.guard.tries:
        _give_up(setup, remedies)
    log.warning("At step %d, %s.", alarm.step, alarm)
    state = restorer.restore_first(saved, remedies.places(list(saved)))

    skip_until = remedies.apply(state.progress.step, state.progress.position)
    rollback_log.rollbacks, rollback_log.pending = rollback_log.rollbacks + 1, True
    rollback_log.decision = dataclasses.asdict(alarm) | {"skip_until": skip_until}
    skip_to_end_of_trouble(rollback_log, state)
    with setup.watchdog.watching("Moving checkpoints"), peers.together():
        rewind(setup.folder, rollback_log, seconds=setup.timesheet.take())
    log.warning(
        "Went back to %s, and on %s at %.3g times the rate.",
        f"step {rollback_log.target}" if rollback_log.target else "the seed",
        "past that data" if skip_until else "with the original data",
        rollback_log.lr_factor,
    )
    return state


def note_changes(setup: Setup, step: int) -> None:
    """Makes the step at which the settings changed the first to go back to, as a fork's first step is."""
    before, rollback_log = dataclasses.replace(setup.rollback_log), setup.rollback_log
    if setup.launch.changed.keys() - HARMLESS_KEYS:
        rollback_log.target, rollback_log.trial = step, None
    rollback_log.skipped_steps = []  # from now on, those numbers mean other data
    if rollback_log != before:
        setup.folder.record_rollback_log(rollback_log)


def settle_guard(setup: Setup, phases: Phases, state: RunState) -> None:
    """Tells the guard of the reasons for which the loss may move now."""
    setting = loss_config_hash(setup.launch, phases, state.progress.step + 1)
    state.guard.expect(setting, setup.launch.first_release_loss_hash)
    if state.kind in ("key", "delta"):
        # Trouble that a rollback has not cured must not become the new level.
        state.guard.settle(
            bounded=setup.rollback_log.tries > 0 and setup.rollback_log.target == state.progress.step
        )


def _give_up(setup: Setup, remedies: Remedies) -> NoReturn:
    folder, alarm, tries = setup.folder, remedies.alarm, setup.config.guard.tries
    with peers.together():
        seconds = setup.timesheet.take()
        folder.record_event("diverged", tries=tries, **dataclasses.asdict(alarm), seconds=seconds)
        folder.record_rollback_log(remedies.give_up())
        raise DivergedError(
            f"The run stops at step {alarm.step} after {tries} rollback(s): {alarm}. "
            f"Look at `yalm report`, then go back with `yalm rollback {folder.address} --to STEP`."
        )
