"""Saves a run's steps in both tiers while training goes on, and gives up old exact copies."""

import bisect
import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from yalm_jax import excp
from yalm_jax.errors import UserError
from yalm_jax.excp.arrays import Box, Snapshot, host
from yalm_jax.excp.chain import PendingItem, stored_snapshot, writer_of
from yalm_jax.excp.format import Step, remove_item, remove_step
from yalm_jax.excp.guessing.guess import optax_roles
from yalm_jax.parallel import collectives
from yalm_jax.parallel.faults import is_device_fault, is_from_runtime
from yalm_jax.parallel.peers import is_shared, peers
from yalm_jax.run.checkpoints import CHAIN, EXACT
from yalm_jax.run.clock_steps import write_mark
from yalm_jax.run.retention import Retention
from yalm_jax.train.saving.probes import ProbeQueue
from yalm_jax.train.setup import Setup
from yalm_jax.train.stability.signals import StopRequest

MAX_FAILED_SAVES = 3
"""In a row, each with no tier committed."""

log = logging.getLogger(__name__)


class SavesFailingError(UserError):
    exit_status = 6


class _Lane:
    """A thread that does its jobs in order, and agrees with the same thread of the other processes."""

    def __init__(self, name: str) -> None:
        self.thread, self._line = ThreadPoolExecutor(1, name), collectives.Line()

    def submit(self, work: Callable[[], object]) -> Future[None]:
        def run() -> None:
            with self._line.in_use():
                work()

        return self.thread.submit(run)


@dataclasses.dataclass
class _Item(PendingItem):
    """An item whose manifest needs more than its blobs to be stored first."""

    complete: Callable[[], None] = lambda: None

    def write_blobs(self) -> None:
        super().write_blobs()
        self.complete()


