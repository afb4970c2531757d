"""The data and the rate of the steps ahead, as planned at a launch and again after each rollback."""

import bisect
import functools
from collections.abc import Generator

from yalm_jax.config.curriculum import Shape
from yalm_jax.data.phases import phased_stream, readable_from
from yalm_jax.run.phases import Phases
from yalm_jax.train.batches import Batch
from yalm_jax.train.setup import Setup
from yalm_jax.train.state import Progress


class DataPlan:
    """Every process makes the same one, from the record as it was and the state that was restored."""

    def __init__(self, setup: Setup, before: Phases, progress: Progress) -> None:
        config, corpus = setup.config, setup.corpus
        self._setup = setup
        self._step, self._position = progress.step, progress.position
        self.phases = before.replanned(config, corpus, setup.rollback_log, progress.step, progress.position)
        splits = [source.store.split("train") for source in corpus.sources]
        by_fingerprint = dict(zip(corpus.fingerprints, splits, strict=True))
        self.stream = phased_stream(self.phases.data, by_fingerprint, config.seed, setup.boundary)
        self.readable_from = readable_from(self.phases.data, by_fingerprint)
        """Earlier positions have sources that this launch lacks, or shorter windows."""
        self.end = self.phases.position_after(max(config.steps, progress.step))
        """The position after the run's last step."""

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

        return bisect.bisect_left(range(self.end + 1), True, self._position, key=has_repeated)
