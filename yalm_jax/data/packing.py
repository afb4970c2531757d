"""Packs whole conversations into rows, and gives those rows in an order that a run can resume.

A store keeps only the conversations, so that it serves any length of row. Resumes depend on the packing,
which may therefore never change.
"""

import bisect
import collections
import logging

import numpy as np

from yalm_jax.data.order import shuffle, shuffled_so_far
from yalm_jax.errors import require

log = logging.getLogger(__name__)


class Conversations:
    """Where the conversations of a split lie. Each takes one place less in a row than it has tokens."""

    def __init__(self, lengths: np.ndarray, name: str) -> None:
        self.lengths, self.name = lengths.astype(np.int64), name
        self.starts = self.lengths.cumsum() - self.lengths
        self._packings: dict[int, Packing] = {}

    def fit(self, length: int) -> np.ndarray:
        """For each, whether a row of this length holds it."""
        return self.lengths - 1 <= length

    def packed(self, length: int) -> "Packing":
        """All that fit, in rows of this length."""
        if length not in self._packings:
            self._packings[length] = Packing(self, self.fit(length), length)
        return self._packings[length]

    def require_any(self, length: int, option: str = "seq_len") -> None:
        require(
            self.fit(length).any(),
            f"No conversation of {self.name} fits a row of {length} tokens. {self._advice(option)}",
        )

    def report_too_long(self, length: int, option: str = "seq_len") -> None:
        """Says how many are left out of rows of this length."""
        if count := np.count_nonzero(~self.fit(length)):
            log.warning(
                "Leaving out %s of the %s conversations of %s, which are too long for a row of %d tokens. %s",
                *(f"{count:,}", f"{len(self.lengths):,}", self.name, length, self._advice(option)),
            )

    def report_packing(self, length: int) -> None:
        kept, rows = self.lengths[self.fit(length)], self.packed(length).rows
        log.info(
            "%s conversations, which cannot see each other, fill %.1f%% of %s rows.",
            *(f"{len(kept):,}", 100 * (kept - 1).sum() / (rows * length), f"{rows:,}"),
        )
        self.report_too_long(length)

    def _advice(self, option: str) -> str:
        return f"A {option} of {self.lengths.max() - 1} or more holds them all."


class Packing:
    """The chosen conversations in rows: the longest first, each in the fullest row that has room for it."""

    def __init__(self, conversations: Conversations, is_chosen: np.ndarray, length: int) -> None:
        chosen = np.flatnonzero(is_chosen)
        chosen = chosen[np.argsort(-conversations.lengths[chosen], kind="stable")]
        rows = _best_fit((conversations.lengths[chosen] - 1).tolist(), length)
        self.rows = int(rows.max(initial=-1)) + 1
        self._conversations, self._members = conversations, chosen[np.argsort(rows, kind="stable")]
        self._edges = np.append(0, np.bincount(rows).cumsum())

    def pieces(self, row: int) -> list[tuple[int, int]]:
        """The stretches of the split that are a row's inputs: each conversation, less its last token."""
        members = self._members[self._edges[row] : self._edges[row + 1]]
        starts, lengths = self._conversations.starts[members], self._conversations.lengths[members]
        return list(zip(starts.tolist(), (starts + lengths - 1).tolist(), strict=True))

    def members(self, is_chosen: np.ndarray) -> np.ndarray:
        """The numbers of the conversations in the chosen rows."""
        return self._members[np.repeat(is_chosen, np.diff(self._edges))]


class PackedOrder:
    """An `Order` for conversations: each epoch has the same rows, shuffled by the seed and the epoch."""

    def __init__(self, conversations: Conversations, window: int, seed: int) -> None:
        self.conversations, self.window, self.seed = conversations, window, seed
        self._packing = conversations.packed(window)
        # A source may join a run that once had rows too short for all of it.
        self.windows = max(1, self._packing.rows)

    def start(self, cursor: int) -> int:
        return self.pieces(cursor)[0][0]

    def pieces(self, cursor: int) -> list[tuple[int, int]]:
        epoch, index = divmod(cursor, self.windows)
        return self._packing.pieces(shuffle(index, self.windows, f"{self.seed}/{epoch}"))

    def unread(self, cursor: int) -> np.ndarray:
        """For each conversation, whether it has not come in this cursor's epoch."""
        epoch, index = divmod(cursor, self.windows)
        is_unread = np.ones(len(self.conversations.lengths), bool)
        if index:
            is_read = shuffled_so_far(index, self.windows, f"{self.seed}/{epoch}")
            is_unread[self._packing.members(is_read)] = False
        return is_unread

    def epoch(self, cursor: int) -> int:
        return cursor // self.windows


class RepackedOrder(PackedOrder):
    """Goes on from another order's cursor with longer rows, first through what that epoch has not had."""

    def __init__(self, before: PackedOrder, cursor: int, window: int) -> None:
        super().__init__(before.conversations, window, before.seed)
        self._unread, self._epoch = before.unread(cursor), before.epoch(cursor)
        self._rest = Packing(self.conversations, self._unread & self.conversations.fit(window), window)
        self._epoch_end = (self._epoch + 1) * self.windows
        self.first = self._epoch_end - self._rest.rows
        """Its own cursor at that point."""
        self._key = f"{self.seed}/repacked/{self.first}"

    def pieces(self, cursor: int) -> list[tuple[int, int]]:
        if cursor >= self._epoch_end:
            return super().pieces(cursor)
        return self._rest.pieces(shuffle(cursor - self.first, self._rest.rows, self._key))

    def unread(self, cursor: int) -> np.ndarray:
        if cursor >= self._epoch_end:
            return super().unread(cursor)
        is_read = shuffled_so_far(cursor - self.first, self._rest.rows, self._key)
        is_unread = self._unread.copy()
        is_unread[self._rest.members(is_read)] = False
        return is_unread

    def epoch(self, cursor: int) -> int:
        return max(self._epoch, super().epoch(cursor))


def _best_fit(sizes: list[int], length: int) -> np.ndarray:
    """The row of each size. They must not rise, and none may exceed the length."""
    rows, count = np.empty(len(sizes), np.int64), 0
    rows_with, spaces = collections.defaultdict[int, list[int]](list), list[int]()
    for number, size in enumerate(sizes):
        index = bisect.bisect_left(spaces, size)
        if index == len(spaces):
            row, space, count = count, length, count + 1
        else:
            row = rows_with[space := spaces[index]].pop()
            if not rows_with[space]:
                del spaces[index]
        if not rows_with[space - size]:
            bisect.insort(spaces, space - size)
        rows_with[space - size].append(row)
        rows[number] = row
    return rows
