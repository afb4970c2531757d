"""Decodes a checkpoint's leaves straight into their shards. Replicas read a share each, and exchange them."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import boxes, replicas, tiles, trees
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.host import HostArray, Reader
from yalm_jax.excp.arrays.trees import Leaf, Path, Value
from yalm_jax.excp.chain.reader import Checkpoint, plan_reads
from yalm_jax.excp.format.manifest import StoredArray


class _Recipe(NamedTuple):
    """How one array is restored."""

    boxes: list[Box]
    """Those that this process reads."""
    build: Callable[[Reader], Leaf]
    is_share: bool = False
    """Whether what it builds still lacks the other replicas' shares."""


def restore_leaves(checkpoint: Checkpoint, targets: Mapping[Path, Leaf]) -> Callable[[], dict[Path, Leaf]]:
    """Decodes this process's part of some leaves. The function that it returns completes them."""
    restored, recipes = {}, {}
    for path, target in targets.items():
        if isinstance(leaf := checkpoint.manifest.leaves[path], StoredArray):
            recipes[path] = _recipe(leaf, target)
        else:
            restored[path] = _restore_value(path, leaf, target)
    plan_reads([(checkpoint, path, box) for path in recipes for box in recipes[path].boxes])
    for path, recipe in recipes.items():
        restored[path] = recipe.build(functools.partial(checkpoint.read, path))

    def complete() -> dict[Path, Leaf]:
        for path in filter(lambda path: recipes[path].is_share, recipes):
            # One at a time, since a device holds an array twice meanwhile.
            restored[path] = jax.block_until_ready(replicas.combine(restored[path]))
        return restored

    return complete


def own_share(leaf: StoredArray, sharding: Any, process: int) -> list[Box]:
    """The boxes of its shards that a process reads for all replicas. Each blob's go to one of them.

    Blobs are numbered as their writers are, so on an unchanged mesh a process reads only those that it wrote.
    """
    share = []
    for region, holders in tiles.regions(sharding, leaf.shape, process):
        by_file = collections.defaultdict(list)
        for piece in leaf.pieces.touching(region):
            by_file[piece.file].append(boxes.overlap(piece.box, region))
        for turn, file in enumerate(sorted(by_file)):
            if process == (file if file in holders else holders[turn % len(holders)]):
                share += by_file[file]
    return share


def assemble(shape: tuple[int, ...], sharding: jax.sharding.Sharding, read: Reader) -> jax.Array:
    """Builds a sharded array from `read(box)`. Adjacent shards are read together, as they share pieces."""
    regions = {region: read(region) for region in _regions(shape, sharding)}

    def cut(index: tuple[slice, ...] | None) -> np.ndarray:
        box = boxes.from_slices(index or (), shape)
        region = box if box in regions else next(iter(regions))
        return regions[region][boxes.within(box, region)]

    return jax.make_array_from_callback(shape, sharding, cut)


def _regions(shape: tuple[int, ...], sharding: jax.sharding.Sharding) -> list[Box]:
    indices = sharding.addressable_devices_indices_map(shape).values()
    return sorted(boxes.merge({boxes.from_slices(index or (), shape) for index in indices}))


def _recipe(leaf: StoredArray, target: Leaf) -> _Recipe:
    sharding, whole = _sharding_of(target), boxes.whole(leaf.shape)
    if leaf.container == "key":

        def build_key(read: Reader) -> jax.Array:
            with jax.set_mesh(None):  # a key may have been made before the caller's mesh
                data: Any = read(whole) if sharding is None else assemble(leaf.shape, sharding, read)
                return jax.random.wrap_key_data(data, impl=leaf.key_impl)

        return _Recipe([whole] if sharding is None else _regions(leaf.shape, sharding), build_key)

    dtype = getattr(target, "dtype", leaf.dtype)

    def converting(read: Reader) -> Reader:
        return lambda box: read(box).astype(dtype, copy=False)

    # JAX would silently narrow a 64-bit array unless it is told to keep them.
    fits_jax = jax.dtypes.canonicalize_dtype(dtype) == dtype
    if fits_jax and len(leaf.pieces) and replicas.can_share(sharding, leaf.shape, dtype):
        own = own_share(leaf, sharding, jax.process_index())

        def build_share(read: Reader) -> jax.Array:
            array = HostArray("jax", dtype, leaf.shape, None, own, converting(read), sharding, sharding)
            return replicas.place(sharding, leaf.shape, array.shards(array.read))

        return _Recipe(own, build_share, is_share=True)
    if fits_jax and sharding is not None:
        return _Recipe(
            _regions(leaf.shape, sharding), lambda read: assemble(leaf.shape, sharding, converting(read))
        )

    def build_whole(read: Reader) -> Leaf:
        values = converting(read)(whole)
        was_jax = leaf.container == "jax" and not trees.is_array(target)
        if fits_jax and (was_jax or isinstance(target, jax.ShapeDtypeStruct)):
            return jax.device_put(values)
        return values[()] if leaf.container == "scalar" else values

    return _Recipe([whole], build_whole)


def _restore_value(path: Path, value: Value, target: Leaf) -> Leaf:
    # A counter is often a Python number when saved and an array in the target, or the reverse.
    if isinstance(value, str | bytes) or not isinstance(target, jax.Array | jax.ShapeDtypeStruct):
        return value
    with np.errstate(invalid="ignore"):
        number = np.asarray(value).astype(target.dtype)
    if not jnp.issubdtype(target.dtype, jnp.inexact) and number.item() != value:
        raise CheckpointError(
            f"{trees.path_name(path)} is {value}, which the target's {target.dtype} cannot hold."
        )
    sharding = _sharding_of(target)
    return assemble((), sharding, lambda _: number) if sharding else jax.device_put(number)


def _sharding_of(target: Leaf) -> Any:
    sharding: Any = getattr(target, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()
        return None if mesh.empty else jax.NamedSharding(mesh, sharding.spec)
    return sharding
