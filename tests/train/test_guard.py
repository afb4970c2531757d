"""The guard's verdicts on made-up histories, and the ledger."""

import copy
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from yalm_jax.config.curriculum import Shape
from yalm_jax.config.schema import GuardConfig
from yalm_jax.errors import UserError
from yalm_jax.run.ledger import Ledger, parse_ledger
from yalm_jax.train.guard import HORIZON, WATCHED, Guard, Memory
from yalm_jax.train.loss_scale import LossScale

pytestmark = pytest.mark.quick

LAYERS, VOCAB, SHAPE = 4, 50_000, Shape(8, 64)


def healthy(step, seed=0):
    return 3 + 7.8 * math.exp(-step / 60) + np.random.default_rng([seed, step]).normal(0, 0.05)


def watch(loss=healthy, heat=lambda step, readings: None, shape=lambda step: SHAPE, steps=600, guard=None):
    """The first alarm, and the steps skipped until then. It skips as the compiled step does."""
    guard, skipped = guard or Guard(GuardConfig(), Memory.new(LAYERS), VOCAB), []
    for step in range(guard.memory.step + 1, steps + 1):
        limits, value = guard.limits(step, shape(step)), loss(step)
        readings = {name: np.full(LAYERS, 2 * floor) for name, floor in WATCHED.items()}
        heat(step, readings := readings | {"output_logit_max": np.array(12.0)})
        passes = limits.min_loss <= value <= limits.max_loss
        skipped += [step] * (not passes)
        row = {"step": step, "position": 512 * step, "loss": value, "grad_norm": 1.0, "skipped": not passes}
        if alarm := guard.observe(row | shape(step)._asdict() | {"thermometers": readings}):
            return alarm, skipped
    return None, skipped


@pytest.mark.parametrize("seed", range(5))
def test_a_healthy_run_is_left_alone(seed):
    assert watch(lambda step: healthy(step, seed), steps=2000) == (None, [])


def test_a_loss_that_falls_to_nothing_is_left_alone():
    assert watch(lambda step: 10.8 * 0.9**step) == (None, [])


@pytest.mark.parametrize("value", [5.0, 0.2, math.nan, math.inf])
def test_lone_spikes_are_skipped(value):
    assert watch(lambda step: value if step in (300, 301, 400) else healthy(step)) == (None, [300, 301, 400])


@pytest.mark.parametrize(("value", "cause"), [(5.0, "spikes"), (0.2, "spikes"), (math.nan, "not_finite")])
def test_lasting_trouble_raises_an_alarm(value, cause):
    alarm, skipped = watch(lambda step: value if step >= 300 else healthy(step))
    assert (alarm.cause, alarm.onset, alarm.step, skipped) == (cause, 300, 304, [300, 301, 302, 303, 304])


def test_a_creeping_rise_is_dated_near_its_start():
    alarm, skipped = watch(lambda step: healthy(step) + max(0, step - 400) * 0.005)
    assert (alarm.cause, skipped) == ("rise", [])
    assert 400 < alarm.onset < 440 < alarm.step < 490


def test_a_harmless_lasting_rise_does_not_date_later_trouble():
    guard = Guard(GuardConfig(), Memory.new(LAYERS), VOCAB)
    assert watch(lambda step: 2.0 if step < 500 else 2.08, guard=guard, steps=2000) == (None, [])
    assert guard.healthy_until == 1995
    alarm, _ = watch(lambda step: 6.0, guard=guard, steps=2010)
    assert (alarm.cause, alarm.onset) == ("spikes", 2001)


def test_a_slow_drift_gives_up_a_bounded_number_of_steps():
    alarm, _ = watch(lambda step: 2 + 1e-4 * step, steps=3000)
    assert (alarm.cause, alarm.step - alarm.onset) == ("rise", HORIZON)
    assert alarm.step > 2000


def test_a_runaway_names_what_moved_first():
    def heat(step, readings):
        readings["attention_logit_max"][2] *= 1.2 ** max(0, step - 300)
        readings["stream_rms"][1:] *= 1.5 ** max(0, step - 306)

    alarm, _ = watch(heat=heat)
    assert (alarm.cause, alarm.thermometer, alarm.layer, alarm.onset) == (
        "runaway",
        "attention_logit_max",
        2,
        304,
    )
    assert "attention_logit_max of layer 2 moved first" in str(alarm)


def test_attention_logits_that_grow_slowly_are_caught_in_the_end():
    def heat(step, readings):
        readings["attention_logit_max"][3] *= 1.005**step

    alarm, _ = watch(heat=heat, steps=1500)
    assert (alarm.cause, alarm.thermometer, alarm.layer) == ("runaway", "attention_logit_max", 3)


@pytest.mark.parametrize("lasting", [0, 0.6])
def test_a_new_stage_may_raise_the_loss(lasting):
    def loss(step):
        return healthy(step) + (step >= 400) * (lasting + 3 * 0.7 ** abs(step - 400))

    assert watch(loss, shape=lambda step: Shape(8, 64 << (step >= 400))) == (None, [])
    assert watch(loss)[0].cause == "spikes"


