"""The guard's verdicts on made-up histories, and the rollback log."""

import copy
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import ROOT
from yalm_jax.config.curriculum import Shape
from yalm_jax.config.schema import GuardConfig
from yalm_jax.errors import UserError
from yalm_jax.run.rollback_log import RollbackLog, Trial, parse_rollback_log
from yalm_jax.train.stability.guard import HORIZON, NO_LIMITS, WATCHED, Guard, Memory
from yalm_jax.train.stability.supervisor import diagnose
from yalm_jax.train.state import LossScale

pytestmark = pytest.mark.quick

LAYERS, VOCAB, SHAPE = 4, 50_000, Shape(8, 64)


def new_guard():
    return Guard(GuardConfig(), Memory.new(LAYERS), VOCAB, SHAPE.seq_len)


def healthy(step, seed=0):
    return 3 + 7.8 * math.exp(-step / 60) + np.random.default_rng([seed, step]).normal(0, 0.05)


def watch(loss=healthy, heat=lambda step, readings: None, shape=lambda step: SHAPE, steps=600, guard=None):
    """The first alarm, and the steps skipped until then. `loss` gives a step's, or its rows'."""
    guard, skipped = guard or new_guard(), []
    for step in range(guard.memory.step + 1, steps + 1):
        limits, rows = guard.limits(step, shape(step)), np.array(loss(step))
        value = rows.mean()
        readings = {name: np.full(LAYERS, 2 * floor) for name, floor in WATCHED.items()}
        heat(step, readings := readings | {"output_logit_max": np.array(12.0)})
        passes = np.isfinite(value) and limits.min_loss <= rows.max() and rows.min() <= limits.max_loss
        skipped += [step] * (not passes)
        row = {"step": step, "position": 512 * step, "loss": value, "grad_norm": 1.0, "skipped": not passes}
        if alarm := guard.observe(row | shape(step)._asdict() | {"thermometers": readings}):
            return alarm, skipped
    return None, skipped


@pytest.mark.parametrize("seed", range(5))
def test_a_healthy_run_is_left_alone(seed):
    assert watch(lambda step: healthy(step, seed), steps=2000) == (None, [])


def test_thermometers_whose_sample_a_loss_mask_hides_set_no_baseline():
    def heat(step, readings):
        readings["stream_rms"][:] = 0 if step in (1, 300) else 1000

    guard = new_guard()
    assert watch(heat=heat, steps=303, guard=guard) == (None, [])
    assert guard.healthy_until == 303 - GuardConfig.patience


def test_the_loss_of_short_answers_may_swing_but_not_diverge():
    def rows(step):
        """Each row has a few answers, of which one in ten is a surprise."""
        random = np.random.default_rng(step)
        return np.where(random.random((8, 3)) < 0.1, random.uniform(4, 12, (8, 3)), 0.1).mean(1)

    assert watch(rows, steps=2000) == (None, [])
    alarm, _ = watch(lambda step: rows(step) + 8 * (step > 300))
    assert (alarm.cause, alarm.step) == ("spikes", 300 + GuardConfig.patience)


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
    assert 400 < alarm.onset < 440 < alarm.step < 520


def test_a_harmless_lasting_rise_does_not_date_later_trouble():
    guard = new_guard()
    assert watch(lambda step: 2.0 if step < 500 else 2.08, guard=guard, steps=2000) == (None, [])
    assert guard.healthy_until == 1995
    alarm, _ = watch(lambda step: 6.0, guard=guard, steps=2010)
    assert (alarm.cause, alarm.onset) == ("spikes", 2001)


def test_a_slow_drift_gives_up_a_bounded_number_of_steps():
    alarm, _ = watch(lambda step: 3 + 1e-4 * step, steps=4000)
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


@pytest.mark.parametrize(
    "growth", [lambda step: 1.005**step, lambda step: 1 if step < 60 else 30], ids=["slow", "once"]
)
def test_activations_may_grow_while_the_loss_falls(growth):
    def heat(step, readings):
        readings["attention_logit_max"][0] *= growth(step)

    assert watch(heat=heat, steps=2000) == (None, [])


