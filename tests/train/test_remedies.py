"""What the guard does about made-up alarms."""

import math

import pytest

from yalm_jax.config.parse import load_config
from yalm_jax.run.rollback_log import RollbackLog
from yalm_jax.train.stability.guard import Alarm
from yalm_jax.train.stability.rollback import Remedies

pytestmark = pytest.mark.quick

BATCH = 16 * 64


class Run:
    """Has a checkpoint every 20 steps, and answers alarms as a rollback does."""

    def __init__(self, *settings, rollback_log=None, has_first_step=True):
        self.has_first_step = has_first_step
        self.config = load_config("tiny", ["curriculum=[]", "steps=9000", "checkpoint.every=20", *settings])
        self.rollback_log = rollback_log or RollbackLog()

    def remedies(self, onset, loss=9.0, **details):
        step, cause = onset + 4, "spikes" if math.isfinite(loss) else "not_finite"
        position = self.rollback_log.after(0, self.config.stages().stretches(1, step), 64) - BATCH
        alarm = Alarm(cause, step, position, onset, "loss", None, {"loss": loss, "best": 3.0}, **details)
        remedies = Remedies(self.config, self.rollback_log, alarm, self.has_first_step)
        remedies.count_try()
        return remedies

    def fail(self, onset, steps=None, **details):
        """The step that it goes back to, the rate's factor, and how many batches are skipped in all."""
        remedies, rollback_log = self.remedies(onset, **details), self.rollback_log
        step = next(iter(remedies.places(steps or list(range(20, onset + 5, 20)))), 0)
        position = rollback_log.after(0, self.config.stages().stretches(1, step), 64) if step else 0
        if (until := remedies.apply(step, position)) > position:
            rollback_log.skip(position, until)
        rollback_log.target = step
        return (
            step,
            round(rollback_log.lr_factor, 4),
            sum(stop - start for start, stop in rollback_log.skips) // BATCH,
        )


def test_the_rate_falls_only_once_other_data_has_failed_too_and_that_data_comes_back():
    run = Run()
    assert [run.fail(onset) for onset in (110, 111, 119)] == [(100, 1, 14), (100, 0.3, 0), (100, 0.09, 0)]


def test_skips_that_are_history_or_the_users_own_stay():
    run = Run(rollback_log=RollbackLog(skips=[(500 * BATCH, 503 * BATCH)]))
    assert [run.fail(onset) for onset in (110, 150)] == [(100, 1, 17), (140, 0.3, 17)]


def test_trouble_long_after_the_last_is_no_evidence_against_the_rate():
    run = Run()
    assert [run.fail(onset)[1] for onset in (110, 310, 510)] == [1, 1, 1]


def test_bad_data_and_sudden_nans_are_no_evidence_against_the_rate():
    run = Run()
    assert [run.fail(110, blame="data", bad_until=n * BATCH)[1:] for n in (130, 170)] == [(1, 30), (1, 70)]
    assert [run.fail(112, loss=math.nan, is_sudden=True)[1] for _ in range(3)] == [1, 1, 1]


def test_an_overflow_in_the_first_steps_is():
    run = Run()
    assert [run.fail(2, loss=math.nan, is_sudden=True)[1] for _ in range(2)] == [1, 0.3]


def test_cuts_that_changed_nothing_are_undone_and_the_run_goes_further_back():
    run = Run()
    assert [run.fail(110)[:2] for _ in range(4)] == [(100, 1), (100, 0.3), (100, 0.09), (80, 1)]


@pytest.mark.parametrize("fourth", [{"onset": 118}, {"onset": 110, "loss": 5.0}], ids=["later", "milder"])
def test_cuts_that_eased_the_trouble_go_on(fourth):
    run = Run()
    for _ in range(3):
        run.fail(110)
    assert run.fail(**fourth)[:2] == (100, 0.027)


@pytest.mark.parametrize(("onset", "factor"), [(110, 1), (119, 0.3)])
def test_a_run_that_stops_keeps_a_cut_only_if_it_eased_the_trouble(onset, factor):
    run = Run()
    run.fail(110)
    run.fail(110)
    assert run.remedies(onset).give_up().lr_factor == factor


@pytest.mark.parametrize(
    ("has_first_step", "target", "steps", "onset", "expected"),
    [
        pytest.param(True, 0, [20, 40], 12, 0, id="never healthy"),
        pytest.param(True, 0, [20], 22, 0, id="too near the trouble"),
        pytest.param(True, 0, [7, 20], 3, 0, id="stopped early"),
        pytest.param(True, 0, [20, 40], 30, 20, id="healthy"),
        pytest.param(True, 20, [20], 12, 20, id="a fork"),
        pytest.param(False, 0, [40], 42, 40, id="thinned"),
        pytest.param(True, 0, [5001], 4900, 5001, id="kept by the clock"),
    ],
)
def test_only_a_run_that_never_had_a_healthy_step_goes_back_to_its_seed(
    has_first_step, target, steps, onset, expected
):
    assert (
        Run(rollback_log=RollbackLog(target=target), has_first_step=has_first_step).fail(onset, steps)[0]
        == expected
    )


@pytest.mark.parametrize(
    ("onset", "details", "expected"),
    [
        (1002, {"blame": "data", "bad_until": 1040 * BATCH}, 1000),
        (886, {"is_backdated": True}, 1000),
        (886, {}, 0),
        (1, {"is_backdated": True}, 0),
    ],
)
def test_a_first_step_is_not_given_up_on_a_guess(onset, details, expected):
    assert Run("checkpoint.every=1000").fail(onset, [1000], **details)[0] == expected
