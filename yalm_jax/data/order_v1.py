"""The order that a rise of `seq_len` has in version 1 of phases.json. Runs that recorded it keep it."""

import functools

import numpy as np

from yalm_jax.data.order import Order, shuffle, shuffled_so_far
from yalm_jax.data.spans import Spans


class RepeatingOrder(Order):
    """Goes on from another order's cursor with longer windows, as far into the epoch as that had come.

    For the rest of that epoch, the windows whose text is all new come first, and then those that repeat some.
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