@pytest.mark.parametrize("rows", [1, 2, 8])
@pytest.mark.parametrize("odd", [13.0, 0.1])
@pytest.mark.parametrize("every", [7, 50])
def test_a_rare_row_of_hard_or_easy_text_is_trained_on(rows, odd, every):
    def loss(step):
        return [healthy(step)] * (rows - 1) + [healthy(step) if step % every else odd]

    assert watch(loss, shape=lambda _: Shape(rows, 64), steps=1000) == (None, [])


def test_the_batches_after_a_hard_one_are_no_collapse():
    def loss(step):
        return [0.5] * 7 + [0.5 if step % 50 else 25.0]

    assert watch(loss) == (None, [])


@pytest.mark.parametrize(("level", "rise", "steps"), [(0.5, 0.25, 300), (0.5, 0.45, 30), (3, 0.45, 30)])
def test_a_loss_that_wavers_and_recovers_is_left_alone(level, rise, steps):
    def loss(step):
        return healthy(step) - 3 + level + rise * (600 <= step < 600 + steps)

    assert watch(loss, shape=lambda _: Shape(2, 64), steps=1000) == (None, [])


def test_easy_batches_in_a_row_do_not_make_the_usual_loss_look_high():
    def loss(step):
        return 0.1 if 500 <= step < 504 else healthy(step)

    assert watch(loss, shape=lambda _: Shape(1, 64), steps=1000) == (None, [])


def test_a_small_batch_is_never_skipped_for_its_loss_but_a_lasting_rise_is_caught():
    alarm, skipped = watch(lambda step: healthy(step) + 3 * (step >= 400), shape=lambda _: Shape(2, 64))
    assert (alarm.cause, alarm.onset, skipped) == ("rise", 400, [])
    assert alarm.step < 410


def test_a_loss_that_rises_in_the_first_steps_does_not_become_the_level():
    alarm, _ = watch(lambda step: min(3 + 0.5 * step, 8))
    assert alarm.cause == "rise"
    assert alarm.onset < 10


def test_text_that_repeats_may_be_known_by_heart():
    watch(guard=(guard := new_guard()))
    assert guard.limits(601, SHAPE).min_loss > 1
    assert guard.limits(601, SHAPE, repeats=True).min_loss == -math.inf


