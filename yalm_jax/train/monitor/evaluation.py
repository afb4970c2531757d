"""The losses that a run takes beside its steps, each on a fixed batch."""

import operator

import numpy as np

from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.held_out import open_set
from yalm_jax.data.stream import Boundary, Readable, conversations_of, validation_rows
from yalm_jax.errors import require
from yalm_jax.excp.chain.probing import Routed
from yalm_jax.model.layers import Params
from yalm_jax.run.logs import Row
from yalm_jax.train.batches import Batch
from yalm_jax.train.programs import TrainingPrograms
from yalm_jax.train.step import State


class Evaluator:
    def __init__(
        self, config: Config, programs: TrainingPrograms, corpus: Corpus, boundary: Boundary | None
    ) -> None:
        self._programs, self._corpus = programs, corpus

        def batch_of(name: str, tokens: Readable) -> Batch:
            rows = validation_rows(tokens, config.seq_len, config.eval.tokens, boundary)
            if conversations := conversations_of(tokens):
                conversations.report_too_long(config.seq_len)
            require(
                rows.loss_mask.any(),
                f"The validation rows of {name} have no token to predict. Raise eval.tokens, or hold out "
                "more tokens that count toward the loss.",
            )
            return programs.batcher.place(*rows)

        self._held_out = [batch_of(one.name, one.store.split("validation")) for one in corpus.sources]
        sources, most = [source.path for source in config.data.all_sources], config.eval.tokens
        self._sets = {
            f"val_loss/{one.label}": batch_of(one.label, open_set(one, corpus.tokenizer, most, sources))
            for one in config.eval.sets
        }
        self.batches = [*self._held_out, *self._sets.values()]
        """All that it evaluates, for compiling ahead."""
        if config.checkpoint.uses_probe:
            # Training text, so that the validation loss stays an independent check of the checkpoints.
            rows = corpus.rows("train", config.seq_len, config.checkpoint.probe_tokens, boundary)
            require(
                rows.loss_mask.any(),
                "The training rows that probe the checkpoints have no token to predict. Check the data's "
                "loss mask, or raise checkpoint.probe_tokens.",
            )
            self._probe_batch = programs.batcher.place(*rows)
            self.batches.append(self._probe_batch)

    def validate(self, params: Params) -> Row:
        """These weights' `val_loss`, always at the full length. Several sources count by their weights."""
        losses = [float(self._programs.evaluate(params, batch)) for batch in self._held_out]
        mean = sum(map(operator.mul, self._corpus.mixture.shares, losses))
        of_sets = {key: float(self._programs.evaluate(params, batch)) for key, batch in self._sets.items()}
        return {"val_loss": float(mean)} | self._corpus.by_source("val_loss", losses) | of_sets

    def probe(self, state: State) -> np.ndarray | Routed:
        """The tokens' losses, by which a save judges its own reconstruction, and any experts' tokens."""
        losses, expert_tokens = self._programs.token_losses(state["params"], self._probe_batch)
        return losses if expert_tokens is None else Routed(losses, expert_tokens)
