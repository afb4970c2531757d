"""Loss, perplexity and bits per byte, on a token store or on text."""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from yalm_jax.addresses import folder_at, is_remote
from yalm_jax.data.documents import find_files, read_documents
from yalm_jax.data.prepare import tokenize
from yalm_jax.data.store import DESCRIPTION, SPLITS, TokenStore
from yalm_jax.data.tokenizer import Tokenizer, require_fits
from yalm_jax.errors import require
from yalm_jax.infer.generate import MAX_BATCH_SIZE, MAX_LENGTH
from yalm_jax.infer.placed import Placed
from yalm_jax.infer.score import Scorer
from yalm_jax.train.batches import number_documents
from yalm_jax.train.saved import Saved

Address = str | os.PathLike[str]
READ_TOKENS = 1 << 20


@dataclasses.dataclass(frozen=True)
class Evaluation:
    step: int
    kind: str
    loss: float
    """In nats a token."""
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int


def evaluate(
    path: Address,
    data: Address | Sequence[Address] = (),
    *,
    steps: Sequence[int] | Literal["all"] | None = None,
    split: str = "validation",
    field: str = "text",
    seq_length: int | None = None,
    max_tokens: int | None = None,
    batch_size: int = 8,
    precision: str = "auto",
    mesh: Mapping[str, int] | None = None,
    vocab_file: Address | None = None,
) -> Iterator[Evaluation]:
    """Each step's figures as they are ready. By default: the newest step, on the run's own store."""
    require(1 <= batch_size <= MAX_BATCH_SIZE, f"batch_size must be from 1 to {MAX_BATCH_SIZE}.")
    require(
        seq_length is None or 1 <= seq_length <= MAX_LENGTH, f"seq_length must be from 1 to {MAX_LENGTH}."
    )
    require(max_tokens is None or max_tokens >= 1, f"max_tokens must be at least 1, not {max_tokens}.")
    saved = Saved(path)
    chosen = saved.choose_several(steps)
    placed = Placed(saved, precision, mesh, vocab_file)
    text = _open_data(placed, [data] if isinstance(data, str | os.PathLike) else data, split, field)
    scorer, shape = Scorer(placed), (placed.batch_rows(batch_size), seq_length or saved.seq_len)

    def walk() -> Iterator[Evaluation]:
        for weights in saved.walk(chosen):
            placed.fill(weights)
            nats, tokens, size = 0.0, 0, 0
            for inputs, targets, live in _batches(text.pieces(), shape, max_tokens):
                documents = None
                if saved.masks_documents:
                    live, documents = number_documents(inputs, live, text.tokenizer.eos)
                nats += float(scorer(inputs, targets, documents)[0].sum(where=live))
                tokens += int(live.sum())
                size += int(text.tokenizer.count_bytes(inputs[live], targets[live]))
            require(tokens, "The data holds no text.")
            size = size if text.bytes is None else text.bytes
            loss, bits = nats / tokens, nats / math.log(2) / size if size else math.nan
            yield Evaluation(weights.step, weights.kind, loss, math.exp(min(loss, 700)), bits, tokens, size)

    return walk()


class _Stored:
    bytes = None

    def __init__(self, store: TokenStore, split: str) -> None:
        require(split in SPLITS, f"split must be {' or '.join(SPLITS)}, not {split!r}.")
        self.tokenizer, self._split = store.tokenizer, store.split(split)

    def pieces(self) -> Iterator[np.ndarray]:
        for start in range(0, self._split.size, READ_TOKENS):
            yield from self._split.read([(start, min(start + READ_TOKENS, self._split.size))])


class _Files:
    def __init__(self, files: list[Path], field: str, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._files, self._field = tokenizer, files, field
        self.bytes: int | None = None
        """Of the text before any normalisation, once all of it has been read."""

    def pieces(self) -> Iterator[np.ndarray]:
        size, texts = 0, (text for file in self._files for text in read_documents(file, self._field))
        for text, ids in tokenize(texts, self.tokenizer):
            size += len(text.encode())
            yield ids
        self.bytes = size


def _open_data(placed: Placed, data: Sequence[Address], split: str, field: str) -> _Stored | _Files:
    saved = placed.saved
    require(data or saved.data_path, f"{saved.address} has no data of its own. Give a token store or text.")
    first = folder_at(data[0] if data else str(saved.data_path))
    if data and not is_remote(first) and not (first / DESCRIPTION).exists():
        return _Files(find_files(map(folder_at, data)), field, placed.require_tokenizer())
    require(len(data) <= 1, f"{first} is a token store. Evaluate it by itself.")
    store = TokenStore(first)
    require_fits(store.tokenizer, saved.config.vocab_size, f"The tokenizer of {first}")
    require(
        placed.tokenizer is None or placed.tokenizer.content == store.tokenizer.content,
        f"{first} was made with another tokenizer than {saved.address}'s. Give the text itself.",
    )
    return _Stored(store, split)


def _batches(
    pieces: Iterator[np.ndarray], shape: tuple[int, int], most: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Inputs, targets and which of them count. Every token but the very first is a target once."""
    size, left = math.prod(shape), math.inf if most is None else most

    def batch(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        padded, live = np.pad(ids, (0, size + 1 - len(ids))), np.arange(size) < len(ids) - 1
        return padded[:-1].reshape(shape), padded[1:].reshape(shape), live.reshape(shape)

    held = np.empty(0, np.int64)
    for piece in pieces:
        held = np.concatenate([held, piece])
        is_cut = len(held) - 1 > left
        held = held[: int(left) + 1] if is_cut else held
        while len(held) > size:
            yield batch(held[: size + 1])
            held, left = held[size:], left - size
        if is_cut:
            break
    if len(held) > 1:
        yield batch(held)
