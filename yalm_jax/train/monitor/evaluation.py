"""The losses that a run takes beside its steps, each on a fixed batch."""

import operator

import numpy as np

from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.stream import validation_rows
from yalm_jax.model.transformer import Params
from yalm_jax.run.held_out import open_set
from yalm_jax.run.logs import Row
from yalm_jax.train.programs import State, TrainingPrograms


class Evaluator:
    def __init__(self, config: Config, programs: TrainingPrograms, corpus: Corpus) -> None:
        self._programs, self._corpus, place = programs, corpus, programs.batcher.place
        self._held_out = [
            place(*validation_rows(source.store.split("validation"), config.seq_len, config.eval.tokens))
            for source in corpus.sources
        ]
        sources = [source.path for source in config.data.all_sources]
        sets = {
            one.label: open_set(one, corpus.tokenizer, config.eval.tokens, sources)
            for one in config.eval.sets
        }
        self._sets = {
            f"val_loss/{name}": place(*validation_rows(tokens, config.seq_len, config.eval.tokens))
            for name, tokens in sets.items()
        }
        self.batches = [*self._held_out, *self._sets.values()]
        """All that it evaluates, for compiling ahead."""
        if config.checkpoint.uses_probe:
            # Training text, so that the validation loss stays an independent check of the checkpoints.
            self._probe_batch = place(*corpus.rows("train", config.seq_len, config.checkpoint.probe_tokens))
            self.batches.append(self._probe_batch)

    def validate(self, params: Params) -> Row:
        """These weights' `val_loss`, always at the full length. Several sources count by their weights."""
        losses = [float(self._programs.evaluate(params, batch)) for batch in self._held_out]
        mean = sum(map(operator.mul, self._corpus.mixture.shares, losses))
        of_sets = {key: float(self._programs.evaluate(params, batch)) for key, batch in self._sets.items()}
        return {"val_loss": float(mean)} | self._corpus.by_source("val_loss", losses) | of_sets

    def probe(self, state: State) -> np.ndarray:
        """The tokens' losses, by which a save judges its own reconstruction."""
        return self._programs.token_losses(state["params"], self._probe_batch)
