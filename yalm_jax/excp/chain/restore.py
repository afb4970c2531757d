"""Turns a checkpoint back into a pytree, each array decoded straight into its shards."""

import dataclasses
import difflib
import functools
import logging
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.excp.arrays import boxes, collectives, host, trees
from yalm_jax.excp.arrays.snapshot import Snapshot
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.arrays.trees import Leaf, PyTree
from yalm_jax.excp.chain import stock
from yalm_jax.excp.chain.exact_copies import copy_within
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.verify import explain_damage, recheck
from yalm_jax.excp.errors import CheckpointError, DamagedError
from yalm_jax.excp.format.manifest import Manifest, StoredArray
from yalm_jax.excp.format.steps import EXACT_COPY

log = logging.getLogger(__name__)


def restore_item(directory: str, target: PyTree = None, weights_only: bool = False) -> PyTree:
    """Restores the state in an item's directory. It succeeds on every process or on none."""
    request = jax.tree.structure(target), weights_only
    with explain_damage(directory, request), collectives.all_or_none(f"restore {directory}"):
        checkpoint = Checkpoint(directory)
        recheck(checkpoint, request)
        collectives.raise_if_peer_failed()  # before the slow part
        state = restore_checkpoint(checkpoint, target, weights_only)
    fidelity = "exact" if checkpoint.manifest.kind == "exact" else "lossy"
    log.info("Restored %s: kind %s, %s.", directory, checkpoint.manifest.kind, fidelity)
    return state


def restore_best(directory: str, target: PyTree, weights_only: bool) -> PyTree:
    """Restores any item that a manager may hold, from its exact copy if it has a sound one."""
    with collectives.all_or_none(f"restore {directory}"):
        is_stock = collectives.on_any_process(jax.process_index() == 0 and stock.is_stock(directory))
        has_copy = collectives.on_any_process(jax.process_index() == 0 and bool(copy_within(directory)))
    if is_stock:
        return stock.restore_stock(directory, target, weights_only)
    if has_copy:
        copy, state, damage = f"{directory}/{EXACT_COPY}", None, None
        with collectives.all_or_none(f"restore {directory}"):
            try:
                state = restore_checkpoint(Checkpoint(copy), target, weights_only)
            except DamagedError as error:
                damage = error
            if not collectives.on_any_process(damage is not None):
                log.info("Restored %s: kind exact, exact.", copy)
                return state
        del state
        log.warning("The exact copy is damaged, so this restore is lossy. %s", damage or "")
    return restore_item(directory, target, weights_only)


def abstract_tree(manifest: Manifest) -> PyTree:
    """The stored tree with a `jax.ShapeDtypeStruct` for each array."""
    return trees.rebuild(
        manifest.skeleton, manifest.leaves | {p: _abstract(a) for p, a in manifest.arrays().items()}
    )


def restore_checkpoint(checkpoint: Checkpoint, target: PyTree, weights_only: bool) -> PyTree:
    """Decodes an opened checkpoint, with the arguments of `Restore`. It uses no collective."""
    manifest = checkpoint.manifest
    if weights_only:
        weights = set(manifest.weights())
        if not weights:
            raise CheckpointError(
                f"No leaf of {checkpoint.directory} was saved as a weight. Give a target tree."
            )
    else:
        weights = set(manifest.leaves)
    if target is None:
        leaves = {path: _restore_leaf(checkpoint, path, None) for path in manifest.leaves if path in weights}
        return trees.rebuild(
            trees.prune(manifest.skeleton, weights) if weights_only else manifest.skeleton, leaves
        )

    keyed, structure = jax.tree.flatten_with_path(target)
    wanted = [(trees.path_of(keys), leaf) for keys, leaf in keyed]
    functions = {path: leaf for path, leaf in wanted if trees.is_function(leaf)}
    for path, leaf in wanted:  # all of them before any slow decoding
        if path not in functions:
            require_match(checkpoint, path, leaf)
    restored = [
        _restore_leaf(checkpoint, path, leaf) if path in weights else functions.get(path)
        for path, leaf in wanted
    ]
    return jax.tree.unflatten(structure, restored)


def stored_snapshot(directory: str, layout: Snapshot, unneeded: Collection[trees.Path]) -> Snapshot:
    """Reads into host memory this process's tiles of an item, whose state is laid out like another."""
    checkpoint, arrays = Checkpoint(directory), layout.arrays()

    def load(path: trees.Path) -> host.Reader:
        tiles = arrays[path].tiles
        return dict(
            zip(tiles, in_threads(functools.partial(checkpoint.read, path), tiles), strict=True)
        ).__getitem__

    values = {path: checkpoint.manifest.leaves[path] for path in layout.leaves.keys() - arrays.keys()}
    snapshot = dataclasses.replace(layout, leaves={**layout.leaves, **values})  # type: ignore[dict-item]
    return snapshot.reading({path: load(path) for path in arrays if path not in unneeded})


