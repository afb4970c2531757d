"""The order in which one source gives its windows: each once an epoch, shuffled by the seed and the epoch."""

import functools
import hashlib
import math
from collections.abc import Iterator

import numpy as np

from yalm_jax.data.spans import Spans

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


def shuffled_so_far(count: int, size: int, key: str) -> np.ndarray:
    """For each of range(size), whether `shuffle` gives it for one of range(count)."""
    has_come = np.zeros(size, bool)
    for part in shuffle_first(count, size, key):
        has_come[part] = True
    return has_come


class Order:
    """Where each window of a source lies. Its *cursor* counts the windows so far, over all epochs."""

    def __init__(self, size: int, window: int, seed: int) -> None:
        self.size, self.window, self.seed = size, window, seed
        self.windows = -(-size // window)
        """In an epoch."""

    def start(self, cursor: int) -> int:
        """The token at which the window at this cursor begins."""
        epoch, index = divmod(cursor, self.windows)
        return shuffle(index, self.windows, f"{self.seed}/{epoch}") * self.window

    def pieces(self, cursor: int) -> list[tuple[int, int]]:
        """The stretches that make up the window at this cursor. One may run past the source's end."""
        return [(start := self.start(cursor), start + self.window)]

    def touched(self, cursor: int) -> np.ndarray:
        """For each window, whether it holds text that has come in this cursor's epoch."""
        epoch, index = divmod(cursor, self.windows)
        return shuffled_so_far(index, self.windows, f"{self.seed}/{epoch}")

    def unread(self, cursor: int) -> Spans:
        """The text that has yet to come in this cursor's epoch."""
        is_read = self.touched(cursor)
        wrapped = self.windows * self.window - self.size if is_read[-1] else 0
        return Spans.of_windows(~is_read, self.window).within(wrapped, self.size)

    def left(self, cursor: int) -> int:
        """At most the size of `unread`, and nearly that, in constant time."""
        return self.size - cursor % self.windows * self.window


class ContinuedOrder(Order):
    """Goes on from another order's cursor with windows of a new length, and gives only unread text.

    For the rest of that epoch, unbroken windows come first. What lies between them is then joined into
    windows, in the source's order. Less than an old and a new window together is left over.
    """

    def __init__(self, before: Order, cursor: int, window: int) -> None:
        super().__init__(before.size, window, before.seed)
        self._before, self._left_at = before, cursor
        epoch, index = divmod(cursor, before.windows)
        self._epoch_end = (epoch + bool(index)) * self.windows
        self.first = self._epoch_end - (before.left(cursor) // window if index else 0)
        """Its own cursor at that point."""

    def start(self, cursor: int) -> int:
        return super().start(cursor) if cursor >= self._epoch_end else self.pieces(cursor)[0][0]

    def pieces(self, cursor: int) -> list[tuple[int, int]]:
        if cursor >= self._epoch_end:
            return super().pieces(cursor)
        group, count, key = next(one for one in self._groups(cursor) if one[1] < self._count(one[0]))
        start = shuffle(count, self._count(group), key) * self.window
        return group.between(start, start + self.window)

    def unread(self, cursor: int) -> Spans:
        if cursor >= self._epoch_end:
            return super().unread(cursor)
        parts = []
        for group, count, key in self._groups(cursor):
            is_read = shuffled_so_far(min(count, self._count(group)), self._count(group), key)
            parts.append(group.select(Spans.of_windows(np.append(~is_read, True), self.window)))
        return Spans.union(parts)

    def left(self, cursor: int) -> int:
        if cursor >= self._epoch_end:
            return super().left(cursor)
        return self._before.left(self._left_at) - (cursor - self.first) * self.window

    def _groups(self, cursor: int) -> Iterator[tuple[Spans, int, str]]:
        """The unbroken and the joined text, each with how far this cursor is past its start, and its key."""
        count = cursor - self.first
        for name, group in zip(("unbroken", "joined"), self._text, strict=True):
            yield group, count, f"{self.seed}/{name}/{self.first}"
            count = max(0, count - self._count(group))

    def _count(self, group: Spans) -> int:
        return group.size // self.window

    @functools.cached_property
    def _text(self) -> tuple[Spans, Spans]:
        return self._before.unread(self._left_at).split(self.window)


class RepeatingOrder(Order):
    """Goes on from another order's cursor with longer windows, as far into the epoch as that had come.

    For the rest of that epoch, the windows whose text is all new come first, and then those that repeat some.
    A rise of `seq_len` has this order in version 1 of phases.json, and runs that recorded it keep it.
    """

    def __init__(self, before: Order, cursor: int, window: int) -> None:
        super().__init__(before.size, window, before.seed)
        self._before, self._left_at = before, cursor
        self.first = -(-cursor * self.windows // before.windows)
        """Its own cursor at that point."""
        self._epoch_end = self.first + -self.first % self.windows
        self._key = f"{self.seed}/wider/{self.first}"

    def start(self, cursor: int) -> int:
        if cursor >= self._epoch_end:
            return super().start(cursor)
        (new, old), number = self._new_and_old, cursor - self.first
        group, index = (new, number) if number < len(new) else (old, number - len(new))
        return int(group[shuffle(index, len(group), self._key)]) * self.window

    def touched(self, cursor: int) -> np.ndarray:
        if cursor >= self._epoch_end:
            return super().touched(cursor)
        is_touched = self._given(cursor)
        is_touched[self._new_and_old[1]] = True
        return is_touched

    def unread(self, cursor: int) -> Spans:
        if cursor >= self._epoch_end:
            return super().unread(cursor)
        earlier = self._before.unread(self._left_at).others(self.size)
        return Spans.union([earlier, Spans.of_windows(self._given(cursor), self.window)]).others(self.size)

    def left(self, cursor: int) -> int:
        if cursor >= self._epoch_end:
            return super().left(cursor)
        return max(0, self._before.left(self._left_at) - (cursor - self.first) * self.window)

    def _given(self, cursor: int) -> np.ndarray:
        """For each window, whether this order has given it."""
        is_given, count = np.zeros(self.windows, bool), cursor - self.first
        for group in self._new_and_old:
            is_given[group] = shuffled_so_far(min(count, len(group)), len(group), self._key)
            count = max(0, count - len(group))
        return is_given

    @functools.cached_property
    def _new_and_old(self) -> tuple[np.ndarray, np.ndarray]:
        is_old, narrow = np.zeros(self.windows, bool), self._before.window
        starts = np.flatnonzero(self._before.touched(self._left_at)) * narrow
        is_old[starts // self.window] = True
        is_old[(np.minimum(starts + narrow, self.size) - 1) // self.window] = True
        return np.flatnonzero(~is_old), np.flatnonzero(is_old)


def _halves(size: int) -> tuple[int, int]:
    """The bits in each half of an index, and their mask."""
    half = max(1, math.ceil((size - 1).bit_length() / 2))
    return half, (1 << half) - 1


def _scramble(key: str, number: int, right: int) -> int:
    digest = hashlib.blake2s(f"{key}/{number}/{right}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
