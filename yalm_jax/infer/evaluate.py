"""Loss, perplexity and bits per byte, on a token store or on text."""

import dataclasses
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from yalm_jax.data.corpus import is_text, open_held_out, open_store
from yalm_jax.data.megatron import find_pair
from yalm_jax.data.prepare.blocks import blocks, encode
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.files import find_files
from yalm_jax.data.store import SPLITS
from yalm_jax.data.stream import Boundary, Rows
from yalm_jax.data.token_files import is_bare
from yalm_jax.data.tokenizer import Tokenizer, UnknownTokenizer, require_fits
from yalm_jax.errors import require
from yalm_jax.infer.generate import MAX_BATCH_SIZE, MAX_LENGTH
from yalm_jax.infer.score import Scorer
from yalm_jax.infer.sharded_model import ShardedModel
from yalm_jax.run.model_source import ModelSource
from yalm_jax.run.weights import Weights
from yalm_jax.storage.paths import Address, parse_address

Chunks = Iterator[tuple[np.ndarray, int | None]]
"""Ids, with the bytes of their text if that is at hand."""
Part = tuple[Callable[[], Chunks], Tokenizer]
READ_TOKENS = 1 << 20

log = logging.getLogger(__name__)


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
    source: str | None = None
    """The name of the store, if there are several."""


def evaluate(
    path: Address,
    data: Address | Sequence[Address] = (),
    *,
    steps: str | Sequence[int] | None = None,
    split: str = "validation",
    field: str = "text",
    encoding: str | None = None,
    seq_length: int | None = None,
    max_tokens: int | None = None,
    batch_size: int = 8,
    precision: str = "auto",
    mesh: Mapping[str, int] | None = None,
    vocab_file: Address | None = None,
    as_is: bool = False,
    separator: str | None = None,
    no_quotes: bool = False,
) -> Iterator[Evaluation]:
    """Measures loss, perplexity and bits per byte, and yields each step's result as it is ready.

    Args:
      path: a run folder or a model folder.
      data: token stores, or text as `yalm prepare` takes it. By default the run's own sources. Each store
        has a result of its own.
      steps: step numbers, or text such as "100:900" or "all". By default the newest.
      split: of a token store or a data set: "validation" or "train", or a data set's "test".
      field: the field or column that holds the text.
      encoding: of the files that are not UTF-8.
      seq_length: tokens in a row. By default the model's.
      max_tokens: predict only the first N tokens.
      batch_size: rows at a time.
      precision: as for `load`, like `mesh` and `vocab_file`.
      as_is: read all of a folder's splits and metadata, allow empty files, read CSV as plain text,
        and split at no end token's name.
      separator: the text between documents.
      no_quotes: in CSV and TSV, take quotation marks for text.

    Example:
      >>> (result,) = yalm_jax.evaluate("runs/tiny", "book.txt", max_tokens=10)
      >>> result.tokens
      10
    """
    require(1 <= batch_size <= MAX_BATCH_SIZE, f"batch_size must be from 1 to {MAX_BATCH_SIZE}.")
    require(
        seq_length is None or 1 <= seq_length <= MAX_LENGTH, f"seq_length must be from 1 to {MAX_LENGTH}."
    )
    require(max_tokens is None or max_tokens >= 1, f"max_tokens must be at least 1, not {max_tokens}.")
    source = ModelSource(path)
    chosen = source.select(steps)
    sharded = ShardedModel(source, precision, mesh, vocab_file, chosen[-1])
    addresses = [data] if isinstance(data, str | os.PathLike) else data
    reader = Reader(field, encoding, separator=separator, as_is=as_is, has_quotes=not no_quotes)
    parts = _open_data(sharded, addresses, split, reader)
    for read, _ in parts.values():  # before a large model takes minutes to load
        require(next(read(), None), "The data holds no text.")
    scorer, shape = Scorer(sharded), (sharded.batch_rows(batch_size), seq_length or source.seq_len)

    def measure(weights: Weights, name: str | None) -> Evaluation:
        read, tokenizer = parts[name]
        nats, tokens, sizes = 0.0, 0, list[int]()
        for rows in _batches(_measured(read(), tokenizer, max_tokens, sizes), shape):
            if source.masks_documents:
                rows = Boundary(tokenizer.eos, source.learns_starts).cut(rows)
            nats += float(scorer(rows.inputs, rows.targets, rows.segments)[0].sum(where=rows.loss_mask))
            tokens += int(rows.loss_mask.sum())
        require(tokens, "The data has no token to predict.")
        size = sum(sizes)
        loss, bits = nats / tokens, nats / math.log(2) / size if size else math.nan
        return Evaluation(
            weights.step, weights.kind, loss, math.exp(min(loss, 700)), bits, tokens, size, name
        )

    def walk() -> Iterator[Evaluation]:
        for weights in source.walk(chosen):
            sharded.fill(weights)
            yield from (measure(weights, name) for name in parts)

    return walk()


