"""Exports a chain's steps to stock Orbax or safetensors."""

import contextlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy

from yalm_jax import storage
from yalm_jax.errors import CheckpointError, require
from yalm_jax.excp.arrays import trees
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.restore import decode_state, describe_error, describe_loss
from yalm_jax.excp.format.steps import CHAIN, EXACT_COPY, Step, copies_of, is_trainers, list_steps
from yalm_jax.excp.history.copies import Copies, DroppedError, in_order, states_of
from yalm_jax.excp.history.folder import try_commit

log = logging.getLogger(__name__)


def export_steps(
    steps: Mapping[int, Step], out: str, to_orbax: bool, weights_only: bool, item: str | None
) -> Iterator[tuple[int, str, str]]:
    """Writes one item of each step, and yields the step, its kind and where it is now.

    Of several steps, it passes over those that a live run drops before they are read.
    """
    items = {number: _item_of(step, item) for number, step in steps.items()}
    addresses = {number: f"{out}/{number}" if to_orbax else f"{out}/{number}.safetensors" for number in steps}
    present = list_steps(out) if to_orbax else [n for n in steps if storage.is_file(addresses[n])]
    taken = [number for number in steps if number in present]
    require(not taken, f"{out} already holds step {_listed(taken)}. Choose another --out.")
    others = {name for step in steps.values() for name in step.all_items()} - set(items.values())
    if others and all(map(is_trainers, steps.values())):
        others -= {CHAIN, EXACT_COPY}
    if others:
        log.warning("These items are not exported: %s.", _listed(sorted(others)))

    states, losses = [_copies_of(step, items[number], item) for number, step in steps.items()], {}
    with open_manager(out) if to_orbax else contextlib.nullcontext() as manager:
        for number, copies in zip(steps, in_order(states), strict=True):
            try:
                state, checkpoint = restore_on_cpu(copies, weights_only)
            except DroppedError:
                if len(steps) == 1:
                    raise
                log.warning("Step %d was dropped or rolled back before it could be read.", number)
                continue
            if manager:
                write_stock(manager, number, state)
            else:
                write_safetensors(addresses[number], state)
            losses[number] = describe_error(checkpoint) if weights_only else describe_loss(checkpoint)
            yield number, checkpoint.manifest.kind, addresses[number]
    require(losses, "The run has dropped all of these steps meanwhile. Repeat the command, with later ones.")
    warn_of_loss(losses)


def warn_of_loss(losses: Mapping[int, str]) -> None:
    """Says what is lossy in exported steps, once for those that are alike."""
    for loss in filter(None, dict.fromkeys(losses.values())):
        alike = [number for number in losses if losses[number] == loss]
        log.warning("The export of step %s is lossy: %s.", _listed(alike), loss)


def restore_on_cpu(copies: Copies, weights_only: bool = False) -> tuple[trees.PyTree, Checkpoint]:
    """A state as plain containers, and the copy that it came from."""
    with jax.default_device(jax.devices("cpu")[0]):
        return copies.read(lambda checkpoint: (decode_state(checkpoint, None, weights_only)(), checkpoint))


def replay(directories: Iterable[str], weights_only: bool = False) -> Iterator[tuple[trees.PyTree, str]]:
    """Restores these very checkpoints in order, on the CPU, and yields each one's state and kind."""
    for copies in in_order([Copies([directory]) for directory in directories]):
        state, checkpoint = restore_on_cpu(copies, weights_only)
        yield state, checkpoint.manifest.kind


def _item_of(step: Step, wanted: str | None) -> str:
    items = states_of(step) if wanted is None else [item for item in step.items() if item == wanted]
    require(
        len(items) == 1, f"Step {step.name} has the items {_listed(step.items())}. Choose one with --item."
    )
    return items[0]


def _copies_of(step: Step, item: str, wanted: str | None) -> Copies:
    """An item that is asked for by name is not replaced by a trainer's other copy."""
    directory = f"{step.directory}/{item}"
    within = [copy for copy in copies_of(directory) if not wanted or copy.startswith(directory)]
    return Copies.pinned(within or [directory])


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values)) or "none"


@contextlib.contextmanager
def open_manager(directory: str) -> Iterator[ocp.CheckpointManager]:
    """Opens a manager that keeps every step, and commits in a way that the storage supports."""
    options = ocp.CheckpointManagerOptions()
    if not try_commit(directory):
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
