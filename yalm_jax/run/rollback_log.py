"""What rollbacks have decided. It is kept beside the checkpoints, so that going back does not undo it."""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from yalm_jax.config.curriculum import Shape
from yalm_jax.errors import UserError

FORMAT_VERSION = 2
MAX_BYTES = 1 << 24
MAX_POSITION = 1 << 62


@dataclasses.dataclass
class Trial:
    """What a run had before the guard tried its remedies, and how it failed then."""

    skips: list[tuple[int, int]]
    lr_factor: float
    step: int
    excess: float | None
    """How far the loss was above its best, or None if it was not finite."""


@dataclasses.dataclass
class RollbackLog:
    version: int = FORMAT_VERSION
    skips: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """Ranges of positions in the token stream, in order and apart, each without its end."""
    lr_factor: float = 1.0
    rollbacks: int = 0
    tries: int = 0
    """Consecutive rollbacks."""
    trouble_step: int = 0
    target: int = 0
    """The step that the run last set out from: that of a rollback, a fork or a change of settings."""
    pending: bool = False
    """Whether later steps may still lie in the folder."""
    decision: dict[str, Any] | None = None
    """The pending rollback's cause and `skip_until`, until they are in events.jsonl."""
    trial: Trial | None = None
    """Kept while the same trouble may come back, so that a remedy which did not help can be undone."""

    def skip(self, start: int, stop: int) -> None:
        """Adds a range of positions, merging it with those that it touches."""
        touching = [(a, b) for a, b in self.skips if a <= stop and start <= b]
        merged = min([start, *(a for a, _ in touching)]), max([stop, *(b for _, b in touching)])
        self.skips = sorted([merged, *(skip for skip in self.skips if skip not in touching)])

    def restore_skips(self, skips: Iterable[tuple[int, int]], position: int) -> None:
        """Goes back to these skips from a position on. What lies before it is the run's history."""
        self.skips = [(start, min(stop, position)) for start, stop in self.skips if start < position]
        for start, stop in skips:
            self.skip(start, stop)

    def place(self, position: int, shapes: Iterable[Shape], window: int) -> Iterator[tuple[int, Shape]]:
        """Where each of these batches begins: on a window's edge, and clear of every skipped range."""
        position += -position % window  # the window may have grown
        for shape in shapes:
            for start, stop in self.skips:
                if start < position + shape.tokens and position < stop:
                    position = stop + -stop % window
            yield position, shape
            position += shape.tokens

    def after(self, position: int, stretches: Iterable[tuple[Shape, int]], window: int) -> int:
        """Where `place` has come to after so many batches of each shape, without going through them."""
        for shape, count in stretches:
            while count:
                ((position, _),) = self.place(position, [shape], window)
                clear = min(
                    ((start - position) // shape.tokens for start, _ in self.skips if start > position),
                    default=count,
                )
                position, count = position + min(clear, count) * shape.tokens, count - min(clear, count)
        return position

    def dump(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode() + b"\n"


def parse_rollback_log(content: bytes, file: str) -> RollbackLog:
    """Reads either version. The first only lacks `trial`."""
    damaged = UserError(f"{file} is damaged. Mend it from the rollback events in events.jsonl.")
    if len(content) > MAX_BYTES:
        raise damaged
    try:
        values = json.loads(content)
        version = values["version"]
        rollback_log = _checked(values) if version in (1, FORMAT_VERSION) else None
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
        raise damaged from None
    if rollback_log is None:
        raise UserError(f"{file} has format version {version}. Upgrade yalm-jax to read it.")
    return rollback_log


def _checked(values: dict[str, Any]) -> RollbackLog:
    rollback_log = dataclasses.replace(RollbackLog(**values), version=FORMAT_VERSION)
    counters = [rollback_log.rollbacks, rollback_log.tries, rollback_log.trouble_step, rollback_log.target]
    counters += [rollback_log.decision["skip_until"]] if rollback_log.decision else []
    factors, skips = [rollback_log.lr_factor], rollback_log.skips
    rollback_log.skips = []
    rollback_log.restore_skips(skips, 0)  # which sorts and merges what a person has edited
    if values.get("trial") is not None:
        trial = rollback_log.trial = Trial(**values["trial"])
        trial.skips = [(start, stop) for start, stop in trial.skips]
        trial.excess = None if trial.excess is None else float(trial.excess)
        counters, factors, skips = [*counters, trial.step], [*factors, trial.lr_factor], skips + trial.skips
    counters += [number for start, stop in skips for number in (start, stop - start)]
    are_counters = all(type(number) is int and 0 <= number < MAX_POSITION for number in counters)
    if not (
        are_counters and all(0 < one < math.inf for one in factors) and type(rollback_log.pending) is bool
    ):
        raise ValueError
    return rollback_log
