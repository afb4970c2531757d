"""Finds a run's data, and settles what follows from it, such as the vocabulary's size."""

import dataclasses
import logging
import math
import os
import sysconfig
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from yalm_jax import storage
from yalm_jax.config.schema import Config
from yalm_jax.data.config import DataConfig
from yalm_jax.data.corpus import Corpus, Source, open_store
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.store import DESCRIPTION, TokenStore
from yalm_jax.data.stream import conversations_of, first_order
from yalm_jax.data.tokenizer import (
    ByteTokenizer,
    Tokenizer,
    UnknownTokenizer,
    load_tokenizer,
    open_tokenizer,
    train_tokenizer,
)
from yalm_jax.errors import UserError, require
from yalm_jax.run.folder import RunFolder

VOCAB_MULTIPLE = 128
STDLIB_VALIDATION_SHARE = 0.03
STDLIB_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
STDLIB_DOCUMENT_LINES = 200
MAX_SCANNED_TOKENS = 1 << 30

log = logging.getLogger(__name__)


def with_absolute_paths(config: Config) -> Config:
    """The run folder records them, and is later read from other directories."""

    def resolve(path: Any) -> Any:
        return path and storage.absolute(path)

    data = config.data
    sources = tuple(dataclasses.replace(one, path=resolve(one.path), name=one.label) for one in data.sources)
    tokenizer = resolve(data.tokenizer)
    if tokenizer and not (storage.is_file(tokenizer) or storage.children(tokenizer)):
        tokenizer = data.tokenizer  # `bytes`, or a name on the hub
    data = dataclasses.replace(data, path=resolve(data.path), sources=sources, tokenizer=tokenizer)
    init = dataclasses.replace(config.init, path=resolve(config.init.path))
    sets = tuple(dataclasses.replace(one, path=resolve(one.path), name=one.label) for one in config.eval.sets)
    return dataclasses.replace(config, data=data, init=init, eval=dataclasses.replace(config.eval, sets=sets))


def find_corpus(data: DataConfig) -> Corpus | None:
    """None if the run is to make its own from the standard library."""
    if not data.all_sources:
        require(
            data.stdlib_chars,
            "data.path is not set. Make a token store with `yalm prepare`, and pass data.path=DIR.",
        )
        return None
    sources = [Source(one.label, one.weight, open_store(one.path)) for one in data.all_sources]
    return Corpus(sources, open_tokenizer(data.tokenizer) if data.tokenizer else None)


def with_vocabulary(config: Config, corpus: Corpus | None, begun: int = 0) -> Config:
    """Fills in `model.vocab_size` from the data, unless the run has `begun` to save with a larger one."""
    if begun and not config.model.vocab_size:
        is_unknown = corpus and isinstance(corpus.tokenizer, UnknownTokenizer)
        if is_unknown or begun > _padded(_ids_needed(config, corpus)):
            config = _with_size(config, begun)
    return _fitted(config, corpus)


def with_epochs(config: Config, corpus: Corpus | None) -> Config:
    """Replaces `epochs` with the `tokens` after which the first source has been read so many times."""
    if config.epochs is None:
        return config
    if corpus is None or config.data.schedule:
        raise UserError("epochs needs data.path or data.sources, and no data.schedule. Set steps or tokens.")
    weights = config.data.weights_at(1)
    rows = min(
        first_order(source.store.split("train"), config.seq_len, config.seed).windows * sum(weights) / weight
        for source, weight in zip(corpus.sources, weights, strict=True)
        if weight
    )
    require(rows * config.epochs < 1 << 62, f"epochs={config.epochs} is too many. Lower it.")
    return dataclasses.replace(config, tokens=math.ceil(rows * config.epochs) * config.seq_len, epochs=None)


def with_whole_conversations(config: Config, corpus: Corpus | None, done: int = 0) -> Config:
    """Keeps the documents of a run on conversations apart, and refuses rows that would cut one.

    The run has `done` so many steps, whose rows no longer matter.
    """
    if corpus is None or not corpus.chat_stores:
        return config
    data = config.data
    starts = [done + 1, *(stage.after + 1 for stage in data.schedule if stage.after > done)]
    for index, source in enumerate(corpus.sources):
        if not (conversations := conversations_of(source.store.split("train"))):
            continue
        conversations.require_any(config.seq_len)
        first = next((step for step in starts if data.weights_at(step)[index]), config.steps + 1)
        require(
            all(shape.seq_len == config.seq_len for shape in config.stages().shapes(first, config.steps)),
            f"The curriculum has rows shorter than seq_len={config.seq_len}, which would cut the "
            f"conversations of {source.name}. Set curriculum=[], or let them begin after those stages with "
            "data.schedule.",
        )
    return dataclasses.replace(config, data=dataclasses.replace(data, mask_documents=True))


