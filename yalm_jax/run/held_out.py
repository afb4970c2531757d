"""Opens the user's own `eval.sets`: token stores, token files or text."""

from collections.abc import Iterable

import numpy as np

from yalm_jax.data.config import EvalSet
from yalm_jax.data.corpus import is_among, is_text, open_held_out, open_store
from yalm_jax.data.prepare.blocks import blocks, encode
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.files import find_files
from yalm_jax.data.stream import Readable
from yalm_jax.data.tokenizer import Tokenizer, UnknownTokenizer
from yalm_jax.errors import UserError, require


class _Tokens:
    def __init__(self, ids: np.ndarray) -> None:
        self._ids, self.size = ids, len(ids)

    def read(self, ranges: list[tuple[int, int]]) -> np.ndarray:
        return np.concatenate([self._ids[start:stop] for start, stop in ranges])


def open_set(
    held_out: EvalSet, tokenizer: Tokenizer, max_tokens: int, trained_on: Iterable[str] = ()
) -> Readable:
    """A set's tokens. Of text, only the beginning is tokenized. Of a source, only what it holds out."""
    try:
        if is_among(held_out.path, trained_on):
            return open_store(held_out.path, tokenizer).split("validation")
        if is_text(held_out.path):
            return _tokenize(held_out.path, tokenizer, max_tokens + 1)
        tokens, own = open_held_out(held_out.path, tokenizer)
        require(
            own.content == tokenizer.content,
            f"{held_out.path} has another tokenizer than the run's data. Give the text itself.",
        )
        return tokens
    except UserError as error:
        raise UserError(f"In eval.sets, {held_out.label}: {error}") from None


def _tokenize(path: str, tokenizer: Tokenizer, most: int) -> Readable:
    reader = Reader()
    files, parts, count = find_files([path], reader), [], 0
    require(not isinstance(tokenizer, UnknownTokenizer), "Text needs a tokenizer. Set data.tokenizer.")
    for block in blocks(reader.documents(files), tokenizer):
        parts.append(encode(block, tokenizer).ids)
        if (count := count + len(parts[-1])) >= most:
            break
    require(count > 1, f"{path} holds no text.")
    return _Tokens(np.concatenate(parts)[:most])
