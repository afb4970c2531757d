"""Token stores: a folder with a Zarr array for each split, the tokenizer, and a description.

A store of conversations also has each split's loss mask, and the lengths of its conversations.
"""

import dataclasses
import json
from typing import Annotated, Literal

import msgspec
import numpy as np
import tensorstore as ts

from yalm_jax import storage
from yalm_jax.data.packing import Conversations
from yalm_jax.data.tokenizer import load_tokenizer
from yalm_jax.errors import UserError, require
from yalm_jax.storage import zarr
from yalm_jax.storage.paths import Address
from yalm_jax.storage.records import parse_record
from yalm_jax.storage.staging import PARTIAL

DESCRIPTION, MAX_DESCRIPTION_BYTES = "store.json", 1 << 20
SPLITS = ("train", "validation")
MASK, LENGTHS = "_mask", "_lengths"
"""What follows a split's name in those of its other arrays."""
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


class _SplitV2(msgspec.Struct, frozen=True):
    documents: _Count
    tokens: _Count
    targets: _Count


class _DescriptionV2(msgspec.Struct, frozen=True):
    version: int
    kind: Literal["conversations"]
    max_id: _Count
    train: _SplitV2
    validation: _SplitV2


@dataclasses.dataclass
class SplitSummary:
    documents: int = 0
    tokens: int = 0


@dataclasses.dataclass
class ChatSummary(SplitSummary):
    """That of a split whose documents are conversations."""

    targets: int = 0
    """The tokens that count toward the loss."""


class _Array:
    def __init__(self, folder: str, size: int) -> None:
        self.folder, self.size = folder, size
        try:
            self._array = zarr.open_array(folder, CACHE_BYTES)
        except zarr.DamagedArrayError:
            raise self._damaged("its array cannot be opened") from None
        if self._array.shape != (size,):
            raise self._damaged(f"its length differs from {DESCRIPTION}")

    def read(self, ranges: list[tuple[int, int]]) -> np.ndarray:
        """The values in these ranges, end to end. They are read concurrently."""
        joined = ts.concat([self._array[start:stop] for start, stop in ranges], 0)
        try:
            return zarr.attempt("read", self.folder, lambda: joined.read().result())
        except zarr.DamagedArrayError:
            raise self._damaged("a file is missing or fails its checksum") from None

    def _damaged(self, problem: str) -> UserError:
        return UserError(f"{self.folder} is damaged: {problem}. {_FIX}")


class Split(_Array):
    """One long sequence of token ids."""

    def __init__(self, folder: str, size: int, vocab_size: int) -> None:
        super().__init__(folder, size)
        self._vocab_size = vocab_size

    def read(self, ranges: list[tuple[int, int]]) -> np.ndarray:
        require_in_vocabulary(tokens := super().read(ranges), self._vocab_size, self.folder)
        return tokens


class ChatSplit(Split):
    """Conversations, end to end."""

    def __init__(self, folder: str, summary: SplitSummary, vocab_size: int) -> None:
        super().__init__(folder, summary.tokens, vocab_size)
        self._mask = _Array(folder + MASK, self.size)
        lengths = _Array(folder + LENGTHS, summary.documents).read([(0, summary.documents)])
        if not (lengths.size and lengths.min() >= 2 and lengths.sum() == self.size):
            raise self._damaged("the lengths of its conversations do not add up")
        self.conversations = Conversations(lengths, folder)

    def read_mask(self, ranges: list[tuple[int, int]]) -> np.ndarray:
        return self._mask.read(ranges).astype(bool)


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
        schemas: dict[int, type[_DescriptionV1 | _DescriptionV2]] = {1: _DescriptionV1, 2: _DescriptionV2}
        stored = parse_record(storage.read(description), description, schemas, _FIX, MAX_DESCRIPTION_BYTES)
        self.max_id, self._chats = stored.max_id, dict[str, ChatSplit]()
        self.has_conversations = isinstance(stored, _DescriptionV2)
        summary = ChatSummary if self.has_conversations else SplitSummary
        self.summaries = {name: summary(**msgspec.structs.asdict(getattr(stored, name))) for name in SPLITS}
        self.tokenizer = load_tokenizer(folder)
        require_in_vocabulary(np.array([self.max_id]), self.tokenizer.vocab_size, str(folder))

    def split(self, name: str) -> Split:
        folder, summary = f"{self.folder}/{name}", self.summaries[name]
        if not self.has_conversations:
            return Split(folder, summary.tokens, self.tokenizer.vocab_size)
        if name not in self._chats:  # it keeps its packing
            self._chats[name] = ChatSplit(folder, summary, self.tokenizer.vocab_size)
        return self._chats[name]


def write_description(folder: Address, max_id: int, train: SplitSummary, validation: SplitSummary) -> None:
    """Text is described in version 1, which every release reads."""
    if isinstance(train, ChatSummary):
        chats = (_SplitV2(**vars(split)) for split in (train, validation))
        described: msgspec.Struct = _DescriptionV2(2, "conversations", max_id, *chats)
    else:
        described = _DescriptionV1(1, max_id, *(_SplitV1(**vars(split)) for split in (train, validation)))
    text = json.dumps(msgspec.to_builtins(described), indent=1)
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
