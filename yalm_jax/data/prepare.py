"""Turns documents into a token store."""

import math
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from yalm_jax.addresses import building, copy_tree, is_remote, is_vacant
from yalm_jax.data.documents import read_documents
from yalm_jax.data.store import DESCRIPTION, SPLITS, SplitWriter, TokenStore, write_description
from yalm_jax.data.tokenizer import Tokenizer
from yalm_jax.errors import require

PROGRESS_EVERY = 100
BATCH_CHARS = 1 << 22
SAMPLE_CHARS = 1 << 25
MIN_SAMPLE_OF_FILE = 1 << 14


def require_options(out: Path, validation: float) -> None:
    require(0 < validation <= 0.5, f"--validation must be above 0 and at most 0.5, not {validation}.")
    require(
        is_vacant(out),
        f"{out} already exists and is not an empty folder. Choose another --out, or remove it.",
    )


def sample_text(files: Sequence[Path], field: str) -> Iterator[str]:
    """An equal share from the start of each file, or of evenly spaced files if there are very many."""
    files = files[:: math.ceil(len(files) * MIN_SAMPLE_OF_FILE / SAMPLE_CHARS)]
    for file in files:
        left = SAMPLE_CHARS // len(files)
        for text in read_documents(file, field):
            yield text[:left]
            left -= len(text)
            if left <= 0:
                break


def prepare(
    documents: Iterable[str],
    tokenizer: Tokenizer,
    out: Path,
    validation: float,
    on_progress: Callable[[int], None] = lambda tokens: None,
) -> TokenStore:
    """Builds the store beside `out` and renames it, so that a half-written one never has its name."""
    require_options(out, validation)
    if is_remote(out):
        with tempfile.TemporaryDirectory(prefix="yalm-store-") as scratch:
            local = prepare(documents, tokenizer, Path(scratch, "store"), validation, on_progress).folder
            for part in sorted(
                local.iterdir(), key=lambda part: part.name == DESCRIPTION
            ):  # that marks it whole
                copy_tree(part, out / part.name)
        return TokenStore(out)
    with building(target := out.resolve()) as partial:
        writers = {name: SplitWriter(partial / name, tokenizer.vocab_size) for name in SPLITS}
        _fill(
            writers["train"], writers["validation"], tokenize(documents, tokenizer), validation, on_progress
        )
        (partial / tokenizer.file_name).write_bytes(tokenizer.content)
        write_description(partial, writers)
    return TokenStore(target)


def _fill(
    train: SplitWriter,
    held_out: SplitWriter,
    documents: Iterable[tuple[str, np.ndarray]],
    share: float,
    on_progress: Callable[[int], None],
) -> None:
    for text, tokens in documents:
        # By content, so that copies of a document fall on one side.
        chosen = zlib.crc32(text.encode()) < share * 2**32
        fits = held_out.summary.tokens + tokens.size <= train.summary.tokens
        (held_out if chosen and fits else train).append(tokens)
        if (train.summary.documents + held_out.summary.documents) % PROGRESS_EVERY == 1:
            on_progress(train.summary.tokens + held_out.summary.tokens)
    require(train.summary.tokens >= 4, "The input holds no text, or too little to split.")
    wanted = max(2, int(share * (train.summary.tokens + held_out.summary.tokens)))
    if held_out.summary.tokens < wanted / 4:  # a few long documents, such as books
        held_out.append(train.remove_tail(wanted - held_out.summary.tokens), documents=0)
    train.flush()
    held_out.flush()


def tokenize(documents: Iterable[str], tokenizer: Tokenizer) -> Iterator[tuple[str, np.ndarray]]:
    """Each text with its ids, between a begin id and an end id."""

    def encode(batch: list[str]) -> Iterator[tuple[str, np.ndarray]]:
        for text, ids in zip(batch, tokenizer.encode(batch), strict=True):
            yield text, np.concatenate([[tokenizer.bos], ids, [tokenizer.eos]], dtype=np.int64)

    batch: list[str] = []
    chars = 0
    for text in documents:
        batch.append(text)
        chars += len(text)
        if chars >= BATCH_CHARS:
            yield from encode(batch)
            batch, chars = [], 0
    yield from encode(batch)
