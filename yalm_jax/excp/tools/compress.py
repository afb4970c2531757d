"""Compresses a series of stock Orbax checkpoints into a chain."""

import hashlib
import json
import logging
import posixpath
from collections.abc import Iterator

import jax
import orbax.checkpoint as ocp

from yalm_jax.excp.arrays.trees import PyTree
from yalm_jax.excp.chain.chain import Chain, series_of
from yalm_jax.excp.errors import CheckpointError, StorageError
from yalm_jax.excp.format import storage
from yalm_jax.excp.format.steps import (
    COMMIT_MARKER,
    METADATA,
    TEMPORARY,
    Step,
    can_rename,
    find_steps,
    list_steps,
    remove_item,
    write_metadata,
)

log = logging.getLogger(__name__)


def compress_series(source: str, target: str, chain: Chain, item: str | None = None) -> Iterator[int]:
    """Saves each stock step to a chain, and yields its number. After an interruption, call it again."""
    if f"{target}/".startswith(f"{source}/"):
        raise CheckpointError(f"The output must lie outside {source}, which is never changed.")
    steps = find_steps(source)
    if not steps:
        raise CheckpointError(f"{source} holds no numbered steps. Give a CheckpointManager's directory.")
    names = {number: _stock_item(step, item) for number, step in steps.items()}
    left_out = {
        other for n, step in steps.items() if names[n] for other in step.all_items() if other != names[n]
    }
    if left_out:
        log.warning(
            "These items are not copied, and stay only in the source: %s.", ", ".join(sorted(left_out))
        )

    def origin(number: int) -> dict[str, str]:
        return {"compressed_from": _fingerprint(steps[number], names[number])}

    # A kill in the middle of a step's first file leaves nothing that tells whose it is, or that matters.
    written = {
        n: step for n, step in list_steps(target).items() if not all(map(storage.is_partial, step.files))
    }
    for (number, step), expected in zip(written.items(), [*steps, None], strict=False):
        if number != expected or _origin_of(step) != origin(number):
            raise CheckpointError(
                f"{target} already holds a step {number} from elsewhere. Choose an empty folder."
            )
        if not step.is_committed() and number != max(written):
            raise CheckpointError(f"{step.directory} has lost its {COMMIT_MARKER}. Choose an empty folder.")
    for number, step in steps.items():
        if number not in written or not written[number].is_committed():
            state = _read_stock(posixpath.join(step.directory, names[number]))
            _save(chain, state, Step(target, str(number)), names[number] or "default", origin(number))
            yield number


def _save(chain: Chain, state: PyTree, step: Step, item: str, origin: dict[str, str]) -> None:
    """Commits a step in place of what an interrupted call left of it."""
    staged = step.directory + TEMPORARY if can_rename(step.folder) else step.directory
    if step.files:  # its metadata stays, to show whose it is after another interruption
        remove_item(step, item)
        staged = step.directory
    else:
        storage.remove_tree(staged)
    write_metadata(staged, [item], origin)
    series = series_of(chain)
    pending = series.encode_protected(series.snapshot(state), f"{staged}/{item}")
    pending.write_blobs()
    pending.write_manifest()
    storage.write(f"{staged}/{item}/{COMMIT_MARKER}", b"")
    storage.write(f"{staged}/{COMMIT_MARKER}", b"")
    if staged != step.directory and not storage.rename(staged, step.directory):
        raise StorageError(f"Cannot rename {staged}, although a trial worked")


def _origin_of(step: Step) -> object:
    """The custom metadata that a step was saved with. It is written first, so an unfinished step has it."""
    try:
        return json.loads(storage.read(f"{step.directory}/{METADATA}"))["custom_metadata"]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def _stock_item(step: Step, item: str | None) -> str:
    """The name of the item to compress. It is empty for a step that a bare checkpointer saved."""
    if item is None and "_METADATA" in step.files:
        return ""
    names = [name for name in step.all_items() if f"{name}/_METADATA" in step.files]
    chosen = [name for name in names if item in (None, name)]
    if len(chosen) != 1:
        advice = (
            f"Choose one of {', '.join(names)} with --item." if names else "Is it a stock Orbax checkpoint?"
        )
        raise CheckpointError(f"Cannot tell which pytree of {step.directory} to compress. {advice}")
    return chosen[0]


def _fingerprint(step: Step, item: str) -> str:
    """Identifies a source step by Orbax's metadata, which has the time of the save to the nanosecond."""
    identity = step.directory.encode()
    if METADATA in step.files:
        identity = storage.read(f"{step.directory}/{METADATA}")
    return hashlib.sha256(identity + item.encode()).hexdigest()[:16]


def _read_stock(directory: str) -> PyTree:
    """Restores a stock checkpoint onto one CPU, whatever mesh it was saved from."""
    cpu = jax.device_put(0, jax.devices("cpu")[0]).sharding

    def placement(metadata: object) -> ocp.RestoreArgs:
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