def test_a_collapse_at_a_new_stage_does_not_become_the_level():
    guard = Guard(GuardConfig(), Memory.new(LAYERS), VOCAB)
    alarm, _ = watch(
        lambda step: healthy(step) if step < 400 else 7.0,
        shape=lambda step: Shape(8, 64 << (step >= 400)),
        guard=guard,
    )
    assert alarm.cause == "rise"
    assert guard.healthy_until < 400 <= alarm.onset < alarm.step < 425


@pytest.mark.parametrize(("setting", "cause"), [(2, None), (1, "spikes")])
def test_other_data_may_have_any_level(setting, cause):
    (guard := Guard(GuardConfig(), Memory.new(LAYERS), VOCAB)).expect(1)
    watch(guard=guard, steps=400)
    guard.expect(setting)
    alarm, _ = watch(lambda step: healthy(step) + 4, guard=guard)
    assert (alarm and alarm.cause) == cause


def test_thermometers_that_are_switched_on_late_learn_their_baselines():
    guard = Guard(GuardConfig(), Memory.new(LAYERS), VOCAB)
    for step in range(1, 50):
        row = {"step": step, "position": 0, "loss": healthy(step), "grad_norm": 1.0, "skipped": False}
        guard.observe(row | SHAPE._asdict())
    assert watch(heat=lambda step, readings: readings["stream_rms"].fill(50), guard=guard) == (None, [])


def test_limits_do_not_depend_on_whether_the_last_step_is_known_yet():
    """A checkpoint makes the loop wait for its step, and that must change nothing."""
    guard = Guard(GuardConfig(), Memory.new(LAYERS), VOCAB)

    def shape(step):
        return Shape(8, 64 << (step >= 40))

    for step in range(1, 80):
        unaware = copy.deepcopy(guard)
        watch(guard=guard, shape=shape, steps=step)
        assert guard.limits(step + 1, shape(step + 1)) == unaware.limits(step + 1, shape(step + 1))


def test_the_loss_scale_falls_at_an_overflow_and_rises_after_calm():
    guard, scaling, scales = Guard(GuardConfig(), Memory.new(LAYERS), VOCAB), LossScale(), []
    for step in range(1, 250):
        scales.append(scale := scaling.value)
        overflows = scale > 2**9
        row = {"step": step, "position": 0, "loss": 3.0, "grad_norm": math.inf if overflows else 1.0}
        row |= SHAPE._asdict() | {"skipped": overflows, "loss_scale": scale}
        assert not guard.observe(row, is_excused=scaling.observe(row))
    assert (scales[0], scales[20], scales[-1]) == (2**16, 2**8, 2**9)


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 60)), max_size=6), st.integers(1, 4))
def test_batches_avoid_every_skipped_position(ranges, rows):
    ledger, skipped = Ledger(), set()
    for start, length in ranges:
        ledger.skip(start, start + length)
        skipped |= set(range(start, start + length))
    assert {n for start, stop in ledger.skips for n in range(start, stop)} == skipped
    position = 0
    for placed, shape in ledger.place(0, [Shape(rows, 4)] * 40, window=4):
        clear = (n for n in range(position, 2000, 4) if skipped.isdisjoint(range(n, n + shape.tokens)))
        assert placed == next(clear)
        position = placed + shape.tokens


FROZEN = (
    '{"version": 1, "skips": [[512, 4096]], "lr_factor": 0.3, "rollbacks": 2, "tries": 2, '
    '"trouble_step": 17, "target": 10, "pending": false}\n'
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_format_of_the_ledger_opens(tmp_path, encoding):
    (tmp_path / "ledger").write_text(FROZEN, encoding, newline="\r\n")
    assert parse_ledger((tmp_path / "ledger").read_bytes(), "ledger") == Ledger(
        1, [(512, 4096)], 0.3, 2, 2, 17, 10, False
    )


@pytest.mark.parametrize(
    "change",
    [
        {"skips": [[9, 3]]},
        {"skips": 4},
        {"lr_factor": 0},
        {"lr_factor": "1"},
        {"target": 1.5},
        {"pending": "no"},
        {"more": 1},
    ],
    ids=str,
)
def test_a_damaged_ledger_is_refused(tmp_path, change):
    (tmp_path / "ledger").write_text(json.dumps(json.loads(FROZEN) | change))
    with pytest.raises(UserError, match="is damaged"):
        parse_ledger((tmp_path / "ledger").read_bytes(), "ledger")


@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(1, 60)), max_size=5),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 12)), min_size=1, max_size=3),
)
def test_jumping_ahead_ends_where_going_through_every_batch_does(skips, stages):
    ledger, stretches = Ledger(), [(Shape(rows, 4), count) for rows, count in stages]
    for start, size in skips:
        ledger.skip(start, start + size)
    *_, (position, shape) = ledger.place(0, [shape for shape, count in stretches for _ in range(count)], 4)
    assert ledger.after(0, stretches, 4) == position + shape.tokens