def _open_data(
    sharded: ShardedModel, data: Sequence[Address], split: str, reader: Reader
) -> dict[str | None, Part]:
    """What is measured apart, by name. One part alone has none."""
    given = {str(address): parse_address(address) for address in data}
    if not any(is_text(path, reader.as_is) for path in given.values()):
        stores = given or sharded.source.own_data()
        return {
            name if len(stores) > 1 else None: _open_store(sharded, path, split)
            for name, path in stores.items()
        }
    for name, path in given.items():
        require(
            is_text(path, reader.as_is),
            f"{name} is a token store. Evaluate it by itself, or with other stores.",
        )
    files, tokenizer = find_files(map(str, data), reader, split), sharded.require_tokenizer()

    def read_text() -> Chunks:
        for block in blocks(reader.documents(files), tokenizer):
            yield (tokens := encode(block, tokenizer)).ids, tokens.bytes

    return {None: (read_text, tokenizer)}


def _open_store(sharded: ShardedModel, path: str, split: str) -> Part:
    source = sharded.source
    require(split in SPLITS, f"split must be {' or '.join(SPLITS)}, not {split!r}.")
    tokenizer = sharded.tokenizer or UnknownTokenizer(source.config.vocab_size)
    is_megatrons = find_pair(path) and not is_bare(path)
    if split == "validation" and not (source.has_source(path) or is_megatrons):
        stored, tokenizer = open_held_out(path, tokenizer)
    else:
        store = open_store(path, tokenizer)
        stored, tokenizer = store.split(split), store.tokenizer
    require_fits(tokenizer, source.config.vocab_size, f"The tokenizer of {path}")
    require(
        sharded.tokenizer is None or sharded.tokenizer.content == tokenizer.content,
        f"{path} was made with another tokenizer than {source.address}'s. Give the text itself.",
    )
    log.info("Data: the split `%s` of %s, with %s tokens.", split, path, f"{stored.size:,}")

    def read_store() -> Chunks:
        for start in range(0, stored.size, READ_TOKENS):
            yield stored.read([(start, min(start + READ_TOKENS, stored.size))]), None

    return read_store, tokenizer


def _measured(
    chunks: Chunks, tokenizer: Tokenizer, most: int | None, sizes: list[int]
) -> Iterator[np.ndarray]:
    """The ids up to the last target. The bytes of each chunk's text go to `sizes`."""
    left = sys.maxsize if most is None else most + 1
    for ids, size in chunks:
        if size is None or len(ids) > left:
            ids = ids[:left]
            targets = ids if sizes else ids[1:]
            documents = np.split(targets, np.flatnonzero(targets == tokenizer.eos))
            is_known = not isinstance(tokenizer, UnknownTokenizer)
            size = sum(len(tokenizer.decode(one.tolist()).encode()) for one in documents) if is_known else 0
        sizes.append(size)
        yield ids
        if not (left := left - len(ids)):
            return


def _batches(chunks: Iterable[np.ndarray], shape: tuple[int, int]) -> Iterator[Rows]:
    """Inputs, targets and which of them count. Every token but the very first is a target once."""
    size = math.prod(shape)

    def batch(ids: np.ndarray) -> Rows:
        padded, live = np.pad(ids, (0, size + 1 - len(ids))), np.arange(size) < len(ids) - 1
        return Rows(padded[:-1].reshape(shape), padded[1:].reshape(shape), live.reshape(shape))

    held = np.empty(0, np.int64)
    for chunk in chunks:
        held = np.concatenate([held, chunk])
        while len(held) > size:
            yield batch(held[: size + 1])
            held = held[size:]
    if len(held) > 1:
        yield batch(held)
