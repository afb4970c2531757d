"""Encodes a rendered conversation, in which only the template's own markers become their ids.

A *marker* is an added token that gives a conversation its structure, such as `<|im_end|>`. Where a message
spells one, a placeholder stands for it while the template runs, and it is then encoded as ordinary text.
"""

import bisect
import functools
import itertools
import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from yalm_jax.data.tokenizer import HuggingFaceTokenizer, Tokenizer
from yalm_jax.errors import require

_UNIQUE = "9" + "".join(secrets.choice("012345678") for _ in range(24))
"""No text holds it, no filter of a template changes it, and two copies of it cannot overlap."""
_PLACEHOLDER = re.compile(rf"{_UNIQUE}(\d{{7}})")


def placeholder(number: int) -> str:
    return f"{_UNIQUE}{number:07}"


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    """Finds these names, and of two at one place the longer. Its only group is the name."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})")


class Encoded(NamedTuple):
    """A text as its parts, which are in turn a stretch of text and a marker, and the ids of each."""

    parts: list[str]
    runs: list[np.ndarray]


class Markers:
    def __init__(self, tokenizer: Tokenizer, ids: dict[str, int]) -> None:
        self._tokenizer, self.ids, self.pattern = tokenizer, ids, any_of(ids)
        self._names = {token: name for name, token in ids.items()}
        self._is_marker = np.zeros(tokenizer.vocab_size, bool)
        self._is_marker[list(self._names)] = True
        self._after = functools.lru_cache(16)(functools.partial(_ids_after, tokenizer))

    def hide(self, text: str) -> str:
        """The text with a placeholder for each marker."""
        return self.pattern.sub(lambda match: placeholder(self.ids[match[0]]), text)

    def reveal(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda match: self._names.get(int(match[1]), match[0]), text)

    def encode(self, text: str) -> Encoded:
        """Encodes as transformers does, except for the stretches that hold a placeholder."""
        parts = self.pattern.split(text)
        marks = [self.ids[name] for name in parts[1::2]]
        runs = [np.empty(0, np.int32)] * len(parts)
        if isinstance(self._tokenizer, HuggingFaceTokenizer):
            ids = np.array(self._tokenizer.encode_as_transformers(text), np.int32)
            places = np.flatnonzero(self._is_marker[ids])
            require(
                ids[places].tolist() == marks,
                "The tokenizer makes a special token of text that does not spell one. Remove that text.",
            )
            runs = np.split(ids, np.stack([places, places + 1], axis=1).ravel())
        runs[1::2] = np.array(marks, np.int32)[:, None]
        runs[::2] = [
            self._as_text(part) if self._is_apart(part) else run
            for part, run in zip(parts[::2], runs[::2], strict=True)
        ]
        return Encoded(parts, runs)

    def tokens_before(self, encoded: Encoded, places: Iterable[int]) -> list[int]:
        """For each place in the text, the number of tokens that lie wholly before it."""
        parts, runs = encoded
        chars, tokens = ([0, *itertools.accumulate(map(len, pieces))] for pieces in encoded)
        counts = []
        for place in places:
            index = (bisect.bisect(chars, place) - 1) // 2 * 2
            part, run, head = parts[index], runs[index], parts[index][: place - chars[index]]
            if head != part:
                marker = parts[index - 1] if index else ""
                alone = self._as_text(head) if self._is_apart(part) else self._after(marker, head)
                size = min(len(alone), len(run))
                run = run[: np.append(alone[:size] == run[:size], False).argmin()]
            counts.append(tokens[index] + len(run))
        return counts

    def _is_apart(self, part: str) -> bool:
        return _UNIQUE in part or not isinstance(self._tokenizer, HuggingFaceTokenizer)

    def _as_text(self, part: str) -> np.ndarray:
        """Ids with no marker among them. One that the vocabulary has as a piece is spelled in two halves."""
        ids = self._tokenizer.encode([self.reveal(part)])[0].astype(np.int32)
        for place in np.flatnonzero(self._is_marker[ids])[::-1]:
            name = self._names[int(ids[place])]
            ids = np.concatenate(
                [ids[:place], *self._tokenizer.encode([name[:1], name[1:]]), ids[place + 1 :]]
            )
        require(
            not self._is_marker[ids].any(),
            "A message holds a special token that the tokenizer cannot spell as text. Remove it.",
        )
        return ids


def _ids_after(tokenizer: Tokenizer, marker: str, text: str) -> np.ndarray:
    """The ids of a text that follows a marker, which may take its blanks or spare it a first one."""
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    return np.array(tokenizer.encode_as_transformers(marker + text)[bool(marker) :], np.int32)
