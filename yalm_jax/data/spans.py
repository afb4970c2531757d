"""Sets of a source's tokens, as the stretches that hold them."""

import functools
from collections.abc import Sequence

import numpy as np


class Spans:
    """Stretches that do not overlap, in order. An *offset* counts their tokens as if they were joined."""

    def __init__(self, starts: np.ndarray, stops: np.ndarray) -> None:
        has_tokens = starts < stops
        self.starts, self.stops = starts[has_tokens], stops[has_tokens]
        self.size = int((self.stops - self.starts).sum())

    @classmethod
    def of_windows(cls, is_chosen: np.ndarray, window: int) -> "Spans":
        """The tokens of the chosen ones among consecutive windows."""
        edges = np.flatnonzero(np.diff(is_chosen, prepend=False, append=False)) * window
        return cls(edges[::2], edges[1::2])

    @classmethod
    def union(cls, parts: Sequence["Spans"]) -> "Spans":
        """The tokens of any of these. Stretches that overlap or touch become one."""
        starts = np.sort(np.concatenate([part.starts for part in parts]))
        stops = np.sort(np.concatenate([part.stops for part in parts]))
        is_first = np.ones(len(starts), bool)
        is_first[1:] = starts[1:] > stops[:-1]
        return cls(starts[is_first], stops[np.roll(is_first, -1)])

    def within(self, start: int, stop: int) -> "Spans":
        return Spans(self.starts.clip(start), self.stops.clip(None, stop))

    def others(self, size: int) -> "Spans":
        """The tokens below `size` that are not among these."""
        return Spans(np.append(0, self.stops), np.append(self.starts, size)).within(0, size)

    def split(self, window: int) -> tuple["Spans", "Spans"]:
        """As many whole windows as each stretch holds, and what is left of each."""
        cuts = self.stops - (self.stops - self.starts) % window
        return Spans(self.starts, cuts), Spans(cuts, self.stops)

    def between(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The stretches from one offset to another."""
        first, last = self._ends.searchsorted([start, stop - 1], "right")
        starts, stops, ends = (
            one[first : last + 1].tolist() for one in (self.starts, self.stops, self._ends)
        )
        starts[0], stops[-1] = stops[0] - (ends[0] - start), stops[-1] - (ends[-1] - stop)
        return list(zip(starts, stops, strict=True))

    def select(self, offsets: "Spans") -> "Spans":
        """The tokens at these offsets. Any beyond the end are passed over."""
        offsets = offsets.within(0, self.size)
        cuts = np.sort(np.concatenate([[0], self._ends, offsets.starts, offsets.stops]))
        starts, stops = cuts[:-1], cuts[1:]
        is_chosen = offsets.starts.searchsorted(starts, "right") > offsets.stops.searchsorted(starts, "right")
        starts, stops = starts[is_chosen], stops[is_chosen]
        shifts = (self.stops - self._ends)[self._ends.searchsorted(starts, "right")]
        return Spans(starts + shifts, stops + shifts)

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        """The offset after each stretch."""
        return (self.stops - self.starts).cumsum()
