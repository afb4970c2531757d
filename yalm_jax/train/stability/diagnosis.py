"""Tests an alarm by trying other batches on the present weights."""

import dataclasses
from collections.abc import Callable

from yalm_jax.train.stability.guard import HORIZON, Alarm, Guard

LOOK_AHEAD = [2**power for power in range(2, 13)]
"""In batches after the alarm's."""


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
