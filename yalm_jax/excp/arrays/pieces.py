"""Cuts arrays into bounded pieces, and runs arithmetic on each piece where it lives.

No piece leaves its process, so no tensor is ever gathered. Every process can list all pieces and
their owners, which lets them agree on a manifest without talking.
"""

import dataclasses
import functools
import mmap
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl

from yalm_jax.excp.arrays import boxes, collectives
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.trees import Leaf

MAX_PIECE = 1 << 24
"""Entries in a piece: the format's limit, and the size on accelerators, where launches are what costs."""
HOST_PIECE = 1 << 18
"""On a CPU a piece and its temporaries should stay in the cache."""
HOST_PLATFORMS = ("cpu",)
"""Arrays here are read in place by NumPy, which needs no compiling."""
MAX_THREADS = 16
OWN_PAGES_FROM = 1 << 16

Array: TypeAlias = np.ndarray | jax.Array
"""A piece's values are NumPy's on the host, and JAX's on an accelerator."""
SameArray = TypeVar("SameArray", bound=Array)
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Piece:
    """A box of an array, with the process that writes it and the device that holds it."""

    box: Box
    process: int
    device: Any
    """None for an array that is not a JAX array."""

    @property
    def is_local(self) -> bool:
        return self.process == jax.process_index()

    @property
    def is_held(self) -> bool:
        """Whether this process has its values, though another may be the one to write them."""
        return self.device is None or self.device.process_index == jax.process_index()

    @property
    def on_host(self) -> bool:
        return self.device is None or self.device.platform in HOST_PLATFORMS


def devices_by_shard(array: Array) -> dict[Box, list[Any]]:
    """The devices that hold each shard, in the same order on every process."""
    if not isinstance(array, jax.Array):
        return {boxes.whole(array.shape): [None]}
    found = defaultdict(list)
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        found[boxes.from_slices(index, array.shape)].append(device)
    return {shard: sorted(found[shard], key=lambda device: device.id) for shard in sorted(found)}


def plan(array: Array, by_layer: bool = False) -> list[Piece]:
    """Cuts an array into pieces that cover it once. With `by_layer`, none spans two layers."""
    # An array that each process holds whole is taken to be the same on all, as Orbax takes it.
    is_global = isinstance(array, jax.Array) and not array.is_fully_addressable
    pieces = []
    for shard, devices in devices_by_shard(array).items():
        limit = HOST_PIECE if Piece(shard, 0, devices[0]).on_host else MAX_PIECE
        if by_layer:
            limit = min(limit, boxes.size(shard[1:]))
        for number, box in enumerate(boxes.split(shard, limit)):
            device = devices[number % len(devices)]  # replicas share the work
            pieces.append(Piece(box, device.process_index if is_global else 0, device))
    return pieces


def align(arrays: Sequence[Leaf]) -> list[Leaf]:
    """Gives arrays of one shape the finest sharding among them, so that their pieces lie together."""
    shardings = [array.sharding for array in arrays if isinstance(array, jax.Array)]
    if not shardings:
        return list(arrays)
    shape = arrays[0].shape
    finest = min(
        shardings, key=lambda sharding: (np.prod(sharding.shard_shape(shape)), -sharding.num_devices)
    )

    def lies_there(array: Array) -> bool:
        return isinstance(array, jax.Array) and array.sharding.is_equivalent_to(finest, len(shape))

    return [
        array if array is None or lies_there(array) else collectives.reshard(array, finest)
        for array in arrays
    ]


def take(array: Array, piece: Piece) -> Array:
    """Returns a piece's values as a vector. On the host it may be a view, which blocks donation."""
    if not isinstance(array, jax.Array):
        return join({boxes.whole(array.shape): array}, piece).reshape(-1)
    nearest_last = sorted(array.addressable_shards, key=lambda shard: shard.device == piece.device)
    shards = {boxes.from_slices(shard.index, array.shape): shard.data for shard in nearest_last}
    return join(shards, piece).reshape(-1)


def join(parts: Mapping[Box, Array], piece: Piece) -> Array:
    """Puts a piece's values together, on its device, from disjoint parts that cover it."""
    shared = {box: boxes.overlap(box, piece.box) for box in parts if boxes.intersect(box, piece.box)}
    cuts = [_cut(parts[box], boxes.within(part, box), piece) for box, part in shared.items()]
    if len(cuts) == 1:
        return cuts[0]
    shape, dtype = boxes.shape(piece.box), cuts[0].dtype
    joined: Any = np.empty(shape, dtype) if piece.on_host else jnp.zeros(shape, dtype, device=piece.device)
    for part, cut in zip(shared.values(), cuts, strict=True):
        if piece.on_host:
            joined[boxes.within(part, piece.box)] = cut
        else:
            joined = _paste_on_device(joined, cut, _starts(boxes.within(part, piece.box)))
    return joined


