"""Token stores: a folder with a Zarr array for each split, the tokenizer, and a description."""

import dataclasses
import json
from typing import Annotated

import msgspec
import numpy as np
import tensorstore as ts

from yalm_jax import storage
from yalm_jax.data.tokenizer import load_tokenizer
from yalm_jax.errors import UserError, require
from yalm_jax.storage import zarr
from yalm_jax.storage.paths import Address
from yalm_jax.storage.records import parse_record
from yalm_jax.storage.staging import PARTIAL

DESCRIPTION, MAX_DESCRIPTION_BYTES = "store.json", 1 << 20
SPLITS = ("train", "validation")
CACHE_BYTES = 1 << 26
_FIX = "Copy the store again, or prepare it anew."
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


class _SplitV1(msgspec.Struct, frozen=True):
    documents: _Count
    tokens: _Count


class _DescriptionV1(msgspec.Struct, frozen=True):
    version: int
    max_id: _Count
    train: _SplitV1
    validation: _SplitV1


@dataclasses.dataclass
class SplitSummary:
    documents: int = 0
    tokens: int = 0


class Split:
    """One long sequence of token ids."""

    def __init__(self, folder: str, size: int, vocab_size: int) -> None:
        self.folder, self.size, self._vocab_size = folder, size, vocab_size
        try:
            self._array = zarr.open_array(folder, CACHE_BYTES)
        except zarr.DamagedArrayError:
            raise self._damaged("its array cannot be opened") from None
        if self._array.shape != (size,):
            raise self._damaged(f"its length differs from {DESCRIPTION}")

    def read(self, ranges: list[tuple[int, int]]) -> np.ndarray:
        """The tokens of these ranges, end to end. They are read concurrently."""
        joined = ts.concat([self._array[start:stop] for start, stop in ranges], 0)
        try:
            tokens = zarr.attempt("read", self.folder, lambda: joined.read().result())
        except zarr.DamagedArrayError:
            raise self._damaged("a file is missing or fails its checksum") from None
        require_in_vocabulary(tokens, self._vocab_size, self.folder)
        return tokens

    def _damaged(self, problem: str) -> UserError:
        return UserError(f"{self.folder} is damaged: {problem}. {_FIX}")


class TokenStore:
    """A folder that `yalm prepare` wrote. Opening it reads its description and its tokenizer."""

    def __init__(self, folder: Address) -> None:
        self.folder, description = str(folder), f"{folder}/{DESCRIPTION}"
        names = storage.children(self.folder)
        require(
            not any(name.startswith(PARTIAL) for name in names) or DESCRIPTION in names,
            f"{folder} is not a token store yet. The same `yalm prepare` command finishes it.",
        )
        require(
            names or storage.is_file(self.folder),
            f"The token store {folder} does not exist. Make one with `yalm prepare`.",
        )
        require(DESCRIPTION in names, f"{folder} is not a token store. Make one from it with `yalm prepare`.")
        stored = parse_record(
            storage.read(description), description, {1: _DescriptionV1}, _FIX, MAX_DESCRIPTION_BYTES
        )
        self.max_id = stored.max_id
        self.summaries = {
            "train": SplitSummary(stored.train.documents, stored.train.tokens),
            "validation": SplitSummary(stored.validation.documents, stored.validation.tokens),
        }
        self.tokenizer = load_tokenizer(folder)
        require_in_vocabulary(np.array([self.max_id]), self.tokenizer.vocab_size, str(folder))

    def split(self, name: str) -> Split:
        return Split(f"{self.folder}/{name}", self.summaries[name].tokens, self.tokenizer.vocab_size)


def write_description(folder: Address, max_id: int, train: SplitSummary, validation: SplitSummary) -> None:
    splits = (_SplitV1(split.documents, split.tokens) for split in (train, validation))
    text = json.dumps(msgspec.to_builtins(_DescriptionV1(1, max_id, *splits)), indent=1)
    storage.write(f"{folder}/{DESCRIPTION}", f"{text}\n".encode())


def id_type(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 1 << 16 else "uint32"


def require_in_vocabulary(tokens: np.ndarray, vocab_size: int, source: str) -> None:
    # A device would clamp such an id and train on the wrong token without a word.
    if tokens.size and not (tokens.min() >= 0 and tokens.max() < vocab_size):
        outside = tokens[~((tokens >= 0) & (tokens < vocab_size))]
        raise UserError(
            f"{source} holds the id {outside[0]}, outside the vocabulary of {vocab_size}. "
            "Tokenize the text again with the right tokenizer."
        )
