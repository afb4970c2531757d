"""Restores a run's state at a launch or in a rollback. The folder changes only once that has succeeded."""

import dataclasses
import functools
import logging
import secrets
from collections.abc import Callable, Iterable

from yalm_jax.config.schema import Config
from yalm_jax.errors import DamagedError, PeerError, UserError, require
from yalm_jax.excp.arrays.trees import PyTree
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.restore import decode_state
from yalm_jax.excp.format.manifest import Manifest
from yalm_jax.excp.history import CHAIN, Copies, is_archived
from yalm_jax.parallel import peers
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.rewind import rewind
from yalm_jax.run.rollback_log import RollbackLog
from yalm_jax.run.weights import require_trainable
from yalm_jax.train.programs import TrainingPrograms
from yalm_jax.train.saving.saved import SavedStep, survey
from yalm_jax.train.stability.watchdog import Watchdog
from yalm_jax.train.state import RunState, first_state

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Restorer:
    """Every process makes the same calls."""

    config: Config
    programs: TrainingPrograms
    folder: RunFolder
    watchdog: Watchdog
    is_milestone: Callable[[int], bool]
    """For the steps of runs from before milestones were marked."""

    def resume(self, rollback_log: RollbackLog) -> RunState:
        """The newest state that restores. It ends an interrupted rollback, and sets damaged steps aside."""
        folder, history = self.folder, self.folder.history
        saved = survey(history)
        candidates = [n for n in reversed(saved) if rollback_log.keeps(n)]
        require(
            candidates or not (rollback_log.pending and rollback_log.target),
            f"{folder.address} was going back to step {rollback_log.target}, which is gone. Put it back into "
            f'{history.folder}. Or, to go on from the newest step, set "pending" to false and "decision" to '
            "null in rollbacks.json.",
        )
        if candidates and candidates[0] < self.config.last_step:
            # To pass an archived step over would set aside a sound history unasked.
            fix = f"Go back with `yalm rollback {folder.address} --to STEP`, or choose another run_dir."
            peers.on_first(lambda: require_trainable(folder.address, history.steps(), candidates[0], fix))
        state = self.restore_first(saved, candidates)
        if rollback_log.decision:
            skip_to_end_of_trouble(rollback_log, state)
        with self.watchdog.watching("Moving checkpoints"), peers.together():
            if rollback_log.pending or rollback_log.decision:
                rewind(folder, rollback_log)
            if folder.is_writer:
                history.clear_unfinished()
                if candidates and candidates[0] != state.progress.step:
                    shelter = f"{folder.address}/damaged/{candidates[0]}-{secrets.token_hex(4)}"
                    history.set_aside(state.progress.step, shelter)
                    log.warning("Moved the steps after %d to %s.", state.progress.step, shelter)
        return state

    def restore_first(self, saved: dict[int, SavedStep], candidates: Iterable[int]) -> RunState:
        """The first of these steps that restores, or step 0 if there is no candidate at all.

        Only damage and the codec `archive` make it go on to the next. Storage that fails says nothing about
        a step, and is an error.
        """
        problems: list[tuple[int, str]] = []
        archived = ""
        for step in candidates:
            items, directory = self._items_to_try(step, saved[step]), f"{self.folder.history.folder}/{step}"
            if not items:
                problems.append((step, f"Step {step} has lost its files."))
            is_trained_on = CHAIN in items and step < self.config.last_step
            if is_trained_on and peers.on_first(functools.partial(is_archived, f"{directory}/{CHAIN}")):
                archived = "What the codec `archive` stored is too noisy to train on. "
                items = [item for item in items if item != CHAIN]
            if not items:
                continue
            copies = Copies([f"{directory}/{item}" for item in items])
            with self.watchdog.watching("Restoring a checkpoint"), peers.together():
                try:
                    state = self._restore(copies)
                except (DamagedError, PeerError) as error:
                    log.warning("Step %d cannot be restored: %s", step, error)
                    problems += [(step, problem) for problem in [*copies.problems, str(error)]]
                    continue
            problems += [(step, problem) for problem in copies.problems]
            for damaged, problem in problems:
                self.folder.record_event("damaged_checkpoint", step=damaged, problem=problem)
            lossy = f"lossy, from a {state.kind} of the compressed chain"
            log.info("Resuming from step %d (%s).", step, "exact" if state.kind == "exact" else lossy)
            return state
        with peers.together():
            if problems or archived:
                damage = f"{problems[0][1]} " if problems else ""
                raise UserError(
                    f"No checkpoint of {self.folder.address} restores. {damage}{archived}"
                    f"Put the damaged files back, or move {self.folder.history.folder} away to start again."
                )
        return RunState.new(self.config, first_state(self.programs))

    def restore(self, directory: str) -> RunState:
        """The state in one item's directory."""
        return self._restore(Copies([directory]))

    def _restore(self, copies: Copies) -> RunState:
        def decode(checkpoint: Checkpoint) -> tuple[Manifest, Callable[[], PyTree]]:
            target = RunState.template(self.config, self.programs.abstract_state, checkpoint.manifest.leaves)
            return checkpoint.manifest, decode_state(checkpoint, target, weights_only=False)

        manifest, finish = copies.read(decode, together=True, request="the run's state")
        state = RunState.from_tree(self.config, finish(), manifest.kind)
        state.dropped = manifest.dropped()
        return state

    def _items_to_try(self, number: int, step: SavedStep) -> list[str]:
        """Best first, unless `checkpoint.exact=0` asks for a resume from the chain."""
        options = self.config.checkpoint
        is_milestone = step.is_milestone or self.is_milestone(number)
        return step.items if options.exact_steps or options.exact_every or is_milestone else step.items[::-1]


def skip_to_end_of_trouble(rollback_log: RollbackLog, state: RunState) -> None:
    """Adds to a rollback's decision the part that needs the restored state: where its skip begins."""
    assert rollback_log.decision
    rollback_log.target, rollback_log.decision["kind"] = state.progress.step, state.kind
    if state.progress.position < rollback_log.decision["skip_until"]:
        rollback_log.skip(state.progress.position, rollback_log.decision["skip_until"])