class Saver:
    """Copies a state to the host once, and writes it on one thread and compresses it on another.

    The exact tier commits before the codec starts, never waits for it, and is not lost with it. A failure is
    reported at once, and training goes on. Every process makes the same calls.
    """

    def __init__(
        self,
        setup: Setup,
        chain: excp.Chain,
        probes: ProbeQueue,
        stop: StopRequest,
        saved: dict[int, list[str]],
        clock_steps: list[int],
        is_milestone: Callable[[int], bool],
    ) -> None:
        """`saved` has the items of each step that the folder holds, and the clock saved the `clock_steps`.

        A milestone stays, and stays exact.
        """
        self._is_milestone, self._retention = is_milestone, Retention(setup.config.checkpoint, is_milestone)
        self._folder, self._committer, self._config = setup.folder, setup.committer, setup.config.checkpoint
        self._watching, self._probes, self._stop = setup.watchdog.watching, probes, stop
        self._watchdog = setup.watchdog
        self._series = {EXACT: writer_of(excp.Chain("lossless")), CHAIN: writer_of(chain)}
        self._last_step = setup.config.last_step
        self._is_lossy = self._config.chosen_codec().is_lossy
        self._resumes_from = EXACT if self._config.exact_steps and self._is_lossy else CHAIN
        clock_steps = [step for step in clock_steps if not is_milestone(step)]
        self._saved = {step: set(items) for step, items in saved.items() if step not in clock_steps}
        self._clock_steps, self._lock = set(clock_steps), threading.RLock()
        self._writer, self._codec = _Lane("checkpoints"), _Lane("codec")
        self._uploader = ThreadPoolExecutor(1, "logs")
        self._logs: Future[None] | None = None
        self._writing: list[Future[None]] = []
        self._compressing: list[Future[None]] = []
        self._unconcluded: list[int] = []
        self._steps, self._healthy_until = sorted(saved), 0
        self._failed_saves, self._failure, self._is_closing = 0, "", False

    def save(self, step: int, state: Any) -> None:
        """Saves the tiers that the step does not have yet. The state may be donated afterwards."""
        logs, has = self._begin(step), set(self._saved.get(step, ()))
        exact_item = EXACT if self._is_lossy else CHAIN
        has_exact_tier = (
            self._resumes_from == exact_item or self._stop.agreed is not None or self._is_milestone(step)
        )
        if not has_exact_tier:  # nothing is gained by holding a second copy meanwhile
            self._await_codec(step)
        snapshot, written = self._snapshot(state), logs
        if has_exact_tier and exact_item not in has:
            written = self._write(functools.partial(self._commit, step, exact_item, snapshot))
        self._await_codec(step)
        self._unconcluded.append(step)
        if self._is_lossy and CHAIN not in has:
            if has_exact_tier and isinstance(snapshot, Snapshot):
                snapshot = snapshot.without(self._series[CHAIN].unneeded(snapshot))
            self._compress(step, lambda: snapshot, written, may_fall_back=not has_exact_tier)
        if (self._config.keep_every or self._config.keep_last) and self._folder.is_writer:
            # On the codec's thread, which then cannot be reading a parent.
            self._codec.thread.submit(self._drop_old_steps, written)
        if self._failed_saves == MAX_FAILED_SAVES - 1:
            self.wait()  # rather than train through another interval first

    def save_by_clock(self, step: int, state: Any) -> None:
        """Saves a step exactly, until a later one replaces it. It neither waits for the codec nor goes to it.

        If it fails, the run is no worse off than without it, so that does not count towards stopping the run.
        """
        self._begin(step)
        self._write(functools.partial(self._commit, step, EXACT, self._snapshot(state), by_clock=True))

    def is_writing(self) -> bool:
        """Whether a save would have to wait for an earlier write. It raises what has ended a thread's job."""
        for job in (*self._writing, *self._compressing):
            if job.done():
                job.result()
        self._writing = [job for job in self._writing if not job.done() or job.exception()]
        return bool(self._writing)

    def catch_up(self, state: Any) -> None:
        """Compresses the steps that an earlier launch left with their exact tier alone, from that tier."""
        for step in [step for step, items in self._saved.items() if items == {EXACT}]:
            directory = f"{self._committer.checkpoints}/{step}/{EXACT}"
            layout = self._series[CHAIN].layout(state, optax_roles(state))
            unneeded = self._series[CHAIN].unneeded(layout)
            self._compress(step, functools.partial(stored_snapshot, directory, layout, unneeded))

    def mark_healthy(self, until: int) -> None:
        """Says that the steps up to this one are sound, so that older exact copies may go."""
        before, self._healthy_until = self._healthy_until, max(self._healthy_until, until)
        if bisect.bisect(self._steps, before) < bisect.bisect(self._steps, until):
            self._write(self._drop_replaced)

    def wait(self) -> None:
        """Waits for the saves so far, and stops the run if they keep failing."""
        while self._writing:
            self._writing.pop(0).result()
        self._conclude()

    def finish(self, step: int, state: Any) -> None:
        """Waits for the last save. No later one can make up for it, so it is tried twice if need be."""

        def is_resumable() -> bool:
            self.wait()
            enough = EXACT if self._stop.agreed and self._is_lossy else self._resumes_from
            return step in self._clock_steps or bool(self._saved.get(step, set()) & {enough, EXACT})

        if not is_resumable():
            self.save(step, state)
        if not is_resumable():
            with peers.together():
                raise UserError(f"{self._failure} Mend the cause and run the same command to resume.")

    @contextlib.contextmanager
    def running(self) -> Iterator["Saver"]:
        """Ends with no save under way. After an error, the codec leaves its work to the next launch."""
        is_in_step = has_devices = True
        try:
            yield self
        except BaseException as error:
            self._is_closing, is_in_step = True, jax.process_count() == 1 or is_shared(error)
            has_devices = not is_device_fault(error)
            raise
        finally:
            if not (is_in_step and has_devices):
                self._probes.close()
            elif self._compressing:
                self._probes.serve_until(self._compressing[-1], self._watchdog)
            self._writer.thread.shutdown()
            self._codec.thread.shutdown(wait=is_in_step)
            self._uploader.shutdown()

    def _begin(self, step: int) -> Future[None]:
        """Waits until the last snapshot is written, and starts to upload the logs beside the new one."""

        def upload() -> None:
            with self._watching("Uploading the logs"):
                self._folder.publish()

        while self._writing:
            self._writing.pop(0).result()
        self._steps.append(step)
        self._writing.append(logs := self._uploader.submit(upload))
        self._logs = logs
        return logs

    def _snapshot(self, state: Any) -> Snapshot | Exception:
        return _attempt(lambda: self._series[CHAIN].snapshot(state, optax_roles(state), whole=True))

    def _await_codec(self, step: int) -> None:
        goes_on = step < self._last_step and not self._stop.agreed
        if goes_on and not all(job.done() for job in self._compressing):
            self._series[CHAIN].warn_once(
                f"Step {step} is due while an earlier one is still being compressed, so training waits. "
                "To spare it that, raise checkpoint.every or give each process more cores.",
                topic="waiting",
            )
        self._conclude()

    def _conclude(self) -> None:
        """Waits for the codec, and counts the saves that it was the last part of."""
        while self._compressing:
            self._probes.serve_until(job := self._compressing.pop(0), self._watchdog)
            job.result()
        while self._unconcluded:
            self._failed_saves = 0 if self._unconcluded.pop(0) in self._saved else self._failed_saves + 1
        if self._failed_saves >= MAX_FAILED_SAVES:
            with peers.together():
                raise SavesFailingError(
                    f"The run stops, because {MAX_FAILED_SAVES} saves in a row have failed. {self._failure} "
                    "Mend the cause and run the same command to resume."
                )

    def _write(self, work: Callable[[], object]) -> Future[None]:
        self._writing.append(self._writer.submit(work))
        return self._writing[-1]

    def _compress(
        self,
        step: int,
        source: Callable[[], Snapshot | Exception],
        after: Future[None] | None = None,
        may_fall_back: bool = False,
    ) -> None:
        """Queues a step for the codec. If that fails or a stop comes, `may_fall_back` stores it exactly."""

        def work() -> None:
            if after:
                after.result()
            can_wait = may_fall_back or EXACT in self._saved.get(step, ())
            is_put_off = can_wait and collectives.on_any_process(self._is_ending())
            if not is_put_off:
                with self._watching("Opening a checkpoint"):
                    snapshot = _attempt(source)
                if self._commit(step, CHAIN, snapshot, can_wait):
                    return
            if may_fall_back:
                self._commit(step, EXACT, source())

        self._compressing.append(self._codec.submit(work))

    def _commit(
        self,
        step: int,
        item: str,
        snapshot: Snapshot | Exception,
        can_wait: bool = False,
        by_clock: bool = False,
    ) -> bool:
        """Encodes and commits an item on all processes or on none. One that `can_wait` yields to a stop."""
        series, is_new_step = self._series[item], step not in self._saved
        work = "Compressing a checkpoint" if series.codec.is_lossy else "Writing a checkpoint"

        def complete() -> None:
            if by_clock and self._folder.is_writer:
                write_mark(pending.directory, pending.id)
            if self._logs:  # a checkpoint's rows must be stored before it is
                with self._watchdog.waiting():
                    self._logs.result()

        try:
            with self._watching(work), collectives.all_or_none(f"save step {step}"):
                if isinstance(snapshot, Exception):
                    raise snapshot
                snapshot = self._until_the_end(snapshot) if can_wait else snapshot
                evaluate = self._probes.evaluator(snapshot, self._watchdog) if series.probe else None
                pending = series.encode_protected(snapshot, self._committer.staging(step, item), evaluate)
                self._committer.commit(step, item, _Item(**vars(pending), complete=complete), is_new_step)
        except Exception as error:  # whatever is wrong with one tier, the other and training go on
            if is_device_fault(error):
                raise
            if not (can_wait and collectives.on_any_process(self._is_ending())):
                self._report(step, item, error)
            if self._folder.is_writer:
                # If this fails too, the next launch clears it.
                with self._watching("Clearing a failed save"), contextlib.suppress(OSError):
                    self._committer.discard(step, item, is_new_step)
            return False
        with self._lock:
            if by_clock:
                self._clock_steps.add(step)
            else:
                self._saved.setdefault(step, set()).add(item)
        self._drop_replaced()
        return True

    def _report(self, step: int, item: str, error: Exception) -> None:
        tier = "exact" if item == EXACT else "compressed"
        problem = str(error).rstrip(".") or type(error).__name__
        if not self._failure.startswith(f"Step {step} "):
            self._failure = f"Step {step} was not saved: {problem}."
        log.error("Step %d was not saved: %s (its %s tier).", step, problem, tier)
        self._folder.record_event("save_failed", step=step, item=item, problem=problem)

    def _is_ending(self) -> bool:
        return bool(self._is_closing or self._stop.heard or self._stop.agreed)

    def _until_the_end(self, snapshot: Snapshot) -> Snapshot:
        """A snapshot that stops its encoder, at the next tile, once the launch is ending."""

        def read(reader: host.Reader, box: Box) -> np.ndarray:
            if self._is_ending():
                raise excp.CheckpointError("The launch is ending.")
            return reader(box)

        return snapshot.reading(
            {path: functools.partial(read, a.read) for path, a in snapshot.arrays().items()}
        )

    def _fallback(self) -> int:
        """The newest step that is healthy and has the tier that a resume would take, or 0."""
        with self._lock:
            resumable = [n for n, items in self._saved.items() if self._resumes_from in items]
        return max((n for n in resumable if n <= self._healthy_until), default=0)

    def _drop_old_steps(self, after: Future[None]) -> None:
        after.result()
        try:
            # No exact copy may go while the steps are read. The deletions, which may be many, need no lock.
            with self._lock, self._watching("Choosing old steps"):
                drops = self._retention.drop(self._folder.steps(), self._fallback())
                step = next(drops, None)
            while step is not None and not self._is_ending():
                with self._lock:
                    self._saved.pop(step, None)
                with self._watching("Dropping an old step"):
                    step = next(drops, None)
        except Exception as error:  # what stays only takes room, and the next save tries again
            log.warning("Old steps stay for now: %s", error)

    def _drop_replaced(self) -> None:
        with self._lock:
            self._drop_clock_steps()
            self._drop_old_exact()

    def _drop_clock_steps(self) -> None:
        """One goes whole once a later step that a resume would take has committed and is healthy."""
        exact = self._clock_steps.union(n for n, items in self._saved.items() if EXACT in items)
        newest = max([self._fallback(), *(n for n in exact if n <= self._healthy_until)])
        for step in sorted(n for n in self._clock_steps if n < newest and self._folder.is_writer):
            try:
                with self._watching("Dropping an exact copy"):
                    remove_step(Step(self._committer.checkpoints, str(step)))
            except OSError as error:
                log.warning("Step %d, which the clock saved, stays for now: %s", step, error)
                return
            self._clock_steps.remove(step)

    def _drop_old_exact(self) -> None:
        """An exact copy goes once a later step that a resume would take has committed and is healthy."""
        saved, keep, fallback = self._saved, self._config.exact_steps, self._fallback()
        holders = sorted(n for n, items in saved.items() if EXACT in items)
        for step in holders[: -keep or None] if self._resumes_from == EXACT else holders:
            is_replaced = step < fallback and CHAIN in saved[step] and not self._is_milestone(step)
            if is_replaced and self._folder.is_writer:
                try:
                    with self._watching("Dropping an exact copy"):
                        remove_item(Step(self._committer.checkpoints, str(step)), EXACT)
                except OSError as error:
                    log.warning("The exact copy of step %d stays for now: %s", step, error)
                    return
                saved[step].remove(EXACT)


def _attempt(work: Callable[[], Snapshot | Exception]) -> Snapshot | Exception:
    """The error in place of the snapshot, for all processes to learn of when they commit.

    The devices' own errors are no failure of a save, and end the launch.
    """
    try:
        return work()
    except Exception as error:
        if is_from_runtime(error):
            raise
        return error
