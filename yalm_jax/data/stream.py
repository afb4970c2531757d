"""The order in which a run reads its tokens: a pure function of the seed and the position.

A split is cut into windows of the full sequence length, and each epoch visits them in a fresh random
order. The stream is those windows end to end, the sources taking turns. A batch is any stretch of it, cut
into rows, so short rows drop no token and nothing depends on the batch size, the mesh or the processes.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from yalm_jax.data.mixture import Mixture
from yalm_jax.data.order import Order


class Turns(Protocol):
    """How sources take turns, as a `Mixture` has it."""

    def locate(self, number: int) -> tuple[int, int]: ...

    def counts(self, windows: int) -> list[int]: ...


class Readable(Protocol):
    size: int

    def read(self, ranges: list[tuple[int, int]]) -> np.ndarray: ...


class TokenStream:
    def __init__(
        self,
        splits: Sequence[Readable],
        window: int,
        seed: int,
        turns: Turns | None = None,
        orders: Sequence[Order] = (),
    ) -> None:
        self._splits, self._window, self._turns = splits, window, turns or Mixture([1])
        self._orders = orders or [Order(split.size, window, seed) for split in splits]

    def read(self, position: int, rows: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and their next tokens, each [rows, length], from `position` tokens into the stream."""
        first, skip = divmod(position, self._window)
        count = math.ceil((skip + rows * length) / self._window)
        sources, starts = np.array([self.locate(number) for number in range(first, first + count)]).T
        windows = np.empty((count, self._window + 1), np.int32)
        for source in set(sources.tolist()):
            own = sources == source
            windows[own] = _read_windows(self._splits[source], starts[own].tolist(), self._window)

        def cut(tokens: np.ndarray) -> np.ndarray:
            return tokens.reshape(-1)[skip : skip + rows * length].reshape(rows, length)

        return cut(windows[:, :-1]), cut(windows[:, 1:])

    def locate(self, window: int) -> tuple[int, int]:
        """A window's source, and the token at which it starts there."""
        source, cursor = self._turns.locate(window)
        return source, self._orders[source].start(cursor)

    def epochs(self, position: int) -> list[float]:
        """How often the stream has been through each source by this position."""
        counts = self._turns.counts(position // self._window)
        return [count / order.windows for count, order in zip(counts, self._orders, strict=True)]


def validation_rows(
    split: Readable, length: int, max_tokens: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inputs, targets and which targets count: the same evenly spaced rows every time."""
    windows = math.ceil((split.size - 1) / length)
    rows = min(windows, math.ceil(max_tokens / length))
    starts = [row * windows // rows * length for row in range(rows)]
    tokens = _read_windows(split, starts, length)
    live = np.add.outer(starts, np.arange(1, length + 1)) < split.size
    return tokens[:, :-1], tokens[:, 1:], live


def _read_windows(split: Readable, starts: list[int], length: int) -> np.ndarray:
    """Reads tokens as [windows, length + 1]. The split's last window wraps around to its beginning."""
    ranges = []
    for start in starts:
        left = length + 1
        while left:
            stop = min(start + left, split.size)
            ranges.append((start, stop))
            start, left = 0, left - (stop - start)
    return split.read(ranges).astype(np.int32).reshape(len(starts), length + 1)


def number_documents(
    inputs: np.ndarray, live: np.ndarray, end: int, end_begins: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Which targets count, and each token's document number. No target follows an id that only ends."""
    ends = inputs == end
    numbers = ends.cumsum(-1, np.int32)
    return (live, numbers) if end_begins else (live & ~ends, numbers - ends)
