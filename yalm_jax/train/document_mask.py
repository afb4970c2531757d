"""Settles where `data.mask_documents` cuts, which depends on the tokenizer."""

import dataclasses
import logging

from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.token_files import TokenFiles
from yalm_jax.data.tokenizer import Tokenizer, UnknownTokenizer
from yalm_jax.parallel.peers import peers
from yalm_jax.run.folder import RunFolder

SEARCHED_TOKENS = 1 << 22

log = logging.getLogger(__name__)


def with_settled_mask(config: Config, folder: RunFolder, tokenizer: Tokenizer | None) -> Config:
    """Fills in `data.learn_starts`. A new run gets it where one id begins and ends; others keep theirs."""
    data = config.data
    if data.mask_documents and isinstance(tokenizer, UnknownTokenizer):
        log.warning(
            "data.mask_documents takes id %d for the end of a document, as the data does not record its "
            "tokenizer. Unless that is its end id, set data.tokenizer, in a new run.",
            tokenizer.eos,
        )

    def recorded() -> bool | None:
        before = folder.read_config().data if folder.steps() else None
        return before.learn_starts if before and before.mask_documents else True

    learns = None
    if data.mask_documents and tokenizer and tokenizer.bos == tokenizer.eos:
        learns = peers.on_first(recorded) if data.learn_starts is None else data.learn_starts
        if learns is None:
            log.warning("This run never learns how a document starts. data.learn_starts=true mends that.")
    return dataclasses.replace(config, data=dataclasses.replace(data, learn_starts=learns))


def warn_of_missing_ends(corpus: Corpus) -> None:
    """Names the token files that the mask would not cut. A token store always has end ids."""
    for store in (source.store for source in corpus.sources if isinstance(source.store, TokenFiles)):
        split = store.split("train")
        tokens = split.read([(0, min(split.size, SEARCHED_TOKENS))])
        if corpus.tokenizer.eos not in tokens:
            log.warning(
                "data.mask_documents finds no end id (%d) in the first %s tokens of %s, and takes them for "
                "one document. Check data.tokenizer, and that an end id was written after each document.",
                corpus.tokenizer.eos,
                f"{len(tokens):,}",
                store.folder,
            )
