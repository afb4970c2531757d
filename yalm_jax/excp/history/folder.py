"""`History`, through which the trainer and the commands list, add, drop and move a folder's steps."""

import contextlib
import logging
import posixpath
import secrets
import threading
from collections.abc import Callable, Collection, Iterator

import jax

from yalm_jax import storage
from yalm_jax.errors import DamagedError, StorageError, UserError
from yalm_jax.excp.format import steps as layout
from yalm_jax.excp.format.locking import is_lock, lock
from yalm_jax.excp.format.steps import CHAIN, COMMIT_MARKER, EXACT_COPY, TEMPORARY, Step, saved_copies
from yalm_jax.excp.history import marks
from yalm_jax.excp.history.retention import needs_of
from yalm_jax.parallel import peers

log = logging.getLogger(__name__)


class History:
    """A folder of steps. Anyone may read it, and the one job that holds it may change it.

    The trainer commits a step's two items one after the other, so a step may have only one. Of a job's
    processes, all enter `held` or `writing`, and only the first calls what changes the folder.
    """

    def __init__(self, folder: str, prefix: str | None = "") -> None:
        """A step's name is `prefix` and a number. With None, the folder's listing shows the prefix."""
        self.folder, self._prefix = folder, prefix
        self._is_held = self._renames = False
        self._listed: dict[str, Step] | None = None
        """While it is held: the directories that have not changed since they were looked into."""
        self._lock = threading.Lock()

    # Listing. A listing that fails raises.

    def numbered(self) -> dict[int, Step]:
        """Every directory with a step's name, oldest first, even if it is unfinished."""
        return layout.numbered(self._directories(), self._prefix)

    def steps(self) -> dict[int, Step]:
        """The steps that were saved, oldest first."""
        return {number: step for number, step in self.numbered().items() if _is_step(step)}

    def has_first_step(self) -> bool:
        """Whether the run surely never had an earlier step than its oldest, except the clock's."""
        steps = self.steps()
        return not steps or marks.FIRST in steps[min(steps)].files

    def is_in_flux(self, step: Step) -> bool:
        """Whether a job may be writing or removing this step, or has done so since it was listed."""
        is_held = not step.is_committed() and any(map(is_lock, storage.children(self.folder)))
        return is_held or Step(self.folder, step.name).files != step.files

    def _directories(self) -> list[Step]:
        """In a bucket, listing the folder takes in every blob. So its holder does that only once."""
        with self._lock:
            if self._listed is None:
                directories = layout.list_directories(self.folder)
            else:
                names = [name for name in storage.children(self.folder) if not is_lock(name)]
                directories = [self._listed.get(name) or Step(self.folder, name) for name in names]
                directories = [directory for directory in directories if directory.files]
            if self._is_held:
                self._listed = {directory.name: directory for directory in directories}
            return directories

    @contextlib.contextmanager
    def _changing(self, name: str) -> Iterator[Step]:
        """Forgets what a step held, once an attempt to change it has ended in any way."""
        try:
            yield Step(self.folder, name)
        finally:
            with self._lock:
                if self._listed:
                    self._listed.pop(name, None)

    # Holding the folder.

    @contextlib.contextmanager
    def held(self) -> Iterator["History"]:
        """Keeps every other job out. It stores no byte, so it works on a full disk."""
        with lock(self.folder):
            self._is_held = jax.process_index() == 0  # the others are not told of changes
            try:
                yield self
            finally:
                self._is_held, self._listed = False, None

    @contextlib.contextmanager
    def writing(self, job: str = "training") -> Iterator["History"]:
        """Holds the folder for adding steps. It first refuses storage that some process cannot save in."""
        with self.held():
            try:
                self._renames = try_commit(self.folder)
            except OSError as error:
                error.args = (f"Checkpoints cannot be saved, so {job} does not start. {error}",)
                raise
            yield self

    # Adding steps, within `writing`.

    def staging(self, name: str, item: str | None = None) -> str:
        """The directory in which to lay out a step, or one of the trainer's items, for `commit`.

        That has a temporary name, which stock Orbax passes over. Where directories cannot be renamed, as in
        a bucket, it is the step's own. Write each item's manifest after its blobs.
        """
        suffix = f"{TEMPORARY}-{(EXACT_COPY, CHAIN).index(item)}" if item else TEMPORARY
        return f"{self.folder}/{name}{suffix if self._renames else ''}"

    def commit(self, name: str, staged: str, items: Collection[str], is_new: bool = True) -> None:
        """Makes what is staged a step, or else further items of the step that is there."""
        with self._changing(name) as step:
            for item in items:
                storage.write(f"{staged}/{item}/{COMMIT_MARKER}", b"")
            if is_new:
                storage.write(f"{staged}/{COMMIT_MARKER}", b"")
            if staged == step.directory:
                return
            # A rename that reported a failure may still have made the step, and these very items.
            if is_new and not step.files:
                _rename(staged, step.directory)
                return
            for item in items:
                if step.has(item):
                    layout.remove_item(step, item)
                _rename(f"{staged}/{item}", f"{step.directory}/{item}")
            with contextlib.suppress(OSError):  # the items are committed, and the next launch clears this
                storage.remove_tree(staged)

    def discard(self, name: str, staged: str, items: Collection[str], is_new: bool = True) -> None:
        """Removes what was staged for a `commit` that did not succeed."""
        with self._changing(name) as step:
            if staged != step.directory:
                storage.remove_tree(staged)
                return
            if is_new:
                storage.remove(f"{step.directory}/{COMMIT_MARKER}")
            for item in items:
                layout.remove_item(step, item)

    def drop_unfinished(self, directory: str) -> None:
        """Removes a staged or uncommitted step. Its metadata goes last, since that shows whose it is."""
        with self._changing(posixpath.basename(directory)):
            paths = [path for path in storage.files(directory) if path != layout.METADATA]
            storage.for_each(storage.remove, [f"{directory}/{path}" for path in paths])
            storage.remove_tree(directory)

    def clear_unfinished(self) -> None:
        """Removes what a trainer's interrupted saves and deletions left, none of which has a manifest."""
        for directory in self._directories():
            is_ours = directory.name.isdecimal()
            if layout.is_temporary(directory.name) or (is_ours and not _is_step(directory)):
                with self._changing(directory.name):
                    storage.remove_tree(directory.directory)
            elif is_ours:
                begun = {CHAIN, EXACT_COPY}.intersection(directory.all_items())
                for item in begun - set(saved_copies(directory)):
                    self.drop_item(directory.name, item)
                if not directory.is_committed():
                    self.commit(directory.name, directory.directory, [])

    def pin(self, is_milestone: Callable[[int], bool]) -> None:
        """Marks these steps as milestones, for good."""
        for number, step in self.steps().items():
            if is_milestone(number) and marks.MILESTONE not in step.files:
                with self._changing(step.name):
                    marks.write(step.directory, marks.MILESTONE)

    # Dropping and moving steps.

    def drop(self, name: str) -> None:
        """Deletes a step. Take the newest first, so that an interruption leaves none without its parent."""
        with self._changing(name) as step:
            layout.remove_step(step)

    def drop_item(self, name: str, item: str) -> None:
        with self._changing(name) as step:
            layout.remove_item(step, item)

    def set_aside(self, after: int, folder: str) -> None:
        """Moves the steps after one into another folder, where they restore as before."""
        steps = self.steps()
        later = [number for number in steps if number > after]
        self._copy_ancestors(steps, later, folder)
        for number in reversed(later):  # newest first, so that none that stays behind has lost an ancestor
            with self._changing(steps[number].name) as step:
                layout.move_step(step, folder)

    def take_in(self, step: Step) -> None:
        """Moves a step here from another folder. Take the oldest first."""
        with self._changing(step.name):
            layout.move_step(step, self.folder)

    def fork(self, number: int, folder: str) -> None:
        """Begins another history with a copy of a step, unless it is gone. There, a clock's step stays."""
        if number in (steps := self.steps()):
            self._copy_ancestors(steps, [number], folder)
            layout.copy_step(steps[number], folder, without=marks.BY_CLOCK)

    def _copy_ancestors(self, steps: dict[int, Step], numbers: list[int], folder: str) -> None:
        needed: set[int] = set()
        for number in numbers:
            try:
                needed |= needs_of(steps[number])
            except DamagedError as error:
                log.warning("The ancestors of step %d are unknown: %s", number, error)
        for number in sorted(needed.intersection(steps).difference(numbers)):
            layout.copy_step(steps[number], folder, without=EXACT_COPY)


