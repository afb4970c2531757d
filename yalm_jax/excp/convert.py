"""From a chain to stock Orbax or safetensors, and from stock Orbax to a chain."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
from etils import epath

from yalm_jax.excp import folder, storage, trees
from yalm_jax.excp.chain import Chain
from yalm_jax.excp.errors import CheckpointError, DamagedError
from yalm_jax.excp.handler import Save
from yalm_jax.excp.reader import Checkpoint
from yalm_jax.excp.restore import restore_checkpoint
from yalm_jax.excp.retention import KeepAncestors
from yalm_jax.excp.verify import explain


def replay(directories: Iterable[str], weights_only: bool = False) -> Iterator[tuple[Any, str]]:
    """Each checkpoint's state and kind. Given in order, each link of a chain is decoded only once."""
    shortcut: tuple[str, dict[trees.Path, np.ndarray]] = ("", {})
    for directory in directories:
        try:
            checkpoint = Checkpoint(directory)
            checkpoint.shortcut = shortcut
            weights = [path for path, leaf in checkpoint.manifest.arrays().items() if leaf.role == "weight"]
            shortcut = (
                checkpoint.manifest.id,
                {p: checkpoint.read(p, dtype=np.dtype(np.float32)) for p in weights},
            )
            checkpoint.shortcut = shortcut
            with jax.default_device(jax.devices("cpu")[0]):
                state = restore_checkpoint(checkpoint, None, weights_only)
        except DamagedError as error:
            raise explain(error, directory) from None
        yield state, checkpoint.manifest.kind


def open_manager(directory: str, **options: Any) -> ocp.CheckpointManager:
    if not storage.is_local(directory):  # an object store cannot rename atomically
        options["temporary_path_class"] = ocp.path.atomicity.CommitFileTemporaryPath
    return ocp.CheckpointManager(directory, options=ocp.CheckpointManagerOptions(**options))


def write_stock(manager: ocp.CheckpointManager, step: int, state: Any) -> None:
    # StandardSave refuses strings and the like, and it restores what PyTreeSave wrote.
    plain = all(not isinstance(leaf, str | bytes) for leaf in jax.tree.leaves(state))
    manager.save(step, args=(ocp.args.StandardSave if plain else ocp.args.PyTreeSave)(state), force=True)
    manager.wait_until_finished()


def write_safetensors(file: Path, state: Any) -> None:
    """Arrays are named by their paths. Python values go into the metadata, as JSON."""
    arrays, metadata = {}, {}
    for path, leaf in trees.flatten(state).leaves.items():
        if trees.is_array(leaf):
            array = jax.random.key_data(leaf) if trees.is_key(leaf) else leaf
            arrays[trees.show(path)] = np.asarray(array, order="C")
        else:
            metadata[trees.show(path)] = json.dumps(leaf, default=bytes.hex)
    partial = file.with_name(f".{file.name}.partial")
    try:
        safetensors.numpy.save_file(arrays, partial, metadata)
        partial.replace(file)
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"Cannot write {file}: {error}. Export to Orbax instead.") from None
    finally:
        partial.unlink(missing_ok=True)


def compress(source: str, target: str, chain: Chain, item: str | None = None) -> Iterator[int]:
    """Reads one stock step at a time, and yields its number once it is committed. It can be run again."""
    if f"{target}/".startswith(f"{source}/"):
        raise CheckpointError(f"The output must lie outside {source}, which is never changed.")
    steps = {n: step for n, step in folder.list_steps(source).items() if epath.Path(step.directory).is_dir()}
    if not steps:
        raise CheckpointError(
            f"{source} holds no numbered steps. Give the directory of an Orbax CheckpointManager."
        )
    sources = {number: _stock_item(step, item) for number, step in steps.items()}
    done = folder.list_steps(target)
    if done and (list(done) != list(steps)[: len(done)] or not all(step.items() for step in done.values())):
        raise CheckpointError(f"{target} already holds other checkpoints. Choose an empty folder.")

    with open_manager(
        target, cleanup_tmp_directories=True, preservation_policy=KeepAncestors(chain)
    ) as manager:
        for number, directory in sources.items():
            if number not in manager.all_steps():
                manager.save(number, args=Save(_read_stock(directory), chain), force=True)
                manager.wait_until_finished()
                yield number


def _stock_item(step: folder.Step, item: str | None) -> epath.Path:
    root = epath.Path(step.directory)
    if item is None and (root / "_METADATA").exists():  # saved by a bare checkpointer
        return root
    names = sorted(
        child.name for child in root.iterdir() if child.is_dir() and (child / "_METADATA").exists()
    )
    chosen = [name for name in names if item in (None, name)]
    if len(chosen) != 1:
        advice = (
            f"Choose one of {', '.join(names)} with --item." if names else "Is it a stock Orbax checkpoint?"
        )
        raise CheckpointError(f"Cannot tell which pytree of {step.directory} to compress. {advice}")
    return root / chosen[0]


def _read_stock(directory: epath.Path) -> Any:
    """Onto one CPU, whatever mesh it was saved from."""
    cpu = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])

    def placement(metadata: Any) -> ocp.RestoreArgs:
        is_jax = getattr(metadata, "sharding", None) is not None
        return ocp.ArrayRestoreArgs(sharding=cpu) if is_jax else ocp.RestoreArgs()

    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            tree = checkpointer.metadata(directory).item_metadata.tree
            return checkpointer.restore(
                directory, args=ocp.args.PyTreeRestore(restore_args=jax.tree.map(placement, tree))
            )
    except Exception as error:  # Orbax and TensorStore raise many types, the bare Exception among them
        raise CheckpointError(f"Orbax cannot read {directory}: {str(error)[:300]}") from None
