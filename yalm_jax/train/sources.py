"""Finds a run's token store, and settles the vocabulary size that follows from it."""

import dataclasses
import logging
import math
from pathlib import Path

from yalm_jax.addresses import folder_at
from yalm_jax.data.prepare import prepare
from yalm_jax.data.stdlib import stdlib_documents
from yalm_jax.data.store import TokenStore
from yalm_jax.data.tokenizer import ByteTokenizer, train_tokenizer
from yalm_jax.errors import require
from yalm_jax.train.config import Config, DataConfig

VOCAB_MULTIPLE = 128
STDLIB_VALIDATION_SHARE = 0.03

log = logging.getLogger(__name__)


def find_store(data: DataConfig) -> TokenStore | None:
    """None if the run is to make its own from the standard library."""
    if data.path is not None:
        folder = folder_at(data.path)
        require(
            folder.exists(), f"data.path={data.path} does not exist. Make a token store with `yalm prepare`."
        )
        return TokenStore(folder)
    require(
        data.stdlib_chars,
        "data.path is not set. Make a token store with `yalm prepare`, and pass data.path=DIR.",
    )
    return None


def with_vocabulary(config: Config, store: TokenStore | None) -> Config:
    needed = store.tokenizer.vocab_size if store else config.data.stdlib_vocab or ByteTokenizer.vocab_size
    size = config.model.vocab_size or math.ceil(needed / VOCAB_MULTIPLE) * VOCAB_MULTIPLE
    require(
        size >= needed,
        f"The data's tokenizer has {needed} ids, so some lie outside the vocabulary of "
        f"model.vocab_size={size}. Raise it, or set it to 0 to follow the tokenizer.",
    )
    return dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=size))


def with_known_vocabulary(config: Config) -> Config:
    """For a plan, which opens the data only if nothing else gives the size."""
    if config.model.vocab_size:
        return config
    require(
        config.data.path or config.data.stdlib_chars,
        "The vocabulary's size is unknown. Set model.vocab_size, or data.path.",
    )
    return with_vocabulary(config, find_store(config.data))


def stdlib_store(data: DataConfig, run_dir: Path) -> TokenStore:
    folder = run_dir / data.stdlib_folder
    if folder.exists():
        return TokenStore(folder)
    log.info("Tokenizing the source of the Python standard library.")
    documents = stdlib_documents(data.stdlib_chars)
    tokenizer = train_tokenizer(documents, data.stdlib_vocab) if data.stdlib_vocab else ByteTokenizer()
    return prepare(documents, tokenizer, folder, STDLIB_VALIDATION_SHARE)
