"""Saves a run's steps in both copies while training goes on."""

import bisect
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from yalm_jax import excp
from yalm_jax.errors import UserError, is_device_fault, is_from_runtime
from yalm_jax.excp.arrays import host
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.snapshot import Snapshot
from yalm_jax.excp.chain.chain import writer_of
from yalm_jax.excp.chain.pending import PendingItem
from yalm_jax.excp.chain.restore import stored_snapshot
from yalm_jax.excp.format.steps import write_metadata
from yalm_jax.excp.history import CHAIN, EXACT_COPY, marks
from yalm_jax.excp.tools.inventory import tensors_of, worst_of
from yalm_jax.parallel import peers
from yalm_jax.train.saving.probes import ProbeQueue
from yalm_jax.train.saving.saved import SavedSteps, survey
from yalm_jax.train.setup import Setup
from yalm_jax.train.stability.signals import StopRequest
from yalm_jax.train.state import RunState

MAX_FAILED_SAVES = 3
"""In a row, each with no copy committed."""

log = logging.getLogger(__name__)


class SavesFailingError(UserError):
    exit_status = 6


class _Lane:
    """A thread that does its jobs in order, and agrees with the same thread of the other processes."""

    def __init__(self, name: str) -> None:
        self.thread, self._line = ThreadPoolExecutor(1, name), peers.Line()

    def submit(self, work: Callable[[], object]) -> Future[None]:
        def run() -> None:
            with self._line.in_use():
                work()

        return self.thread.submit(run)


