"""Chooses the tokens that a store holds out, so that all copies of a document fall on one side."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from yalm_jax.errors import require

DOCUMENT = np.dtype([("start", "i8"), ("stop", "i8"), ("checksum", "i8"), ("digest", "u8")])
NO_CHECKSUM = 1 << 32
"""That of a document that lies in several blocks. No share reaches it."""
DEFAULT_SHARE, MAX_DEFAULT_TOKENS = 0.01, 100_000_000
"""More tokens would add nothing to an evaluation, and the search for their passages would take longer."""
MIN_PIECE = 64
"""The fewest tokens worth cutting from each copy of a document."""
_NONE = np.empty(0, DOCUMENT)

Outlines = Callable[[], Iterable[np.ndarray]]
"""Goes through the `outline` of each block. There may be too many documents to hold at once."""

log = logging.getLogger(__name__)


class Holdout(NamedTuple):
    """The stretches that are not trained on, each a start and a stop among all the tokens."""

    held: np.ndarray
    dropped: np.ndarray
    train_documents: int
    held_documents: int


def choose(train: Outlines, validation: Outlines, test: Outlines, share: float | None) -> Holdout:
    """Holds out `validation`, whose blocks follow those of `train`, or if it has no text a share of `train`.

    Training documents that are in `validation` or `test` too are dropped.
    """
    if share is None:
        tokens = sum(int(outline["stop"][-1]) for outline in train())
        share = min(DEFAULT_SHARE, MAX_DEFAULT_TOKENS / max(1, tokens))
    given, tested = (np.concatenate([_NONE, *_documents(one)]) for one in (validation, test))
    digests = np.unique(np.concatenate([given, tested])["digest"])
    if not len(digests):
        return by_share(train, share)
    copies, count, size = [_NONE], 0, 0
    for documents in _documents(train):
        copies.append(documents[_are_among(documents, digests)])
        count, size = count + len(documents), int(documents["stop"][-1])
    dropped = np.concatenate(copies)
    require(
        count > len(dropped),
        "The training split holds no text, or only what the validation split or the test split holds.",
    )
    if len(dropped):
        log.info("Leaving out %s training document(s) that a held-out split has too.", f"{len(dropped):,}")
    if not len(given):
        return by_share(train, share, digests)._replace(dropped=_spans(dropped))
    held = np.array([[size, size + given["stop"][-1]]])
    return Holdout(held, _spans(dropped), count - len(dropped), len(given))


def by_share(outlines: Outlines, share: float, dropped: np.ndarray = _NONE["digest"]) -> Holdout:
    """Holds out documents by their checksums, and the ends of others if that gives too little.

    It passes over the documents that have one of the sorted digests in `dropped`.
    """

    def kept() -> Iterator[np.ndarray]:
        return (documents[~_are_among(documents, dropped)] for documents in _documents(outlines))

    candidates, long, count, size = [_NONE], set(), 0, 0
    for documents in kept():
        candidates.append(documents[documents["checksum"] < share * NO_CHECKSUM])
        long.update(documents["digest"][documents["checksum"] == NO_CHECKSUM].tolist())
        count, size = count + len(documents), size + int(_lengths(documents).sum())
    chosen = _while_smaller(np.concatenate(candidates), long)
    held, taken = _spans(chosen), int(_lengths(chosen).sum())
    require(size - taken >= 4, "The input holds no text, or too little to split.")
    wanted = max(2, int(share * size))
    if taken < wanted / 4:  # a few long documents, such as books
        documents = np.concatenate(list(kept()))
        rest = documents[~np.isin(documents["start"], chosen["start"])]
        held = np.concatenate([held, _ends(rest, wanted - taken)])
    require(
        (held[:, 1] - held[:, 0]).sum() >= 2,
        "The documents are copies of so few that any held-out text would be trained on too. Remove the "
        "copies, or give other text as a validation split.",
    )
    return Holdout(held, held[:0], count - len(chosen), len(chosen))


def _are_among(documents: np.ndarray, digests: np.ndarray) -> np.ndarray:
    return digests.searchsorted(documents["digest"], "right") > digests.searchsorted(documents["digest"])


def _documents(outlines: Outlines) -> Iterator[np.ndarray]:
    """The documents that end in each block, placed among all the tokens."""
    position, start, digest = 0, 0, np.zeros(1, np.uint64)
    for outline in outlines():
        ended = outline[outline["ends"]]
        if len(ended):
            documents = np.empty(len(ended), DOCUMENT)
            documents["stop"] = position + ended["stop"]
            documents["start"] = np.append(start, documents["stop"][:-1])
            documents["checksum"], documents["digest"] = ended["checksum"], ended["digest"]
            if start < position:
                documents["checksum"][0] = NO_CHECKSUM
                documents["digest"][:1] += digest
            start, digest = documents["stop"][-1], np.zeros(1, np.uint64)
            yield documents
        digest += outline["digest"][~outline["ends"]].sum()
        position += int(outline["stop"][-1])


def _while_smaller(candidates: np.ndarray, staying: set[int]) -> np.ndarray:
    """Those that leave the held-out part smaller than the rest. Where one copy stays, all do."""
    held = 0
    for start, stop, _, digest in map(np.void.item, candidates):
        if held + stop - start <= start - held:
            held += stop - start
        else:
            staying.add(digest)
    return candidates[~np.isin(candidates["digest"], np.fromiter(staying, np.uint64))]


def _ends(documents: np.ndarray, wanted: int) -> np.ndarray:
    """Up to about `wanted` tokens from the last documents with fewest copies, the same from each."""
    lengths, left, spans = _lengths(documents), wanted, []
    _, kinds, copies = np.unique(documents["digest"], return_inverse=True, return_counts=True)
    room = max(wanted, lengths.sum() // 3)
    by_kind = np.split(np.argsort(kinds, kind="stable"), copies.cumsum()[:-1])
    for group in sorted(by_kind, key=lambda group: (len(group), -group[-1])):
        length = lengths[group[0]]
        piece = min(length, left if len(group) == 1 else max(MIN_PIECE, -(-left // len(group))))
        if wanted - left + piece * len(group) <= room + len(group):
            # What stays of a document keeps its end id, unless it is the last that is trained on.
            keeps_end = piece < length and (len(group) > 1 or lengths[group[0] + 1 :].sum() > wanted - left)
            spans += [(stop - piece, stop) for stop in documents["stop"][group] - int(keeps_end)]
            if (left := left - piece * len(group)) <= 0:
                break
    return np.array(spans, np.int64).reshape(-1, 2)


def _lengths(documents: np.ndarray) -> np.ndarray:
    return documents["stop"] - documents["start"]


def _spans(documents: np.ndarray) -> np.ndarray:
    return np.stack([documents["start"], documents["stop"]], axis=1)
