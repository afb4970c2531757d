"""Watches a live trainer's folder: holds each step as it appears, and says which are ready to be read."""

import contextlib
import dataclasses
import logging
import sys
import threading
import time
from collections.abc import Iterator

from yalm_jax import storage
from yalm_jax.convert.history import holding
from yalm_jax.convert.history.sources import Stamps, first_gap, is_stock, is_whole_step, list_files, stamps_of
from yalm_jax.errors import CheckpointError, StorageError, UserError
from yalm_jax.excp.format.locking import Claim

LOOK_SECONDS, BUCKET_LOOK_SECONDS = 0.1, 15.0
FILES_PER_SECOND = 1000
"""A large source is looked at less often, to spare a shared file system."""
SWITCH_SECONDS = 0.0005
"""A look waits for the interpreter after each system call, by default 5 ms whenever the encoder has it."""
SETTLE_SECONDS = 2.0
"""For how long the newest step must be left alone, if it looks complete."""
PATIENCE_SECONDS, OVERTAKEN_SECONDS = 600.0, 30.0
"""For how long a step that does not must be, before and after the trainer has begun another."""

log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Sighting:
    """One state of a step's files. Any change to them makes a new one."""

    files: Stamps
    since: float
    is_whole: bool | None = None
    is_done: bool = False
    is_doubtful: bool = False
    """Whether reading it has failed, perhaps only because it is unfinished."""
    shrinking: tuple[Stamps, float] | None = None
    """What the source still has of it, and since when."""

    @property
    def written(self) -> int:
        """When its largest file was, by the clock of the source's file system."""
        return max(self.files.values()).modified