class Saver:
    """Copies a state to the host once, and writes it on one thread and compresses it on another.

    The exact copy commits before the codec starts, never waits for it, and is not lost with it. A failure is
    reported at once, and training goes on. Every process makes the same calls.
    """

    def __init__(
        self,
        setup: Setup,
        stop: StopRequest,
        probes: ProbeQueue,
        state: RunState,
        is_milestone: Callable[[int], bool],
    ) -> None:
        """It serves from `state` to the launch's end or a rollback. It first pins earlier milestones."""
        config, programs, folder, watchdog = setup.config, setup.programs, setup.folder, setup.watchdog
        self._folder, self._history, self._config = folder, folder.history, config.checkpoint
        self._watchdog, self._watching, self._probes, self._stop = watchdog, watchdog.watching, probes, stop
        self._is_milestone, self._last_step, self._roles = is_milestone, config.last_step, programs.roles
        with self._watching("Listing the checkpoints"):
            peers.on_first(lambda: self._history.pin(is_milestone))
            steps, self._has_first_step = survey(self._history), peers.on_first(self._history.has_first_step)
        if state.progress.step and self._config.exact_steps and state.kind != "exact":
            # An exact copy that did not restore must not displace an older one.
            steps[state.progress.step].items = [CHAIN]
        self._saved, self._steps = SavedSteps(self._history, self._config, watchdog, steps), list(steps)

        is_seeded = config.init.path is None and not any(CHAIN in step.items for step in steps.values())
        chain = excp.Chain(
            self._config.codec,
            bits=self._config.bits,
            probe=probes.probe if self._config.uses_probe else None,
            max_loss_rise=self._config.max_loss_rise,
            max_divergence=self._config.max_divergence,
            max_error=self._config.max_error,
            keyframe_every=self._config.keyframe_every,
            exact=0,  # the exact copy is an item of its own
            initial={"params": programs.initial_params} if is_seeded else None,
        )
        writer_of(chain).is_probe_narrow = config.init.path is not None
        self._series = {EXACT_COPY: writer_of(excp.Chain("lossless")), CHAIN: writer_of(chain)}
        self._is_lossy = self._config.chosen_codec().is_lossy

        self._writer, self._codec = _Lane("checkpoints"), _Lane("codec")
        self._uploader = ThreadPoolExecutor(1, "logs")
        self._logs: Future[None] | None = None
        self._writing: list[Future[None]] = []
        self._compressing: list[Future[None]] = []
        self._unconcluded: list[int] = []
        self._failed_saves, self._failure, self._is_closing = 0, "", False

    def save(self, step: int, state: Any) -> None:
        """Saves the copies that the step does not have yet. The state may be donated afterwards."""
        logs, has = self._begin(step), self._saved.items_of(step)
        exact_item = EXACT_COPY if self._is_lossy else CHAIN
        has_exact_copy = (
            self._saved.resumes_from == exact_item
            or self._stop.agreed is not None
            or self._is_milestone(step)
        )
        if not has_exact_copy:  # nothing is gained by holding a second copy meanwhile
            self._await_codec(step)
        snapshot, written = self._snapshot(state), logs
        if has_exact_copy and exact_item not in has:
            written = self._write(functools.partial(self._commit, step, exact_item, snapshot))
        self._await_codec(step)
        self._unconcluded.append(step)
        if self._is_lossy and CHAIN not in has:
            if has_exact_copy and isinstance(snapshot, Snapshot):
                snapshot = snapshot.without(self._series[CHAIN].unneeded(snapshot))
            self._compress(step, lambda: snapshot, written, may_fall_back=not has_exact_copy)
        if (self._config.keep_every or self._config.keep_last) and self._folder.is_writer:
            # On the codec's thread, which then cannot be reading a parent.
            self._codec.thread.submit(self._drop_unwanted, written)
        if self._failed_saves == MAX_FAILED_SAVES - 1:
            self.wait()  # rather than train through another interval first

    def save_by_clock(self, step: int, state: Any) -> None:
        """Saves a step exactly, until a later one replaces it. It neither waits for the codec nor goes to it.

        If it fails, the run is no worse off than without it, so that does not count towards stopping the run.
        """
        self._begin(step)
        self._write(functools.partial(self._commit, step, EXACT_COPY, self._snapshot(state), by_clock=True))

    def is_writing(self) -> bool:
        """Whether a save would have to wait for an earlier write. It raises what has ended a thread's job."""
        for job in (*self._writing, *self._compressing):
            if job.done():
                job.result()
        self._writing = [job for job in self._writing if not job.done() or job.exception()]
        return bool(self._writing)

    def catch_up(self, state: Any) -> None:
        """Compresses the steps that an earlier launch left with their exact copy alone, from that copy."""
        for step in self._saved.lasting():
            if self._saved.items_of(step) == {EXACT_COPY}:
                directory = f"{self._history.folder}/{step}/{EXACT_COPY}"
                layout = self._series[CHAIN].layout(state, self._roles)
                unneeded = self._series[CHAIN].unneeded(layout)
                self._compress(step, functools.partial(stored_snapshot, directory, layout, unneeded))

    def mark_healthy(self, until: int) -> None:
        """Says that the steps up to this one are sound, so that older exact copies may go."""
        before = self._saved.healthy_until
        self._saved.healthy_until = max(before, until)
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
            enough = EXACT_COPY if self._stop.agreed and self._is_lossy else self._saved.resumes_from
            return bool(self._saved.items_of(step) & {enough, EXACT_COPY})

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
            self._is_closing, is_in_step = True, jax.process_count() == 1 or peers.is_shared(error)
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
        return _attempt(lambda: self._series[CHAIN].snapshot(state, self._roles, whole=True))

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
            can_wait = may_fall_back or EXACT_COPY in self._saved.items_of(step)
            is_put_off = can_wait and peers.on_any_process(self._is_ending())
            if not is_put_off:
                with self._watching("Opening a checkpoint"):
                    snapshot = _attempt(source)
                self._commit(step, CHAIN, snapshot, can_wait)
            if may_fall_back and CHAIN not in self._saved.items_of(step):
                self._commit(step, EXACT_COPY, source())

        self._compressing.append(self._codec.submit(work))

    def _commit(
        self,
        step: int,
        item: str,
        snapshot: Snapshot | Exception,
        can_wait: bool = False,
        by_clock: bool = False,
    ) -> None:
        """Encodes and commits an item on all processes or on none. One that `can_wait` yields to a stop."""
        series, is_new = self._series[item], step not in self._saved
        staged = self._history.staging(str(step), item)
        work = "Compressing a checkpoint" if series.codec.is_lossy else "Writing a checkpoint"
        try:
            with self._watching(work), peers.together(f"save step {step}"):
                if isinstance(snapshot, Exception):
                    raise snapshot
                snapshot = self._until_the_end(snapshot) if can_wait else snapshot
                evaluate = self._probes.evaluator(snapshot, self._watchdog) if series.probe else None
                pending = series.encode_protected(snapshot, f"{staged}/{item}", evaluate)
                pending.write_blobs()
                if self._logs:  # a checkpoint's rows must be stored before it is
                    with self._watchdog.waiting():
                        self._logs.result()
                if self._folder.is_writer:
                    if is_new:
                        self._describe_step(step, staged, pending, by_clock)
                    pending.write_manifest()
                    self._history.commit(str(step), staged, [item], is_new)
        except Exception as error:  # whatever is wrong with one copy, the other and training go on
            if is_device_fault(error):
                raise
            if not (can_wait and peers.on_any_process(self._is_ending())):
                self._report(step, item, error)
            if self._folder.is_writer:
                # On a full disk, the next item needs the room. If this fails too, the next launch clears it.
                with self._watching("Clearing a failed save"), contextlib.suppress(OSError):
                    self._history.discard(str(step), staged, [item], is_new)
            return
        self._saved.add(step, item, self._is_milestone(step), by_clock)
        if self._folder.is_writer and (worst := worst_of(tensors_of(pending.manifest()))):
            log.info(f"Compressed step {step}. Its worst tensor, {worst.name}, is off by {worst.error:.1%}.")
        self._drop_replaced()

    def _describe_step(self, step: int, staged: str, pending: PendingItem, by_clock: bool) -> None:
        """Writes a new step's metadata and marks, which so commit with its first item."""
        write_metadata(staged, (CHAIN, EXACT_COPY))
        if by_clock:
            marks.write(staged, marks.BY_CLOCK, id=pending.id)
        if self._is_milestone(step):
            marks.write(staged, marks.MILESTONE)
        if self._has_first_step and not self._saved.lasting():
            marks.write(staged, marks.FIRST)

    def _report(self, step: int, item: str, error: Exception) -> None:
        copy = "exact" if item == EXACT_COPY else "compressed"
        problem = str(error).rstrip(".") or type(error).__name__
        if not self._failure.startswith(f"Step {step} "):
            self._failure = f"Step {step} was not saved: {problem}."
        log.error("Step %d was not saved: %s (its %s copy).", step, problem, copy)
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

    def _drop_unwanted(self, after: Future[None]) -> None:
        after.result()
        self._saved.drop_unwanted(self._is_ending)

    def _drop_replaced(self) -> None:
        if self._folder.is_writer:
            self._saved.drop_replaced()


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
