"""An adapter for EleutherAI's lm-evaluation-harness, which is the extra `harness`."""

import itertools
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from yalm_jax.data.tokenizer import HuggingFaceTokenizer
from yalm_jax.errors import UserError, require
from yalm_jax.infer.decoder import bucket
from yalm_jax.infer.generate import Completion, Settings
from yalm_jax.infer.load import Model
from yalm_jax.infer.score import Scorer

NEW_TOKENS = 256
"""The harness's default."""
SAMPLING = "temperature", "top_k", "top_p"
NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1, "min_p": 0}
"""Options that we lack, each with the value at which it does nothing."""


class HarnessModel(TemplateLM):
    """A model for `lm_eval.simple_evaluate`. A context that is too long loses its beginning.

    An imported model, or a run that continues one, handles text as the harness's Hugging Face model does.

    Args:
      model: from `yalm_jax.load`.
      batch_size: rows at a time.
      seq_length: the most tokens of a context and its answer. By default the model's.

    Example:
      >>> yalm_jax.HarnessModel(yalm_jax.load("runs/tiny"), seq_length=32).max_length
      32
    """

    def __init__(self, model: Model, batch_size: int = 8, seq_length: int | None = None) -> None:
        super().__init__()
        Settings(batch_size=batch_size, seq_length=seq_length)  # it refuses bad values
        self._model, self._scorer, self._rows = model, Scorer(model._sharded), batch_size
        self._tokenizer = model._sharded.require_tokenizer()
        self.max_length = seq_length or model._sharded.source.seq_len
        prepends_begin = model._sharded.source.prepends_begin
        self._is_imported, self._prepends_begin = prepends_begin is not None, prepends_begin is not False

    @property
    def eot_token_id(self) -> int:
        return self._stated("eos_token", self._tokenizer.eos)

    @property
    def prefix_token_id(self) -> int:
        return self._stated("bos_token", self.eot_token_id if self._is_imported else self._tokenizer.bos)

    def _stated(self, key: str, default: int) -> int:
        """The id that an import's tokenizer has under this name. A chat model's are not a document's ends."""
        name = self._tokenizer.special_tokens.get(key, "") if self._is_imported else ""
        return self._tokenizer.added_tokens.get(name, default)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = self._tokenizer
        if self._is_imported and isinstance(tokenizer, HuggingFaceTokenizer):
            ids = tokenizer.encode_as_transformers(string)
        else:
            ids = tokenizer.encode([string])[0].tolist()
        has_begun = self._is_imported and ids[:1] == [tokenizer.bos]
        begins = self._prepends_begin and add_special_tokens is not False and not has_begun
        return [tokenizer.bos, *ids] if begins else ids

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        require(all(any(request.args) for request in requests), "A request has no context and no answer.")
        return super().loglikelihood(requests, disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        # Where a tokenizer adds a begin id, the harness's own model scores that too, after the prefix.
        texts = [self.tok_encode(request.args[0], self._is_imported) for request in requests]
        by_text = [
            list(get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)) for ids in texts
        ]
        windows = [(None, *make_disjoint_window(window)) for window in itertools.chain(*by_text)]
        scores = iter(self._loglikelihood_tokens(windows))
        return [sum(next(scores)[0] for _ in own) for own in by_text]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        texts: list[str] = []
        for given, group in itertools.groupby(requests, lambda request: request.args[1]):
            options = normalize_gen_kwargs(given, NEW_TOKENS)
            for name in options.keys() - {"until", "max_gen_toks", "do_sample", *SAMPLING}:
                require(
                    options[name] in (None, NEUTRAL.get(name)),
                    f"The task generates with {name}={options[name]}, which is not supported here. Remove "
                    "that option, or score the folder from `yalm export` with the harness's model `hf`.",
                )
            count, stops = options["max_gen_toks"], [stop for stop in options["until"] if stop]
            if count >= self.max_length:  # the harness's own model refuses this
                count = self.max_length // 2
            prompts = [
                self._or_prefix(self.tok_encode(one.args[0]))[count - self.max_length :] for one in group
            ]
            completions = self._model.generate(
                prompts,
                greedy=not options["do_sample"],
                **{name: options[name] for name in SAMPLING if options.get(name) is not None},
                out_seq_length=count,
                seq_length=self.max_length,
                batch_size=self._rows,
            )
            for completion in completions:
                require(completion.error is None, str(completion.error))
                texts.append(postprocess_generated_text(self._text(completion, stops), stops, None))
        return texts

    def _or_prefix(self, context: list[int]) -> list[int]:
        """With no id at all, there would be nothing to predict the next from."""
        return context or [self.prefix_token_id]

    def _text(self, completion: Completion, stops: list[str]) -> str:
        if not self._is_imported:
            return completion.text or ""
        # A special token decodes to nothing, so a stop string that names one is looked for among the ids.
        spelt = (self.tok_encode(stop, False) for stop in stops)
        ends = {ids[0] for ids in spelt if len(ids) == 1 and not self._tokenizer.decode(ids)}
        ends.add(self.eot_token_id)
        return self._tokenizer.decode(itertools.takewhile(lambda token: token not in ends, completion.tokens))

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        # The harness takes an answer to be the tokens that it adds. None would have a probability of 1.
        if merged := next((texts for texts, _, continuation in requests if not continuation), None):
            raise UserError(
                f"The answer {merged[1]!r} adds no token to the context that ends in {merged[0][-40:]!r}, "
                "so it cannot be scored. Give the task a `target_delimiter`, such as a space."
            )
        require(
            all(len(continuation) <= self.max_length for *_, continuation in requests),
            f"An answer is longer than {self.max_length} tokens. Raise --seq-length.",
        )
        rows = [
            (self._or_prefix(context) + answer)[-self.max_length - 1 :] for _, context, answer in requests
        ]
        by_length, results = sorted(range(len(rows)), key=lambda index: -len(rows[index])), {}
        for first in range(0, len(rows), self._rows):
            batch = by_length[first : first + self._rows]
            tokens = np.zeros((self._rows, bucket(len(rows[batch[0]]) - 1, self.max_length) + 1), np.int32)
            for row, index in enumerate(batch):
                tokens[row, : len(rows[index])] = rows[index]
            losses, is_best = self._scorer(tokens[:, :-1], tokens[:, 1:])
            for row, index in enumerate(batch):
                answer = slice(len(rows[index]) - 1 - len(requests[index][2]), len(rows[index]) - 1)
                results[index] = -float(losses[row, answer].sum()), bool(is_best[row, answer].all())
        return [results[index] for index in range(len(rows))]