def assemble_like(like: Array, parts: Mapping[Box, Array]) -> Array:
    """Builds an array that is sharded as `like` is, from parts that cover this process's shards."""
    if not isinstance(like, jax.Array):
        return join(parts, Piece(boxes.whole(like.shape), 0, None))

    def fill(shard: Any) -> jax.Array:
        piece = Piece(boxes.from_slices(shard.index, like.shape), 0, shard.device)
        return jax.device_put(join(parts, piece), shard.data.sharding)

    shards = list(in_threads(fill, like.addressable_shards))
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)


def snapshot(array: Array, piece: Piece) -> Array:
    """Copies a local piece, on its device, so that it outlasts the array's donation."""
    return off_heap(take(array, piece))


def off_heap(values: SameArray) -> SameArray:
    """Copies a host array into pages of its own, which go back to the system when it is dropped.

    On the heap, among short-lived temporaries, such arrays end up costing twice their size.
    """
    if not isinstance(values, np.ndarray):
        return values
    if values.nbytes < OWN_PAGES_FROM:
        return values.copy()
    copy: Any = np.frombuffer(mmap.mmap(-1, values.nbytes, mmap.MAP_PRIVATE), values.dtype).reshape(
        values.shape
    )
    copy[:] = values
    return copy


def place(values: np.ndarray, piece: Piece) -> Array:
    """Copies a piece's values from the host to its device, as a vector."""
    return off_heap(values.reshape(-1)) if piece.on_host else jax.device_put(values.reshape(-1), piece.device)


def as_float32(values: Array) -> Array:
    return values.astype(np.float32, copy=False)


def round_to(values: Array, dtype: np.dtype) -> Array:
    """Rounds a reconstruction to its type. It came from finite values, so it must stay finite."""
    if dtype == np.float16:
        values = values.clip(np.finfo(dtype).min, np.finfo(dtype).max)
    return values.astype(dtype, copy=False)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `function(xp, *arrays)` in NumPy for pieces on the host, and compiled for those on a device."""
    compiled = jax.jit(functools.partial(function, jnp))

    def run(*arrays: Array) -> Any:
        if any(isinstance(array, jax.Array) for array in arrays):
            return compiled(*arrays)
        with np.errstate(all="ignore"):  # callers look for non-finite results themselves
            return function(np, *arrays)

    return run


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on all cores. It runs only a few items ahead, so results do not pile up."""

    def run(item: Item) -> Result:
        with jax.set_mesh(None):  # the caller's mesh does not apply to one device's piece
            return function(item)

    items = list(items)
    threads = min(MAX_THREADS, _cores(), len(items))
    if threads <= 1:
        yield from map(run, items)
        return
    with _ONE_BLAS_THREAD, ThreadPoolExecutor(threads, "excp") as pool:
        for start in range(0, len(items), 16 * threads):
            yield from pool.map(run, items[start : start + 16 * threads])


class _OneBlasThread:
    """Limits BLAS to one thread while ours run, since both together take twice as long.

    The limit is the whole process's, so it lasts from the first user's entry to the last one's exit.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.RLock(), 0
        self._controller = functools.cache(threadpoolctl.ThreadpoolController)
        self._limit: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = self._controller().limit(limits=1, user_api="blas")
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


_ONE_BLAS_THREAD = _OneBlasThread()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cut(data: Array, index: tuple[slice, ...], destination: Piece) -> Array:
    if not destination.on_host:
        shape = tuple(part.stop - part.start for part in index)
        return jax.device_put(_slice_on_device(data, _starts(index), shape), destination.device)
    if isinstance(data, jax.Array):  # JAX 0.11 keeps a bf16 view on the array, so ask a short-lived alias
        data = jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data])
    return np.asarray(data)[index]


def _starts(index: tuple[slice, ...]) -> np.ndarray:
    return np.array([part.start for part in index], np.int32)


@functools.partial(jax.jit, static_argnums=2)
def _slice_on_device(data: jax.Array, start: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.copy(jax.lax.dynamic_slice(data, list(start), shape))


@functools.partial(jax.jit, donate_argnums=0)
def _paste_on_device(canvas: jax.Array, part: jax.Array, start: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(canvas, part, list(start))
