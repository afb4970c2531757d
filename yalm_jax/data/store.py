"""Token stores: a folder with a Zarr array for each split, the tokenizer, and a description."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import tensorstore as ts

from yalm_jax.data.tokenizer import load_tokenizer
from yalm_jax.errors import UserError, require
from yalm_jax.zarr import array_spec, new_array_spec

FORMAT_VERSION = 1
DESCRIPTION = "store.json"
SPLITS = ("train", "validation")
FILE_TOKENS = 1 << 24
CHUNK_TOKENS = 1 << 13
"""What one random read decompresses."""


@dataclasses.dataclass
class SplitSummary:
    documents: int = 0
    tokens: int = 0


class Split:
    """One long sequence of token ids."""

    def __init__(self, folder: Path, size: int, vocab_size: int) -> None:
        self.folder, self.size, self._vocab_size = folder, size, vocab_size
        try:
            self._array = ts.open(array_spec(folder), read=True).result()
        except ValueError:
            raise self._damaged("its array cannot be opened") from None
        if self._array.shape != (size,):
            raise self._damaged(f"its length differs from {DESCRIPTION}")

    def read(self, ranges: list[tuple[int, int]]) -> list[np.ndarray]:
        """Reads the ranges concurrently."""
        try:
            parts = [read.result() for read in [self._array[start:stop].read() for start, stop in ranges]]
        except ValueError:
            raise self._damaged("a file is missing or fails its checksum") from None
        for part in parts:
            require_in_vocabulary(part, self._vocab_size, str(self.folder))
        return parts

    def _damaged(self, problem: str) -> UserError:
        return UserError(f"{self.folder} is damaged: {problem}. Copy the store again, or prepare it anew.")


class TokenStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        require(folder.exists(), f"The token store {folder} does not exist. Make one with `yalm prepare`.")
        description = folder / DESCRIPTION
        require(description.exists(), f"{folder} is not a token store. Make one from it with `yalm prepare`.")
        try:
            data = json.loads(description.read_bytes())
            version = int(data["version"])
            if version == FORMAT_VERSION:
                self.max_id = int(data["max_id"])
                self.summaries = {
                    name: SplitSummary(int(data[name]["documents"]), int(data[name]["tokens"]))
                    for name in SPLITS
                }
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise UserError(f"{description} is damaged. Copy the store again, or prepare it anew.") from None
        require(
            version == FORMAT_VERSION, f"{folder} has format version {version}. Upgrade yalm-jax to read it."
        )
        self.tokenizer = load_tokenizer(folder)
        require_in_vocabulary(np.array([self.max_id]), self.tokenizer.vocab_size, str(folder))

    def split(self, name: str) -> Split:
        return Split(self.folder / name, self.summaries[name].tokens, self.tokenizer.vocab_size)


class SplitWriter:
    """Appends to a split a whole file at a time, so that no file is written twice."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.summary = SplitSummary()
        self.max_id = 0
        self._vocab_size = vocab_size
        dtype = "uint16" if vocab_size <= 1 << 16 else "uint32"
        spec = new_array_spec(folder, dtype, [0], [FILE_TOKENS], [CHUNK_TOKENS], compress=True)
        self._array = ts.open(spec, create=True).result()
        self._buffer = np.empty(FILE_TOKENS, self._array.dtype.numpy_dtype)
        self._written = 0

    def append(self, tokens: np.ndarray, documents: int = 1) -> None:
        require_in_vocabulary(tokens, self._vocab_size, "The tokenizer's output")
        self.max_id = max(self.max_id, int(tokens.max(initial=0)))
        self.summary.documents += documents
        while tokens.size:
            held = self.summary.tokens - self._written
            part, tokens = np.split(tokens, [FILE_TOKENS - held])
            self._buffer[held : held + part.size] = part
            self.summary.tokens += part.size
            if held + part.size == FILE_TOKENS:
                self.flush()

    def flush(self) -> None:
        self._array = self._array.resize(exclusive_max=[self.summary.tokens]).result()
        self._array[self._written :] = self._buffer[: self.summary.tokens - self._written]
        self._written = self.summary.tokens

    def remove_tail(self, count: int) -> np.ndarray:
        """Takes the last tokens out again."""
        self.flush()
        self._written = self.summary.tokens = self.summary.tokens - count
        tail = self._array[self._written :].read().result()
        self.flush()
        return tail


def write_description(folder: Path, writers: dict[str, SplitWriter]) -> None:
    splits = {name: dataclasses.asdict(writer.summary) for name, writer in writers.items()}
    max_id = max(writer.max_id for writer in writers.values())
    text = json.dumps({"version": FORMAT_VERSION, "max_id": max_id, **splits}, indent=1)
    (folder / DESCRIPTION).write_text(text + "\n")


def require_in_vocabulary(tokens: np.ndarray, vocab_size: int, source: str) -> None:
    # A device would clamp such an id and train on the wrong token without a word.
    outside = tokens[(tokens < 0) | (tokens >= vocab_size)]
    if outside.size:
        raise UserError(
            f"{source} holds the id {outside[0]}, outside the vocabulary of {vocab_size}. "
            "Tokenize the text again with the right tokenizer."
        )
