"""Opens what is evaluated, by `yalm eval` or as one of `eval.sets`: tokens of any kind, or text."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yalm_jax import storage
from yalm_jax.data.config import EvalSet
from yalm_jax.data.corpus import is_among, open_store
from yalm_jax.data.prepare.blocks import blocks, encode
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.files import find_files
from yalm_jax.data.store import DESCRIPTION
from yalm_jax.data.stream import Ranges, Readable, chunk_ranges, read_with_mask
from yalm_jax.data.token_files import TokenFiles, bare_files, find_pair
from yalm_jax.data.tokenizer import Tokenizer, UnknownTokenizer
from yalm_jax.errors import UserError, require


class Chunk(NamedTuple):
    ids: np.ndarray
    loss_mask: np.ndarray
    bytes: int | None = None
    """Of its text, if that is at hand."""


def is_text(address: str) -> bool:
    """Whether an address is to be read as text: it is local, and neither a store nor token files."""
    return storage.is_local(address) and not (
        storage.is_file(f"{address}/{DESCRIPTION}") or find_pair(address) or bare_files(address)
    )


def open_tokens(
    address: str, tokenizer: Tokenizer, split: str, as_in_training: bool
) -> tuple[Readable, Tokenizer]:
    """A split and its tokenizer. Unless they are split `as_in_training`, token files are held out whole."""
    is_held_out = split == "validation" and not as_in_training
    store = open_store(address, tokenizer, is_held_out)
    tokens = store.whole() if is_held_out and isinstance(store, TokenFiles) else store.split(split)
    return tokens, store.tokenizer


def token_chunks(tokens: Readable) -> Iterator[Chunk]:
    return (Chunk(*read_with_mask(tokens, [span])) for span in chunk_ranges(tokens.size))


def text_chunks(files: Iterable[Path], reader: Reader, tokenizer: Tokenizer) -> Iterator[Chunk]:
    for block in blocks(reader.documents(files), tokenizer):
        ids, _, size = encode(block, tokenizer)
        yield Chunk(ids, np.ones(len(ids), bool), size)


def open_set(
    held_out: EvalSet, tokenizer: Tokenizer, max_tokens: int, trained_on: Iterable[str] = ()
) -> Readable:
    """A set's tokens. Of text, only the beginning is tokenized. Of a source, only what it holds out."""
    path = held_out.path
    try:
        is_source = is_among(path, trained_on)
        if not is_source and is_text(path):
            return _TokenizedText(path, tokenizer, max_tokens + 1)
        tokens, own = open_tokens(path, tokenizer, "validation", as_in_training=is_source)
        require(
            own.content == tokenizer.content,
            f"{path} has another tokenizer than the run's data. Give the text itself.",
        )
        return tokens
    except UserError as error:
        raise UserError(f"In eval.sets, {held_out.label}: {error}") from None


class _TokenizedText:
    def __init__(self, path: str, tokenizer: Tokenizer, most: int) -> None:
        files, parts, count = find_files([path]), [], 0
        require(not isinstance(tokenizer, UnknownTokenizer), "Text needs a tokenizer. Set data.tokenizer.")
        for chunk in text_chunks(files, Reader(), tokenizer):
            parts.append(chunk.ids)
            count += len(chunk.ids)
            if count >= most:
                break
        require(count > 1, f"{path} holds no text.")
        self._ids, self.size = np.concatenate(parts)[:most], min(count, most)

    def read(self, ranges: Ranges) -> np.ndarray:
        return np.concatenate([self._ids[start:stop] for start, stop in ranges])
