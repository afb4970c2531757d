"""Where a run's wall clock went, over all its launches, from the `seconds` in its events."""

import contextlib
import datetime
from collections.abc import Iterable

from yalm_jax.run.logs import Row

PARTS = {
    "steps": "Useful steps",
    "startup": "Start-up and compiling",
    "saves": "Saves",
    "evaluation": "Evaluation",
    "kills": "Lost to kills, until the relaunch",
    "rollbacks": "Lost to rollbacks",
    "stopped": "Stopped between launches",
}
_LAUNCHES, _ENDINGS = ("start", "resume"), ("stop", "finish", "diverged")


def account(events: Iterable[Row]) -> dict[str, float]:
    """The seconds of each of PARTS. They add up to the time from the first launch to the last timed event."""
    seconds = dict.fromkeys(PARTS, 0.0)
    surviving: list[tuple[int, float]] = []  # the seconds of steps, by the step at which they ended
    last_time, gap = None, "kills"
    for event in events:
        name, was_stopped = event.get("event"), gap == "stopped"
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):  # it has no timing
            spent = {part: float(event["seconds"].get(part, 0)) for part in PARTS}
            time = datetime.datetime.fromisoformat(event["time"]).timestamp()
            if name in _LAUNCHES and last_time is not None:
                spent[gap] += max(0, time - sum(spent.values()) - last_time)
            surviving.append((event["step"], spent.pop("steps")))
            for part, value in spent.items():
                seconds[part] += value
            last_time, gap = time, "stopped" if name in _ENDINGS else "kills"
        back_to = event["step"] if name in _LAUNCHES else event.get("to_step")
        if isinstance(back_to, int):
            cause = "rollbacks" if name == "rollback" or was_stopped else "kills"
            seconds[cause] += sum(spent for step, spent in surviving if step > back_to)
            surviving = [(step, spent) for step, spent in surviving if step <= back_to]
    return seconds | {"steps": sum(spent for _, spent in surviving)}


def goodput(seconds: dict[str, float]) -> float | None:
    """The useful steps' share of the time in which the run was meant to be running."""
    running = sum(seconds.values()) - seconds["stopped"]
    return seconds["steps"] / running if running > 0 else None
