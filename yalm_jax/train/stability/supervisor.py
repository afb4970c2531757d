"""The guard's side of the loop: it sets each step's limits, judges its results, and tests an alarm."""

import dataclasses
import functools
import json
import logging
import math
import zlib
from collections.abc import Callable

import jax

from yalm_jax.config.curriculum import Shape
from yalm_jax.data.phases import DataPhase
from yalm_jax.model.config import ModelConfig
from yalm_jax.run.logs import Row
from yalm_jax.train.data_plan import DataPlan
from yalm_jax.train.saving import refill
from yalm_jax.train.setup import Setup
from yalm_jax.train.stability.guard import HORIZON, Alarm, Guard
from yalm_jax.train.state import RunState
from yalm_jax.train.step import Controls, are_too_few

LOOK_AHEAD = [2**power for power in range(2, 13)]
"""In batches after the alarm's."""

log = logging.getLogger(__name__)


class Supervisor:
    """Serves from a restored state to the launch's end or a rollback."""

    def __init__(self, setup: Setup, plan: DataPlan, state: RunState) -> None:
        """Tells the guard of the reasons for which the loss may move now."""
        self._setup, self._plan, self._state = setup, plan, state
        self._is_finite = False
        self._loss_hashes = {phase.step: loss_config_hash(setup, phase) for phase in plan.phases.data}
        step, rollback_log = state.progress.step, setup.rollback_log
        if state.guard.memory.setting == setup.first_release_loss_hash:
            state.guard.memory.setting = self._loss_hash(step + 1)
        state.guard.expect(self._loss_hash(step + 1))
        if state.kind in ("key", "delta"):
            # Trouble that a rollback has not cured must not become the new level.
            state.guard.settle(bounded=rollback_log.tries > 0 and rollback_log.target == step)

    def controls(self, step: int, shape: Shape) -> Controls:
        """A step's inputs. They follow from the steps up to two before: the last may still be running."""
        state, plan = self._state, self._plan
        repeats = state.progress.position >= plan.repeats_from
        limits = state.guard.limits(step, shape, self._loss_hash(step), repeats)
        is_last_known = state.guard.memory.step == step - 1
        scale = state.loss_scale.previous if is_last_known else state.loss_scale.value
        return Controls(limits.min_loss, limits.max_loss, loss_scale=scale, lr_factor=plan.lr_factor(step))

    def judge(self, row: Row) -> Alarm | None:
        """Takes each step's results in turn."""
        guard, shape = self._state.guard, Shape(row["batch_size"], row["seq_len"])
        if row["targets"]:
            self._is_finite = math.isfinite(row["loss"] + row["grad_norm"])
        if row["skipped"]:
            keys = sorted(row.keys() & {"step", "position", "loss", "grad_norm", "loss_scale"})
            self._setup.folder.record_event(
                "skip", level=guard.memory.level, **{key: row[key] for key in keys}
            )
            log.info("Skipped step %(step)d: loss %(loss).4g, gradient norm %(grad_norm).4g.", row)
        guard.expect(self._loss_hash(row["step"]))
        has_overflowed = self._state.loss_scale.observe(row)
        says_nothing = are_too_few(row["targets"], shape.tokens) and not row["skipped"]
        if alarm := guard.observe(row, is_excused=has_overflowed or bool(says_nothing)):
            return diagnose(guard, alarm, functools.partial(self._loss_at, shape))
        return None

    def healthy_until(self) -> int:
        """The newest step that is known to be sound. The run's last goes by those before it."""
        config, guard, step = self._setup.config, self._state.guard, self._state.progress.step
        if not config.guard.enabled:  # even so, a NaN must not displace the last sound checkpoint
            return step if self._is_finite else 0
        set_out_from = self._setup.rollback_log.target
        is_tried = not set_out_from or step > set_out_from + config.guard.patience
        ends_well = step == config.steps and is_tried and not guard.is_near_alarm
        return step if ends_well else guard.healthy_until

    def refill_momentum(self) -> None:
        """After a lossy restore, which gives the momentum as zeros."""
        if self._state.dropped:
            refill.refill(self._state, self._repeat_last_batches)

    def _loss_hash(self, step: int) -> int:
        return self._loss_hashes[self._plan.phases.data_phase_at(step).step]

    def _repeat_last_batches(self) -> None:
        setup, state, programs = self._setup, self._state, self._setup.programs
        step, position = state.progress.step + 1, state.progress.position
        shape, window = setup.config.stages().shape_at(step), setup.config.seq_len
        places = refill.last_batches(setup.rollback_log, position, shape, window, self._plan.readable_from)
        slower = self.controls(step, shape)._replace(lr_factor=refill.RATE * self._plan.lr_factor(step))
        controls = programs.place_controls(slower)
        log.info("Filling the momentum again, from %d earlier batches.", len(places))
        for _, _, batch in programs.batcher.prefetch(self._plan.stream, places):
            with setup.watchdog.watching("Repeating a batch"):
                state.arrays, _ = programs.compile_step(shape)(state.arrays, batch, controls)
                jax.block_until_ready(state.arrays)

    def _loss_at(self, shape: Shape, position: int) -> float:
        """The present loss of a batch. The state stays as it is."""
        state, programs = self._state, self._setup.programs
        with self._setup.watchdog.watching("Trying a batch"):
            place = max(position, self._plan.readable_from), shape
            ((_, _, batch),) = programs.batcher.prefetch(self._plan.stream, [place])
            dry_run = programs.place_controls(Controls(dry_run=True))
            state.arrays, measured = programs.compile_step(shape)(state.arrays, batch, dry_run)
            return float(measured["loss"]) if math.isfinite(measured["grad_norm"]) else math.nan


