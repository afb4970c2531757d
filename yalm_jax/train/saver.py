"""Saves a run's steps in both tiers, and gives up old exact copies."""

import bisect
import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from yalm_jax import excp
from yalm_jax.config.schema import CheckpointConfig
from yalm_jax.errors import UserError
from yalm_jax.excp.chain import encode_item
from yalm_jax.excp.format import PendingItem, Step, remove_item
from yalm_jax.parallel.peers import peers
from yalm_jax.run.checkpoints import CHAIN, EXACT
from yalm_jax.run.folder import RunFolder
from yalm_jax.train.commit import Committer
from yalm_jax.train.watchdog import Watchdog

MAX_FAILED_SAVES = 3
"""In a row, each with no tier committed."""

log = logging.getLogger(__name__)


class SavesFailingError(UserError):
    exit_status = 6


class Saver:
    """Encodes on the calling thread, and writes and commits on another. Every process makes the same calls.

    The exact tier is on its way to storage before the codec starts, and neither's failure touches the other.
    A failure is reported at once, and training goes on.
    """

    def __init__(
        self,
        folder: RunFolder,
        committer: Committer,
        config: CheckpointConfig,
        chain: excp.Chain,
        watchdog: Watchdog,
        saved: dict[int, list[str]],
    ) -> None:
        """`saved` has the items of each step that the folder holds."""
        self._folder, self._committer, self._config, self._watchdog = folder, committer, config, watchdog
        self._chains = {EXACT: excp.Chain("lossless"), CHAIN: chain}
        self._resumes_from = EXACT if config.exact and config.chosen_codec().is_lossy else CHAIN
        self._saved = {step: set(items) for step, items in saved.items()}
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._pending: list[Future[None]] = []
        self._steps, self._healthy_until = sorted(saved), 0
        self._failed_saves, self._failure = 0, ""

    def save(self, step: int, state: Any) -> None:
        """Saves the tiers that the step does not have yet. The state may be donated afterwards."""
        self.wait()
        has = set(self._saved.get(step, ()))
        self._steps.append(step)
        self._failure = ""
        self._submit(
            "Uploading the logs", self._folder.publish
        )  # a checkpoint's rows must be stored before it is
        if self._resumes_from == EXACT and EXACT not in has:
            self._start(step, EXACT, state)
        is_encoded = CHAIN in has or self._start(step, CHAIN, state)
        if not is_encoded and self._resumes_from == CHAIN and EXACT not in has:
            self._start(step, EXACT, state)
        self._submit("Dropping exact copies", lambda: self._conclude(step))
        if self._failed_saves == MAX_FAILED_SAVES - 1:
            self.wait()  # rather than train through another interval first

    def mark_healthy(self, until: int) -> None:
        """Says that the steps up to this one are sound, so that older exact copies may go."""
        before, self._healthy_until = self._healthy_until, max(self._healthy_until, until)
        if bisect.bisect(self._steps, before) < bisect.bisect(self._steps, until):
            self._submit("Dropping exact copies", self._drop_old_exact)

    def wait(self) -> None:
        """Waits for the saves so far, and stops the run if they keep failing."""
        while self._pending:
            self._pending.pop(0).result()
        if self._failed_saves >= MAX_FAILED_SAVES:
            with peers.together():
                raise SavesFailingError(
                    f"The run stops, because {MAX_FAILED_SAVES} saves in a row have failed. {self._failure} "
                    "Mend the cause and run the same command to resume."
                )

    def finish(self, step: int, state: Any) -> None:
        """Waits for the last save. No later one can make up for it, so it is tried twice if need be."""

        def is_resumable() -> bool:
            self.wait()
            return bool(self._saved.get(step, set()) & {self._resumes_from, EXACT})

        if not is_resumable():
            self.save(step, state)
        if not is_resumable():
            with peers.together():
                raise UserError(f"{self._failure} Mend the cause and run the same command to resume.")

    def close(self) -> None:
        self._thread.shutdown()

    def _start(self, step: int, item: str, state: Any) -> bool:
        """Encodes an item and queues its commit. Returns whether it could be encoded."""
        pending: PendingItem | Exception
        try:
            with self._watchdog.watching("Encoding a checkpoint", item):
                pending = encode_item(self._chains[item], state, self._committer.staging(step, item))
        except Exception as error:  # whatever is wrong with a codec, the other tier and training go on
            pending = error
        self._submit(f"Writing a checkpoint's item `{item}`", lambda: self._commit(step, item, pending))
        return isinstance(pending, PendingItem)

    def _submit(self, name: str, work: Callable[[], None]) -> None:
        def watched() -> None:
            with self._watchdog.watching(name):
                work()

        self._pending.append(self._thread.submit(watched))

    def _commit(self, step: int, item: str, pending: PendingItem | Exception) -> None:
        try:
            self._committer.commit(step, item, pending, is_new_step=step not in self._saved)
        except Exception as error:
            tier = "exact" if item == EXACT else "compressed"
            problem = str(error).rstrip(".") or type(error).__name__
            self._failure = self._failure or f"Step {step} was not saved: {problem}."
            log.error("Step %d was not saved: %s (its %s tier).", step, problem, tier)
            self._folder.record_event("save_failed", step=step, item=item, problem=problem)
            if self._folder.is_writer:
                with contextlib.suppress(OSError):  # the next launch clears it
                    self._committer.discard(step, item, is_new_step=step not in self._saved)
        else:
            self._saved.setdefault(step, set()).add(item)

    def _conclude(self, step: int) -> None:
        self._failed_saves = 0 if step in self._saved else self._failed_saves + 1
        self._drop_old_exact()

    def _drop_old_exact(self) -> None:
        """An exact copy goes once a later step that a resume would take has committed and is healthy."""
        saved, keep = self._saved, self._config.exact
        healthy = [
            n for n, items in saved.items() if n <= self._healthy_until and self._resumes_from in items
        ]
        holders = sorted(n for n, items in saved.items() if EXACT in items)
        for step in holders[: -keep or None] if self._resumes_from == EXACT else holders:
            if step < max(healthy, default=0) and CHAIN in saved[step] and self._folder.is_writer:
                try:
                    remove_item(Step(self._committer.checkpoints, str(step)), EXACT)
                except OSError as error:
                    log.warning("The exact copy of step %d stays for now: %s", step, error)
                    return
                saved[step].remove(EXACT)
