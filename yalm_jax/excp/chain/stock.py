"""Reads pytrees that stock Orbax saved, as a manager has them from before it took up this handler."""

import contextlib
from collections.abc import Iterator

import jax
import orbax.checkpoint as ocp
from etils import epath

from yalm_jax import storage
from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import trees
from yalm_jax.excp.arrays.snapshot import take_snapshot
from yalm_jax.excp.arrays.trees import Leaf, PyTree
from yalm_jax.excp.format.steps import STOCK_METADATA, locate
from yalm_jax.excp.guessing.guess import Guess


def is_stock(directory: str) -> bool:
    return storage.is_file(f"{directory}/{STOCK_METADATA}")


@contextlib.contextmanager
def reading_stock(directory: str) -> Iterator[ocp.PyTreeCheckpointHandler]:
    try:
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            yield handler
    except Exception as error:  # Orbax and TensorStore raise many types, the bare Exception among them
        raise CheckpointError(f"Orbax cannot read {directory}: {str(error)[:300]}") from None


def stock_metadata(directory: str) -> PyTree:
    """The tree, with Orbax's description of each leaf."""
    with reading_stock(directory) as handler:
        return handler.metadata(epath.Path(directory)).tree


def read_stock(directory: str, described: PyTree, device: jax.Device) -> PyTree:
    """Restores onto one device, whatever mesh it was saved from, all but the `ocp.PLACEHOLDER`s."""
    sharding = jax.sharding.make_single_device_sharding(device)

    def placement(metadata: Leaf) -> ocp.RestoreArgs:
        is_jax = getattr(metadata, "sharding", None) is not None
        return ocp.ArrayRestoreArgs(sharding=sharding) if is_jax else ocp.RestoreArgs()

    with reading_stock(directory) as handler:
        arguments = ocp.args.PyTreeRestore(described, restore_args=jax.tree.map(placement, described))
        return handler.restore(epath.Path(directory), args=arguments)


def restore_stock(directory: str, target: PyTree, weights_only: bool) -> PyTree:
    """Restores with the arguments of `Restore`."""
    if target is None:
        state = read_stock(directory, stock_metadata(directory), jax.local_devices()[0])
    else:
        with reading_stock(directory) as handler:
            placement = ocp.checkpoint_utils.construct_restore_args(target)
            arguments = ocp.args.PyTreeRestore(target, restore_args=placement, partial_restore=True)
            state = handler.restore(epath.Path(directory), args=arguments)
        for (keys, got), wanted in zip(
            jax.tree.leaves_with_path(state), jax.tree.leaves(target), strict=True
        ):
            name = trees.path_name(trees.path_of(keys))
            if isinstance(got, jax.ShapeDtypeStruct) or (got is wanted and trees.is_array(got)):
                raise CheckpointError(f"{directory} has no leaf {name}, which the target asks for.")
            if (shape := getattr(got, "shape", ())) != getattr(wanted, "shape", ()) and not trees.is_key(got):
                raise CheckpointError(f"{name} was saved with shape {shape}, which is not the target's.")
    if not weights_only:
        return state
    guess = Guess(state, item=locate(directory)[1])
    snapshot = guess.settle(take_snapshot(state, guess.certain))
    if not (weights := snapshot.roles.weight_paths()):
        raise CheckpointError(f"Found no weights in {directory}. Restore it without weights_only.")
    if target is None:
        return trees.rebuild(trees.prune(snapshot.skeleton, weights), trees.flatten(state).leaves)
    return jax.tree.map_with_path(lambda keys, leaf: leaf if trees.path_of(keys) in weights else None, state)
