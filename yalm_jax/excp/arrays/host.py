"""One process's share of an array in host memory, and how it gets back onto the devices."""

import dataclasses
import functools
import mmap
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from yalm_jax.excp.arrays import boxes, replicas, tiles, trees
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.arrays.trees import Leaf, Path
from yalm_jax.parallel import peers

FP16_MAX = float(np.finfo(np.float16).max)
OWN_PAGES_FROM = 1 << 16

Reader = Callable[[Box], np.ndarray]
"""Gives the values of a tile. They may be a view of something that must not change."""
Shards = dict[Box, np.ndarray]
"""The values of this process's shards of an array, with zeros in the tiles that a replica stores."""


@dataclasses.dataclass(frozen=True)
class HostArray:
    """An array's type and layout, and the tiles of it that this process stores."""

    container: str
    dtype: np.dtype
    shape: tuple[int, ...]
    key_impl: str | None
    tiles: list[Box]
    read: Reader
    sharding: Any
    """That from which the tiles were cut. None for a NumPy array, and for one that may join any mesh."""
    own_sharding: Any
    """The array's own, which differs from that if its moments' is finer."""

    @property
    def size(self) -> int:
        return boxes.size(boxes.whole(self.shape))

    @property
    def is_copied(self) -> bool:
        """Whether its values can be read. All processes give the same answer."""
        return self.read is not not_copied

    @property
    def is_global(self) -> bool:
        return self.sharding is not None and not self.sharding.is_fully_addressable

    def by_expert(self, turn: int) -> "HostArray":
        """The array with tiles that each lie within one matrix of its last two dimensions."""
        spread = self.sharding if self.is_global else None
        own = tiles.own_tiles(spread, self.shape, jax.process_index(), turn, has_experts=True)
        return dataclasses.replace(self, tiles=own)

    def shards(self, read: Reader) -> Shards:
        """Gathers other values for the tiles into shards, for `to_devices`. All processes call it."""
        held = [boxes.whole(self.shape)]
        if self.is_global:
            indices = self.sharding.addressable_devices_indices_map(self.shape).values()
            held = [boxes.from_slices(index, self.shape) for index in indices]
        shards = {shard: np.zeros(boxes.shape(shard), self.dtype) for shard in held}

        def paste(tile: Box) -> None:
            values = read(tile)
            for shard in filter(functools.partial(boxes.intersect, tile), shards):
                common = boxes.overlap(tile, shard)
                shards[shard][boxes.within(common, shard)] = values[boxes.within(common, tile)]

        list(in_threads(paste, self.tiles))
        if not self.is_global and jax.process_count() > 1:
            content = peers.broadcast(shards[held[0]].tobytes())
            shards[held[0]] = np.frombuffer(content, self.dtype).reshape(self.shape)
        return shards


def view(array: Leaf, sharding: Any, turn: int) -> tuple[HostArray, Leaf]:
    """Describes an array without copying it. Also returns its raw data, laid out by `sharding` if given."""
    container, key_impl = "numpy" if isinstance(array, np.ndarray) else "scalar", None
    if trees.is_key(array):
        container, key_impl, array = "key", str(jax.random.key_impl(array)), jax.random.key_data(array)
    elif isinstance(array, jax.Array):
        container = "jax"
    own_sharding = _sharding_of(array)
    if sharding is None or (own_sharding and own_sharding.is_equivalent_to(sharding, array.ndim)):
        sharding = own_sharding
    elif not sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        peers.raise_if_peer_failed()
        array = jax.device_put(array, sharding)
    spread = None if sharding is None or sharding.is_fully_addressable else sharding
    own = tiles.own_tiles(spread, array.shape, jax.process_index(), turn)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return HostArray(container, dtype, array.shape, key_impl, own, not_copied, sharding, own_sharding), array


def on_demand(read: Reader, dtype: np.dtype, shape: tuple[int, ...], container: str = "numpy") -> HostArray:
    """An array that a state may hold in place of its values, which stay in a file until they are read."""
    return HostArray(container, dtype, shape, None, tiles.own_tiles(None, shape, 0, 0), read, None, None)


def finest_sharding(arrays: list[Leaf]) -> Any:
    """The sharding by which arrays of one shape are cut, so that their tiles lie together."""
    shardings = [sharding for sharding in map(_sharding_of, arrays) if sharding]
    return min(
        shardings,
        key=lambda one: (one.is_fully_addressable, np.prod(one.shard_shape(arrays[0].shape))),
        default=None,
    )


def to_devices(arrays: Mapping[Path, HostArray], values: Mapping[Path, Shards]) -> dict[Path, Leaf]:
    """Builds arrays that can stand in for the originals. It may launch collectives on the devices."""
    return {path: _to_devices(arrays[path], shards) for path, shards in values.items()}


def off_heap(values: np.ndarray) -> np.ndarray:
    """Copies an array into pages of its own, which go back to the system when it is dropped.

    On the heap, among short-lived temporaries, such arrays end up costing twice their size.
    """
    if values.nbytes < OWN_PAGES_FROM:
        return values.copy()
    copy = np.frombuffer(mmap.mmap(-1, values.nbytes, mmap.MAP_PRIVATE), values.dtype).reshape(values.shape)
    copy[:] = values
    return copy


def round_to(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds a reconstruction to its type. What is finite stays so."""
    # The test is several times quicker than the clipping, which few arrays need. A NaN fails it.
    if dtype == np.float16 and not -FP16_MAX <= values.min(initial=0) <= values.max(initial=0) <= FP16_MAX:
        values = np.where(np.isfinite(values), values.clip(-FP16_MAX, FP16_MAX), values)
    return values.astype(dtype, copy=False)


def have_same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    return first.tobytes() == second.tobytes()


def not_copied(_: Box) -> np.ndarray:
    raise LookupError("This array was not copied to the host.")


def _sharding_of(array: Leaf) -> Any:
    is_placed = isinstance(array, jax.Array) and (array.committed or not array.is_fully_addressable)
    return array.sharding if is_placed else None


def _to_devices(array: HostArray, shards: Shards) -> Leaf:
    if not array.is_global:
        (whole,) = shards.values()
        return jax.device_put(whole, array.own_sharding) if array.container == "jax" else whole
    built = replicas.place(array.sharding, array.shape, shards)
    if replicas.has_replicas(array.sharding, array.shape):
        built = replicas.combine(built)
    return (
        built if array.own_sharding in (None, array.sharding) else jax.device_put(built, array.own_sharding)
    )
