"""The order in which a run reads its tokens: a pure function of the seed and the position.

A split is cut into windows of the full sequence length, and each epoch visits them in a fresh random
order. The stream is those windows end to end, the sources taking turns. A batch is any stretch of it, cut
into rows, so short rows drop no token and nothing depends on the batch size, the mesh or the processes.
A split of conversations is not cut: each of its windows holds some of them whole, and then padding.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol

import numpy as np

from yalm_jax.data.order import Order
from yalm_jax.data.packing import Conversations, PackedOrder

Ranges = list[tuple[int, int]]
CHUNK_TOKENS = 1 << 20


class Readable(Protocol):
    """A split: one long sequence of token ids.

    If only some of them are to be predicted, it also has `read_mask(ranges)`, which is true for those.
    If it consists of conversations, it has them as `conversations` too.
    """

    size: int

    def read(self, ranges: Ranges) -> np.ndarray:
        """The tokens of these ranges, end to end."""


def conversations_of(split: Readable) -> Conversations | None:
    return getattr(split, "conversations", None)


def first_order(split: Readable, window: int, seed: int) -> Order | PackedOrder:
    """A split's order for as long as the window stays the same."""
    conversations = conversations_of(split)
    return PackedOrder(conversations, window, seed) if conversations else Order(split.size, window, seed)


class Rows(NamedTuple):
    """Rows of tokens on the host. Each array is [rows, length]."""

    inputs: np.ndarray
    targets: np.ndarray
    loss_mask: np.ndarray
    """True for the targets that count toward the loss."""
    segments: np.ndarray | None = None
    """Each input's document, counted within its row. None lets a token attend to all before it."""

    @staticmethod
    def concatenate(parts: Sequence["Rows"]) -> "Rows":
        if any(part.segments is not None for part in parts):
            parts = [
                part._replace(segments=np.zeros(part.inputs.shape, np.int32))
                if part.segments is None
                else part
                for part in parts
            ]
        fields = [arrays for arrays in zip(*parts, strict=True) if arrays[0] is not None]
        return Rows(*map(np.concatenate, fields))


class Boundary(NamedTuple):
    """Where `data.mask_documents` cuts rows into documents."""

    end_id: int
    begins_next: bool = False
    """Whether that id belongs to the document that follows it, as GPT-2's does."""

    def cut(self, rows: Rows) -> Rows:
        """Numbers the documents of each row. After an id that only ends one, no target counts."""
        is_end = rows.inputs == self.end_id
        ends_so_far = is_end.cumsum(-1, np.int32)
        if self.begins_next:
            return rows._replace(segments=ends_so_far)
        return rows._replace(loss_mask=rows.loss_mask & ~is_end, segments=ends_so_far - is_end)