@pytest.mark.parametrize("odd", [7.0, 0.2, math.nan])
@pytest.mark.parametrize(("last", "sound_again"), [(506, 508), (560, 568), (3000, 4600)])
def test_the_end_of_bad_data_is_found_by_looking_ahead(odd, last, sound_again):
    def loss(step):
        return odd if 500 <= step <= last else healthy(step)

    alarm, _ = watch(loss, guard=(guard := new_guard()))
    alarm = diagnose(guard, alarm, lambda position: loss(position // 512))
    assert (alarm.blame, alarm.onset, alarm.bad_until) == ("data", 500, 512 * sound_again)


@pytest.mark.parametrize("replayed", [6.5, math.nan])
def test_the_weights_are_to_blame_if_an_earlier_batch_fails_too(replayed):
    alarm, _ = watch(lambda step: healthy(step) + 4 * (step >= 500), guard=(guard := new_guard()))
    alarm = diagnose(guard, alarm, lambda _: replayed)
    assert (alarm.blame, alarm.onset) == ("weights", 500)


def test_if_all_that_follows_looks_odd_the_trouble_began_earlier():
    def loss(step):
        return 3.0 if step < 80 else 9.0

    alarm, _ = watch(loss, guard=(guard := new_guard()))
    alarm = diagnose(guard, alarm, lambda position: loss(position // 512))
    assert (alarm.blame, alarm.onset) == ("weights", 1)


@pytest.mark.parametrize(("replayed", "is_confirmed"), [(2.9, False), (3.3, True)])
def test_a_rise_counts_only_if_an_earlier_batch_has_risen_too(replayed, is_confirmed):
    def loss(step):
        return healthy(step) + np.clip(step - 500, 0, 100) * 0.004

    alarm, _ = watch(loss, guard=(guard := new_guard()), steps=1000)
    assert alarm.cause == "rise"
    assert bool(diagnose(guard, alarm, lambda _: replayed)) == is_confirmed


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_divergence_in_noisy_batches_is_not_dismissed_for_ever(seed):
    def loss(batch, step):
        return 3 + 0.001 * max(0, step - 500) + np.random.default_rng([seed, batch]).normal(0, 0.3)

    guard, alarm = new_guard(), None
    while not alarm:
        alarm, _ = watch(lambda step: loss(step, step), guard=guard, steps=2000)
        alarm = diagnose(guard, alarm, lambda position: loss(position // 512, guard.memory.step))
    assert alarm.evidence["level"] < 4.5


@pytest.mark.parametrize(("growth", "is_sudden"), [(1, True), (2, False)])
def test_a_nan_is_sudden_unless_something_warned_of_it(growth, is_sudden):
    def heat(step, readings):
        readings["stream_rms"] *= growth ** max(0, step - 290)

    alarm, _ = watch(lambda step: healthy(step) if step < 300 else math.nan, heat)
    assert (alarm.cause, alarm.is_sudden) == ("not_finite", is_sudden)


@pytest.mark.parametrize("lasting", [0, 0.6])
def test_a_new_stage_may_raise_the_loss(lasting):
    def loss(step):
        return healthy(step) + (step >= 400) * (lasting + 3 * 0.7 ** abs(step - 400))

    assert watch(loss, shape=lambda step: Shape(8, 64 << (step >= 400))) == (None, [])
    assert watch(loss)[0].cause == "spikes"


def test_a_collapse_at_a_new_stage_does_not_become_the_level():
    guard = new_guard()
    alarm, _ = watch(
        lambda step: healthy(step) if step < 400 else 7.0,
        shape=lambda step: Shape(8, 64 << (step >= 400)),
        guard=guard,
    )
    assert alarm.cause == "rise"
    assert guard.healthy_until < 400 <= alarm.onset < alarm.step < 430


@pytest.mark.parametrize(("setting", "cause"), [(2, None), (1, "spikes")])
def test_other_data_may_have_any_level(setting, cause):
    (guard := new_guard()).expect(1)
    watch(guard=guard, steps=400)
    guard.expect(setting)
    alarm, skipped = watch(lambda step: healthy(step) + 20, guard=guard)
    assert (alarm and alarm.cause, bool(skipped)) == (cause, bool(cause))


def test_the_first_steps_on_other_data_have_no_limits():
    (guard := new_guard()).expect(1)
    watch(guard=guard, steps=400)
    assert guard.limits(401, SHAPE, setting=1).max_loss < 4
    assert guard.limits(401, SHAPE, setting=2) == guard.limits(402, SHAPE, setting=2) == NO_LIMITS


def test_thermometers_that_are_switched_on_late_learn_their_baselines():
    guard = new_guard()
    for step in range(1, 50):
        row = {"step": step, "position": 0, "loss": healthy(step), "grad_norm": 1.0, "skipped": False}
        guard.observe(row | SHAPE._asdict())
    assert watch(heat=lambda step, readings: readings["stream_rms"].fill(50), guard=guard) == (None, [])


def test_limits_do_not_depend_on_whether_the_last_step_is_known_yet():
    """A checkpoint makes the loop wait for its step, and that must change nothing."""
    guard = new_guard()

    def shape(step):
        return Shape(8, 64 << (step >= 40))

    for step in range(1, 80):
        unaware = copy.deepcopy(guard)
        watch(guard=guard, shape=shape, steps=step)
        assert guard.limits(step + 1, shape(step + 1)) == unaware.limits(step + 1, shape(step + 1))


def test_the_loss_scale_falls_at_an_overflow_and_rises_after_calm():
    guard, scaling, scales = new_guard(), LossScale(), []
    for step in range(1, 250):
        scales.append(scale := scaling.value)
        overflows = scale > 2**9
        row = {"step": step, "position": 0, "loss": 3.0, "grad_norm": math.inf if overflows else 1.0}
        row |= SHAPE._asdict() | {"skipped": overflows, "loss_scale": scale}
        assert not guard.observe(row, is_excused=scaling.observe(row))
    assert (scales[0], scales[20], scales[-1]) == (2**16, 2**8, 2**9)


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 60)), max_size=6), st.integers(1, 4))
def test_batches_avoid_every_skipped_position(ranges, rows):
    rollback_log, skipped = RollbackLog(), set()
    for start, length in ranges:
        rollback_log.skip(start, start + length)
        skipped |= set(range(start, start + length))
    assert {n for start, stop in rollback_log.skips for n in range(start, stop)} == skipped
    position = 0
    for placed, shape in rollback_log.place(0, [Shape(rows, 4)] * 40, window=4):
        clear = (n for n in range(position, 2000, 4) if skipped.isdisjoint(range(n, n + shape.tokens)))
        assert placed == next(clear)
        position = placed + shape.tokens


FROZEN = (
    '{"version": 1, "skips": [[512, 4096]], "lr_factor": 0.3, "rollbacks": 2, "tries": 2, '
    '"trouble_step": 17, "target": 10, "pending": false}\n'
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_format_of_the_rollback_log_opens(tmp_path, encoding):
    (tmp_path / "rollbacks.json").write_text(FROZEN, encoding, newline="\r\n")
    assert parse_rollback_log((tmp_path / "rollbacks.json").read_bytes(), "rollbacks.json") == RollbackLog(
        2, [(512, 4096)], 0.3, 2, 2, 17, 10, False
    )


def test_the_second_format_of_the_rollback_log_opens():
    frozen = (
        b'{"version": 2, "skips": [[0, 64]], "lr_factor": 0.3, "rollbacks": 2, "tries": 2, '
        b'"trouble_step": 17, "target": 10, "pending": false, "decision": null, '
        b'"trial": {"skips": [[0, 64]], "lr_factor": 1.0, "step": 15, "excess": 2.5}}\n'
    )
    rollback_log = RollbackLog(2, [(0, 64)], 0.3, 2, 2, 17, 10, trial=Trial([(0, 64)], 1.0, 15, 2.5))
    assert parse_rollback_log(frozen, "rollbacks.json") == rollback_log


def test_the_third_format_of_the_rollback_log_is_what_is_written():
    frozen = (ROOT / "tests/data/frozen/rollbacks_v3.json").read_bytes()
    rollback_log = RollbackLog(3, [(0, 64)], 0.3, 2, skipped_steps=[(1, 2)], forked_from="/runs/a")
    assert parse_rollback_log(frozen, "rollbacks.json") == rollback_log
    assert rollback_log.dump() == frozen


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
        {"lr_factor": math.nan},
        {"decision": {"cause": "rise"}},
        {"trial": 3},
        {"trial": {"skips": [[9, 3]], "lr_factor": 1, "step": 1, "excess": None}},
        {"trial": {"skips": [], "lr_factor": 0, "step": 1, "excess": None}},
        {"trial": {"skips": [], "lr_factor": 1, "step": 1, "excess": []}},
    ],
    ids=str,
)
def test_a_damaged_rollback_log_is_refused(tmp_path, change):
    (tmp_path / "rollbacks.json").write_text(json.dumps(json.loads(FROZEN) | change))
    with pytest.raises(UserError, match="is damaged"):
        parse_rollback_log((tmp_path / "rollbacks.json").read_bytes(), "rollbacks.json")


@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(1, 60)), max_size=5),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 12)), min_size=1, max_size=3),
)
def test_jumping_ahead_ends_where_going_through_every_batch_does(skips, stages):
    rollback_log, stretches = RollbackLog(), [(Shape(rows, 4), count) for rows, count in stages]
    for start, size in skips:
        rollback_log.skip(start, start + size)
    *_, (position, shape) = rollback_log.place(
        0, [shape for shape, count in stretches for _ in range(count)], 4
    )
    assert rollback_log.after(0, stretches, 4) == position + shape.tokens
