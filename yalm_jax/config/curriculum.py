"""The batch size and sequence length of each step."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from yalm_jax.errors import require, require_at_least


class Shape(NamedTuple):
    """A batch's rows, and the tokens in each."""

    batch_size: int
    seq_len: int

    @property
    def tokens(self) -> int:
        return self.batch_size * self.seq_len


@dataclasses.dataclass(frozen=True)
class Stage:
    """The shape of the steps up to and including `until`. It never exceeds the run's final shape."""

    until: int
    batch_size: int
    seq_len: int

    def __post_init__(self) -> None:
        require_at_least(1, self, "A curriculum stage's ", "until", "batch_size", "seq_len")


class Curriculum:
    """The batch shape of every step: the stages in turn, and then `final`."""

    def __init__(self, stages: Sequence[Stage], final: Shape) -> None:
        self.final = final
        ends = [stage.until for stage in stages]
        require(
            ends == sorted(set(ends)), f"The curriculum's stages must end at rising steps, not at {ends}."
        )
        self._stages = {
            stage.until: Shape(min(stage.batch_size, final.batch_size), min(stage.seq_len, final.seq_len))
            for stage in stages
        }
        for shape in self._stages.values():
            # Otherwise rows would straddle two unrelated windows of the shuffled stream.
            require(
                final.seq_len % shape.seq_len == 0 and shape.tokens % final.seq_len == 0,
                f"A curriculum stage of {shape.batch_size} rows of {shape.seq_len} does not fit "
                f"seq_len={final.seq_len}: its length must divide that, and its tokens must be a multiple "
                "of it. Change the stage, or drop all stages with curriculum=[].",
            )

    def shape_at(self, step: int) -> Shape:
        """The shape of a step, counted from 1."""
        return next((shape for until, shape in self._stages.items() if step <= until), self.final)

    def stretches(self, first: int, last: int) -> Iterator[tuple[Shape, int]]:
        """Splits a range of steps by stage, giving each stage's shape and its number of steps."""
        for end in (*(until for until in self._stages if first <= until < last), last):
            if end >= first:
                yield self.shape_at(end), end + 1 - first
                first = end + 1

    def tokens(self, first: int, last: int) -> int:
        """How many a range of steps trains on."""
        return sum(shape.tokens * count for shape, count in self.stretches(first, last))

    def shapes(self, first: int, last: int) -> list[Shape]:
        """The distinct shapes of a range of steps, in order."""
        return list(dict.fromkeys(shape for shape, _ in self.stretches(first, last)))
