"""A stream whose sources, weights and window change at given positions. Each source keeps its own cursor."""

import bisect
import dataclasses
from collections.abc import Collection, Mapping, Sequence

from yalm_jax.data.order import ContinuedOrder, Order, RepeatingOrder
from yalm_jax.data.stream import Boundary, Mixture, Readable, TokenStream


@dataclasses.dataclass(frozen=True)
class DataPhase:
    """What the stream holds from the first window's edge at or after `position`."""

    step: int = dataclasses.field(compare=False)
    """The last step before it. The guard and the report go by this, and the stream by the position."""
    position: int
    window: int
    weights: tuple[tuple[str, float], ...]
    """Each source's fingerprint with its weight, which is above 0."""
    repeats: bool = dataclasses.field(default=False, compare=False)
    """Whether its longer window came from version 1 of the record, and so has `RepeatingOrder`."""

    @property
    def first_window(self) -> int:
        return -(-self.position // self.window)


def phased_stream(
    phases: Sequence[DataPhase], splits: Mapping[str, Readable], seed: int, boundary: Boundary | None = None
) -> TokenStream:
    """The stream of these phases, over splits by their fingerprints. It begins at `readable_from`."""
    window, places = phases[0].window, {fingerprint: index for index, fingerprint in enumerate(splits)}
    orders: Sequence[Order] = [Order(split.size, window, seed) for split in splits.values()]
    legs, cursors = list[_Leg](), [0] * len(splits)
    for phase in phases:
        if legs:
            cursors = legs[-1].counts(phase.position // window)
        if phase.window != window:
            window, legs = phase.window, []
            kind = RepeatingOrder if phase.repeats else ContinuedOrder
            orders = wider = [kind(*pair, window) for pair in zip(orders, cursors, strict=True)]
            cursors = [order.first for order in wider]
        legs.append(_Leg(phase, places, cursors))
    return TokenStream(list(splits.values()), window, seed, _Legs(legs), orders, boundary)


def readable_from(phases: Sequence[DataPhase], fingerprints: Collection[str]) -> int:
    """The position from which the stream needs only these sources, and has its last window."""
    position, window = phases[-1].position, phases[-1].window
    for phase in reversed(phases):
        if phase.window != window or not all(source in fingerprints for source, _ in phase.weights):
            break
        position = phase.position
    return position + -position % window


class _Leg:
    """One phase's mixture, which begins at each source's cursor."""

    def __init__(self, phase: DataPhase, places: Mapping[str, int], cursors: list[int]) -> None:
        self.first, self._cursors = phase.first_window, cursors
        self._mixture = Mixture([weight for _, weight in phase.weights])
        self._places = [places.get(fingerprint) for fingerprint, _ in phase.weights]

    def locate(self, number: int) -> tuple[int, int]:
        source, count = self._mixture.locate(number - self.first)
        place = self._places[source]
        assert place is not None
        assert number >= self.first
        return place, self._cursors[place] + count

    def counts(self, windows: int) -> list[int]:
        added = dict(zip(self._places, self._mixture.counts(max(0, windows - self.first)), strict=True))
        return [cursor + added.get(place, 0) for place, cursor in enumerate(self._cursors)]


class _Legs:
    def __init__(self, legs: list[_Leg]) -> None:
        self._legs = legs

    def locate(self, number: int) -> tuple[int, int]:
        return self._leg(number).locate(number)

    def counts(self, windows: int) -> list[int]:
        return self._leg(windows).counts(windows)

    def _leg(self, number: int) -> _Leg:
        return self._legs[bisect.bisect(self._legs, number, lo=1, key=lambda leg: leg.first) - 1]
