"""What rollbacks have decided. It is kept beside the checkpoints, so that going back does not undo it."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from yalm_jax.config.curriculum import Shape
from yalm_jax.config.schema import Config
from yalm_jax.errors import require
from yalm_jax.optim.config import GIVEN
from yalm_jax.run import schemas
from yalm_jax.run.schemas import MAX_POSITION
from yalm_jax.storage.records import parse_record

FORMAT_VERSION = 3
MAX_BYTES = 1 << 24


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
    version: int = dataclasses.field(default=FORMAT_VERSION, compare=False)
    """That of the file from which it was read."""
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
    skipped_steps: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """The ranges of steps that `yalm rollback --skip` was given since the last launch."""
    forked_from: str | None = None
    """The address of the run of which this one is a fork."""

    def peak_rate(self, config: Config) -> float | None:
        """The peak learning rate that is really in use. That of an optimizer given to `fit` is unknown."""
        return None if config.optimizer.name == GIVEN else config.optimizer.lr * self.lr_factor

    def keeps(self, step: int) -> bool:
        """Whether a saved step stays. An interrupted rollback has yet to move those after its target."""
        return not self.pending or step <= self.target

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

    def place_stretches(
        self, position: int, stretches: Iterable[tuple[Shape, int]], window: int
    ) -> Iterator[tuple[int, Shape, int]]:
        """`place` for so many batches of each shape: the start, shape and count of each unbroken series."""
        for shape, left in stretches:
            while left:
                ((position, _),) = self.place(position, [shape], window)
                before_skips = [
                    (start - position) // shape.tokens for start, _ in self.skips if start > position
                ]
                count = min([left, *before_skips])
                yield position, shape, count
                position, left = position + count * shape.tokens, left - count

    def after(self, position: int, stretches: Iterable[tuple[Shape, int]], window: int) -> int:
        """Where the last of so many batches of each shape ends."""
        end = position
        for start, shape, count in self.place_stretches(position, stretches, window):
            end = start + count * shape.tokens
        return end

    def dump(self) -> bytes:
        return json.dumps(dataclasses.asdict(self) | {"version": FORMAT_VERSION}).encode() + b"\n"


def parse_rollback_log(content: bytes, file: str) -> RollbackLog:
    fix = "Mend it from the rollback events in events.jsonl."
    stored = parse_record(content, file, schemas.ROLLBACKS, fix, MAX_BYTES)
    trial = Trial(**msgspec.structs.asdict(stored.trial)) if stored.trial else None
    ranges = stored.skips + (trial.skips if trial else [])
    require(all(start <= stop for start, stop in ranges), f"{file} is damaged: a skip runs backwards. {fix}")
    skip_until = stored.decision.get("skip_until") if stored.decision else 0
    is_position = type(skip_until) is int and 0 <= skip_until <= MAX_POSITION
    require(is_position, f"{file} is damaged: its decision's skip_until is no position. {fix}")

    rollback_log = RollbackLog(**msgspec.structs.asdict(stored))
    rollback_log.skips, rollback_log.trial = [], trial
    for start, stop in stored.skips:
        rollback_log.skip(start, stop)  # which sorts and merges what a person has edited
    return rollback_log
