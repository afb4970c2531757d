"""The data and the rate of the steps ahead, as planned at a launch and again after each rollback."""

import bisect
import dataclasses
import functools
import json
import logging
import zlib
from collections.abc import Generator
from typing import Any

from yalm_jax.config.curriculum import Shape
from yalm_jax.config.parse import show_value
from yalm_jax.data.phases import phased_stream, readable_from
from yalm_jax.model.config import ModelConfig
from yalm_jax.parallel import peers
from yalm_jax.run.phases import Phases
from yalm_jax.run.resolve import HARMLESS_KEYS, Changes, differences
from yalm_jax.train.batches import Batch
from yalm_jax.train.setup import Setup
from yalm_jax.train.state import Progress

log = logging.getLogger(__name__)


class DataPlan:
    """Every process makes the same one, from the record as it was and the state that was restored."""

    def __init__(self, setup: Setup, before: Phases, progress: Progress) -> None:
        config, corpus = setup.config, setup.corpus
        self._setup, self._before = setup, before
        self._step, self._position = progress.step, progress.position
        self.phases = before.replanned(config, corpus, setup.rollback_log, progress.step, progress.position)
        splits = [source.store.split("train") for source in corpus.sources]
        by_fingerprint = dict(zip(corpus.fingerprints, splits, strict=True))
        self.stream = phased_stream(self.phases.data, by_fingerprint, config.seed, setup.boundary)
        self.readable_from = readable_from(self.phases.data, by_fingerprint)
        """Earlier positions have sources that this launch lacks, or shorter windows."""
        self._end = self.phases.position_after(max(config.steps, progress.step))
        self._loss_hashes: dict[int, int] = {}

    def batches(self) -> Generator[tuple[int, Shape, Batch], None, None]:
        """Each step's position, shape and batch, which a thread reads ahead."""
        config = self._setup.config
        shapes = map(config.stages().shape_at, range(self._step + 1, config.last_step + 1))
        places = self._setup.rollback_log.place(self._position, shapes, config.seq_len)
        return self._setup.programs.batcher.prefetch(self.stream, places)

    def lr_factor(self, step: int) -> float:
        """A step's learning rate over the schedule's."""
        return self._setup.rollback_log.lr_factor * self.phases.settings[-1].ramp_factor(step)

    @functools.cached_property
    def repeats_from(self) -> int:
        """The first position ahead at which some source has been read through, or one after the run's end."""

        def has_repeated(position: int) -> bool:
            return max(self.stream.epochs(position)) >= 1

        return bisect.bisect_left(range(self._end + 1), True, self._position, key=has_repeated)

    def loss_hash(self, step: int) -> int:
        """A checksum of the settings that move a step's loss. If it changes, the guard learns anew."""
        phase = self.phases.data_phase_at(step)
        if phase.step not in self._loss_hashes:
            self._loss_hashes[phase.step] = self._loss_hash_of(phase.weights)
        return self._loss_hashes[phase.step]

    def _loss_hash_of(self, weights: tuple[tuple[str, float], ...]) -> int:
        """Checkpoints store it, so its form is fixed. It has no name and no path, since data may move."""
        config, boundary = self._setup.config, self._setup.boundary
        total = sum(weight for _, weight in weights)
        shares = [(key, round(weight / total, 9)) for key, weight in weights]
        masking = "starts" if boundary and boundary.begins_next else config.data.mask_documents
        # A guard that was off has not followed the loss.
        values: list[object] = [sorted(shares), masking, config.model.dropout, config.guard.enabled]
        values += [config.model.z_loss] if config.model.z_loss else []
        values += (
            [config.model.loss, config.model.loss_options] if config.model.loss != ModelConfig.loss else []
        )
        return zlib.crc32(json.dumps(values, sort_keys=True).encode())

    def record_launch(self, restored_from: str) -> None:
        """Announces what is to come, and writes it into the run's folder. A crash may follow any write."""
        setup, folder, changed = self._setup, self._setup.folder, self._changes()
        for key, (old, new) in changed.items():
            if key not in HARMLESS_KEYS:
                log.info("%s was %s, and is now %s.", key, show_value(old), show_value(new))
        self._announce_data()
        self._warn_of_moved_skips()
        of_rate = self._announce_rate()
        with setup.watchdog.watching("Recording the launch"), peers.together():
            # Before the config, since a repeated launch finds what has changed by that.
            self._record_rollback_log()
            if folder.is_writer and folder.metrics.path.exists():
                folder.metrics.cut_after(self._step)  # before the phases, which would misdescribe later rows
            # Before the config, which is all that an earlier release's run has to work its phases out from.
            folder.record_phases(self.phases)
            folder.record_setup(setup.config, setup.corpus.tokenizer)
            if restored_from == "seed":
                setup.record_event("start", self._step)
            else:
                setup.record_event("resume", self._step, kind=restored_from, changed=changed, **of_rate)
            folder.publish()
        if (factor := setup.rollback_log.lr_factor) != 1:
            log.info("After rollbacks, the learning rate is %.3g times the configured one.", factor)

    def _record_rollback_log(self) -> None:
        rollback_log = self._setup.rollback_log
        before = dataclasses.replace(rollback_log)
        if self._setup.launch.changed.keys() - HARMLESS_KEYS:
            # The step at which the settings change is the first to go back to, as a fork's first step is.
            rollback_log.target, rollback_log.trial = self._step, None
        rollback_log.skipped_steps = []  # from now on, those numbers mean other data
        if rollback_log != before:
            self._setup.folder.record_rollback_log(rollback_log)

    def _changes(self) -> Changes:
        """How this launch differs from the last, and from the one that trained the step that it resumes."""
        if not self._step:
            return self._setup.launch.changed
        then, now = self.phases.at(self._step), self.phases.settings[-1]
        return self._setup.launch.changed | differences(then.config, now.config)

    def _announce_rate(self) -> dict[str, Any]:
        """Logs what a change does to the rate, and returns that for the launch's event."""
        step, now = self._step, self.phases.settings[-1]
        then, factor = self.phases.at(step), self._setup.rollback_log.lr_factor
        if now.rate(step + 1) == then.rate(step + 1):
            return {}
        old, new = factor * then.rate(step), factor * now.scheduled(step + 1)
        if now.warm_from is not None and now.warm_after == step:
            steps = now.config.optimizer.warmup
            log.info(
                "The rate was %.4g, and the schedule now gives %.4g. It rises over %d steps.", old, new, steps
            )
        elif now.scheduled(step) < 0.9 * then.rate(step):
            log.warning(
                "The rate was %.4g, and drops at once to %.4g. `yalm cooldown` lowers it gradually.", old, new
            )
        return {"lr": [old, new]}

    def _announce_data(self) -> None:
        config, step = self._setup.config, self._step
        # Of the phases that follow one step, all but the last lie in a skip.
        ahead = {one.step: one for one in self.phases.data if max(1, step) <= one.step < config.steps}
        for phase in ahead.values():
            total = sum(weight for _, weight in phase.weights)
            shares = (
                f"{self.phases.sources[key]['name']} {100 * weight / total:.4g}%"
                for key, weight in phase.weights
            )
            log.info("After step %d, the data is %s.", phase.step, ", ".join(shares))
        log.info(
            "The run ends at step %s, after %s tokens.",
            f"{config.steps:,}",
            f"{self.phases.tokens_until(config.steps):,}",
        )
        for source, epochs in zip(self._setup.corpus.sources, self.stream.epochs(self._end), strict=True):
            tokens = f"{source.store.summaries['train'].tokens:,}"
            log.info(
                "Data: %s has %s training tokens, and ends the run at %.3g epochs.",
                source.name,
                tokens,
                epochs,
            )

    def _warn_of_moved_skips(self) -> None:
        for start, stop in self._setup.rollback_log.skips:
            was = [one for one in self._before.data if one.position < stop]
            if (
                start >= self._position
                and was
                and was != [one for one in self.phases.data if one.position < stop]
            ):
                log.warning(
                    "The data has changed, so the skip of positions %d to %d covers other text.", start, stop
                )
