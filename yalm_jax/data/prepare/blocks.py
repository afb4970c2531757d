"""Cuts documents into blocks of even work, and turns a block into ids."""

import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from yalm_jax.data.prepare.documents import Document
from yalm_jax.data.store import id_type, require_in_vocabulary
from yalm_jax.data.tokenizer import Tokenizer

BLOCK_CHARS, BLOCK_PIECES = 1 << 21, 1 << 15
PIECE_CHARS, SEARCH_CHARS, CONTEXT_CHARS, MAX_TRIES = 1 << 15, 1 << 12, 128, 32
"""A tokenizer takes some 45 bytes for each character of a text, and one core."""
_WORD_END = re.compile(r"(?<=\w)(?= \w)")


class Piece(NamedTuple):
    text: str
    begins: bool
    ends: bool
    context_chars: int = 0
    context_tokens: int = 0
    """The text starts with the end of the piece before, so that the tokenizer sees no beginning here."""


class Tokens(NamedTuple):
    ids: np.ndarray
    whole: np.ndarray
    """The start, the stop and the text's CRC-32 of each document that lies wholly in the block."""
    documents: int
    """Those that begin in it."""
    bytes: int


def blocks(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[list[Piece]]:
    block, chars = [], 0
    for document in documents:
        is_short = isinstance(document, str) and len(document) <= PIECE_CHARS
        for piece in [Piece(document, True, True)] if is_short else _pieces(document, tokenizer):  # type: ignore[arg-type]
            block.append(piece)
            chars += len(piece.text)
            # A block rather ends with a document, which can then be held out.
            if chars >= BLOCK_CHARS * (1 if piece.ends else 2) or len(block) >= BLOCK_PIECES:
                yield block
                block, chars = [], 0
    if block:
        yield block


def encode(block: list[Piece], tokenizer: Tokenizer) -> Tokens:
    """Each document lies between a begin id and an end id, unless one id is both."""
    begin, end = (
        np.array(ids, np.int32)
        for ids in ([tokenizer.bos] * (tokenizer.bos != tokenizer.eos), [tokenizer.eos])
    )
    arrays, whole, count, size, start, checksum = [], [], 0, 0, None, 0
    for piece, ids in zip(block, tokenizer.encode([piece.text for piece in block]), strict=True):
        if piece.begins:
            arrays.append(begin)
            start, checksum, count = count, 0, count + len(begin)
        content = piece.text[piece.context_chars :].encode()
        arrays.append(ids := ids[piece.context_tokens :])
        count, size, checksum = count + len(ids), size + len(content), zlib.crc32(content, checksum)
        if piece.ends:
            arrays.append(end)
            count += 1
            if start is not None:
                whole.append((start, count, checksum))
    require_in_vocabulary(joined := np.concatenate(arrays), tokenizer.vocab_size, "The tokenizer's output")
    spans, documents = np.array(whole, np.int64).reshape(-1, 3), sum(piece.begins for piece in block)
    return Tokens(joined.astype(id_type(tokenizer.vocab_size)), spans, documents, size)


def _pieces(document: Document, tokenizer: Tokenizer) -> Iterator[Piece]:
    held, begins, context = "", True, (0, 0)
    for chunk in [document] if isinstance(document, str) else document:
        held, start = held + chunk, 0
        while len(held) - start > PIECE_CHARS + SEARCH_CHARS:
            cut, next_context = _find_cut(held, start + PIECE_CHARS, tokenizer)
            yield Piece(held[start:cut], begins, False, *context)
            start, begins, context = cut - next_context[0], False, next_context
        held = held[start:]
    yield Piece(held, begins, True, *context)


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
