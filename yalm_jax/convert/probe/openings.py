"""Chooses the first tokens of a model's samples, so that they reach the rare kinds of text too."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from yalm_jax.convert.probe.vocabulary import Vocabulary

KINDS = (
    *("any", "language", "chat", "code", "any", "language", "begin", "chat"),
    *("any", "language", "chat", "code", "any", "language", "special", "code"),
)
"""The rows take these in turn. A kind for which there is no opening gives way to `any`, a random id."""
LANGUAGES = (
    "В начале прошлого века в городе было",
    "在过去的几年里，我们发现",
    "Durante los últimos años, la ciudad",
    "في السنوات الأخيرة، كانت",
    "Вчера вечером я долго думал о том, что",
    "この町には、昔から",
    "Früher gab es in dieser Gegend",
    "भारत में कई लोग",
    "Au début du siècle dernier, les",
    "지난 몇 년 동안 우리는",
    "Протягом останніх років у країні",
    "这个问题的答案是",
    "Τα τελευταία χρόνια, η πόλη",
    "Trong những năm gần đây, người",
    "בשנים האחרונות יש",
    "W ostatnich latach coraz więcej",
)
"""Whole phrases, since after a few random tokens of another script a model soon returns to English."""
CODE = (
    "import os\nimport sys\n\n\ndef",
    "#include <stdio.h>\n\nstatic",
    "    def __init__(self,",
    "export function",
    "\\begin{equation}",
    "    return result\n\n\nclass",
    "    public static",
    '{\n  "',
    "#!/bin/bash\n",
    "<div class=",
    "package main\n\nfunc",
    "SELECT",
)
TURN = re.compile(r"<[^<>\s]{0,20}(?:start|user)[^<>\s]{0,20}>|\[INST\]", re.IGNORECASE)
"""What begins a turn in a chat template. After a mark with `start` in its name comes the role."""
ROLES = "user", "assistant", "system"


class Openings:
    """The ids with which each kind of text begins.

    Args:
      vocab_size: the model's, which may be padded beyond its tokenizer's.
      fields: those of its config.json.
      vocabulary: its tokenizer, if it has one.
    """

    def __init__(self, vocab_size: int, fields: Mapping[str, Any], vocabulary: Vocabulary | None) -> None:
        self._ids, self._prefix = vocab_size, []
        begin, end = _each_alone(fields.get("bos_token_id")), _each_alone(fields.get("eos_token_id"))
        pools = {"begin": begin, "special": end}
        if vocabulary:
            self._ids = min(vocab_size, vocabulary.tokenizer.vocab_size)
            self._prefix = [token for token in vocabulary.prefix if token < vocab_size]
            pools = {
                "begin": begin or [[vocabulary.tokenizer.bos]],
                "special": _each_alone(vocabulary.added_ids()) or end,
                "chat": [vocabulary.encode(text) for text in _turns(vocabulary.chat_template())],
                "language": _spelled(LANGUAGES, vocabulary),
                "code": _spelled(CODE, vocabulary),
            }
        self._pools = {
            kind: [ids for ids in pool if ids and 0 <= min(ids) <= max(ids) < vocab_size]
            for kind, pool in pools.items()
        }

    def choose(self, count: int, rng: np.random.Generator) -> list[list[int]]:
        """The first tokens of this many rows."""
        turns = {kind: itertools.cycle(pool) for kind, pool in self._pools.items() if pool}
        kinds = itertools.islice(itertools.cycle(KINDS), count)
        rows = (next(turns[kind]) if kind in turns else [int(rng.integers(self._ids))] for kind in kinds)
        return [ids if ids == self._prefix else self._prefix + ids for ids in rows]


def _each_alone(ids: Any) -> list[list[int]]:
    return [[one] for one in (ids if isinstance(ids, list) else [ids]) if type(one) is int]


def _turns(template: str) -> list[str]:
    turns = []
    for mark in dict.fromkeys(TURN.findall(template)):
        after = "" if "header" in mark else "\n"  # Llama 3 closes a role with another mark
        turns += [mark + role + after for role in ROLES] if "start" in mark.lower() else [mark]
    return turns


def _spelled(texts: tuple[str, ...], vocabulary: Vocabulary) -> list[list[int]]:
    """The ids of those texts whose characters the tokenizer has."""
    encoded = {text: vocabulary.encode(text) for text in texts}
    return [ids for text, ids in encoded.items() if vocabulary.tokenizer.decode(ids).split() == text.split()]
