"""The watchdog's limits, on a clock that the test sets. test_job.py has real processes that hang."""

import contextlib
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from yalm_jax import storage
from yalm_jax.config.schema import Config
from yalm_jax.train.saving.probes import ProbeQueue
from yalm_jax.train.stability import watchdog


class HangError(Exception):
    pass


def new_dog(seconds):
    def give_up(work, limit):
        raise HangError(work)

    return watchdog.Watchdog(seconds, give_up)


def patrol(dog, seconds):
    """Lets so many seconds pass on the watchdog's clock."""
    for _ in range(int(seconds / watchdog.TICK_SECONDS)):
        dog.tick()


@pytest.fixture
def dog():
    """It allows a step 10 s, and other work 40 s."""
    return new_dog(1)


@pytest.fixture
def now(monkeypatch):
    """The time by which it measures work that has ended."""
    now = types.SimpleNamespace(value=0.0)
    monkeypatch.setattr(watchdog, "time", types.SimpleNamespace(monotonic=lambda: now.value))
    return now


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
def test_the_limit_follows_the_recent_times(now, times, is_brief, seconds):
    dog = new_dog(60)
    for taken in times:
        with dog.watching("Work", is_brief=is_brief):
            now.value += taken
    with dog.watching("Work", is_brief=is_brief):
        patrol(dog, seconds)
        with pytest.raises(HangError):
            dog.tick()


def test_by_default_a_save_may_wait_out_all_the_throttling_that_the_storage_does():
    assert watchdog.LONG * Config().watchdog.seconds >= 1.5 * storage.THROTTLED_SECONDS


def test_what_nothing_watches_is_bounded_too_and_compiling_is_not(dog):
    with dog.exempt():
        patrol(dog, 500)
    patrol(dog, 40)
    with pytest.raises(HangError, match="Work between steps"):
        dog.tick()


def test_the_codec_is_not_timed_while_it_waits_for_its_probe_and_the_probe_is(dog):
    def probe(_):
        patrol(dog, 30)
        with pytest.raises(HangError, match="A checkpoint's probe"):
            patrol(dog, 11)

    def compress():
        with dog.watching("Compressing"):
            probes.evaluator(mock.Mock(arrays=dict, skeleton=None), dog)({})
            patrol(dog, 39)
            with pytest.raises(HangError, match="Compressing"):
                patrol(dog, 2)

    @contextlib.contextmanager
    def waiting(real=dog.waiting):
        with real():
            is_waiting.set()
            yield

    probes, is_waiting, dog.waiting = ProbeQueue(probe), threading.Event(), waiting
    with mock.patch("yalm_jax.train.saving.probes.trees"), ThreadPoolExecutor(1) as codec:
        job = codec.submit(compress)
        assert is_waiting.wait(60)
        try:
            with dog.exempt():
                patrol(dog, 1000)
            probes.serve_until(job, dog)
        finally:
            probes.close()
        job.result()


def test_a_wait_does_not_hide_a_hang_in_what_nothing_watches(dog):
    with dog.watching("Work"), dog.waiting(), pytest.raises(HangError, match="between steps"):
        patrol(dog, 41)


def test_a_step_is_not_timed_while_a_peer_is_at_work_of_its_own(dog, now):
    peer, beats = new_dog(1), []
    pulse = types.SimpleNamespace(beat=lambda: beats.append(True), has_beaten=lambda: beats and beats.pop())

    def run_both(seconds):
        for _ in range(seconds):
            for one in (peer, dog):
                patrol(one, 1)
                one.confer(pulse)
            now.value += 1

    with dog.watching("A step", is_brief=True):
        with peer.watching("Reading data"):
            run_both(39)
        run_both(9)
        with pytest.raises(HangError, match="A step"):
            run_both(3)
    with dog.watching("A step", is_brief=True), pytest.raises(HangError):  # its limit has not grown by that
        patrol(dog, 11)
