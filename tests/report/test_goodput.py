import datetime

import pytest

from yalm_jax.report.goodput import PARTS, account, goodput


def event(name, second, step, to_step=None, **seconds):
    time = datetime.datetime.fromtimestamp(1_800_000_000 + second, datetime.UTC).isoformat()
    return {"event": name, "time": time, "step": step, "to_step": to_step, "seconds": seconds}


HISTORY = [
    event("start", 5, 0, startup=5),
    event("save", 115, 10, startup=10, steps=100),
    event("save", 220, 20, saves=2, steps=100, evaluation=3),
    # Killed before step 20 committed, and launched again 30 s after its event.
    event("resume", 254, 10, startup=4),
    event("save", 355, 20, startup=1, steps=100),
    event("save", 457, 30, saves=2, steps=100),
    {"event": "skip", "step": 33, "loss": None},
    event("rollback", 515, 35, to_step=20, saves=2, steps=50, rollbacks=6),
    event("save", 615, 30, steps=100),
    event("stop", 618, 30, saves=3),
    event("resume", 1622, 30, startup=4),
    event("finish", 1722, 40, steps=100),
]


def test_every_second_is_counted_once():
    seconds = account(HISTORY)
    assert seconds == pytest.approx(
        {
            "steps": 400,
            "startup": 24,
            "saves": 9,
            "evaluation": 3,
            "kills": 100 + 30,
            "rollbacks": 100 + 50 + 6,
            "stopped": 1000,
        }
    )
    assert sum(seconds.values()) == pytest.approx(1722)
    assert goodput(seconds) == pytest.approx(400 / 722)


def test_events_of_the_first_release_have_no_timing():
    seconds = account(
        [{"event": "start", "step": 0, "time": "2026-12-25T10:00:00"}, {"step": 1, "seconds": 3}]
    )
    assert seconds == dict.fromkeys(PARTS, 0)
    assert goodput(seconds) is None
