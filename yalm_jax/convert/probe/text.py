"""A probe's text, and how it is taken from a user's files."""

import itertools
import logging
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yalm_jax.convert.probe.vocabulary import Vocabulary
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.files import find_files
from yalm_jax.errors import UserError, require

MIN_TOKENS, MIN_ROWS = 256, 6
"""A text with fewer tokens is refused. A short one is cut into shorter rows, so that it has this many."""
MAX_CHARS, MAX_FILES = 1 << 25, 256
"""The rows come from an equal share of these characters at the start of each file."""
CHARS_PER_TOKEN = 12
"""More than nearly any text has, so that a passage fills a row."""
END = "\0"
"""Follows each document."""
OTHER_OPTIONS = re.compile(r"(?<=\. )[^.]* --[a-z].*")
"""A reader's advice that names an option of `yalm prepare`."""

log = logging.getLogger(__name__)


class TextSize(NamedTuple):
    guide_rows: int = 64
    judge_rows: int = 32
    length: int = 128
    """The predictions in a row, which holds one more token."""


class Text(NamedTuple):
    """Rows of ids [rows, length + 1]. No row serves both purposes."""

    guide: np.ndarray
    """For the curvature, which guides a codec."""
    judge: np.ndarray
    """For the KL, which judges it."""


def read_text(path: Path | str, vocabulary: Vocabulary, size: TextSize) -> Text:
    """Rows that are spread evenly over the documents of a file, a folder or a pattern."""
    wanted, width = size.guide_rows + size.judge_rows, size.length + 1 - len(vocabulary.prefix)
    encoded = [_encode(passage, vocabulary) for passage in _passages(_read(path), wanted, width)]
    tokens = sum(map(len, encoded))
    require(tokens >= MIN_TOKENS, _too_short(path, f"only {tokens} tokens"))
    width = min(max(width, 1), tokens // MIN_ROWS)
    cut = (tuple(ids[at : at + width]) for ids in encoded for at in range(0, len(ids) - width + 1, width))
    rows = list(dict.fromkeys(cut))
    require(len(rows) >= MIN_ROWS // 2, _too_short(path, "only a few tokens that repeat"))
    chosen = np.array([[*vocabulary.prefix, *row] for row in _evenly(rows, wanted)], np.int32)
    if len(chosen) < wanted:
        log.warning(
            "%s gives the probe %s tokens of the %s that it can use, so its figures are less sure.",
            path,
            f"{chosen.size:,}",
            f"{wanted * (size.length + 1):,}",
        )
    judged = _evenly(range(len(chosen)), max(1, len(chosen) * size.judge_rows // wanted))
    return Text(np.delete(chosen, judged, 0), chosen[judged])


def _read(path: Path | str) -> str:
    """The start of each file, with `END` after each document."""
    reader = Reader(has_splits=False)
    try:
        files = _evenly(find_files([path], reader), MAX_FILES)
        return "".join(piece for file in files for piece in _start(reader, file, MAX_CHARS // len(files)))
    except UserError as error:
        raise UserError(
            f"{OTHER_OPTIONS.sub('', str(error)).rstrip()} --probe-text takes UTF-8 text, or records with a "
            "field called text."
        ) from None


def _start(reader: Reader, file: Path, chars: int) -> Iterator[str]:
    for document in reader.documents([file]):
        for chunk in itertools.chain([document] if isinstance(document, str) else document, END):
            yield chunk[:chars]
            if (chars := chars - len(chunk)) <= 0:
                return


def _passages(text: str, rows: int, width: int) -> list[str]:
    """All of a short text. Of a long one, a passage for each row, since tokenizing the rest would be slow."""
    chars = CHARS_PER_TOKEN * width
    if len(text) <= 2 * rows * chars:
        return [text]
    return [text[start : start + chars] for start in _evenly(range(0, len(text) - chars, chars), rows)]


def _encode(passage: str, vocabulary: Vocabulary) -> list[int]:
    first, *others = passage.split(END)
    ids = vocabulary.encode(first)
    for text in others:
        ids += vocabulary.end + (vocabulary.prefix + vocabulary.encode(text) if text else [])
    return ids


def _evenly(items: Sequence, count: int) -> list:
    """That many of the items, at even intervals, or all if there are no more."""
    count = min(count, len(items))
    return [items[math.floor((index + 0.5) * len(items) / count)] for index in range(count)]


def _too_short(path: Path | str, content: str) -> str:
    return (
        f"{path} has {content}. A probe needs {MIN_TOKENS} tokens of varied text, and is surest with 50 kB "
        "or more. Give a longer text, or leave out --probe-text to have the model write its own."
    )
