"""A run's two tiers of checkpoint, under one stock Orbax manager.

Every step has the item `default`, its link in the ExCP chain. The newest steps also have the lossless
item `exact`. Both commit together, so a crash cannot leave one tier ahead of the other.
"""

import contextlib
import logging
import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint.path import atomicity

from yalm_jax import excp
from yalm_jax.config.schema import CheckpointConfig
from yalm_jax.errors import UserError
from yalm_jax.excp.arrays import collectives
from yalm_jax.excp.errors import DamagedError, PeerError
from yalm_jax.excp.format.steps import COMMIT_MARKER, Step, list_steps
from yalm_jax.excp.format.storage import sync_directory
from yalm_jax.paths import folder_at, move_tree, remove_tree
from yalm_jax.run.checkpoints import CHAIN, EXACT, restore_item
from yalm_jax.run.folder import RunFolder

BACKGROUND_ROOM = 2
"""The free memory, over the state's size, for a copy of it beside the encoder's reference and the probe."""

log = logging.getLogger(__name__)


def restore_newest(folder: RunFolder, config: CheckpointConfig, target: Any) -> tuple[Any, str] | None:
    """The newest state that restores, or None in a new run. Damaged later steps are moved aside."""
    steps = folder.steps()
    problems: list[tuple[int, str]] = []
    for number, step in reversed(steps.items()):
        for item in (EXACT, CHAIN) if config.exact else (CHAIN, EXACT):
            if item == EXACT and not step.has(item):
                continue
            try:
                restored = restore_item(step, item, target)
            except (DamagedError, PeerError, FileNotFoundError) as error:
                log.warning("Step %d cannot be restored from its item `%s`: %s", number, item, error)
                problems.append((number, str(error)))
                continue
            for damaged, problem in problems:
                folder.record_event("damaged_checkpoint", step=damaged, problem=problem)
            for later in reversed(steps):
                if later > number and folder.is_writer:
                    shelter = folder.root / "damaged" / f"{later}-{secrets.token_hex(4)}"
                    set_aside(steps[later], folder, shelter)
                    log.warning("Moved step %d to %s.", later, shelter)
            return restored
    if problems:
        raise UserError(
            f"No checkpoint of {folder.address} restores. {problems[0][1]} "
            f"Put the damaged files back, or move {folder.checkpoints} away to start again."
        )
    return None


def set_aside(step: Step, folder: RunFolder, shelter: Path) -> None:
    if folder.is_remote:  # so that it stops being a step at once
        (folder_at(step.directory) / COMMIT_MARKER).unlink(missing_ok=True)
    move_tree(folder_at(step.directory), shelter)


def drop_exact(step: Step, folder: RunFolder) -> None:
    exact, trash = folder_at(step.directory) / EXACT, folder.checkpoints / ".trash"
    if not folder.is_remote:
        remove_tree(trash)
        exact = exact.rename(trash)  # gone at once, even if the deletion is interrupted
    remove_tree(exact)


