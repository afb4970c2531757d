"""Exports a chain's steps to stock Orbax or safetensors."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy

from yalm_jax import storage
from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import trees
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.restore import decode_state
from yalm_jax.excp.chain.verify import explain_damage
from yalm_jax.excp.format.steps import can_rename


def open_in_order(directories: Sequence[str], only: trees.Path | None = None) -> Iterator[Checkpoint]:
    """Opens checkpoints in order, so that each is decoded from the one before and not from its keyframe.

    That holds for all their weights, or `only` for one, which takes less memory.
    """
    previous_id: str | None = None
    weights: dict[trees.Path, np.ndarray] = {}
    for directory in directories:
        with explain_damage(directory):
            checkpoint = Checkpoint(directory)
            checkpoint.start_from(previous_id, weights)
            yield checkpoint
            if directory != directories[-1]:
                previous_id = checkpoint.manifest.id
                paths = [path for path in checkpoint.manifest.weights() if only in (None, path)]
                weights = {path: checkpoint.reference(path) for path in paths}


def replay(directories: Iterable[str], weights_only: bool = False) -> Iterator[tuple[trees.PyTree, str]]:
    """Restores checkpoints in order, on the CPU, and yields each one's state and kind."""
    for checkpoint in open_in_order(list(directories)):
        with explain_damage(checkpoint.directory), jax.default_device(jax.devices("cpu")[0]):
            state = decode_state(checkpoint, None, weights_only)()
        yield state, checkpoint.manifest.kind


@contextlib.contextmanager
def open_manager(directory: str) -> Iterator[ocp.CheckpointManager]:
    """Opens a manager that keeps every step, and commits in a way that the storage supports."""
    options = ocp.CheckpointManagerOptions()
    if not can_rename(directory):
        options.temporary_path_class = ocp.path.atomicity.CommitFileTemporaryPath
    try:
        with ocp.CheckpointManager(directory, options=options) as manager:
            yield manager
    except (CheckpointError, OSError, MemoryError):
        raise
    except Exception as error:  # Orbax passes on whatever a bucket's client raises
        raise CheckpointError(f"Orbax cannot write {directory}: {str(error)[:300]}") from error


def write_stock(manager: ocp.CheckpointManager, step: int, state: trees.PyTree) -> None:
    """Saves a state with Orbax's own handlers, and waits for its commit."""
    with storing_stock(str(step)):
        manager.save(step, args=stock_arguments(state), force=True)
        manager.wait_until_finished()


def stock_arguments(state: trees.PyTree) -> ocp.args.CheckpointArgs:
    # StandardSave refuses strings, and the like of them.
    plain = all(not isinstance(leaf, str | np.generic) for leaf in jax.tree.leaves(state))
    return (ocp.args.StandardSave if plain else ocp.args.PyTreeSave)(state)


@contextlib.contextmanager
def storing_stock(step: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise CheckpointError(
            f"Stock Orbax cannot store step {step}: {str(error)[:300]} "
            "Try --weights-only or --format safetensors."
        ) from None


def write_safetensors(address: str, state: trees.PyTree) -> None:
    """Writes one file. Arrays are named by their paths; Python values go into the metadata, as JSON."""
    arrays, metadata = {}, {}
    for path, leaf in trees.flatten(state).leaves.items():
        if trees.is_array(leaf):
            array = jax.random.key_data(leaf) if trees.is_key(leaf) else leaf
            arrays[trees.path_name(path)] = np.asarray(array, order="C")
        else:
            metadata[trees.path_name(path)] = json.dumps(leaf, default=bytes.hex)
    try:
        storage.write(address, safetensors.numpy.save(arrays, metadata))
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"Cannot write {address}: {error}. Export to Orbax instead.") from None
