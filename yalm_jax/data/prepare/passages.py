"""Finds passages of held-out text inside the training text, where no whole document is a copy."""

import logging
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from yalm_jax.data.prepare.holdout import Holdout
from yalm_jax.data.prepare.store_writer import sorted_tokens
from yalm_jax.data.spans import Spans
from yalm_jax.data.tokenizer import Tokenizer
from yalm_jax.errors import require

PASSAGE, STRIDE = 64, 16
"""In tokens. A held-out passage starts at each stride, so no copy as long as both together is missed."""
MAX_COPIES = 10
"""A passage that the training text has more often is boilerplate, such as a licence or a prompt."""
MAX_COPIED = 0.9
"""The share of the training text that may be held-out text."""
MIN_OWN = 0.001
"""The share of the held-out text that must not be boilerplate. A question may be short beside its prompt."""
ROUND_PASSAGES = 1 << 23
"""How many are looked for in one reading of the training text. It bounds the memory."""
SLICE_TOKENS, MAX_SIEVE_BITS = 1 << 15, 27
_MULTIPLIER = 0x9E3779B97F4A7C15

log = logging.getLogger(__name__)


def held_text(parts: Iterable[np.ndarray], holdout: Holdout, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """The tokens that are held out, with an end id after each stretch."""
    for ids, _, is_held in sorted_tokens(parts, holdout):
        yield np.where(is_held, ids, tokenizer.eos)[is_held | np.append(True, is_held[:-1])]


def without_copies(
    holdout: Holdout,
    held_out: Iterable[np.ndarray],
    train: Callable[[], Iterable[np.ndarray]],
    tokenizer: Tokenizer,
) -> Holdout:
    """Also drops the passages of `held_out` from what the holdout leaves of `train`."""
    held_size, train_size, boilerplate, found = 0, 0, 0, []

    def held() -> Iterator[np.ndarray]:
        nonlocal held_size
        for ids in held_out:
            held_size += int(np.count_nonzero(~_are_edges(ids, tokenizer)))
            yield ids

    def trained() -> Iterator[np.ndarray]:
        nonlocal train_size
        train_size = 0
        for ids, is_trained, _ in sorted_tokens(train(), holdout):
            train_size += int(np.count_nonzero(is_trained))
            yield np.where(is_trained, ids, tokenizer.eos)

    for places, passages in _rounds(held(), tokenizer):
        copies, common = _find_copies(places, passages, trained())
        found.append(copies)
        boilerplate += common.size
    # Up to a stride at the text's end only seems to be its own.
    is_own = not boilerplate or held_size - boilerplate > max(STRIDE, MIN_OWN * held_size)
    # Many documents may share a template, and each still differs from every held-out one.
    require(
        holdout.train_documents > MAX_COPIES or is_own,
        "The text repeats itself so much that the held-out part would be trained on too. Remove the copies, "
        "or give other text as a validation split.",
    )
    if not (found and (copies := Spans.union(found)).size):
        return holdout
    require(
        copies.size <= MAX_COPIED * train_size,
        "The training text is almost all copies of the held-out text. Give other text as one of the two.",
    )
    log.info("Leaving out %s training tokens in passages that are held out too.", f"{copies.size:,}")
    dropped = np.stack([copies.starts, copies.stops], axis=1)
    return holdout._replace(dropped=np.concatenate([holdout.dropped, dropped]))


def _find_copies(
    places: np.ndarray, passages: np.ndarray, train: Iterable[np.ndarray]
) -> tuple[Spans, Spans]:
    """The training tokens that repeat one of the passages, and the held-out ones that are boilerplate."""
    wanted, kinds = np.unique(passages, return_inverse=True)
    # Most tokens begin no such passage, which a table tells far sooner than a search.
    bits = min(len(wanted).bit_length() + 6, MAX_SIEVE_BITS)
    sieve, shift = np.zeros(1 << bits, bool), 64 - bits
    sieve[wanted >> shift] = True
    copies, found = np.zeros(len(wanted), np.int64), [np.empty((2, 0), np.int64)]
    for position, _, hashes in _hashed(train):
        starts = np.flatnonzero(sieve[(hashes >> shift).view(np.int64)])
        which = wanted.searchsorted(hashes[starts]) % len(wanted)
        starts, which = (one[wanted[which] == hashes[starts]] for one in (starts, which))
        np.add.at(copies, which, 1)
        if (is_rare := copies[which] <= MAX_COPIES).any():
            found.append(np.stack([position + starts, which])[:, is_rare])
    common = places[copies[kinds] > MAX_COPIES]
    starts, which = np.concatenate(found, axis=1)
    # Boilerplate with a word after it is rare, but no copy.
    overlaps_common = common.searchsorted(places + PASSAGE) > common.searchsorted(places - PASSAGE, "right")
    starts = starts[~np.isin(which, kinds[overlaps_common])]
    return Spans.union([Spans(starts, starts + PASSAGE)]), Spans.union([Spans(common, common + PASSAGE)])


def _rounds(parts: Iterable[np.ndarray], tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The places and the hashes of the passages at each stride, and at each document's two ends.

    No passage has a begin id or an end id. They come in lots of about `ROUND_PASSAGES`.
    """
    places, chosen, count = [], [], 0
    for position, ids, hashes in _hashed(parts):
        edges = np.append(0, _are_edges(ids, tokenizer).cumsum())
        is_inside = edges[PASSAGE:] == edges[:-PASSAGE]
        is_between = np.append(False, is_inside[:-1]) & np.append(is_inside[1:], False)
        at_stride = (position + np.arange(len(hashes))) % STRIDE == 0
        starts = np.flatnonzero(is_inside & (at_stride | ~is_between))
        places.append(position + starts)
        chosen.append(hashes[starts])
        if (count := count + len(starts)) >= ROUND_PASSAGES:
            lot, places, chosen, count = (np.concatenate(places), np.concatenate(chosen)), [], [], 0
            yield lot
    if count:
        yield np.concatenate(places), np.concatenate(chosen)


def _are_edges(ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    return (ids == tokenizer.bos) | (ids == tokenizer.eos)


def _hashed(parts: Iterable[np.ndarray]) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Slices that overlap, each with its position, its ids and the hash of every passage in it."""
    position, ids = 0, np.empty(0, np.uint32)
    for part in parts:
        for start in range(0, len(part), SLICE_TOKENS):
            ids = np.concatenate([ids, part[start : start + SLICE_TOKENS]])
            if len(ids) < PASSAGE:
                continue
            hashes, length = ids.astype(np.uint64), 1
            while length < PASSAGE:  # two neighbours make the hash of twice their length
                hashes = hashes[:-length] * pow(_MULTIPLIER, length, 1 << 64) + hashes[length:]
                length *= 2
            yield position, ids, hashes * _MULTIPLIER
            position, ids = position + len(hashes), ids[len(hashes) :]