class Watcher:
    """A thread calls `look`, while another takes the steps that are `ready`, and says when it is `done`."""

    def __init__(self, source: str, target: str) -> None:
        self.source, self._target = source, target
        self.held: str | None = None
        """The folder of links. Where there can be none, steps are read in the source."""
        self._claim: Claim | None = None
        self._has_chosen = False
        self._steps: dict[int, Sighting] = {}
        self._listed: dict[int, Stamps] = {}
        self._last_done: int | None = None
        self._lock = threading.RLock()
        self._failure: Exception | None = None

    @property
    def folder(self) -> str:
        return self.held or self.source

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Looks in the background. The links outlast an error or a kill, for the next call to find."""
        try:
            self.look()
            with self._looking():
                yield
            if self.held:
                for number in list(self._steps):
                    self._release(number)
                storage.remove_tree(self.held)
        finally:
            if self._claim:
                self._claim.release()

    def look(self) -> None:
        """Takes in what has changed in the source."""
        with self._lock:
            listing, now = list_files(self.source), time.monotonic()
            stamps = {number: stamps_of(self.source, files) for number, files in listing.items()}
            self._listed = {number: files for number, files in stamps.items() if files}
            # A file that goes meanwhile is seen to be gone at the next look.
            with contextlib.suppress(FileNotFoundError):
                if not self._has_chosen:
                    self._choose_place(now)
            for number in {*self._listed, *self._steps} if self._has_chosen else ():
                with contextlib.suppress(FileNotFoundError):
                    self._update(number, self._listed.get(number, {}), now)

    def ready(self, is_last: bool) -> dict[int, Sighting]:
        """The steps to compress now, and the last one that was, which a first of them is compared with.

        With `is_last` nothing is waited for.
        """
        if self._failure:
            raise self._failure
        with self._lock:
            ready = {}
            for number, step in sorted(self._steps.items()):
                if step.is_done:
                    continue
                if not self._has_waited(number, is_last):
                    break
                if self._is_whole(number):
                    ready[number] = step
                else:
                    gap = first_gap(self.folder, list(step.files))
                    log.warning("Step %d was never finished, and is passed over. %s", number, gap)
                    step.is_done = True
                    self._release(number)
            last = self._last_done
            if ready and last in self._steps and self._steps[last].is_done and self._is_there(last):
                ready[last] = self._steps[last]
            return dict(sorted(ready.items()))

    def newly_written(self, steps: dict[int, Sighting]) -> list[int]:
        """Those that the trainer was seen to write after the last step that is done."""
        with self._lock:
            last = None if self._last_done is None else self._steps.get(self._last_done)
            return [
                n
                for n, one in steps.items()
                if last and one.since > last.since and one.written > last.written
            ]

    def unfinished(self) -> list[int]:
        with self._lock:
            return sorted(number for number, step in self._steps.items() if not step.is_done)

    def done(self, number: int, step: Sighting) -> None:
        """Lets go of the step that was done before this one."""
        with self._lock:
            if step.is_done or self._steps.get(number) is not step:
                return
            step.is_done, before, self._last_done = True, self._last_done, number
            if before != number and before in self._steps and self._steps[before].is_done:
                self._release(before)

    def has_changed(self, steps: dict[int, Sighting]) -> bool:
        """Whether any of these steps is no longer as it was."""
        with self._lock:
            self.look()
            return any(
                self._steps.get(number) is not step or not (self.held or self._is_there(number))
                for number, step in steps.items()
            )

    def may_be_unfinished(self, number: int) -> bool:
        with self._lock:
            step = self._steps[number]
            return not self._is_overtaken(number) and time.monotonic() - step.since < PATIENCE_SECONDS

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        stop, usual = threading.Event(), sys.getswitchinterval()
        thread = threading.Thread(target=self._keep_looking, args=(stop,), name="watcher", daemon=True)
        thread.start()
        try:
            sys.setswitchinterval(SWITCH_SECONDS)
            yield
        finally:
            sys.setswitchinterval(usual)
            stop.set()
            thread.join()

    def _keep_looking(self, stop: threading.Event) -> None:
        shortest = LOOK_SECONDS if storage.is_local(self.source) else BUCKET_LOOK_SECONDS
        said = ""
        while not stop.wait(max(shortest, sum(map(len, self._listed.values())) / FILES_PER_SECOND)):
            try:
                self.look()
                said = ""
            # It may pass, as a step's temporary name does, and the trainer does not wait.
            except (StorageError, UserError, CheckpointError) as error:
                if said != str(error):
                    log.warning("%s. Trying again.", (said := str(error)).rstrip("."))
            except Exception as error:
                self._failure = error
                return

    def _choose_place(self, now: float) -> None:
        place = holding.find_held(self.source, self._target)
        if not (place or self._listed):
            return
        if not place:
            file = next(iter(self._listed[max(self._listed)]))
            place = holding.choose_place(self.source, self._target, file)
        if place:
            self._claim = Claim(place)
            for number, files in list_files(place).items():
                self._steps[number] = Sighting(stamps_of(place, files), now)
        else:
            log.warning(
                "No hard link can be made to the files of %s, so have the trainer keep each step until it "
                "is compressed.",
                self.source,
            )
        self.held, self._has_chosen = place, True

    def _update(self, number: int, files: Stamps, now: float) -> None:
        old = self._steps.get(number)
        if old and files.items() <= old.files.items():
            if not self._follows_removal(number, old, files, now):
                return
            if not files:
                if not old.is_done:
                    log.warning("Step %d has left the source before it was compressed.", number)
                del self._steps[number]
                return
            now = old.since
        if self.held:
            holding.hold(self.source, self.held, files, old.files if old else ())
        self._steps[number] = Sighting(files, now)

    def _follows_removal(self, number: int, old: Sighting, files: Stamps, now: float) -> bool:
        """Whether to forget the files of a step that have left the source."""
        shrinking, old.shrinking = old.shrinking, None
        if files == old.files:
            return False
        if old.is_done:
            return not files and number != self._last_done
        if not self.held:
            return True
        if not files or number != max(self._listed):  # the trainer is deleting the step
            return False
        # A marker of an unfinished save is removed, and then nothing more happens.
        old.shrinking = shrinking if shrinking and shrinking[0] == files else (files, now)
        return now - old.shrinking[1] >= SETTLE_SECONDS

    def _has_waited(self, number: int, is_last: bool) -> bool:
        step, is_overtaken = self._steps[number], self._is_overtaken(number)
        quiet = time.monotonic() - step.since
        if step.shrinking and not is_last:
            return False
        # Of a step that has left the source, no later call would find anything.
        if is_last and (is_overtaken or number not in self._listed):
            return True
        if quiet >= (OVERTAKEN_SECONDS if is_overtaken else PATIENCE_SECONDS):
            return True
        if not (is_overtaken or is_last) and (quiet < SETTLE_SECONDS or step.is_doubtful):
            return False
        before = max((other for other in self._steps if other < number), default=number)
        # Orbax's count of files varies from step to step, but its commit leaves no doubt.
        has_all_files = is_stock(list(step.files)) or len(step.files) >= len(self._steps[before].files)
        return has_all_files and self._is_whole(number)

    def _is_overtaken(self, number: int) -> bool:
        """Whether the trainer has written to another step since. After a rollback that has a lower number."""
        return number != max(self._steps, key=lambda other: (self._steps[other].since, other))

    def _is_whole(self, number: int) -> bool:
        step, oldest = self._steps[number], self._steps[min(self._steps)]
        if step.is_whole is None:
            step.is_whole = is_whole_step(self.folder, list(step.files), list(oldest.files))
        return step.is_whole

    def _is_there(self, number: int) -> bool:
        files = self._steps[number].files
        return (
            storage.is_file(f"{self.held}/{min(files)}") if self.held else self._listed.get(number) == files
        )

    def _release(self, number: int) -> None:
        if self.held:
            holding.release(self.held, self._steps[number].files)
