"""Copies this process's tiles from the devices to the host, with several transfers under way at a time.

A transfer goes into pinned memory, which a device writes at the full speed of its link. Pinned memory is
scarce, so all cores at once copy each shard on into ordinary memory, while the next ones arrive.
"""

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from yalm_jax.excp.arrays import boxes
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.host import HostArray, Reader
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.arrays.trees import Leaf, Path

PINNED = "pinned_host"
WINDOW_BYTES = 1 << 32
"""The most that is under way, unless one shard is larger. XLA keeps what it has pinned, up to 64 GB."""
MAX_PINNED_BYTES = 1 << 34
"""A shard that is larger still goes straight into ordinary memory."""
HOST_PLATFORMS: tuple[str, ...] = ("cpu",)
"""Their arrays are in the host's memory already, so pinning would only make a further copy."""

Tiles = dict[Box, np.ndarray]


def copy_to_host(arrays: Mapping[Path, HostArray], data: dict[Path, Leaf]) -> dict[Path, Reader]:
    """Copies the arrays' tiles out of `data`, which it empties and which may then be donated.

    It compiles nothing.
    """
    copies = {path: _allocate(array) for path, array in arrays.items()}
    under_way: collections.deque[tuple[Any, Box, Tiles]] = collections.deque()
    window = 0
    for path, tiles in copies.items():
        for box, shard in _shards(data.pop(path)):
            if targets := {tile: values for tile, values in tiles.items() if boxes.intersect(tile, box)}:
                window += shard.nbytes
                while under_way and window > WINDOW_BYTES:
                    window -= under_way[0][0].nbytes
                    _finish(*under_way.popleft())
                under_way.append((_start(shard), box, targets))
    while under_way:
        _finish(*under_way.popleft())
    return {path: functools.partial(boxes.join, tiles) for path, tiles in copies.items()}


def _allocate(array: HostArray) -> Tiles:
    """Room for each tile. It is one allocation, so that it goes back to the system when it is dropped."""
    ends = np.cumsum([0, *map(boxes.size, array.tiles)])
    room = np.empty(ends[-1], array.dtype)
    return {
        tile: room[start:stop].reshape(boxes.shape(tile))
        for tile, start, stop in zip(array.tiles, ends, ends[1:], strict=False)
    }


def _shards(data: Leaf) -> Iterator[tuple[Box, Any]]:
    """Each of this process's distinct shards."""
    if not isinstance(data, jax.Array):
        yield boxes.whole(data.shape), data
        return
    shards: list[Any] = list(data.addressable_shards)
    yield from {boxes.from_slices(shard.index, data.shape): shard.data for shard in shards}.items()


def _start(shard: Any) -> Any:
    """Starts a shard's transfer, and returns what will hold its values."""
    if not isinstance(shard, jax.Array):
        return shard
    (device,) = shard.devices()
    can_pin = any(one.kind == PINNED for one in device.addressable_memories())
    if can_pin and shard.nbytes <= MAX_PINNED_BYTES and device.platform not in HOST_PLATFORMS:
        return jax.device_put(shard, shard.sharding.with_memory_kind(PINNED))
    # An array keeps its host copy for as long as it lives, so ask a short-lived alias.
    alias = jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
    alias.copy_to_host_async()
    return alias


def _finish(arriving: Any, shard: Box, tiles: Tiles) -> None:
    values = np.asarray(arriving)

    def paste(tile: Box) -> None:
        common = boxes.overlap(tile, shard)
        tiles[tile][boxes.within(common, tile)] = values[boxes.within(common, shard)]

    list(in_threads(paste, tiles, "copying"))  # a pool of its own, since the codec may be at an earlier step
