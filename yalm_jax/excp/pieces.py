"""Cuts arrays into bounded pieces, and runs arithmetic on each piece where it lives.

Nothing here sees more than one shard, so no tensor is ever gathered. Every process can list all
pieces and their owners, which lets them agree on a manifest without talking.
"""

import dataclasses
import functools
import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.excp import boxes
from yalm_jax.excp.boxes import Box

MAX_PIECE = 1 << 24
"""Entries in a piece: the format's limit, and the size on accelerators, where launches are what costs."""
HOST_PIECE = 1 << 18
"""On a CPU a piece and its temporaries should stay in the cache."""
HOST_PLATFORMS = ("cpu",)
"""Arrays here are read in place by NumPy, which needs no compiling."""
MAX_THREADS = 16
OWN_PAGES_FROM = 1 << 16

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Piece:
    box: Box
    process: int
    device: Any
    """None for an array that is not a JAX array."""

    @property
    def is_local(self) -> bool:
        return self.process == jax.process_index()

    @property
    def on_host(self) -> bool:
        return self.device is None or self.device.platform in HOST_PLATFORMS


def plan(array: Any, by_layer: bool = False) -> list[Piece]:
    """Covers an array once. With `by_layer`, no piece spans two indices of the first dimension."""
    holders: dict[Box, list[Any]] = defaultdict(list)
    if not isinstance(array, jax.Array):
        holders[boxes.whole(array.shape)].append(None)
    else:
        for device, index in array.sharding.devices_indices_map(array.shape).items():
            holders[boxes.from_slices(index, array.shape)].append(device)
    # An array that each process holds whole is taken to be the same on all, as Orbax takes it.
    is_global = isinstance(array, jax.Array) and not array.is_fully_addressable
    pieces = []
    for shard, devices in sorted(holders.items()):
        devices.sort(key=lambda device: device and device.id)
        limit = HOST_PIECE if Piece(shard, 0, devices[0]).on_host else MAX_PIECE
        if by_layer:
            limit = min(limit, boxes.size(shard[1:]))
        for number, box in enumerate(boxes.split(shard, limit)):
            device = devices[number % len(devices)]  # replicas share the work
            pieces.append(Piece(box, device.process_index if is_global else 0, device))
    return pieces


def align(arrays: Sequence[Any]) -> list[Any]:
    """Gives arrays of one shape the finest sharding among them, so that their pieces lie together."""
    shardings = [array.sharding for array in arrays if isinstance(array, jax.Array)]
    if not shardings:
        return list(arrays)
    shape = arrays[0].shape
    finest = min(
        shardings, key=lambda sharding: (np.prod(sharding.shard_shape(shape)), -sharding.num_devices)
    )

    def lies_there(array: Any) -> bool:
        return isinstance(array, jax.Array) and array.sharding.is_equivalent_to(finest, len(shape))

    return [
        array if array is None or lies_there(array) else jax.device_put(array, finest) for array in arrays
    ]


def take(array: Any, piece: Piece) -> Any:
    """A local piece as a vector. On the host it may be a view, which blocks donation while it lives."""
    if array is None:
        return None
    data, held = array, boxes.whole(array.shape)
    if piece.device is not None:
        shard = next(shard for shard in array.addressable_shards if shard.device == piece.device)
        data, held = shard.data, boxes.from_slices(shard.index, array.shape)
    index = boxes.within(piece.box, held)
    if piece.on_host:
        if piece.device is not None:  # JAX 0.11 keeps a bf16 view on the array, so ask a short-lived alias
            data = jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data])
        return np.asarray(data)[index].reshape(-1)
    with jax.set_mesh(None):
        return _slice_on_device(
            data, np.array([part.start for part in index], np.int32), boxes.shape(piece.box)
        )


def snapshot(array: Any, piece: Piece) -> Any:
    """A copy of a local piece, where it lives, that outlasts the array's donation."""
    return off_heap(take(array, piece))


def off_heap(values: Any) -> Any:
    """Copies a host vector into pages of its own, which go back to the system when it is dropped.

    On the heap, among short-lived temporaries, such vectors end up costing twice their size.
    """
    if not isinstance(values, np.ndarray):
        return values
    if values.nbytes < OWN_PAGES_FROM:
        return values.copy()
    copy = np.frombuffer(mmap.mmap(-1, values.nbytes, mmap.MAP_PRIVATE), values.dtype)
    copy[:] = values
    return copy


def place(values: np.ndarray, piece: Piece) -> Any:
    return off_heap(values.reshape(-1)) if piece.on_host else jax.device_put(values.reshape(-1), piece.device)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `function(xp, *arrays)` in NumPy for pieces on the host, and compiled for those on a device."""
    compiled = jax.jit(functools.partial(function, jnp))

    def run(*arrays: Any) -> Any:
        if any(isinstance(array, jax.Array) for array in arrays):
            with jax.set_mesh(None):  # the caller's mesh does not apply to one device's shard
                return compiled(*arrays)
        with np.errstate(all="ignore"):  # callers look for non-finite results themselves
            return function(np, *arrays)

    return run


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on all cores. It runs only a few items ahead, so results do not pile up."""
    items = list(items)
    threads = min(MAX_THREADS, _cores(), len(items))
    if threads <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads, "excp") as pool:
        for start in range(0, len(items), 16 * threads):
            yield from pool.map(function, items[start : start + 16 * threads])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.partial(jax.jit, static_argnums=2)
def _slice_on_device(data: jax.Array, start: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.copy(jax.lax.dynamic_slice(data, list(start), shape).reshape(-1))
