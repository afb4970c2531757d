"""Cuts a weight into tiles: pieces that are matrices, as large and as square as one process can make them.

Row and column statistics and low-rank factors need both sides to be long, which a shard's seldom are. So
a tile may join the shards of several devices. It never reaches into another process.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

import jax

from yalm_jax.excp.arrays import boxes, pieces
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.pieces import MAX_PIECE, Piece

HOST_TILE = 1 << 20
MIN_SIDE = 16
"""A thinner tile, such as a few layers' biases, is coded as one row."""


def plan(array: pieces.Array, by_layer: bool) -> list[Piece]:
    """Cuts an array into tiles. Every process that holds a tile encodes it, and they share the writing."""
    is_global = isinstance(array, jax.Array) and not array.is_fully_addressable
    holders = pieces.devices_by_shard(array)
    shards_of: dict[tuple[int, ...], list[Box]] = defaultdict(list)
    for shard, devices in holders.items():
        shards_of[tuple(sorted({d.process_index for d in devices})) if is_global else (0,)].append(shard)

    tiles: list[Piece] = []
    for writers, shards in shards_of.items():
        devices = [device for shard in shards for device in holders[shard]]
        devices = [d for d in devices if Piece((), 0, d).is_held] or devices
        limit = HOST_TILE if Piece((), 0, devices[0]).on_host else MAX_PIECE
        cuts = [box for region in boxes.merge(shards) for box in _cut(region, limit, by_layer)]
        tiles += [
            Piece(box, writers[n % len(writers)], devices[n % len(devices)]) for n, box in enumerate(cuts)
        ]
    return tiles


def matrix_shape(box: Box) -> tuple[int, int]:
    """The rows and columns as which a box is coded."""
    rows = boxes.size(box[: _squarest_split(box)])
    columns = boxes.size(box) // rows
    return (rows, columns) if min(rows, columns) >= MIN_SIDE else (1, rows * columns)


def _cut(region: Box, limit: int, by_layer: bool) -> Iterator[Box]:
    for part in boxes.split(region, boxes.size(region[1:])) if by_layer else [region]:
        split = _squarest_split(part)
        rows, columns = part[:split], part[split:]
        width = min(boxes.size(columns), max(math.isqrt(limit), limit // boxes.size(rows)))
        for row_part in boxes.split(rows, limit // width):
            yield from (row_part + column_part for column_part in boxes.split(columns, width))


def _squarest_split(box: Box) -> int:
    """How many of the leading dimensions count as rows."""
    return min(range(len(box) + 1), key=lambda n: max(boxes.size(box[:n]), boxes.size(box[n:])))
