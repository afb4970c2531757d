"""Writes a token store, and chooses what it holds out."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from yalm_jax import zarr
from yalm_jax.data.prepare.blocks import EncodedBlock, blocks, encode
from yalm_jax.data.store import DESCRIPTION, FORMAT_VERSION, SPLITS, SplitSummary, TokenStore, id_type
from yalm_jax.data.tokenizer import Tokenizer
from yalm_jax.errors import require
from yalm_jax.paths import Address, storage
from yalm_jax.staging import building

FILE_TOKENS = 1 << 24
CHUNK_TOKENS = 1 << 13
"""What one random read decompresses."""


def store_texts(texts: Iterable[str], tokenizer: Tokenizer, out: Address, validation: float) -> TokenStore:
    """Makes a token store from a little text, in one pass that cannot be resumed."""
    with building(str(out), DESCRIPTION) as folder:
        write_store(
            folder, (encode(block, tokenizer) for block in blocks(texts, tokenizer)), tokenizer, validation
        )
    return TokenStore(out)


def write_store(folder: Path, parts: Iterable[EncodedBlock], tokenizer: Tokenizer, share: float) -> None:
    train, held_out = writers = [SplitWriter(folder / name, tokenizer.vocab_size) for name in SPLITS]
    for part in parts:
        done, held = 0, 0
        # By content, so that copies of a document fall on one side.
        for start, stop, _ in part.whole[part.whole[:, 2] < share * 2**32].tolist():
            if held_out.summary.tokens + stop - start <= train.summary.tokens + start - done:
                train.append(part.ids[done:start], documents=0)
                held_out.append(part.ids[start:stop])
                done, held = stop, held + 1
        train.append(part.ids[done:], part.documents - held)
    require(train.summary.tokens >= 4, "The input holds no text, or too little to split.")
    wanted = max(2, int(share * (train.summary.tokens + held_out.summary.tokens)))
    if held_out.summary.tokens < wanted / 4:  # a few long documents, such as books
        train.move_tail(wanted - held_out.summary.tokens, held_out)
    for writer in writers:
        writer.flush()
    storage.write(f"{folder}/{tokenizer.file_name}", tokenizer.content)
    splits = {name: dataclasses.asdict(writer.summary) for name, writer in zip(SPLITS, writers, strict=True)}
    description = {"version": FORMAT_VERSION, "max_id": max(train.max_id, held_out.max_id), **splits}
    storage.write(f"{folder}/{DESCRIPTION}", json.dumps(description, indent=1).encode() + b"\n")


class SplitWriter:
    """Appends to a split a whole file at a time, so that no file is written twice."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.summary, self.max_id, self._folder = SplitSummary(), 0, folder
        self._array = zarr.create_array(
            folder, id_type(vocab_size), [0], [FILE_TOKENS], [CHUNK_TOKENS], compress=True
        )
        self._buffer = np.empty(FILE_TOKENS, id_type(vocab_size))
        self._written = 0

    def append(self, tokens: np.ndarray, documents: int = 1) -> None:
        self.max_id = max(self.max_id, int(tokens.max(initial=0)))
        self.summary.documents += documents
        while tokens.size:
            held = self.summary.tokens - self._written
            part, tokens = tokens[: FILE_TOKENS - held], tokens[FILE_TOKENS - held :]
            self._buffer[held : held + part.size] = part
            self.summary.tokens += part.size
            if held + part.size == FILE_TOKENS:
                self.flush()

    def flush(self) -> None:
        def write() -> None:
            self._array = self._array.resize(exclusive_max=[self.summary.tokens]).result()
            held = self._buffer[: self.summary.tokens - self._written]
            # It saves a copy. With no cache, TensorStore lets go of the buffer once it is written.
            self._array[self._written :].write(held, can_reference_source_data_indefinitely=True).result()

        zarr.attempt("write", self._folder, write)
        self._written = self.summary.tokens

    def move_tail(self, count: int, other: "SplitWriter") -> None:
        self.flush()
        end = self.summary.tokens
        for start in range(end - count, end, FILE_TOKENS):
            other.append(self._array[start : min(start + FILE_TOKENS, end)].read().result(), documents=0)
        self._written = self.summary.tokens = end - count
        self.flush()