def _is_step(directory: Step) -> bool:
    """Whether a save got as far as a manifest, which the trainer writes once all else is stored."""
    return directory.is_committed() or bool(saved_copies(directory))


def _rename(source: str, target: str) -> None:
    if not storage.rename(source, target):
        raise StorageError(f"Cannot rename {source}, although a trial worked")


def try_commit(folder: str) -> bool:
    """Has every process write a file for the first to read. Returns whether directories can be renamed."""
    trial, renamed = f"{folder}/trial{TEMPORARY}", f"{folder}/trial{TEMPORARY}-0"

    def begin() -> str:
        storage.remove_tree(renamed)
        return secrets.token_hex(8)

    def check(directory: str, process: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            if storage.read(f"{directory}/{process}", slice(len(token) + 1)) == token:
                return
        raise UserError(
            f"Process 0 does not find what process {process} wrote in {folder}. "
            "Put run_dir on storage that all hosts share, or in a bucket."
        )

    def finish() -> bool:
        directory = renamed if storage.rename(trial, renamed) else trial
        try:
            storage.for_each(lambda process: check(directory, process), range(jax.process_count()))
        finally:
            storage.remove_tree(directory)
        return directory == renamed

    token = peers.on_first(begin).encode()
    with peers.together():
        storage.write(f"{trial}/{jax.process_index()}", token)
    return peers.on_first(finish)
