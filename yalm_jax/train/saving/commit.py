"""Commits an item into a step, on every process together, in the layout that Orbax's managers read."""

import contextlib
import secrets
from collections.abc import Callable

import jax

from yalm_jax import storage
from yalm_jax.errors import UserError
from yalm_jax.excp.chain import PendingItem
from yalm_jax.excp.format import COMMIT_MARKER, TEMPORARY, Step, remove_item, write_metadata
from yalm_jax.parallel.peers import peers
from yalm_jax.run.checkpoints import CHAIN, EXACT


class Committer:
    """Making one tries a write and a commit in the folder, and so learns whether it can rename directories.

    If it can, an item is written under a temporary name, which stock Orbax passes over. If not, as in a
    bucket, it is written in its place. In both cases the manifest follows every process's blobs.
    """

    def __init__(self, checkpoints: str, after_change: Callable[[int], None] = lambda _: None) -> None:
        """`after_change` is called with each step that may have been changed."""
        self.checkpoints, self._after_change = checkpoints, after_change
        trial = f"{checkpoints}/trial-{peers.on_first(secrets.token_hex)[:8]}{TEMPORARY}"
        try:
            with peers.together():
                storage.write(f"{trial}/{jax.process_index()}", trial.encode())
            self._renames = peers.on_first(lambda: _try_commit(trial))
        except OSError as error:
            error.args = (f"Checkpoints cannot be saved, so training does not start. {error}",)
            raise

    def staging(self, step: int, item: str) -> str:
        """The directory to write an item into."""
        suffix = f"{TEMPORARY}-{(EXACT, CHAIN).index(item)}" if self._renames else ""
        return f"{self.checkpoints}/{step}{suffix}/{item}"

    def commit(self, step: int, item: str, pending: PendingItem, is_new_step: bool) -> None:
        """Writes an encoded item and makes it part of its step. Call it within `all_or_none`."""
        try:
            pending.write_blobs()
            if jax.process_index() == 0:
                self._seal(Step(self.checkpoints, str(step)), item, pending, is_new_step)
        finally:
            self._after_change(step)

    def discard(self, step: int, item: str, is_new_step: bool) -> None:
        """Removes what a failed `commit` wrote. On a full disk, the next item needs the room."""
        if self._renames:
            storage.remove_tree(self.staging(step, item).rpartition("/")[0])
            return
        if is_new_step:
            storage.remove(f"{self.checkpoints}/{step}/{COMMIT_MARKER}")
        remove_item(Step(self.checkpoints, str(step)), item)

    def _seal(self, step: Step, item: str, pending: PendingItem, is_new_step: bool) -> None:
        staged_step = pending.directory.rpartition("/")[0]
        if is_new_step:
            write_metadata(staged_step, (CHAIN, EXACT))
        pending.write_manifest()
        storage.write(f"{pending.directory}/{COMMIT_MARKER}", b"")
        if is_new_step:
            storage.write(f"{staged_step}/{COMMIT_MARKER}", b"")
        if not self._renames:
            return
        # A rename that reported a failure may still have made the step, and this very item.
        if step.has(item):
            remove_item(step, item)
        if is_new_step and not step.files:
            renamed = storage.rename(staged_step, step.directory)
        elif renamed := storage.rename(pending.directory, f"{step.directory}/{item}"):
            with contextlib.suppress(OSError):  # the item is committed, and the next launch clears this
                storage.remove_tree(staged_step)
        if not renamed:
            raise OSError(f"Cannot rename {pending.directory}, although that worked at the launch")


def _try_commit(trial: str) -> bool:
    """Checks every process's trial file, and returns whether their directory could be renamed."""
    renames = storage.rename(trial, f"{trial}-0")
    directory = f"{trial}-0" if renames else trial

    def check(process: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            if storage.read(f"{directory}/{process}", slice(len(trial.encode()) + 1)) == trial.encode():
                return
        raise UserError(
            f"Process 0 does not find what process {process} wrote in {trial.rpartition('/')[0]}. "
            "Put run_dir on storage that all hosts share, or in a bucket."
        )

    try:
        storage.for_each(check, range(jax.process_count()))
    finally:
        storage.remove_tree(directory)
    return renames
