"""A stream whose sources, weights and window change at given positions. Each source keeps its own cursor."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from yalm_jax.data.order import ContinuedOrder, Order, RepeatingOrder
from yalm_jax.data.packing import PackedOrder, RepackedOrder
from yalm_jax.data.stream import Boundary, Leg, Mixture, Readable, TokenStream, first_order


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
    orders: Sequence[Order | PackedOrder] = [first_order(split, window, seed) for split in splits.values()]
    legs, cursors = list[Leg](), [0] * len(splits)
    for phase in phases:
        if legs:
            cursors = legs[-1].cursors_at(phase.position // window)
        if phase.window != window:
            window, legs = phase.window, []
            orders = wider = [_widened(*pair, phase) for pair in zip(orders, cursors, strict=True)]
            cursors = [order.first for order in wider]
        mixture = Mixture([weight for _, weight in phase.weights])
        sources = [places.get(fingerprint) for fingerprint, _ in phase.weights]
        legs.append(Leg(phase.first_window, mixture, sources, cursors))
    return TokenStream(list(splits.values()), window, seed, legs, orders, boundary)


def _widened(
    order: Order | PackedOrder, cursor: int, phase: DataPhase
) -> ContinuedOrder | RepeatingOrder | RepackedOrder:
    if isinstance(order, PackedOrder):
        return RepackedOrder(order, cursor, phase.window)
    return (RepeatingOrder if phase.repeats else ContinuedOrder)(order, cursor, phase.window)


def readable_from(phases: Sequence[DataPhase], fingerprints: Collection[str]) -> int:
    """The position from which the stream needs only these sources, and has its last window."""
    position, window = phases[-1].position, phases[-1].window
    for phase in reversed(phases):
        if phase.window != window or not all(source in fingerprints for source, _ in phase.weights):
            break
        position = phase.position
    return position + -position % window