def with_known_vocabulary(config: Config) -> Config:
    """For a plan, which may be made where the data is out of reach."""
    if config.model.vocab_size:
        return config
    planned = config.model.planned_vocab_size
    if not (config.data.all_sources or config.data.stdlib_chars):
        require(planned, "The vocabulary's size is unknown. Set model.vocab_size, or data.path.")
        return _with_size(config, planned)
    try:
        return _fitted(config, find_corpus(config.data))
    except UserError as error:
        if not planned:
            raise
        log.info("%s Going by model.planned_vocab_size=%d.", error, planned)
        return _with_size(config, planned)


def with_known_length(config: Config) -> Config:
    """For a plan, likewise."""
    if config.epochs is None:
        return config
    try:
        return with_epochs(config, find_corpus(config.data)).with_budget()
    except UserError as error:
        log.info("%s Going by steps=%d in place of epochs.", error, config.steps)
        return config


def stdlib_corpus(data: DataConfig, run: RunFolder) -> Corpus:
    """The run's own store of the standard library's source, which is made if it is not there."""
    folder = f"{run.path}/{data.stdlib_folder}"
    # A tokenizer that is trained again differs with the cores and the Python.
    store_stdlib(data, folder, lambda: load_tokenizer(run.address) if run.steps() else None)
    return Corpus([Source("stdlib", 1, TokenStore(folder))])


def store_stdlib(
    data: DataConfig, folder: str, known_tokenizer: Callable[[], Tokenizer | None] = lambda: None
) -> None:
    """Makes a store of the standard library's source, unless the folder has one."""
    if storage.is_file(f"{folder}/{DESCRIPTION}"):
        return
    log.info("Tokenizing the source of the Python standard library.")
    documents, tokenizer = stdlib_documents(data.stdlib_chars), known_tokenizer()
    if tokenizer is None:
        tokenizer = train_tokenizer(documents, data.stdlib_vocab) if data.stdlib_vocab else ByteTokenizer()
    store_texts(documents, tokenizer, folder, STDLIB_VALIDATION_SHARE)


def stdlib_documents(max_chars: int) -> list[str]:
    """Real text that needs no download: the source of the running Python's standard library."""
    root = Path(sysconfig.get_path("stdlib"))
    files = []
    for folder, children, names in os.walk(root):
        children[:] = [name for name in children if name not in STDLIB_LEFT_OUT]
        files += [
            Path(folder, name) for name in names if name.endswith(".py") and "sysconfigdata" not in name
        ]
    require(files, f"Found no Python source under {root}. Set data.path to a token store.")

    documents: list[str] = []
    for file in sorted(files, key=lambda file: zlib.crc32(os.fsencode(file.relative_to(root)))):
        lines = file.read_text("utf-8", errors="ignore").splitlines(keepends=True)
        for start in range(0, len(lines), STDLIB_DOCUMENT_LINES):
            documents.append("".join(lines[start : start + STDLIB_DOCUMENT_LINES]))
            max_chars -= len(documents[-1])
            if max_chars <= 0:
                return documents
    return documents


def _fitted(config: Config, corpus: Corpus | None) -> Config:
    given = config.model.vocab_size
    if corpus and isinstance(corpus.tokenizer, UnknownTokenizer):
        corpus.tokenizer.vocab_size = given or _ids_in_files(config, corpus)  # every read is checked by it
    needed = _ids_needed(config, corpus)
    size = given or _padded(needed)
    require(
        size >= needed,
        f"The data's tokenizer has {needed} ids, so some lie outside the vocabulary of "
        f"model.vocab_size={size}. Raise it, or set it to 0 to follow the tokenizer.",
    )
    return _with_size(config, size)


def _ids_needed(config: Config, corpus: Corpus | None) -> int:
    return corpus.tokenizer.needed_ids if corpus else config.data.stdlib_vocab or ByteTokenizer.vocab_size


def _padded(size: int) -> int:
    return math.ceil(size / VOCAB_MULTIPLE) * VOCAB_MULTIPLE


def _with_size(config: Config, size: int) -> Config:
    """The planned size is dropped, so that a run does not record it or take it for a change."""
    model = dataclasses.replace(config.model, vocab_size=size, planned_vocab_size=0)
    return dataclasses.replace(config, model=model)


def _ids_in_files(config: Config, corpus: Corpus) -> int:
    """One more than the largest id, or the planned size if there are too many tokens to search."""
    if sum(source.store.summaries["train"].tokens for source in corpus.sources) <= MAX_SCANNED_TOKENS:
        return max(source.store.max_id for source in corpus.sources) + 1
    require(
        config.model.planned_vocab_size,
        "The data does not record its vocabulary. Set data.tokenizer, or model.vocab_size.",
    )
    return config.model.planned_vocab_size