class Mixture:
    """Interleaves sources by their weights, with no randomness and no state, by recursive bisection."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._sums = [0, *itertools.accumulate(int(weight * scale) for weight in exact)]
        self.shares = [float(weight / sum(exact)) for weight in exact]

    def locate(self, number: int) -> tuple[int, int]:
        """A window's source, and how many of that source's came before it."""
        low, high = 0, len(self.shares)
        while high - low > 1:
            middle = (low + high) // 2
            before = self._from_first_half(number, low, high)
            if self._from_first_half(number + 1, low, high) > before:
                number, high = before, middle
            else:
                number, low = number - before, middle
        return low, number

    def counts(self, windows: int) -> list[int]:
        """How many of the stream's first `windows` windows each source gives."""

        def divide(count: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [count]
            first, middle = self._from_first_half(count, low, high), (low + high) // 2
            return divide(first, low, middle) + divide(count - first, middle, high)

        return divide(windows, 0, len(self.shares))

    def _from_first_half(self, count: int, low: int, high: int) -> int:
        part, whole = (self._sums[end] - self._sums[low] for end in ((low + high) // 2, high))
        return (2 * count * part + whole) // (2 * whole) if whole else 0


class Leg(NamedTuple):
    """A stretch of the stream that has one mixture."""

    first: int
    """The number of its first window."""
    mixture: Mixture
    sources: Sequence[int | None]
    """For each of the mixture's weights, the stream's source, or None if that is not at hand."""
    cursors: Sequence[int]
    """How many windows each of the stream's sources has given before."""

    def locate(self, window: int) -> tuple[int, int]:
        """A window's source, and that source's cursor."""
        index, count = self.mixture.locate(window - self.first)
        source = self.sources[index]
        assert source is not None
        assert window >= self.first
        return source, self.cursors[source] + count

    def cursors_at(self, window: int) -> list[int]:
        added = dict(zip(self.sources, self.mixture.counts(max(0, window - self.first)), strict=True))
        return [cursor + added.get(source, 0) for source, cursor in enumerate(self.cursors)]


class TokenStream:
    """The training splits' windows, end to end. By default it has one source, in its plain order."""

    def __init__(
        self,
        splits: Sequence[Readable],
        window: int,
        seed: int,
        legs: Sequence[Leg] = (Leg(0, Mixture([1]), [0], [0]),),
        orders: Sequence[Order | PackedOrder] = (),
        boundary: Boundary | None = None,
    ) -> None:
        self._splits, self._window, self._legs = splits, window, legs
        self._orders = orders or [first_order(split, window, seed) for split in splits]
        self._boundary = boundary

    def rows(self, position: int, count: int, length: int) -> Rows:
        """`count` rows of `length` tokens, from `position` tokens into the stream."""
        first, skip = divmod(position, self._window)
        end = skip + count * length
        turns = [
            self._leg(window).locate(window) for window in range(first, first + math.ceil(end / self._window))
        ]
        windows = [
            np.zeros((len(turns), self._window), kind) for kind in (np.int32, np.int32, bool, np.int32)
        ]
        for source in {source for source, _ in turns}:
            own = [index for index, turn in enumerate(turns) if turn[0] == source]
            split, pieces = self._splits[source], [self._orders[source].pieces(turns[n][1]) for n in own]
            read = packed_rows if conversations_of(split) else _whole_rows
            for array, values in zip(windows, read(split, pieces, self._window), strict=True):
                if values is not None:
                    array[own] = values
        *arrays, segments = (array.reshape(-1)[skip:end].reshape(count, length) for array in windows)
        rows = Rows(*arrays)
        cut = self._boundary.cut(rows) if self._boundary else rows
        if not any(map(conversations_of, self._splits)):
            return cut
        # An end id may lie within a conversation, and does not cut it.
        is_packed = segments > 0
        return rows._replace(
            loss_mask=np.where(is_packed, rows.loss_mask, cut.loss_mask),
            segments=segments if cut.segments is None else np.where(is_packed, segments, cut.segments),
        )

    def locate(self, window: int) -> tuple[int, int]:
        """A window's source, and the token at which it starts there."""
        source, cursor = self._leg(window).locate(window)
        return source, self._orders[source].start(cursor)

    def epochs(self, position: int) -> list[float]:
        """How often the stream has been through each source by this position."""
        window = position // self._window
        cursors = self._leg(window).cursors_at(window)
        return [cursor / order.windows for cursor, order in zip(cursors, self._orders, strict=True)]

    def _leg(self, window: int) -> Leg:
        return self._legs[bisect.bisect(self._legs, window, lo=1, key=lambda leg: leg.first) - 1]


def validation_rows(split: Readable, length: int, max_tokens: int, boundary: Boundary | None = None) -> Rows:
    """The same evenly spaced rows every time. Targets past the split's end do not count."""

    def spaced(windows: int) -> list[int]:
        count = min(windows, math.ceil(max_tokens / length))
        return [row * windows // count for row in range(count)]

    if conversations := conversations_of(split):
        conversations.require_any(length)
        packing = conversations.packed(length)
        return packed_rows(split, [packing.pieces(row) for row in spaced(packing.rows)], length)
    starts = [row * length for row in spaced(math.ceil((split.size - 1) / length))]
    rows = _whole_rows(split, [[(start, start + length)] for start in starts], length)
    is_inside = np.add.outer(starts, np.arange(1, length + 1)) < split.size
    rows = rows._replace(loss_mask=rows.loss_mask & is_inside)
    return boundary.cut(rows) if boundary else rows


def packed_rows(split: Readable, pieces: Sequence[Ranges], length: int) -> Rows:
    """Rows of these conversations, as segments that count from 1. The padding is one more, with no target."""
    rows = [np.zeros((len(pieces), length), kind) for kind in (np.int32, np.int32, bool)]
    sizes = [[stop - start for start, stop in own] for own in pieces]
    is_filled = np.arange(length) < np.array(list(map(sum, sizes)))[:, None]
    for array, values in zip(rows, _read_pieces(split, list(itertools.chain(*pieces))), strict=True):
        array[is_filled] = values
    segments = [np.repeat(np.arange(1, len(own) + 2), [*own, length - sum(own)]) for own in sizes]
    return Rows(*rows, np.array(segments, np.int32))  # type: ignore[call-arg]


def read_with_mask(split: Readable, ranges: Ranges) -> tuple[np.ndarray, np.ndarray]:
    """The tokens of these ranges end to end, and which of them are to be predicted."""
    tokens = split.read(ranges).astype(np.int32, copy=False)
    return tokens, split.read_mask(ranges) if hasattr(split, "read_mask") else np.ones(len(tokens), bool)


def chunk_ranges(size: int, stride: int = CHUNK_TOKENS) -> Iterator[tuple[int, int]]:
    """Ranges that are small enough to read at once. They cover a split, or sample it by a longer stride."""
    return ((start, min(start + CHUNK_TOKENS, size)) for start in range(0, size, max(stride, CHUNK_TOKENS)))


def _whole_rows(split: Readable, pieces: Sequence[Ranges], length: int) -> Rows:
    """Rows that these pieces fill."""
    return Rows(*(array.reshape(-1, length) for array in _read_pieces(split, list(itertools.chain(*pieces)))))


def _read_pieces(split: Readable, pieces: Ranges) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pieces' tokens end to end, each one's successor, and the loss mask. The split wraps around."""
    ranges = [
        (max(0, start - lap), min(split.size, stop + 1 - lap))
        for start, stop in pieces
        for lap in range(0, stop + 1, split.size)
    ]
    tokens, mask = read_with_mask(split, ranges)
    # Each piece came with one more token, which is only a target, as its first is only an input.
    is_input = np.ones(len(tokens), bool)
    is_input[np.cumsum([stop + 1 - start for start, stop in pieces]) - 1] = False
    is_target = np.roll(is_input, 1)
    return tokens[is_input], tokens[is_target], mask[is_target]
