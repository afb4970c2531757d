"""Writes a token store."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from yalm_jax import storage
from yalm_jax.data.prepare.blocks import blocks, encode
from yalm_jax.data.prepare.holdout import Holdout, by_share
from yalm_jax.data.store import (
    DESCRIPTION,
    LENGTHS,
    MASK,
    SPLITS,
    ChatSummary,
    SplitSummary,
    TokenStore,
    id_type,
    write_description,
)
from yalm_jax.data.tokenizer import Tokenizer, files_of
from yalm_jax.storage import zarr
from yalm_jax.storage.paths import Address
from yalm_jax.storage.staging import building

FILE_TOKENS = 1 << 24
CHUNK_TOKENS = 1 << 13
"""What one random read decompresses."""


def store_texts(texts: Iterable[str], tokenizer: Tokenizer, out: Address, validation: float) -> TokenStore:
    """Makes a token store from a little text, in one pass that cannot be resumed."""
    parts = [encode(block, tokenizer) for block in blocks(texts, tokenizer)]
    holdout = by_share(lambda: (part.outline for part in parts), validation)
    with building(str(out), DESCRIPTION) as folder:
        write_store(folder, (part.ids for part in parts), tokenizer, holdout)
    return TokenStore(out)


def write_store(folder: Path, parts: Iterable[np.ndarray], tokenizer: Tokenizer, holdout: Holdout) -> None:
    train, held_out = [SplitWriter(folder / name, tokenizer.vocab_size) for name in SPLITS]
    train.summary.documents, held_out.summary.documents = holdout.train_documents, holdout.held_documents
    for ids, is_trained, is_held in sorted_tokens(parts, holdout):
        train.append(ids[is_trained])
        held_out.append(ids[is_held])
    finish_store(folder, tokenizer, train, held_out)


def finish_store(folder: Path, tokenizer: Tokenizer, train: "SplitWriter", held_out: "SplitWriter") -> None:
    train.flush()
    held_out.flush()
    for name, content in files_of(tokenizer).items():
        storage.write(f"{folder}/{name}", content)
    write_description(folder, max(train.max_id, held_out.max_id), train.summary, held_out.summary)


def sorted_tokens(parts: Iterable[np.ndarray], holdout: Holdout) -> Iterator[tuple[np.ndarray, ...]]:
    """Each part, with which of its tokens are trained on and which are held out."""
    edges, position = [np.sort(spans, axis=None) for spans in (holdout.held, holdout.dropped)], 0
    for ids in parts:
        is_held, is_dropped = (_covered(one, position, position + len(ids)) for one in edges)
        yield ids, ~(is_held | is_dropped), is_held
        position += len(ids)


def _covered(edges: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Which positions lie in a span. `edges` are the starts and the stops, in turn."""
    first, last = edges.searchsorted([start, stop])
    return np.repeat(np.arange(first, last + 1) % 2 == 1, np.diff([start, *edges[first:last], stop]))


class SplitWriter:
    """Appends to a split a whole file at a time, so that no file is written twice."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.summary, self.max_id, self._folder = SplitSummary(), 0, folder
        self._array = zarr.create_array(
            folder, id_type(vocab_size), [0], [FILE_TOKENS], [CHUNK_TOKENS], compress=True
        )
        self._buffer = np.empty(FILE_TOKENS, id_type(vocab_size))
        self._written = 0

    def append(self, tokens: np.ndarray) -> None:
        self.max_id = max(self.max_id, int(tokens.max(initial=0)))
        while tokens.size:
            held = self.summary.tokens - self._written
            part, tokens = tokens[: FILE_TOKENS - held], tokens[FILE_TOKENS - held :]
            self._buffer[held : held + part.size] = part
            self.summary.tokens += part.size
            if held + part.size == FILE_TOKENS:
                self._write_buffer()

    def flush(self) -> None:
        """Writes what is left. Nothing may be appended afterwards."""
        self._write_buffer()

    def _write_buffer(self) -> None:
        def write() -> None:
            self._array = self._array.resize(exclusive_max=[self.summary.tokens]).result()
            held = self._buffer[: self.summary.tokens - self._written]
            # It saves a copy. With no cache, TensorStore lets go of the buffer once it is written.
            self._array[self._written :].write(held, can_reference_source_data_indefinitely=True).result()

        zarr.attempt("write", self._folder, write)
        self._written = self.summary.tokens


class ChatWriter(SplitWriter):
    """Appends conversations to a split."""

    summary: ChatSummary

    def __init__(self, folder: Path, vocab_size: int) -> None:
        super().__init__(folder, vocab_size)
        self.summary = ChatSummary()
        # Compression leaves next to nothing of a mask's unused bits.
        self._mask = SplitWriter(Path(f"{folder}{MASK}"), 2)
        self._lengths = SplitWriter(Path(f"{folder}{LENGTHS}"), 1 << 32)

    def add(self, ids: np.ndarray, loss_mask: np.ndarray, lengths: np.ndarray) -> None:
        self.append(ids)
        self._mask.append(loss_mask)
        self._lengths.append(lengths)
        self.summary.documents += len(lengths)
        self.summary.targets += int(np.count_nonzero(loss_mask))

    def flush(self) -> None:
        super().flush()
        self._mask.flush()
        self._lengths.flush()
