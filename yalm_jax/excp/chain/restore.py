"""Turns a checkpoint back into a pytree, each array decoded straight into its shards."""

import difflib
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import host, trees
from yalm_jax.excp.arrays.snapshot import Snapshot
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.arrays.trees import Leaf, PyTree
from yalm_jax.excp.chain.leaves import restore_leaves
from yalm_jax.excp.chain.reader import Checkpoint, plan_reads
from yalm_jax.excp.chain.verify import explain_damage, recheck
from yalm_jax.excp.format.manifest import Manifest, StoredArray
from yalm_jax.parallel import peers

ROLE_NAMES = {
    "weight": "weights",
    "first": "first moments (the momentum, and any accumulated gradients)",
    "second": "second moments",
}


def restore_item(directory: str, target: PyTree = None) -> PyTree:
    """Restores the state in this very directory. It succeeds on every process or on none."""
    request = jax.tree.structure(target), False
    with explain_damage(directory, request), peers.together(f"restore {directory}"):
        recheck(checkpoint := Checkpoint(directory), request)
        finish = decode_state(checkpoint, target, weights_only=False)
    return finish()


def describe_loss(checkpoint: Checkpoint, paths: Collection[trees.Path] | None = None) -> str:
    """Says what is lossy in a state, or in a part of it. A part with nothing but weights needs no word."""
    arrays, dropped = checkpoint.manifest.arrays(), checkpoint.manifest.dropped()
    wanted = set(checkpoint.manifest.leaves if paths is None else paths)
    if wanted <= checkpoint.manifest.weights().keys() and len(wanted) < len(checkpoint.manifest.leaves):
        return ""
    lossy = {(arrays[path].role, path in dropped) for path in wanted if checkpoint.is_lossy(path)}
    parts = [
        f"the {name} are {fate}"
        for is_dropped, fate in ((True, "zeros"), (False, "approximate"))
        if (name := " and ".join(name for role, name in ROLE_NAMES.items() if (role, is_dropped) in lossy))
    ]
    loss = ", and ".join(parts)
    if ("weight", False) in lossy:
        loss += f". Of the weights, {describe_error(checkpoint)}"
        if checkpoint.manifest.codec == "archive":
            loss += ". The codec `archive` leaves weights too noisy to train on"
    return loss


def describe_error(checkpoint: Checkpoint) -> str:
    """Says how far a checkpoint's weights are from the true ones, as its save measured. Exact ones get ""."""
    weights = checkpoint.manifest.weights()
    if not any(map(checkpoint.is_lossy, weights)):
        return ""
    errors = {path: weight.error for path, weight in weights.items() if weight.error is not None}
    if errors:
        worst = max(errors, key=errors.__getitem__)
        phrase = f"the worst tensor, {trees.path_name(worst)}, is off by {errors[worst]:.2%} of its norm"
    else:
        phrase = "the tensors' errors were not recorded"
    if (divergence := checkpoint.manifest.measured.get("divergence")) is None:
        return phrase
    return f"{phrase}, and the predictions differ by a KL of {divergence:.2g} nats a token"


def abstract_tree(manifest: Manifest) -> PyTree:
    """The stored tree with a `jax.ShapeDtypeStruct` for each array."""
    return trees.rebuild(
        manifest.skeleton, manifest.leaves | {p: _abstract(a) for p, a in manifest.arrays().items()}
    )


def decode_state(checkpoint: Checkpoint, target: PyTree, weights_only: bool) -> Callable[[], PyTree]:
    """Decodes this process's share of an opened checkpoint, with the arguments of `Restore`.

    That takes no collective. The function that it returns gives the state, and has replicas exchange their
    shares, so call it only once every process is known to have got this far.
    """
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
        leaves = restore_leaves(checkpoint, {path: None for path in manifest.leaves if path in weights})
        skeleton = trees.prune(manifest.skeleton, weights) if weights_only else manifest.skeleton
        return lambda: trees.rebuild(skeleton, leaves())

    keyed, structure = jax.tree.flatten_with_path(target)
    wanted = [(trees.path_of(keys), leaf) for keys, leaf in keyed]
    functions = {path: leaf for path, leaf in wanted if trees.is_function(leaf)}
    for path, leaf in wanted:  # all of them before any slow decoding
        if path not in functions:
            require_match(checkpoint, path, leaf)
    leaves = restore_leaves(
        checkpoint, {p: leaf for p, leaf in wanted if p in weights and p not in functions}
    )

    def finish() -> PyTree:
        restored = functions | leaves()
        return jax.tree.unflatten(structure, [restored.get(path) for path, _ in wanted])

    return finish


def stored_snapshot(directory: str, layout: Snapshot, unneeded: Collection[trees.Path]) -> Snapshot:
    """Reads into host memory this process's tiles of an item, cut as those of another state are.

    The tree is the item's own, since an earlier release may have laid out the state's small leaves otherwise.
    """
    checkpoint, known = Checkpoint(directory), layout.arrays()
    leaves: dict[trees.Path, Any] = dict(checkpoint.manifest.leaves)
    for path, stored in checkpoint.manifest.arrays().items():
        if path in known and known[path].shape == stored.shape:
            leaves[path] = known[path]
        else:
            leaves[path], _ = host.view(np.empty(stored.shape, stored.dtype), sharding=None, turn=0)
    snapshot = Snapshot(checkpoint.manifest.skeleton, leaves, layout.roles)

    arrays = snapshot.arrays()
    needed = [path for path in arrays if path not in unneeded]
    plan_reads([(checkpoint, path, box) for path in needed for box in arrays[path].tiles])

    def load(path: trees.Path) -> host.Reader:
        tiles = arrays[path].tiles
        values = dict(zip(tiles, in_threads(functools.partial(checkpoint.read, path), tiles), strict=True))
        return lambda tile: values[tile]

    return snapshot.reading({path: load(path) for path in needed})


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


def _abstract(leaf: StoredArray) -> jax.ShapeDtypeStruct:
    data = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    if leaf.container == "key":
        return jax.eval_shape(lambda data: jax.random.wrap_key_data(data, impl=leaf.key_impl), data)
    return data
