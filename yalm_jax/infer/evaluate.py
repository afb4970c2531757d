"""Loss, perplexity and bits per byte, on a token store or on text."""

import dataclasses
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from yalm_jax.convert.history.model import open_model
from yalm_jax.data.held_out import Chunk, is_text, open_tokens, text_chunks, token_chunks
from yalm_jax.data.packing import Conversations, Packing
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.files import find_files
from yalm_jax.data.registered import is_registered
from yalm_jax.data.store import SPLITS
from yalm_jax.data.stream import Boundary, Readable, Rows, conversations_of, packed_rows
from yalm_jax.data.token_files import is_megatron
from yalm_jax.data.tokenizer import Tokenizer, UnknownTokenizer, require_fits
from yalm_jax.errors import UserError, require
from yalm_jax.infer.generate import MAX_BATCH_SIZE, MAX_LENGTH
from yalm_jax.infer.score import Scorer
from yalm_jax.infer.sharded_model import ShardedModel
from yalm_jax.run.weights import Weights
from yalm_jax.storage.paths import Address, parse_address

ROW_MULTIPLE = 128
"""Fused attention takes rows of such lengths."""

log = logging.getLogger(__name__)


class Part(NamedTuple):
    """What is measured apart."""

    read: Callable[[], Iterator[Chunk]]
    """Goes through it from its start."""
    tokenizer: Tokenizer
    chats: Readable | None = None
    """Its split, if that consists of conversations."""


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
    separator: str | None = None,
    no_quotes: bool = False,
    no_splits: bool = False,
    allow_missing: bool = False,
) -> Iterator[Evaluation]:
    """Measures loss, perplexity and bits per byte, and yields each step's result as it is ready.

    Args:
      path: a run folder or a model folder.
      data: token stores, registered sources, or text as `yalm prepare` takes it. By default the run's own
        sources. Each store has a result of its own. Of conversations, only the assistant's turns count.
      steps: step numbers, or text such as "100:900" or "all". By default the newest.
      split: of a token store or a data set: "validation" or "train", or a data set's "test".
      field: the field or column that holds the text.
      encoding: of the files that are not UTF-8.
      seq_length: tokens in a row. By default the model's.
      max_tokens: predict only the first N tokens.
      batch_size: rows at a time.
      precision: as for `load`, like `mesh` and `vocab_file`.
      separator: the text between documents.
      no_quotes: in CSV and TSV, take quotation marks for text.
      no_splits: read all files of text, whichever split their names or a card give.
      allow_missing: go on although some files of text are empty or absent.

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
    source = open_model(path, steps)
    chosen = source.select(steps)
    sharded = ShardedModel(source, precision, mesh, vocab_file, chosen[-1])
    addresses = [data] if isinstance(data, str | os.PathLike) else data
    reader = Reader(
        field,
        encoding,
        separator=separator,
        has_quotes=not no_quotes,
        has_splits=not no_splits,
        allow_missing=allow_missing,
    )
    parts = _open_data(sharded, addresses, split, reader)
    scorer, shape = Scorer(sharded), (sharded.batch_rows(batch_size), seq_length or source.seq_len)
    for part in parts.values():  # before a large model takes minutes to load
        require(next(part.read(), None), "The data holds no text.")
        if part.chats and (conversations := conversations_of(part.chats)):
            conversations.require_any(shape[1], "--seq-length")
            conversations.report_too_long(shape[1], "--seq-length")

    def batches(part: Part, sizes: list[int]) -> Iterator[Rows]:
        if part.chats:
            return _chat_batches(part.chats, part.tokenizer, shape, max_tokens, sizes)
        whole = _batches(_measured(part.read(), part.tokenizer, max_tokens, sizes), shape)
        boundary = Boundary(part.tokenizer.eos, source.learns_starts)
        return map(boundary.cut, whole) if source.masks_documents else whole

    def measure(weights: Weights, name: str | None) -> Evaluation:
        nats, tokens, sizes = 0.0, 0, list[int]()
        for rows in batches(parts[name], sizes):
            nats += float(scorer(rows.inputs, rows.targets, rows.segments)[0].sum(where=rows.loss_mask))
            tokens += int(rows.loss_mask.sum())
        require(tokens, "The data has no token to predict.")
        size = sum(sizes)
        loss, bits = nats / tokens, nats / math.log(2) / size if size else math.nan
        return Evaluation(
            weights.step, weights.kind, loss, math.exp(min(loss, 700)), bits, tokens, size, name
        )

    def walk() -> Iterator[Evaluation]:
        for weights in sharded.fill_each(chosen):
            yield from (measure(weights, name) for name in parts)

    return walk()


def _open_data(
    sharded: ShardedModel, data: Sequence[Address], split: str, reader: Reader
) -> dict[str | None, Part]:
    """What is measured apart, by name. One part alone has none."""
    given = {name: name if is_registered(name) else parse_address(name) for name in map(str, data)}
    stores = {name: path for name, path in given.items() if not is_text(path)}
    if len(stores) == len(given):
        stores = stores or sharded.source.own_data()
        return {
            name if len(stores) > 1 else None: _open_store(sharded, path, split)
            for name, path in stores.items()
        }
    if stores:
        raise UserError(
            f"{next(iter(stores))} is a token store. Evaluate it by itself, or with other stores."
        )
    files, tokenizer = find_files(map(str, data), reader, split), sharded.require_tokenizer()
    return {None: Part(lambda: text_chunks(files, reader, tokenizer), tokenizer)}


def _open_store(sharded: ShardedModel, path: str, split: str) -> Part:
    source = sharded.source
    require(split in SPLITS, f"split must be {' or '.join(SPLITS)}, not {split!r}.")
    assumed = sharded.tokenizer or UnknownTokenizer(source.config.vocab_size)
    as_in_training = source.has_source(path) or is_megatron(path)
    tokens, tokenizer = open_tokens(path, assumed, split, as_in_training)
    require_fits(tokenizer, source.config.vocab_size, f"The tokenizer of {path}")
    require(
        sharded.tokenizer is None or sharded.tokenizer.content == tokenizer.content,
        f"{path} was made with another tokenizer than {source.address}'s. Give the text itself.",
    )
    log.info("Data: the split `%s` of %s, with %s tokens.", split, path, f"{tokens.size:,}")
    return Part(lambda: token_chunks(tokens), tokenizer, tokens if conversations_of(tokens) else None)


def _measured(
    chunks: Iterable[Chunk], tokenizer: Tokenizer, most: int | None, sizes: list[int]
) -> Iterator[Chunk]:
    """The chunks up to the last target. The bytes of the text that each predicts go to `sizes`."""
    left = sys.maxsize if most is None else most + 1
    for ids, loss_mask, size in chunks:
        if size is None or len(ids) > left:
            ids, loss_mask = ids[:left], loss_mask[:left]
            first_target = 0 if sizes else 1
            size = _decoded_bytes(ids[first_target:][loss_mask[first_target:]], tokenizer)
        sizes.append(size)
        yield Chunk(ids, loss_mask, size)
        left -= len(ids)
        if not left:
            return


def _decoded_bytes(ids: np.ndarray, tokenizer: Tokenizer) -> int:
    if isinstance(tokenizer, UnknownTokenizer):
        return 0
    documents = np.split(ids, np.flatnonzero(ids == tokenizer.eos))
    return sum(len(tokenizer.decode(document.tolist()).encode()) for document in documents)


def _chat_batches(
    split: Readable, tokenizer: Tokenizer, shape: tuple[int, int], most: int | None, sizes: list[int]
) -> Iterator[Rows]:
    """The conversations that fit, up to the last target. The bytes that each batch predicts go to `sizes`."""
    (count, length), whole = shape, conversations_of(split)
    assert whole
    cut = Conversations(np.clip((most or split.size) + 1 - whole.starts, 0, whole.lengths), whole.name)
    is_chosen = whole.fit(length) & (cut.lengths > 1)
    # They cannot see each other, so longer rows would only cost more.
    longest = int(cut.lengths.max(where=is_chosen, initial=2)) - 1
    length = min(length, longest + -longest % ROW_MULTIPLE)
    packing = Packing(cut, is_chosen, length)
    for first in range(0, packing.rows, count):
        numbers = range(first, min(first + count, packing.rows))
        rows = packed_rows(split, [packing.pieces(number) for number in numbers], length)
        sizes.append(_decoded_bytes(rows.targets[rows.loss_mask], tokenizer))
        yield rows


def _batches(chunks: Iterable[Chunk], shape: tuple[int, int]) -> Iterator[Rows]:
    """Rows in which every token but the very first is a target once. Masked targets pad the last."""
    size = math.prod(shape)

    def batch(ids: np.ndarray, loss_mask: np.ndarray) -> Rows:
        ids, loss_mask = (np.pad(array, (0, size + 1 - len(array))) for array in (ids, loss_mask))
        return Rows(ids[:-1].reshape(shape), ids[1:].reshape(shape), loss_mask[1:].reshape(shape))

    ids, loss_mask = np.empty(0, np.int64), np.empty(0, bool)
    for chunk in chunks:
        ids, loss_mask = np.concatenate([ids, chunk.ids]), np.concatenate([loss_mask, chunk.loss_mask])
        while len(ids) > size:
            yield batch(ids[: size + 1], loss_mask[: size + 1])
            ids, loss_mask = ids[size:], loss_mask[size:]
    if len(ids) > 1:
        yield batch(ids, loss_mask)