def loss_config_hash(setup: Setup, phase: DataPhase) -> int:
    """A checksum of the settings that move the loss. If it changes, the guard learns anew.

    Checkpoints store it, so its form is fixed. It has no name and no path, since data may move.
    """
    config, model = setup.config, setup.config.model
    total = sum(weight for _, weight in phase.weights)
    shares = [(key, round(weight / total, 9)) for key, weight in phase.weights]
    masking = "starts" if setup.boundary and setup.boundary.begins_next else config.data.mask_documents
    # A guard that was off has not followed the loss.
    values: list[object] = [sorted(shares), masking, model.dropout, config.guard.enabled]
    if model.z_loss:
        values.append(model.z_loss)
    if model.experts and model.balance_weight:
        values += ["balance", model.balance_weight]
    if model.loss != ModelConfig.loss:
        values += [model.loss, model.loss_options]
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def diagnose(guard: Guard, alarm: Alarm, loss_at: Callable[[int], float]) -> Alarm | None:
    """The alarm with what is to blame for it, or None if the model is no worse than it was.

    `loss_at` gives the present loss of the batch at a position of the stream, or NaN if its gradient is not
    finite.
    """
    if alarm.cause == "runaway":  # it says nothing of the loss
        return alarm
    memory = guard.memory
    replayed = loss_at(memory.sound_position)
    if alarm.cause == "rise" and replayed <= memory.best + guard.margin / 2:
        guard.dismiss()
        return None
    alarm = dataclasses.replace(alarm, evidence=alarm.evidence | {"replayed": replayed})
    distance = 3 * guard.margin if alarm.cause == "not_finite" else abs(alarm.evidence["loss"] - memory.best)
    if not replayed < memory.best + distance / 3:
        return alarm
    for batches in LOOK_AHEAD:
        position = alarm.position + batches * memory.batch_size * memory.seq_len
        if abs(loss_at(position) - replayed) < distance / 2:
            return dataclasses.replace(alarm, blame="data", bad_until=position)
    # All that is to come looks odd, so the odd text was that before, which the guard took for normal.
    onset = max(1, min(alarm.onset, alarm.step - HORIZON))
    return dataclasses.replace(alarm, onset=onset, is_backdated=True)
