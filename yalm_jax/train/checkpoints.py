"""A run's two tiers of checkpoint, under one stock Orbax manager.

Every step has the item `default`, its link in the ExCP chain. The newest steps also have the lossless
item `exact`. Both commit together, so a crash cannot leave one tier ahead of the other.
"""

import contextlib
import logging
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from yalm_jax import excp
from yalm_jax.errors import UserError
from yalm_jax.excp.errors import DamagedError
from yalm_jax.excp.folder import Step, list_steps
from yalm_jax.excp.reader import Checkpoint
from yalm_jax.excp.storage import sync_directory
from yalm_jax.train.config import CheckpointConfig
from yalm_jax.train.run_folder import RunFolder

CHAIN, EXACT = "default", "exact"

log = logging.getLogger(__name__)


def restore_item(step: Step, item: str, target: Any) -> tuple[Any, str]:
    """The state, and its kind: exact, key or delta."""
    directory = f"{step.directory}/{item}"
    with ocp.Checkpointer(excp.Handler()) as checkpointer:
        state = checkpointer.restore(directory, args=excp.Restore(target))
    return state, Checkpoint(directory).manifest.kind


def restore_newest(folder: RunFolder, config: CheckpointConfig, target: Any) -> tuple[Any, str] | None:
    """The newest state that restores, or None in a new run. Damaged later steps are moved aside."""
    steps = list_steps(str(folder.checkpoints))
    problems: list[tuple[int, str]] = []
    for number, step in reversed(steps.items()):
        for item in (EXACT, CHAIN) if config.exact else (CHAIN, EXACT):
            if item == EXACT and not step.has(item):
                continue
            try:
                restored = restore_item(step, item, target)
            except (DamagedError, FileNotFoundError) as error:
                log.warning("Step %d cannot be restored from its item `%s`: %s", number, item, error)
                problems.append((number, str(error)))
                continue
            for damaged, problem in problems:
                folder.record_event("damaged_checkpoint", step=damaged, problem=problem)
            for later in reversed(steps):
                if later > number:
                    _set_aside(steps[later], folder)
            return restored
    if problems:
        raise UserError(
            f"No checkpoint of {folder.path} restores. {problems[0][1]} "
            f"Put the damaged files back, or move {folder.checkpoints} away to start again."
        )
    return None


class Saver:
    """Saves in the background. A save that fails is reported at once, and training goes on."""

    def __init__(self, folder: RunFolder, config: CheckpointConfig, chain: excp.Chain) -> None:
        self._folder, self._config, self._chain = folder, config, chain
        self._manager: ocp.CheckpointManager | None = None
        self._watcher = ThreadPoolExecutor(1, "checkpoints")
        self._pending: Future[None] | None = None
        self._failure: str | None = None

    def save(self, step: int, state: Any) -> None:
        self._wait()
        items = {CHAIN: excp.Save(state, self._chain)}
        if self._config.exact and self._config.codec != "lossless":
            items[EXACT] = excp.Save(state, excp.Chain("lossless"))
        try:
            self._manager = self._manager or self._open_manager()
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)
        except excp.CheckpointError:
            raise
        except (OSError, ValueError) as error:  # Orbax passes on a failure to make directories as either
            self._report(step, error)
        else:
            self._pending = self._watcher.submit(self._finish, step, self._manager)

    def close(self) -> None:
        """Waits for the last save, and raises if it failed."""
        self._wait()
        self._watcher.shutdown()
        if self._manager:
            self._manager.close()
        if self._failure:
            raise UserError(f"{self._failure} Mend the cause and run the same command to resume.")

    def _open_manager(self) -> ocp.CheckpointManager:
        options = ocp.CheckpointManagerOptions(
            cleanup_tmp_directories=True,
            lightweight_initialize=True,
            preservation_policy=excp.KeepAncestors(self._chain),
        )
        return ocp.CheckpointManager(self._folder.checkpoints, options=options)

    def _wait(self) -> None:
        if self._pending:
            self._pending.result()

    def _finish(self, step: int, manager: ocp.CheckpointManager) -> None:
        try:
            manager.wait_until_finished()
        except Exception as error:
            self._report(step, error)
            return
        self._failure = None
        try:
            # Orbax does not sync its commit, and the older exact state must outlive a power cut until then.
            for directory in (self._folder.checkpoints / str(step), self._folder.checkpoints):
                sync_directory(directory)
            self._drop_old_exact()
        except OSError as error:
            log.warning("Step %d is saved, but older exact copies stay for now: %s", step, error)

    def _drop_old_exact(self) -> None:
        holders = [step for step in list_steps(str(self._folder.checkpoints)).values() if step.has(EXACT)]
        trash = self._folder.checkpoints / ".trash"
        for step in holders[: max(0, len(holders) - self._config.exact)]:
            shutil.rmtree(trash, ignore_errors=True)
            Path(step.directory, EXACT).rename(trash)  # gone at once, even if the deletion is interrupted
        shutil.rmtree(trash, ignore_errors=True)

    def _report(self, step: int, error: Exception) -> None:
        self._failure = f"Step {step} was not saved: {str(error).rstrip('.')}."
        log.error("%s Earlier checkpoints are unharmed.", self._failure)
        for remains in self._folder.checkpoints.glob(f"{step}.orbax-checkpoint-tmp*"):
            shutil.rmtree(remains, ignore_errors=True)  # on a full disk, the logs need the room
        with contextlib.suppress(OSError):
            self._folder.record_event("save_failed", step=step, problem=str(error))
        self._manager = None  # it may still list the failed step


def _set_aside(step: Step, folder: RunFolder) -> None:
    (folder.path / "damaged").mkdir(exist_ok=True)
    shelter = tempfile.mkdtemp(prefix=f"{step.name}-", dir=folder.path / "damaged")
    Path(step.directory).replace(shelter)
    log.warning("Moved step %s to %s.", step.name, shelter)
