"""All that a run reads: one or more weighted sources of tokens, which share a tokenizer."""

import collections
import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from yalm_jax import storage
from yalm_jax.data.inheritance import require_same_names
from yalm_jax.data.registered import RegisteredStore, is_registered
from yalm_jax.data.store import DESCRIPTION, TokenStore
from yalm_jax.data.stream import (
    Boundary,
    Leg,
    Mixture,
    Rows,
    TokenStream,
    chunk_ranges,
    conversations_of,
    validation_rows,
)
from yalm_jax.data.token_files import TokenFiles, open_token_files
from yalm_jax.data.tokenizer import Tokenizer, UnknownTokenizer
from yalm_jax.errors import require
from yalm_jax.storage.paths import Address, parse_address

Store = TokenStore | TokenFiles | RegisteredStore
SAMPLES, SAMPLE_TOKENS = 32, 2048
SAMPLES_FOR_ENDS = 16


def open_store(address: Address, tokenizer: Tokenizer | None = None, held_out: bool = False) -> Store:
    """Opens a token store, token files or a registered source. Those with no tokenizer take this one."""
    if is_registered(str(address)):
        return RegisteredStore(storage.absolute(address), tokenizer)  # as the run records it
    folder = parse_address(address)
    if storage.is_file(f"{folder}/{DESCRIPTION}"):
        return TokenStore(folder)
    return open_token_files(folder, tokenizer, held_out) or TokenStore(folder)


def is_among(address: str, others: Iterable[str]) -> bool:
    """Whether one of the other addresses is this one, under any of its names."""
    given, *rest = (
        storage.absolute(one).removesuffix(".bin").removesuffix(".idx") for one in (address, *others)
    )
    return given in rest


def fingerprint(store: Store) -> str:
    """Identifies training text wherever it lies, by its size and evenly spaced samples. Runs store it."""
    split = store.split("train")
    starts = [number * split.size // SAMPLES for number in range(SAMPLES)]
    samples = [(start, min(start + SAMPLE_TOKENS, split.size)) for start in starts]
    digest = hashlib.sha256(f"{split.size}/".encode() + split.read(samples).astype("<u4").tobytes())
    if hasattr(split, "read_mask"):
        digest.update(split.read_mask(samples).tobytes())
    if conversations := conversations_of(split):
        digest.update(conversations.lengths.astype("<u4").tobytes())
    return digest.hexdigest()[:16]


def numbered(fingerprints: Sequence[str]) -> list[str]:
    """Tells apart the sources of a mixture that hold the same text, since each has a cursor of its own."""
    counts, keys = collections.Counter[str](), []
    for one in fingerprints:
        keys.append(f"{one}-{counts[one]}" if counts[one] else one)
        counts[one] += 1
    return keys


class Source(NamedTuple):
    name: str
    weight: float
    store: Store


class Corpus:
    """Weighted sources with one tokenizer. Those that record none take the given one, or the others'."""

    def __init__(self, sources: Sequence[Source], tokenizer: Tokenizer | None = None) -> None:
        self.sources, self.mixture = sources, Mixture([source.weight for source in sources])
        stores = [one.store for one in sources if not isinstance(one.store.tokenizer, UnknownTokenizer)]
        self.tokenizer = tokenizer or (stores[0].tokenizer if stores else UnknownTokenizer())
        for store in stores:
            rival = "data.tokenizer" if tokenizer else stores[0].folder
            require(
                store.tokenizer.content == self.tokenizer.content,
                f"{store.folder} has another tokenizer than {rival}. "
                "Prepare every source with one --tokenizer.",
            )
        require_same_names(
            {str(one.folder): one.tokenizer for one in stores}, "Prepare every source with one --tokenizer."
        )
        # Tokens may have been added beside the file that they share.
        self.tokenizer = max(
            [self.tokenizer, *(one.tokenizer for one in stores)], key=lambda one: one.vocab_size
        )
        self.chat_stores = [one for one in stores if isinstance(one, TokenStore) and one.has_conversations]
        if self.chat_stores:  # the model learns their template, so it is the one to hand on
            first, *others = self.chat_stores
            self.tokenizer = first.tokenizer
            for store in others:
                require(
                    store.tokenizer.chat_template == first.tokenizer.chat_template,
                    f"{store.folder} has another chat template than {first.folder}, and a model keeps only "
                    "one. Prepare both with one --tokenizer.",
                )
        for source in sources:
            source.store.tokenizer = self.tokenizer

    @functools.cached_property
    def fingerprints(self) -> list[str]:
        return numbered([fingerprint(source.store) for source in self.sources])

    def stream(self, window: int, seed: int, boundary: Boundary | None = None) -> TokenStream:
        """The stream of a run whose data never changes."""
        splits = [source.store.split("train") for source in self.sources]
        leg = Leg(0, self.mixture, range(len(splits)), [0] * len(splits))
        return TokenStream(splits, window, seed, [leg], boundary=boundary)

    def rows(self, split: str, length: int, max_tokens: int, boundary: Boundary | None = None) -> Rows:
        """Fixed rows of a split from every source: half of them in equal parts, and the rest by weight.

        Each source gives at least one row, even if that makes more than `max_tokens`.
        """

        def rows_of(source: Source, count: int) -> Rows:
            tokens = source.store.split(split)
            rows = validation_rows(tokens, length, count * length, boundary)
            if rows.loss_mask.any():
                return rows
            # A loss mask can hide so few rows whole, and with them the source.
            rows = validation_rows(tokens, length, max(count, SAMPLES) * length, boundary)
            fullest = np.argsort(-rows.loss_mask.sum(axis=1), kind="stable")[:count]
            return Rows(*(array[fullest] for array in rows if array is not None))

        total, sources = -(-max_tokens // length), len(self.sources)
        each = max(1, total // (2 * sources))
        by_weight = self.mixture.counts(max(0, total - each * sources))
        return Rows.concatenate(
            [rows_of(source, each + more) for source, more in zip(self.sources, by_weight, strict=True)]
        )

    def require_ends(self) -> None:
        """Refuses data that `data.mask_documents` would not cut. A token store always has end ids."""
        end = self.tokenizer.eos
        for store in (source.store for source in self.sources if not isinstance(source.store, TokenStore)):
            tokens = store.split("train")
            samples = chunk_ranges(tokens.size, stride=tokens.size // SAMPLES_FOR_ENDS)
            require(
                any(end in tokens.read([span]) for span in samples),
                f"data.mask_documents finds no end id ({end}) in {store.folder}. Check data.tokenizer, and "
                "that an end id was written after each document. Or set data.mask_documents=false.",
            )

    def by_source(self, figure: str, values: Sequence[object]) -> dict[str, object]:
        """Metrics under the keys FIGURE/SOURCE, or under FIGURE if there is one source."""
        if len(self.sources) == 1:
            return {figure: values[0]}
        return {f"{figure}/{source.name}": value for source, value in zip(self.sources, values, strict=True)}
