"""A user's own source of tokens, which is registered by name and addressed as source://NAME:ARGUMENT."""

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from yalm_jax.data.store import SPLITS, SplitSummary, require_in_vocabulary
from yalm_jax.data.stream import Ranges, chunk_ranges, read_with_mask
from yalm_jax.data.tokenizer import Tokenizer, UnknownTokenizer, open_tokenizer
from yalm_jax.errors import UserError, require
from yalm_jax.registry import Registry

SCHEME = "source://"
PROBE_TOKENS = 1024


class Sliceable(Protocol):
    """A NumPy array, a memory map, a list, or any object with these two methods."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> npt.ArrayLike: ...


class MaskedTokens(NamedTuple):
    """A split in which only some tokens are predicted. The model reads them all."""

    ids: Sliceable
    loss_mask: Sliceable
    """A bool for each id: true if predicting that id counts toward the loss."""


class TokenSource(NamedTuple):
    """What a registered function returns. Each split is one long sequence of ids, read in slices.

    A slice must hold the same ids in every process and at every launch. Shuffling is the trainer's job.
    """

    train: Sliceable | MaskedTokens
    validation: Sliceable | MaskedTokens
    tokenizer: str | None = None
    """Named as `data.tokenizer` names one. Without it, the ids are taken to be of the run's tokenizer."""


Opener = Callable[[str], TokenSource]
SOURCES = Registry[Opener]("data source")


def register_source(name: str) -> Callable[[Opener], Opener]:
    """Gives a decorator for a function that opens a data source.

    `data.path=source://NAME:ARGUMENT` calls it in every process, with the text after the colon.

    Example:
      >>> @register_source("npy")
      ... def open_npy(folder: str) -> TokenSource:
      ...     train, validation = (np.load(f"{folder}/{name}.npy", "r") for name in ("train", "validation"))
      ...     return TokenSource(train, validation, tokenizer="gpt2")
    """
    return SOURCES.register(name)


def is_registered(address: str) -> bool:
    """Whether an address names a registered source, rather than files."""
    return address.startswith(SCHEME)


def name_and_argument(address: str) -> tuple[str, str]:
    name, _, argument = address.removeprefix(SCHEME).partition(":")
    return name, argument


class RegisteredStore:
    """A user's source, with a `TokenStore`'s interface. All that it returns is checked."""

    def __init__(self, address: str, tokenizer: Tokenizer | None = None) -> None:
        name, argument = name_and_argument(address)
        self.folder, source = address, SOURCES[name](argument)
        require(
            isinstance(source, TokenSource),
            f"The function of {address} must return a TokenSource, not {type(source).__name__}.",
        )
        require(
            isinstance(source.tokenizer, str | None),
            f'{address} must name its tokenizer, as in "bytes", "gpt2" or a path, '
            f"and not give a {type(source.tokenizer).__name__}.",
        )
        self.tokenizer = (
            open_tokenizer(source.tokenizer) if source.tokenizer else tokenizer or UnknownTokenizer()
        )
        self.lock = threading.Lock()
        """Held for each slice, so that the user's code need not be safe for threads."""
        self._splits = {split: _open_split(self, split, getattr(source, split)) for split in SPLITS}
        self.summaries = {split: SplitSummary(0, tokens.size) for split, tokens in self._splits.items()}

    @functools.cached_property
    def max_id(self) -> int:
        """The largest id, found by reading every token."""
        splits = self._splits.values()
        return max(int(split.read([span]).max()) for split in splits for span in chunk_ranges(split.size))

    def split(self, name: str) -> "_Split":
        return self._splits[name]


class _Split:
    def __init__(self, store: RegisteredStore, name: str, ids: Sliceable) -> None:
        self._store, self._ids, self.name = store, ids, f"The {name} split of {store.folder}"
        self.size = self._length(ids)
        require(self.size >= 2, f"{self.name} has {self.size} token(s). Give it two or more.")

    def read(self, ranges: Ranges) -> np.ndarray:
        parts = [self._slice(self._ids, span, "ids", np.integer) for span in ranges]
        require_in_vocabulary(ids := np.concatenate(parts), self._store.tokenizer.vocab_size, self.name)
        return ids.astype(np.int32)

    def _length(self, values: Sliceable) -> int:
        require(
            hasattr(values, "__len__") and hasattr(values, "__getitem__"),
            f"{self.name} has the type {type(values).__name__}. Give an array, or an object with "
            "__len__ and a __getitem__ that takes a slice.",
        )
        return len(values)

    def _slice(self, values: Sliceable, span: tuple[int, int], what: str, kind: type) -> np.ndarray:
        start, stop = span
        with self._store.lock:
            given = values[start:stop]
            try:
                part = np.array(given)  # a copy, since the source may fill the same buffer again
            except ValueError:
                raise UserError(f"{self.name} gave {what} in rows of unequal length. Join them.") from None
        require(
            part.shape == (stop - start,),
            f"{self.name} gave {what} of shape {part.shape} for the slice [{start}:{stop}]. "
            f"Give one flat sequence of {stop - start}.",
        )
        require(
            np.issubdtype(part.dtype, kind),
            f"{self.name} gave {what} of type {part.dtype}. Give {kind.__name__} values.",
        )
        return part


class _MaskedSplit(_Split):
    def __init__(self, store: RegisteredStore, name: str, tokens: MaskedTokens) -> None:
        super().__init__(store, name, tokens.ids)
        self._mask = tokens.loss_mask
        require(
            (length := self._length(self._mask)) == self.size,
            f"{self.name} has {self.size:,} ids, but a loss mask of {length:,}. Give one bool for each id.",
        )

    def read_mask(self, ranges: Ranges) -> np.ndarray:
        return np.concatenate([self._slice(self._mask, span, "a loss mask", np.bool_) for span in ranges])


def _open_split(store: RegisteredStore, name: str, tokens: Sliceable | MaskedTokens) -> _Split:
    """Opens a split and reads its start twice, so that most mistakes show before anything is compiled."""
    split = (
        _MaskedSplit(store, name, tokens) if isinstance(tokens, MaskedTokens) else _Split(store, name, tokens)
    )
    start = [(0, min(split.size, PROBE_TOKENS))]
    require(
        np.array_equal(read_with_mask(split, start), read_with_mask(split, start)),
        f"{split.name} gave different values for the same slice, so no run on it could resume exactly. "
        "Seed anything random by the position.",
    )
    return split
