"""After an alarm: how far to go back, whether to skip data or to lower the rate, and when to give up."""

import dataclasses
import logging
import math
from typing import NoReturn

from yalm_jax.config.schema import CheckpointConfig, Config
from yalm_jax.errors import UserError
from yalm_jax.parallel import peers
from yalm_jax.run.rewind import rewind
from yalm_jax.run.rollback_log import RollbackLog, Trial
from yalm_jax.train.saving.resume import Restorer, skip_to_end_of_trouble
from yalm_jax.train.saving.saved import survey
from yalm_jax.train.setup import Setup
from yalm_jax.train.stability.guard import Alarm
from yalm_jax.train.state import RunState

MIN_TROUBLE_STEPS = 100
"""Trouble that begins this soon after the last alarm, or within one checkpoint's interval, is the same."""
TRIES_AT_ONE_STEP = 3
MIN_LR_FACTOR = 1e-30
"""The step takes the factor in fp32, and the rollback log refuses a zero."""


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
        "Went back to step %d, and on %s at %.3g times the rate.",
        rollback_log.target,
        "past that data" if skip_until else "with the original data",
        rollback_log.lr_factor,
    )
    return state


def _give_up(setup: Setup, remedies: "Remedies") -> NoReturn:
    folder, alarm, tries = setup.folder, remedies.alarm, setup.config.guard.tries
    with peers.together():
        setup.record_event("diverged", tries=tries, **dataclasses.asdict(alarm))
        folder.record_rollback_log(remedies.give_up())
        raise DivergedError(
            f"The run stops at step {alarm.step} after {tries} rollback(s): {alarm}. "
            f"Look at `yalm report`, then go back with `yalm rollback {folder.address} --to STEP`."
        )


@dataclasses.dataclass(frozen=True)
class Remedies:
    """Answers one alarm, by changing the rollback log. It touches no storage, so all processes agree."""

    config: Config
    rollback_log: RollbackLog
    alarm: Alarm
    has_first_step: bool
    """Whether the oldest saved step surely is the first that the run ever had, but for the clock's."""

    def count_try(self) -> None:
        rollback_log, alarm = self.rollback_log, self.alarm
        if is_new_trouble(self.config.checkpoint, rollback_log.trouble_step, alarm.onset):
            rollback_log.tries, rollback_log.trial = 0, None
        rollback_log.tries += 1
        rollback_log.trouble_step = max(alarm.step, rollback_log.trouble_step)

    def places(self, steps: list[int]) -> list[int]:
        """The steps to go back to, best first. None at all means step 0.

        The healthy steps come from the newest back, and then the others from the oldest on.
        """
        target, healthy_until = self.rollback_log.target, self.alarm.onset - 1 - self.config.guard.patience
        if self._is_stuck():
            healthy_until = min(healthy_until, target - 1)
        elif self.alarm.onset > target or self.rollback_log.tries > 1:
            # Trouble right after the step that the run last set out from does not yet condemn that step.
            healthy_until = max(healthy_until, target)
        if steps and healthy_until < min(steps) and self._was_never_healthy(min(steps)):
            return []
        return sorted(steps, key=lambda step: (step > healthy_until, abs(step - healthy_until)))

    def apply(self, step: int, position: int) -> int:
        """Chooses a remedy for going on from this step, and returns the position up to which to skip."""
        rollback_log, alarm, guard = self.rollback_log, self.alarm, self.config.guard
        trial = rollback_log.trial
        if alarm.blame == "data":
            rollback_log.trial = None
            return alarm.bad_until
        if trial is None:
            rollback_log.trial = Trial(rollback_log.skips, rollback_log.lr_factor, alarm.step, self._excess())
        elif self._is_stuck() and step < rollback_log.target:
            rollback_log.lr_factor = trial.lr_factor
        elif self._points_to_the_rate():
            rollback_log.restore_skips(trial.skips, position)
            rollback_log.lr_factor = max(rollback_log.lr_factor * guard.lr_factor, MIN_LR_FACTOR)
            return 0
        return alarm.position + self.config.stages().shape_at(alarm.step).tokens

    def give_up(self) -> RollbackLog:
        """The rollback log for a later launch. It keeps a lower rate only if that has eased the trouble."""
        rollback_log, trial = self.rollback_log, self.rollback_log.trial
        factor = trial.lr_factor if trial and not self._has_eased() else rollback_log.lr_factor
        return dataclasses.replace(rollback_log, tries=0, trial=None, lr_factor=factor)

    def _was_never_healthy(self, oldest: int) -> bool:
        """Whether a run whose oldest step is suspect has had no better one."""
        alarm, saves = self.alarm, self.config.checkpoint
        if alarm.blame == "data" or (alarm.is_backdated and alarm.onset > 1):
            return False
        if not saves.is_due(oldest) and oldest >= _longest_gap(saves):
            return False  # the clock has saved it, in place of earlier steps that were healthy
        return self.has_first_step and not self.rollback_log.target  # a fork has a target

    def _points_to_the_rate(self) -> bool:
        """Whether trouble that has come back on other text was made by the updates themselves."""
        # A rate that is far too high overflows in its first steps, before anything can warn of it.
        calm_steps = self.alarm.step - self.rollback_log.target - self.config.guard.patience
        return not (self.alarm.is_sudden and calm_steps > self.config.guard.patience)

    def _is_stuck(self) -> bool:
        """Whether several tries from one step have changed nothing, so that the step itself is suspect."""
        tries = self.rollback_log.tries
        is_due = tries > 1 and tries % TRIES_AT_ONE_STEP == 1
        return is_due and self.alarm.blame == "weights" and not self._has_eased()

    def _has_eased(self) -> bool:
        """Whether the trouble comes clearly later, or is half as bad, as before the remedies."""
        trial, excess = self.rollback_log.trial, self._excess()
        if trial is None or self.alarm.step > trial.step + self.config.guard.patience:
            return True
        return excess is not None and (trial.excess is None or excess < trial.excess / 2)

    def _excess(self) -> float | None:
        excess = self.alarm.evidence["loss"] - self.alarm.evidence["best"]
        return excess if math.isfinite(excess) else None


def is_new_trouble(config: CheckpointConfig, last: int, step: int) -> bool:
    """Whether trouble that begins at `step` is too long after the `last` alarm to count as a further try."""
    return step > last + max(MIN_TROUBLE_STEPS, _longest_gap(config))


def _longest_gap(config: CheckpointConfig) -> int:
    """Between saves of any kind. The clock's interval is no number of steps, so the default one stands in."""
    by_clock = CheckpointConfig.every if config.minutes else None
    return min(filter(None, (config.every, config.exact_every, config.keep_every, by_clock)))
