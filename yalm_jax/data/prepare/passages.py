"""Finds passages of held-out text inside the training text, where no whole document is a copy."""

import logging
from collections.abc import Iterable, Iterator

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
"""The share of either text that may be the other's."""
SLICE_TOKENS, SIEVE_BITS = 1 << 15, 26
_MULTIPLIER = 0x9E3779B97F4A7C15

log = logging.getLogger(__name__)


def held_text(parts: Iterable[np.ndarray], holdout: Holdout, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """The tokens that are held out, with an end id after each stretch."""
    for ids, _, is_held in sorted_tokens(parts, holdout):
        yield np.where(is_held, ids, tokenizer.eos)[is_held | np.append(True, is_held[:-1])]


def without_copies(
    holdout: Holdout, held_out: Iterable[np.ndarray], train: Iterable[np.ndarray], tokenizer: Tokenizer
) -> Holdout:
    """Also drops the passages of `held_out` from what the holdout leaves of `train`."""
    sizes = []

    def trained() -> Iterator[np.ndarray]:
        for ids, is_trained, _ in sorted_tokens(train, holdout):
            sizes.append(int(is_trained.sum()))
            yield np.where(is_trained, ids, tokenizer.eos)

    if not (copies := _find_copies(held_out, trained(), tokenizer)).size:
        return holdout
    require(
        copies.size <= MAX_COPIED * sum(sizes),
        "The training text is almost all copies of the held-out text. Give other text as one of the two.",
    )
    log.info("Leaving out %s training tokens in passages that are held out too.", f"{copies.size:,}")
    dropped = np.stack([copies.starts, copies.stops], axis=1)
    return holdout._replace(dropped=np.concatenate([holdout.dropped, dropped]))


def _find_copies(held_out: Iterable[np.ndarray], train: Iterable[np.ndarray], tokenizer: Tokenizer) -> Spans:
    """Where the training tokens repeat a held-out passage. No passage has a begin id or an end id."""
    places, passages = _passages(held_out, tokenizer)
    wanted, kinds = np.unique(passages, return_inverse=True)
    # Most tokens begin no such passage, which a table tells far sooner than a search.
    sieve, shift = np.zeros(1 << SIEVE_BITS, bool), 64 - SIEVE_BITS
    sieve[wanted >> shift] = True
    copies, found = np.zeros(len(wanted), np.int64), [np.empty((2, 0), np.int64)]
    for position, _, hashes in _hashed(train) if len(wanted) else ():
        starts = np.flatnonzero(sieve[(hashes >> shift).view(np.int64)])
        which = wanted.searchsorted(hashes[starts]) % len(wanted)
        starts, which = (one[wanted[which] == hashes[starts]] for one in (starts, which))
        np.add.at(copies, which, 1)
        if (is_rare := copies[which] <= MAX_COPIES).any():
            found.append(np.stack([position + starts, which])[:, is_rare])
    common = places[copies[kinds] > MAX_COPIES]
    require(
        len(common) <= MAX_COPIED * len(places),
        "The text repeats itself so much that the held-out part would be trained on too. Remove the copies, "
        "or give other text as a validation split.",
    )
    starts, which = np.concatenate(found, axis=1)
    # Boilerplate with a word after it is rare, but no copy.
    overlaps_common = common.searchsorted(places + PASSAGE) > common.searchsorted(places - PASSAGE, "right")
    starts = starts[~np.isin(which, kinds[overlaps_common])]
    return Spans.union([Spans(starts, starts + PASSAGE)])


def _passages(parts: Iterable[np.ndarray], tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """The places and the hashes of the passages at each stride, and at each document's two ends."""
    places, chosen = [np.empty(0, np.int64)], [np.empty(0, np.uint64)]
    for position, ids, hashes in _hashed(parts):
        edges = np.append(0, np.isin(ids, (tokenizer.bos, tokenizer.eos)).cumsum())
        is_inside = edges[PASSAGE:] == edges[:-PASSAGE]
        is_between = np.append(False, is_inside[:-1]) & np.append(is_inside[1:], False)
        at_stride = (position + np.arange(len(hashes))) % STRIDE == 0
        starts = np.flatnonzero(is_inside & (at_stride | ~is_between))
        places.append(position + starts)
        chosen.append(hashes[starts])
    return np.concatenate(places), np.concatenate(chosen)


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
