"""Chooses the first tokens of a model's samples, so that they reach the rare kinds of text too."""

import collections
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from yalm_jax.convert.probe.vocabulary import Vocabulary

KINDS = (
    *("any", "script", "chat", "code", "any", "script", "begin", "any"),
    *("any", "script", "chat", "code", "any", "script", "special", "chat"),
)
"""The rows take these in turn. A kind of which the vocabulary has nothing gives way to `any`."""
SCRIPT_TOKENS = 4
"""After a single token of a script that it seldom saw, a model soon returns to English."""
CODE = re.compile(r"[(){}\[\];=_]{2}|[(.]_|\n[ \t]{3}")
ID_FIELDS = "bos_token_id", "eos_token_id"


class Openings:
    """A model's ids, sorted into the kinds of text that they begin.

    Args:
      vocab_size: the model's, which may be padded beyond its tokenizer's.
      fields: those of its config.json.
      vocabulary: its tokenizer, if it has one.
    """

    def __init__(self, vocab_size: int, fields: Mapping[str, Any], vocabulary: Vocabulary | None) -> None:
        self._prefix: list[int] = []
        self._scripts: list[list[int]] = []
        begin, end = (_ids(fields.get(name)) for name in ID_FIELDS)
        pools = {"any": list(range(vocab_size)), "begin": begin, "special": end, "chat": end}
        if vocabulary:
            tokenizer, added, template = (
                vocabulary.tokenizer,
                vocabulary.added_tokens(),
                vocabulary.chat_template(),
            )
            texts = {
                token: tokenizer.decode([token]) for token in range(min(vocab_size, tokenizer.vocab_size))
            }
            texts = {token: text for token, text in texts.items() if text and token not in added}
            special = [token for token, name in added.items() if name.strip()]
            chat = [token for token in special if added[token] in template]
            pools = {
                "any": list(texts) or pools["any"],
                "begin": begin or [tokenizer.bos],
                "special": special or end,
                "chat": [token for token in chat if token not in end] or chat,
                "code": [token for token, text in texts.items() if CODE.search(text)],
            }
            self._prefix = [token for token in vocabulary.prefix if token < vocab_size]
            self._scripts = _by_script(texts)
        self._pools = {kind: [one for one in pool if 0 <= one < vocab_size] for kind, pool in pools.items()}

    def choose(self, count: int, rng: np.random.Generator) -> list[list[int]]:
        """The first tokens of this many rows."""
        kinds = [KINDS[row % len(KINDS)] for row in range(count)]
        # Scripts with few tokens get more than their share, but not as much as those with many.
        shares = np.sqrt([len(ids) for ids in self._scripts])
        scripts = iter(_spread(shares, kinds.count("script"), rng) if self._scripts else [])
        rows = []
        for kind in kinds:
            if kind == "script" and self._scripts:
                first = rng.choice(self._scripts[next(scripts)], SCRIPT_TOKENS).tolist()
            else:
                first = [int(rng.choice(self._pools.get(kind) or self._pools["any"]))]
            rows.append(first if first == self._prefix else self._prefix + first)
        return rows


def _ids(value: Any) -> list[int]:
    return [one for one in (value if isinstance(value, list) else [value]) if type(one) is int]


def _by_script(texts: Mapping[int, str]) -> list[list[int]]:
    """The ids that have a letter beyond ASCII, by its script. If none has, those with other such text."""
    scripts = collections.defaultdict(list)
    for token, text in texts.items():
        if letter := next((one for one in text if one.isalpha() and not one.isascii()), None):
            scripts[unicodedata.name(letter, "").partition(" ")[0]].append(token)
    others = [token for token, text in texts.items() if not text.isascii()]
    return list(scripts.values()) or ([others] if others else [])


def _spread(shares: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draws indices in these proportions, at even intervals, so that no large share is missed by chance."""
    return np.searchsorted(
        np.cumsum(shares), (np.arange(count) + rng.random()) / max(count, 1) * shares.sum()
    )