class Saver:
    """Saves in the background. A save that fails is reported at once, and training goes on."""

    def __init__(self, folder: RunFolder, config: CheckpointConfig, chain: excp.Chain) -> None:
        self._folder, self._config, self._chain = folder, config, chain
        self._manager: ocp.CheckpointManager | None = None
        self._watcher = ThreadPoolExecutor(1, "checkpoints")
        self._pending: Future[None] | None = None
        self._failure: str | None = None
        self._encodes_apart: bool | None = None
        self._newest = max(folder.steps(), default=0)
        self._healthy_until = 0

    def save(self, step: int, state: Any) -> None:
        self._wait()
        self._newest = step
        if self._encodes_apart is None:
            self._encodes_apart = _can_encode_apart(state)
        if self._encodes_apart:
            copy = jax.tree.map(lambda leaf: leaf.copy() if hasattr(leaf, "copy") else leaf, state)
            self._pending = self._watcher.submit(lambda: self._finish(step, self._start(step, copy)))
        else:
            self._pending = self._watcher.submit(self._finish, step, self._start(step, state))

    def mark_healthy(self, healthy_until: int) -> None:
        """The newest step up to this one keeps its exact copy, until a later one is vouched for."""
        newly = self._healthy_until < self._newest <= healthy_until
        self._healthy_until = max(self._healthy_until, healthy_until)
        if newly:
            self._watcher.submit(self._drop_old_exact)

    def close(self) -> None:
        """Waits for the last save."""
        self._wait()
        self._watcher.shutdown()
        if self._manager:
            self._manager.close()

    def require_saved(self) -> None:
        if self._failure:
            raise UserError(f"{self._failure} Mend the cause and run the same command to resume.")

    def _start(self, step: int, state: Any) -> ocp.CheckpointManager | None:
        """The half that encodes, and that all processes must run from their training thread."""
        items = {CHAIN: excp.Save(state, self._chain)}
        if self._config.exact and self._config.chosen_codec().is_lossy:
            items[EXACT] = excp.Save(state, excp.Chain("lossless"))
        try:
            if collectives.anywhere(self._manager is None):
                self._manager = self._open_manager()
            assert self._manager
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)
        except excp.CheckpointError:
            raise
        except (OSError, ValueError) as error:  # Orbax passes on a failure to make directories as either
            self._report(step, error)
        return self._manager

    def _open_manager(self) -> ocp.CheckpointManager:
        if self._folder.is_remote:
            failure = None
            try:
                self._remove_unfinished()
            except OSError as error:
                failure = error
            if collectives.anywhere(failure is not None):  # nobody lists the steps before that is done
                raise failure or OSError("process 0 cannot clear unfinished steps")
        options = ocp.CheckpointManagerOptions(
            cleanup_tmp_directories=not self._folder.is_remote,
            lightweight_initialize=True,
            preservation_policy=(policy := excp.KeepAncestors(self._chain)),
            temporary_path_class=atomicity.CommitFileTemporaryPath if self._folder.is_remote else None,
        )
        # Or every launch in a bucket would begin with a keyframe.
        policy._protect(str(self._folder.checkpoints))
        return ocp.CheckpointManager(self._folder.checkpoints, options=options)

    def _wait(self) -> None:
        if self._pending:
            self._pending.result()

    def _finish(self, step: int, manager: ocp.CheckpointManager | None) -> None:
        if manager is None:
            return
        try:
            self._folder.publish()
        except OSError as error:
            log.warning("The logs could not be sent to %s: %s", self._folder.address, error)
        try:
            manager.wait_until_finished()
        except Exception as error:
            self._report(step, error)
            return
        self._failure = None
        self._drop_old_exact()

    def _drop_old_exact(self) -> None:
        if not self._folder.is_writer:
            return
        try:
            holders = {number: step for number, step in self._folder.steps().items() if step.has(EXACT)}
            if holders and not self._folder.is_remote:
                # Orbax does not sync its commit, and the older exact state must outlive a power cut.
                for directory in (holders[max(holders)].directory, self._folder.checkpoints):
                    sync_directory(directory)
            healthy = max((number for number in holders if number <= self._healthy_until), default=None)
            for number in list(holders)[: max(0, len(holders) - self._config.exact)]:
                if number != healthy or not self._config.exact:
                    drop_exact(holders[number], self._folder)
        except OSError as error:
            log.warning("Older exact copies stay for now: %s", error)

    def _remove_unfinished(self) -> None:
        if not self._folder.is_writer:
            return
        whole, checkpoints = self._folder.steps(), self._folder.checkpoints
        for number, step in list_steps(str(checkpoints)).items():
            if number not in whole:
                remove_tree(folder_at(step.directory))
        for remains in checkpoints.glob("*.orbax-checkpoint-tmp*"):
            remove_tree(remains)

    def _report(self, step: int, error: Exception) -> None:
        self._failure = f"Step {step} was not saved: {str(error).rstrip('.')}."
        log.error("%s Earlier checkpoints are unharmed.", self._failure)
        with contextlib.suppress(OSError):
            self._remove_unfinished()  # on a full disk, the logs need the room
        with contextlib.suppress(OSError):
            self._folder.record_event("save_failed", step=step, problem=str(error))
        self._manager = None  # it may still list the failed step


def _can_encode_apart(state: Any) -> bool:
    """Whether a copy of the state can be encoded while training goes on.

    Not in a job of several processes, whose saves take collectives, nor on a CPU, which has no idle cores.
    """
    arrays = [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
    memory = arrays[0].addressable_shards[0].device.memory_stats()
    if jax.process_count() > 1 or not memory:
        return False
    jax.block_until_ready(arrays)
    needed = BACKGROUND_ROOM * sum(array.addressable_shards[0].data.nbytes for array in arrays)
    return memory["peak_bytes_in_use"] + needed < memory["bytes_limit"]
