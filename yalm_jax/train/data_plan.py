"""The data and the rate of the steps ahead, as planned at a launch and again after each rollback."""

import logging
from typing import Any

from yalm_jax.data.phases import phased_stream, readable_from
from yalm_jax.run.phases import Phases
from yalm_jax.run.resolve import Changes, differences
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

    def ramp_factor(self, step: int) -> float:
        """A step's rate over the schedule's."""
        return self.phases.settings[-1].ramp_factor(step)

    def changes(self) -> Changes:
        """How this launch differs from the last, and from the one that trained the step that it resumes."""
        if not self._step:
            return self._setup.launch.changed
        then, now = self.phases.at(self._step), self.phases.settings[-1]
        return self._setup.launch.changed | differences(then.config, now.config)

    def announce(self) -> dict[str, Any]:
        """Logs what is to come, and returns what a change does to the rate, for the launch's event."""
        self._announce_data()
        self._warn_of_moved_skips()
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
        shapes = config.stages().stretches(step + 1, config.steps)
        end = self._setup.rollback_log.after(self._position, shapes, config.seq_len)
        log.info(
            "The run ends at step %s, after %s tokens.",
            f"{config.steps:,}",
            f"{self.phases.tokens_until(config.steps):,}",
        )
        for source, epochs in zip(self._setup.corpus.sources, self.stream.epochs(end), strict=True):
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