def require_match(checkpoint: Checkpoint, path: trees.Path, target: Leaf) -> None:
    """Refuses a target leaf that the checkpoint lacks, or holds in another shape or kind of type."""
    name, leaves = trees.path_name(path), checkpoint.manifest.leaves
    if path not in leaves:
        nearest = difflib.get_close_matches(name, [trees.path_name(stored) for stored in leaves], 1, 0)
        hint = f" The nearest is {nearest[0]}." if nearest else ""
        raise CheckpointError(f"{checkpoint.directory} has no leaf {name}, which the target asks for.{hint}")
    stored: Any = leaves[path]
    if isinstance(stored, StoredArray):
        # Orbax's own abstract trees describe a random key by its raw data.
        stored = (
            _abstract(stored) if trees.is_key(target) else jax.ShapeDtypeStruct(stored.shape, stored.dtype)
        )
    stored_shape, target_shape = getattr(stored, "shape", ()), tuple(getattr(target, "shape", ()))
    if stored_shape != target_shape:
        raise CheckpointError(
            f"{name} was saved with shape {stored_shape}, but the target has {target_shape}."
        )
    dtypes = {side.dtype for side in (stored, target) if hasattr(side, "dtype")}
    if len(dtypes) > 1 and not all(jax.dtypes.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        raise CheckpointError(
            f"{name} was saved as {stored.dtype}, but the target has {target.dtype}. "
            "Only floating-point types are converted."
        )


def _restore_leaf(checkpoint: Checkpoint, path: trees.Path, target: Leaf) -> Leaf:
    leaf = checkpoint.manifest.leaves[path]
    sharding: Any = getattr(target, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()
        sharding = None if mesh.empty else jax.NamedSharding(mesh, sharding.spec)
    if not isinstance(leaf, StoredArray):
        # A counter is often a Python number when saved and an array in the target, or the reverse.
        if isinstance(leaf, str | bytes) or not isinstance(target, jax.Array | jax.ShapeDtypeStruct):
            return leaf
        with np.errstate(invalid="ignore"):
            number = np.asarray(leaf).astype(target.dtype)
        if not jnp.issubdtype(target.dtype, jnp.inexact) and number.item() != leaf:
            raise CheckpointError(
                f"{trees.path_name(path)} is {leaf}, which the target's {target.dtype} cannot hold."
            )
        return assemble((), sharding, lambda _: number) if sharding else jax.device_put(number)

    dtype = leaf.dtype if leaf.container == "key" else getattr(target, "dtype", leaf.dtype)

    def read(box: boxes.Box | None = None) -> np.ndarray:
        return checkpoint.read(path, box).astype(dtype, copy=False)

    if leaf.container == "key":
        with jax.set_mesh(None):  # a key may have been made before the caller's mesh
            data: Any = read() if sharding is None else assemble(leaf.shape, sharding, read)
            return jax.random.wrap_key_data(data, impl=leaf.key_impl)
    # JAX would silently narrow a 64-bit array unless it is told to keep them.
    fits_jax = jax.dtypes.canonicalize_dtype(dtype) == dtype
    if sharding is not None and fits_jax:
        return assemble(leaf.shape, sharding, read)
    wants_jax = isinstance(target, jax.ShapeDtypeStruct) or (
        leaf.container == "jax" and not trees.is_array(target)
    )
    if wants_jax and fits_jax:
        return jax.device_put(read())
    return read()[()] if leaf.container == "scalar" else read()


def assemble(
    shape: tuple[int, ...], sharding: jax.sharding.Sharding, read: Callable[[boxes.Box], np.ndarray]
) -> jax.Array:
    """Builds a sharded array from `read(box)`. Adjacent shards are read together, as they share pieces."""
    indices = sharding.addressable_devices_indices_map(shape).values()
    shards = {boxes.from_slices(index or (), shape) for index in indices}
    regions = {region: read(region) for region in boxes.merge(shards)}

    def cut(index: tuple[slice, ...] | None) -> np.ndarray:
        box = boxes.from_slices(index or (), shape)
        region = box if box in regions else next(iter(regions))
        return regions[region][boxes.within(box, region)]

    return jax.make_array_from_callback(shape, sharding, cut)


def _abstract(leaf: StoredArray) -> jax.ShapeDtypeStruct:
    data = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    if leaf.container == "key":
        return jax.eval_shape(lambda data: jax.random.wrap_key_data(data, impl=leaf.key_impl), data)
    return data
