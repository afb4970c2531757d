"""Settles where `data.mask_documents` cuts, which depends on the tokenizer."""

import dataclasses
import logging

from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.token_files import TokenFiles
from yalm_jax.data.tokenizer import Tokenizer, UnknownTokenizer
from yalm_jax.errors import require
from yalm_jax.parallel.peers import peers
from yalm_jax.run.folder import RunFolder

SAMPLES, SAMPLE_TOKENS = 16, 1 << 20

log = logging.getLogger(__name__)


def with_settled_mask(config: Config, folder: RunFolder, tokenizer: Tokenizer | None) -> Config:
    """Fills in `data.learn_starts`. A new run gets it where one id begins and ends; others keep theirs."""
    data = config.data
    require(
        not (data.mask_documents and isinstance(tokenizer, UnknownTokenizer)),
        "data.mask_documents needs the id that ends a document, which token files do not record. Name their "
        "tokenizer with data.tokenizer, or set data.mask_documents=false.",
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


def require_ends(corpus: Corpus) -> None:
    """Refuses token files that the mask would not cut. A token store always has end ids."""
    for store in (source.store for source in corpus.sources if isinstance(source.store, TokenFiles)):
        tokens, end = store.whole(), corpus.tokenizer.eos
        starts = range(0, tokens.size, max(SAMPLE_TOKENS, tokens.size // SAMPLES))
        require(
            any(end in tokens.read([(start, min(start + SAMPLE_TOKENS, tokens.size))]) for start in starts),
            f"data.mask_documents finds no end id ({end}) in {store.folder}. Check data.tokenizer, and that "
            "an end id was written after each document. Or set data.mask_documents=false.",
        )
