"""Where a generation ends."""

import itertools
import os
from collections.abc import Sequence

import numpy as np

from yalm_jax.data.carried import Carried
from yalm_jax.data.tokenizer import Tokenizer


class Stops:
    """A model's stop ids and stop strings. An import has only those that it states, as in transformers."""

    def __init__(self, tokenizer: Tokenizer | None, carried: Carried) -> None:
        self._tokenizer, carried = tokenizer, tokenizer.carried if tokenizer else carried
        self.ids = tokenizer.stop_ids if tokenizer and carried.config is None else carried.stop_ids
        self.strings = carried.stop_strings if tokenizer else ()
        added = tokenizer.added_tokens if tokenizer and self.strings else {}
        self._names = {token: name for name, token in added.items() if not self._decode([token])}

    def completes_string(self, ids: np.ndarray) -> bool:
        """Whether a stop string ends within the last token. It may have begun in the prompt."""
        if not self.strings:
            return False
        # A token has a byte or more, and the first of those decoded may lose its space.
        recent = ids[-1 - max(len(one.encode(errors="replace")) for one in self.strings) :].tolist()
        text = self._spelt(recent)
        start = len(os.path.commonprefix([self._spelt(recent[:-1]), text]))  # noqa: RUF071
        return any(one in text[max(0, start + 1 - len(one)) :] for one in self.strings)

    def _spelt(self, ids: Sequence[int]) -> str:
        """The text, with the names of the special tokens, which decode to nothing."""
        runs = itertools.groupby(ids, self._names.__contains__)
        return "".join(
            "".join(self._names[token] for token in run) if are_special else self._decode(list(run))
            for are_special, run in runs
        )

    def _decode(self, ids: Sequence[int]) -> str:
        assert self._tokenizer
        return self._tokenizer.decode(ids)
