"""The order in which one source gives its windows: each once an epoch, shuffled by the seed and the epoch."""

import functools
import hashlib
import math
from collections.abc import Iterator

import numpy as np

_FEISTEL_ROUNDS = 4
_AT_ONCE = 1 << 20


def shuffle(index: int, size: int, key: str) -> int:
    """A random permutation of range(size), in constant time and memory."""
    half, mask = _halves(size)
    while True:  # the network permutes a power of four, so repeat until the result is in range
        left, right = index >> half, index & mask
        for number in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (_scramble(key, number, right) & mask)
        index = left << half | right
        if index < size:
            return index


def shuffle_first(count: int, size: int, key: str) -> Iterator[np.ndarray]:
    """What `shuffle` gives for range(count), in parts and in no order. Tables make it far quicker."""
    half, mask = _halves(size)
    tables = np.array(
        [[_scramble(key, n, right) & mask for right in range(mask + 1)] for n in range(_FEISTEL_ROUNDS)]
    )
    for start in range(0, count, _AT_ONCE):
        indices = np.arange(start, min(start + _AT_ONCE, count))
        while indices.size:
            left, right = indices >> half, indices & mask
            for table in tables:
                left, right = right, left ^ table[right]
            indices = left << half | right
            yield indices[indices < size]
            indices = indices[indices >= size]


class Order:
    """Where each window of a source begins. Its *cursor* counts the windows so far, over all epochs."""

    def __init__(self, size: int, window: int, seed: int) -> None:
        self.size, self.window, self.seed = size, window, seed
        self.windows = -(-size // window)
        """In an epoch."""

    def start(self, cursor: int) -> int:
        """The token at which the window at this cursor begins."""
        epoch, index = divmod(cursor, self.windows)
        return shuffle(index, self.windows, f"{self.seed}/{epoch}") * self.window

    def touched(self, cursor: int) -> Iterator[np.ndarray]:
        """The windows that hold text which has come in this cursor's epoch."""
        epoch, index = divmod(cursor, self.windows)
        return shuffle_first(index, self.windows, f"{self.seed}/{epoch}")


class WiderOrder(Order):
    """Goes on from another order's cursor with longer windows, as far into the epoch as that had come.

    For the rest of that epoch, the windows whose text is all new come first.
    """

    def __init__(self, before: Order, cursor: int, window: int) -> None:
        super().__init__(before.size, window, before.seed)
        self._before, self._left_at = before, cursor
        self.first = -(-cursor * self.windows // before.windows)
        """Its own cursor at that point."""
        self._epoch_end = self.first + -self.first % self.windows

    def start(self, cursor: int) -> int:
        if cursor >= self._epoch_end:
            return super().start(cursor)
        (new, old), number = self._new_and_old, cursor - self.first
        group, index = (new, number) if number < len(new) else (old, number - len(new))
        return int(group[shuffle(index, len(group), self._key)]) * self.window

    def touched(self, cursor: int) -> Iterator[np.ndarray]:
        if cursor >= self._epoch_end:
            yield from super().touched(cursor)
            return
        new, old = self._new_and_old
        yield old
        yield from (
            new[part] for part in shuffle_first(min(cursor - self.first, len(new)), len(new), self._key)
        )

    @property
    def _key(self) -> str:
        return f"{self.seed}/wider/{self.first}"

    @functools.cached_property
    def _new_and_old(self) -> tuple[np.ndarray, np.ndarray]:
        is_old, narrow = np.zeros(self.windows, bool), self._before.window
        for part in self._before.touched(self._left_at):
            for token in (part * narrow, np.minimum((part + 1) * narrow, self.size) - 1):
                is_old[token // self.window] = True
        return np.flatnonzero(~is_old), np.flatnonzero(is_old)


def _halves(size: int) -> tuple[int, int]:
    """The bits in each half of an index, and their mask."""
    half = max(1, math.ceil((size - 1).bit_length() / 2))
    return half, (1 << half) - 1


def _scramble(key: str, number: int, right: int) -> int:
    digest = hashlib.blake2s(f"{key}/{number}/{right}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
