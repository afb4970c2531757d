"""The watchdog's limits, on a clock that the test sets. test_job.py has real processes that hang."""

import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from yalm_jax import storage
from yalm_jax.config.schema import Config
from yalm_jax.train.saving.probes import ProbeQueue
from yalm_jax.train.stability import watchdog


@pytest.fixture
def patience(monkeypatch):
    """The seconds after which a piece of work is given up, once it has taken the given times."""
    now = types.SimpleNamespace(value=0.0)
    monkeypatch.setattr(watchdog, "time", types.SimpleNamespace(monotonic=lambda: now.value))
    monkeypatch.setattr(watchdog, "_give_up", mock.Mock(side_effect=TimeoutError))

    def measure(times, **kind):
        dog, tick = watchdog.Watchdog(60), mock.Mock(return_value=False)
        dog._ended.wait = tick
        for seconds in times:
            with dog.watching("Work", **kind):
                now.value += seconds
        with pytest.raises(TimeoutError), dog.watching("Work", **kind):
            dog._patrol()
        return (tick.call_count - 1) * watchdog.TICK_SECONDS

    return measure


@pytest.mark.parametrize(
    ("times", "is_brief", "seconds"),
    [
        ([1, 1, 1], True, 60),
        ([1, 30, 1], True, 300),
        ([30] + [1] * 100, True, 60),
        ([], True, 600),
        ([1, 1, 1], False, 600),
        ([1, 90, 1], False, 900),
        ([], False, 2400),
    ],
)
def test_the_limit_follows_the_recent_times(patience, times, is_brief, seconds):
    assert patience(times, is_brief=is_brief) == seconds


def test_by_default_a_save_may_wait_out_all_the_throttling_that_the_storage_does():
    assert watchdog.LONG * Config().watchdog.seconds >= 1.5 * storage.THROTTLED_SECONDS


def test_what_nothing_watches_is_bounded_too_and_compiling_is_not(monkeypatch):
    monkeypatch.setattr(watchdog, "_give_up", give_up := mock.Mock(side_effect=TimeoutError))
    dog = watchdog.Watchdog(1)
    dog._ended.wait = mock.Mock(side_effect=[False] * 1000 + [True] + [False] * 81)
    with dog.exempt():
        dog._patrol()
    with pytest.raises(TimeoutError):
        dog._patrol()
    assert dog._ended.wait.call_count == 1082
    give_up.assert_called_once_with("Work between steps", 40)


def patrol(dog, seconds):
    """Lets so many seconds pass on the watchdog's clock."""
    ticks = iter(range(int(seconds / watchdog.TICK_SECONDS)))
    dog._ended.wait = lambda _: next(ticks, None) is None
    dog._patrol()


@pytest.fixture
def dog(monkeypatch):
    """It allows a step 10 s, and other work 40 s."""
    monkeypatch.setattr(watchdog, "_give_up", lambda work, _: pytest.fail(work))
    return watchdog.Watchdog(1)


def test_the_codec_is_not_timed_while_it_waits_for_its_probe_and_the_probe_is(dog):
    def probe(_):
        patrol(dog, 30)
        with pytest.raises(pytest.fail.Exception, match="A checkpoint's probe"):
            patrol(dog, 11)

    def compress():
        with dog.watching("Compressing"):
            probes.evaluator(mock.Mock(arrays=dict, skeleton=None), dog)({})
            patrol(dog, 39)
            with pytest.raises(pytest.fail.Exception, match="Compressing"):
                patrol(dog, 2)

    probes = ProbeQueue(probe)
    with mock.patch("yalm_jax.train.saving.probes.trees"), ThreadPoolExecutor(1) as codec:
        job = codec.submit(compress)
        while not any(watch.is_waiting for watch in dog._watches.copy()) and not job.done():
            time.sleep(0.001)
        try:
            with dog.exempt():
                patrol(dog, 1000)
            probes.serve_until(job, dog)
        finally:
            probes.close()
        job.result()


def test_a_wait_does_not_hide_a_hang_in_what_nothing_watches(dog):
    with dog.watching("Work"), dog.waiting(), pytest.raises(pytest.fail.Exception, match="between steps"):
        patrol(dog, 41)


def test_a_step_is_not_timed_while_a_peer_is_at_work_of_its_own(dog):
    peer, beats = watchdog.Watchdog(1), []
    pulse = types.SimpleNamespace(beat=lambda: beats.append(True), has_beaten=lambda: beats and beats.pop())

    def run_both(seconds):
        for _ in range(seconds):
            for one in (peer, dog):
                patrol(one, 1)
                one._ended.wait = mock.Mock(side_effect=[False, True])
                one._confer(pulse)

    with dog.watching("A step", is_brief=True):
        with peer.watching("Reading data"):
            run_both(39)
        run_both(9)
        with pytest.raises(pytest.fail.Exception, match="A step"):
            run_both(3)
    assert not dog._recent["A step", None]
