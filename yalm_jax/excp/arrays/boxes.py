"""Rectangular index ranges of an array."""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

Box = tuple[tuple[int, int], ...]
"""A start and a stop for each dimension."""


def whole(shape: tuple[int, ...]) -> Box:
    return tuple((0, length) for length in shape)


def from_slices(index: tuple[slice, ...], shape: tuple[int, ...]) -> Box:
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))


def shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def size(box: Box) -> int:
    return math.prod(shape(box))


def overlap(first: Box, second: Box) -> Box:
    return tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(first, second, strict=True))


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    """The slices that select `box` from an array that holds `outer`."""
    return tuple(
        slice(start - base, stop - base) for (start, stop), (base, _) in zip(box, outer, strict=True)
    )


def merge(disjoint: Collection[Box]) -> list[Box]:
    """Merges disjoint boxes into one if they fill it, and otherwise returns them as they are."""
    spans = zip(*disjoint, strict=True)
    around = tuple((min(start for start, _ in span), max(stop for _, stop in span)) for span in spans)
    return [around] if size(around) == sum(map(size, disjoint)) else list(disjoint)


def intersect(first: Box, second: Box) -> bool:
    return all(start < stop for start, stop in overlap(first, second))


def split(box: Box, limit: int) -> Iterator[Box]:
    """Cuts a box, along its leading dimensions, into contiguous parts of at most `limit` entries."""
    if size(box) <= limit:
        if size(box):
            yield box
        return
    (start, stop), rest = box[0], box[1:]
    parts = math.ceil((stop - start) / max(1, limit // size(rest)))
    rows = math.ceil((stop - start) / parts)  # evenly, so that the last part is no sliver
    for first in range(start, stop, rows):
        for tail in split(rest, limit):
            yield ((first, min(first + rows, stop)), *tail)


def join(parts: Mapping[Box, np.ndarray], box: Box) -> np.ndarray:
    """A box's values, from disjoint parts that cover it. It is a view if one part does."""
    if box in parts:
        return parts[box]
    shared = {part: overlap(part, box) for part in parts if intersect(part, box)}
    cuts = [parts[part][within(common, part)] for part, common in shared.items()]
    if len(cuts) == 1:
        return cuts[0]
    joined = np.empty(shape(box), cuts[0].dtype)
    for common, values in zip(shared.values(), cuts, strict=True):
        joined[within(common, box)] = values
    return joined
