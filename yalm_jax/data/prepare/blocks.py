"""Cuts documents into blocks of even work, and turns a block into ids."""

import hashlib
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from yalm_jax.data.prepare.documents import Document
from yalm_jax.data.store import id_type, require_in_vocabulary
from yalm_jax.data.tokenizer import Tokenizer

BLOCK_CHARS, BLOCK_FRAGMENTS = 1 << 21, 1 << 15
FRAGMENT_CHARS, SEARCH_CHARS, CONTEXT_CHARS, MAX_TRIES = 1 << 15, 1 << 12, 128, 32
"""A tokenizer takes some 45 bytes for each character of a text, and one core."""
OUTLINE = np.dtype([("stop", "i8"), ("checksum", "u4"), ("digest", "u8"), ("ends", "?")])
"""The text's CRC-32 chooses what is held out. The digest finds copies: it is a sum over the fragments."""
_WORD_END = re.compile(r"(?<=\w)(?= \w)")


class Fragment(NamedTuple):
    """A document, or a stretch of one that is too long to encode at once."""

    text: str
    begins: bool
    ends: bool
    context_chars: int = 0
    context_tokens: int = 0
    """The text starts with the end of the fragment before, so that the tokenizer sees no beginning here."""


class EncodedBlock(NamedTuple):
    ids: np.ndarray
    outline: np.ndarray
    """An `OUTLINE` for each document, or for as much of it as lies in the block."""
    bytes: int


def blocks(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[list[Fragment]]:
    block, chars = [], 0
    for document in documents:
        is_short = isinstance(document, str) and len(document) <= FRAGMENT_CHARS
        for fragment in [Fragment(document, True, True)] if is_short else _fragments(document, tokenizer):  # type: ignore[arg-type]
            block.append(fragment)
            chars += len(fragment.text)
            # Only a document that lies in one block can be held out, so prefer to end with one.
            if chars >= BLOCK_CHARS * (1 if fragment.ends else 2) or len(block) >= BLOCK_FRAGMENTS:
                yield block
                block, chars = [], 0
    if block:
        yield block


def encode(block: list[Fragment], tokenizer: Tokenizer) -> EncodedBlock:
    """Tokenizes a block. A document lies between a begin id and an end id, unless one id is both."""
    begin = np.array([] if tokenizer.bos == tokenizer.eos else [tokenizer.bos], np.int32)
    end = np.array([tokenizer.eos], np.int32)
    arrays, outline, count, size, checksum, digest = [], [], 0, 0, 0, 0
    for fragment, ids in zip(block, tokenizer.encode([fragment.text for fragment in block]), strict=True):
        if fragment.begins:
            arrays.append(begin)
            checksum, digest, count = 0, 0, count + len(begin)
        content = fragment.text[fragment.context_chars :].encode()
        arrays.append(ids := ids[fragment.context_tokens :])
        count, size, checksum = count + len(ids), size + len(content), zlib.crc32(content, checksum)
        digest = (digest + int.from_bytes(hashlib.sha256(content).digest()[:8])) % 2**64
        if fragment.ends:
            arrays.append(end)
            count += 1
            outline.append((count, checksum, digest, True))
    if not block[-1].ends:
        outline.append((count, checksum, digest, False))
    require_in_vocabulary(joined := np.concatenate(arrays), tokenizer.vocab_size, "The tokenizer's output")
    return EncodedBlock(joined.astype(id_type(tokenizer.vocab_size)), np.array(outline, OUTLINE), size)


def _fragments(document: Document, tokenizer: Tokenizer) -> Iterator[Fragment]:
    held, begins, context = "", True, (0, 0)
    for chunk in [document] if isinstance(document, str) else document:
        held, start = held + chunk, 0
        while len(held) - start > FRAGMENT_CHARS + SEARCH_CHARS:
            cut, next_context = _find_cut(held, start + FRAGMENT_CHARS, tokenizer)
            yield Fragment(held[start:cut], begins, False, *context)
            start, begins, context = cut - next_context[0], False, next_context
        held = held[start:]
    yield Fragment(held, begins, True, *context)


def _find_cut(text: str, near: int, tokenizer: Tokenizer) -> tuple[int, tuple[int, int]]:
    """Where a token ends whether the text goes on or not, with its context's characters and tokens."""
    word_ends = (
        match.start() for match in _WORD_END.finditer(text, near, near + SEARCH_CHARS - CONTEXT_CHARS)
    )
    for cut in itertools.chain(itertools.islice(word_ends, MAX_TRIES), range(near, near + MAX_TRIES)):
        start = cut - CONTEXT_CHARS
        before, across = tokenizer.encode([text[start:cut], text[start : cut + CONTEXT_CHARS]])
        if np.array_equal(before, across[: len(before)]):
            return cut, (CONTEXT_CHARS, len(before))
    return near, (0, 0)
