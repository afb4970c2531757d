"""Carries out a rollback after an alarm, or ends a run that rollbacks have not helped."""

import dataclasses
import logging
from typing import NoReturn

from yalm_jax.errors import UserError
from yalm_jax.parallel.peers import peers
from yalm_jax.run.rewind import rewind
from yalm_jax.train.saving.resume import Restorer, skip_to_end_of_trouble
from yalm_jax.train.saving.saved import survey
from yalm_jax.train.setup import Setup
from yalm_jax.train.stability.guard import Alarm
from yalm_jax.train.stability.remedies import Remedies
from yalm_jax.train.state import RunState

log = logging.getLogger(__name__)


class DivergedError(UserError):
    exit_status = 3


def roll_back(setup: Setup, restorer: Restorer, alarm: Alarm) -> RunState:
    """Restores an earlier state, and only then records the decision and moves the later steps aside."""
    rollback_log, has_first_step = setup.rollback_log, peers.on_first(setup.folder.history.has_first_step)
    remedies = Remedies(setup.config, rollback_log, alarm, has_first_step)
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


def _give_up(setup: Setup, remedies: Remedies) -> NoReturn:
    folder, alarm, tries = setup.folder, remedies.alarm, setup.config.guard.tries
    with peers.together():
        setup.record_event("diverged", tries=tries, **dataclasses.asdict(alarm))
        folder.record_rollback_log(remedies.give_up())
        raise DivergedError(
            f"The run stops at step {alarm.step} after {tries} rollback(s): {alarm}. "
            f"Look at `yalm report`, then go back with `yalm rollback {folder.address} --to STEP`."
        )
