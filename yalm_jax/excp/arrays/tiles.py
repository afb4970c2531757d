"""Cuts an array into tiles: matrices that are as large and as square as one process can make them.

Row and column statistics and low-rank factors need both sides to be long, which a shard's seldom are. So
a tile may join the shards of several devices. It never reaches into another process.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from yalm_jax.excp.arrays import boxes
from yalm_jax.excp.arrays.boxes import Box

MAX_TILE = 1 << 20
MIN_SIDE = 16
"""A thinner array, such as a few layers' biases, is coded as one row."""
MIN_MATRIX = 1 << 12
"""Smaller matrices of a stack share their statistics, which would otherwise cost as much as they do."""
LONG_SIDE = 256
"""An axis this long counts neither layers, nor experts, nor heads."""


class Region(NamedTuple):
    """A box that this process holds, with all the processes that do."""

    box: Box
    holders: tuple[int, ...]


def own_tiles(
    sharding: Any, shape: tuple[int, ...], process: int, turn: int, has_experts: bool = False
) -> list[Box]:
    """The tiles that a process stores. Replicas take them in turn, beginning with the `turn`-th.

    `sharding` is None for an array that is not spread over processes. That is taken from process 0, as
    Orbax takes it. Experts never share a tile, however small or many they are, since a tile has one bound.
    """
    stacked = list(range(len(shape) - 2)) if has_experts else stack_axes(shape)
    return [
        tile
        for region in regions(sharding, shape, process)
        for number, tile in enumerate(cut(region.box, stacked), turn)
        if region.holders[number % len(region.holders)] == process
    ]


@functools.lru_cache(1024)
def regions(sharding: Any, shape: tuple[int, ...], process: int) -> list[Region]:
    """A process's shards, joined wherever the same processes hold neighbouring ones."""
    if sharding is None:
        return [Region(boxes.whole(shape), (0,))]
    holders, shards = defaultdict(set), defaultdict(list)
    for device, index in sharding.devices_indices_map(shape).items():
        holders[boxes.from_slices(index, shape)].add(device.process_index)
    for shard in sorted(holders):
        if process in holders[shard]:
            shards[tuple(sorted(holders[shard]))].append(shard)
    return [Region(box, group) for group, held in shards.items() for box in boxes.merge(held)]


def stack_axes(shape: tuple[int, ...]) -> list[int]:
    """The axes along which an array is a stack of matrices, such as layers, and experts within them."""
    if len(shape) < 3:
        return []
    rows = max(range(len(shape) - 1), key=lambda axis: (min(shape[axis], LONG_SIDE), axis))
    # In [in, heads, size] the last two make the columns. In [in, layers, out] the middle one is a stack.
    axes = [axis for axis in range(len(shape) - 1) if axis < rows or (axis > rows and shape[-1] >= LONG_SIDE)]
    while axes and math.prod(shape) < MIN_MATRIX * math.prod(shape[axis] for axis in axes):
        axes.pop()
    return axes


def cut(region: Box, stacked: list[int]) -> Iterator[Box]:
    """The tiles of a box, none of which holds more than one matrix of a stack."""
    if not boxes.size(region):
        return
    spans = [
        [(n, n + 1) for n in range(*span)] if axis in stacked else [span] for axis, span in enumerate(region)
    ]
    for matrix in itertools.product(*spans):
        split = _squarest_split(matrix)
        rows, columns = matrix[:split], matrix[split:]
        width = min(boxes.size(columns), max(math.isqrt(MAX_TILE), MAX_TILE // boxes.size(rows)))
        for row_part in boxes.split(rows, MAX_TILE // width):
            yield from (row_part + column_part for column_part in boxes.split(columns, width))


def min_side(shape: tuple[int, ...]) -> int:
    """The shortest side of an array's tiles that is kept as one. A true matrix's stay so in thin shards."""
    matrix = tuple((0, 1 if axis in stack_axes(shape) else length) for axis, length in enumerate(shape))
    return 2 if matrix_shape(matrix)[0] > 1 else MIN_SIDE


def matrix_shape(box: Box, least: int = MIN_SIDE) -> tuple[int, int]:
    """The rows and columns as which a box is coded."""
    rows = boxes.size(box[: _squarest_split(box)])
    columns = boxes.size(box) // rows
    return (rows, columns) if min(rows, columns) >= least else (1, rows * columns)


def _squarest_split(box: Box) -> int:
    """How many of the leading dimensions count as rows."""
    return min(range(len(box) + 1), key=lambda n: max(boxes.size(box[:n]), boxes.size(box[n:])))
