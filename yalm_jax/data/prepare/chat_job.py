"""Makes a store of conversations, in the same resumable parts as one of text."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from yalm_jax.data.chat import ChatTemplate
from yalm_jax.data.prepare.blocks import BLOCK_CHARS
from yalm_jax.data.prepare.chat_reader import ChatReader, Found
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.holdout import DEFAULT_SHARE, MAX_DEFAULT_TOKENS
from yalm_jax.data.prepare.job import Job, Parts, read_part
from yalm_jax.data.prepare.passages import MAX_COPIES
from yalm_jax.data.prepare.store_writer import ChatWriter, finish_store
from yalm_jax.data.store import SPLITS, id_type
from yalm_jax.errors import UserError, require

OUTLINE = np.dtype([("length", "i8"), ("prompt", "u8"), ("whole", "u8")])
"""A conversation's tokens, and the digests of those before its first target and of all."""
TRAIN, VALIDATION, LEFT_OUT = range(3)

log = logging.getLogger(__name__)


class ChatJob(Job):
    def _blocks(self, reader: Reader, files: list[Path]) -> Iterator[list[Any]]:
        assert isinstance(reader, ChatReader)
        block, chars = [], 0
        for found in reader.conversations(files):
            block.append(found)
            if (chars := chars + found.conversation.chars) >= BLOCK_CHARS:
                yield block
                block, chars = [], 0
        if block:
            yield block

    def _encode(self, block: list[Found]) -> dict[str, np.ndarray]:
        template, outline, refusals = ChatTemplate(self._tokenizer), [], []
        ids, masks = [np.empty(0, np.int32)], [np.empty(0, bool)]
        for place, conversation in block:
            try:
                own, mask = template.encode(conversation)
            except UserError as error:
                require(
                    self._reader.skip_bad, f"{place}: {error} --skip-bad would count such records and go on."
                )
                refusals.append(f"{place}: {error}")
                continue
            ids.append(own)
            masks.append(mask)
            outline.append((len(own), _digest(own[: mask.argmax()]), _digest(own)))
        return {
            "ids": np.concatenate(ids).astype(id_type(self._tokenizer.vocab_size)),
            "mask": np.concatenate(masks),
            "outline": np.array(outline, OUTLINE),
            "refused": np.array(len(refusals)),
            "first_refused": np.array("".join(refusals[:1])),
        }

    def _write(self, store: Path, parts: Parts, share: float | None) -> None:
        files = [file for own in parts for file in own]
        if count := sum(int(read_part(file, "refused")) for file in files):
            first = next(filter(None, (str(read_part(file, "first_refused")) for file in files)))
            log.warning(
                "Skipped %s conversation(s) for the template's sake. The first: %s", f"{count:,}", first
            )
        outlines = [read_part(file, "outline") for file in files]
        sizes = [len(outline) for outline in outlines]
        given = np.repeat(
            np.repeat([TRAIN, VALIDATION, LEFT_OUT], list(map(len, parts))), np.array(sizes, int)
        )
        chosen = choose_splits(np.concatenate([np.empty(0, OUTLINE), *outlines]), given, share)

        writers, tokens = [ChatWriter(store / name, self._tokenizer.vocab_size) for name in SPLITS], 0
        by_part = zip(files, outlines, np.split(chosen, np.cumsum(sizes)[:-1]), strict=True)
        for done, (file, outline, splits) in enumerate(by_part, 1):
            ids, mask = read_part(file, "ids"), read_part(file, "mask")
            for split, writer in enumerate(writers):
                is_own = np.repeat(splits == split, outline["length"])
                writer.add(ids[is_own], mask[is_own], outline["length"][splits == split])
            self._on_progress("Joining", done / len(files), tokens := tokens + len(ids))
        finish_store(store, self._tokenizer, *writers)


def choose_splits(outline: np.ndarray, given: np.ndarray, share: float | None) -> np.ndarray:
    """Each conversation's split, from that of its file. Those that open alike fall on one side.

    An opening that many different conversations have, such as a greeting, does not tie them together.
    """
    _, distinct = np.unique(outline["whole"], return_index=True)
    prompts, counts = np.unique(outline["prompt"][distinct], return_counts=True)
    is_common = np.isin(outline["prompt"], prompts[counts > MAX_COPIES])
    keys, chosen = np.where(is_common, outline["whole"], outline["prompt"]), given.copy()

    is_copy = (given == TRAIN) & np.isin(keys, keys[given != TRAIN])
    chosen[is_copy] = LEFT_OUT
    is_trained = chosen == TRAIN
    require(
        is_trained.any(),
        "The training split holds no conversation, or only what the validation or the test split holds.",
    )
    if is_copy.any():
        log.info(
            "Leaving out %s training conversation(s) that open as a held-out one does.", f"{is_copy.sum():,}"
        )
    if VALIDATION in given:
        return chosen

    share = share or min(DEFAULT_SHARE, MAX_DEFAULT_TOKENS / outline["length"][is_trained].sum())
    kinds = np.unique(keys[is_trained])
    require(
        len(kinds) > 1,
        "All conversations open alike, so none can be held out. Add some that open in another way.",
    )
    chosen[is_trained & (keys <= kinds[max(1, round(share * len(kinds))) - 1])] = VALIDATION
    return chosen


def _digest(ids: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(ids.astype("<u4").tobytes()).digest()[:8])
