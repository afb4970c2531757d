"""Turns files into a token store, in two stages: parts that any job can write, then one job that joins them.

Each part is kept as soon as it is whole, and is named by all that it depends on. So the same command resumes,
with any number of shards, and reuses what a mended file has left unchanged.
"""

import collections
import contextlib
import dataclasses
import fcntl
import hashlib
import io
import itertools
import json
import logging
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from yalm_jax import storage
from yalm_jax.data.prepare.blocks import blocks, encode
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.files import Splits
from yalm_jax.data.prepare.holdout import choose
from yalm_jax.data.prepare.listing import some
from yalm_jax.data.prepare.passages import held_text, without_copies
from yalm_jax.data.prepare.store_writer import write_store
from yalm_jax.data.store import DESCRIPTION
from yalm_jax.data.tokenizer import SentencePieceTokenizer, Tokenizer, files_of, train_tokenizer
from yalm_jax.errors import UserError, require
from yalm_jax.storage.records import parse_record
from yalm_jax.storage.staging import discard, put_in_place, require_vacant, scratch_for

PARTS_VERSION = 4
GROUP_BYTES = 1 << 24
SAMPLE_CHARS, MIN_SAMPLE_OF_FILE = 1 << 25, 1 << 14
ENCODERS = 2
"""They share all cores. The second fills the gaps in which the first is in Python."""
GOLDEN_RATIO = 0x9E3779B9

Progress = Callable[[str, float, int], None]
"""Takes the stage, the share of it that is done, and its tokens so far."""
Parts = tuple[list[Path], list[Path], list[Path]]
"""Those of the training, the validation and the test split."""

log = logging.getLogger(__name__)


class Shard(NamedTuple):
    number: int = 0
    of: int = 1


class FileGroup(NamedTuple):
    """Files that are read in turn, and where they lie among the bytes of all."""

    files: list[Path]
    start: int
    size: int


class _Summary(msgspec.Struct, frozen=True):
    """What reading a group of files found. It is written once all its blocks are counted."""

    version: int
    blocks: int
    skipped: int
    first_skipped: str


def prepare(
    files: Splits,
    out: str,
    tokenizer: Tokenizer | int,
    reader: Reader,
    validation: float | None,
    shard: Shard = Shard(),  # noqa: B008
    on_progress: Progress = lambda *_: None,
    kind: "type[Job] | None" = None,
) -> bool:
    """Makes a token store at `out`. Returns False if that is left to another shard.

    `tokenizer` may be a number, which is the size of a vocabulary to train. The `kind` of job is by default
    that for text.
    """
    require(
        validation is None or 0 < validation <= 0.5,
        f"--validation must be above 0 and at most 0.5, not {validation}.",
    )
    require(
        shard.of == 1 or storage.is_local(out),
        "Shards need a folder that all jobs share. Copy the store to the bucket afterwards.",
    )
    require_vacant(out, DESCRIPTION)
    # A test split is only read to drop its copies from training, and may well have other columns.
    if blank := {file for file in files.test if not reader.has_text(file)}:
        log.info("Found no text to keep out of training in %s.", some(sorted(blank)))
        files = files._replace(test=[file for file in files.test if file not in blank])
    (work := scratch_for(out)).mkdir(parents=True, exist_ok=True)
    with _locked(work / f"{shard.number}-of-{shard.of}.lock") as is_free:
        require(is_free, f"Another process is already preparing this part of {out}.")
        try:
            if isinstance(tokenizer, int):
                on_progress("Training the vocabulary", 0, 0)
                tokenizer = _trained(work, files.train, reader, tokenizer)
            job = (kind or Job)(work, files, tokenizer, reader, on_progress)
            return job.tokenize(shard) and job.join(out, validation, shard)
        except UserError:
            if shard.of == 1 and not any(work.glob("*/*.npz")):
                discard(work)
            raise


class Job:
    """Prepares text. For other documents, a subclass has its own `_blocks`, `_encode` and `_write`."""

    def __init__(
        self, work: Path, files: Splits, tokenizer: Tokenizer, reader: Reader, on_progress: Progress
    ) -> None:
        self._work, self._tokenizer, self._reader, self._on_progress = work, tokenizer, reader, on_progress
        vocabulary = hashlib.sha256(b"".join(files_of(tokenizer).values())).hexdigest()
        self._groups, self._splits, self._size = list[tuple[Path, FileGroup]](), list[int](), 0
        for split, own in enumerate(files):
            for group in _groups(own, self._size):
                self._groups.append((work / _name(group.files, reader, vocabulary), group))
                self._splits.append(split)
                self._size += group.size
        self._name = _name([file for own in files for file in own], reader, (vocabulary, *map(len, files)))

    def tokenize(self, shard: Shard) -> bool:
        """Writes this shard's missing parts. Returns whether all shards are now done."""
        first, last = (self._size * number / shard.of for number in (shard.number, shard.number + 1))
        own = [(folder, g) for folder, g in self._groups if g.start < last and first < g.start + g.size]
        total, done, tokens = sum(group.size for _, group in own), 0, 0
        with ThreadPoolExecutor(ENCODERS, "encoder") as pool:
            running: collections.deque[Future[int]] = collections.deque()
            for folder, group in own:
                reader = dataclasses.replace(self._reader)
                for file, block in self._missing(folder, group, reader, shard):
                    running.append(pool.submit(self._write_part, file, block))
                    tokens += running.popleft().result() if len(running) > ENCODERS else 0
                    self._on_progress("Tokenizing", (done + reader.bytes_read) / total, tokens)
                done += group.size
            for future in running:
                future.result()
        (self._work / f"{self._name}-{shard.number}-of-{shard.of}.done").touch()
        waiting = shard.of - len(list(self._work.glob(f"{self._name}-*-of-{shard.of}.done")))
        if waiting:
            log.info("This shard is done, and %d are not. The last to finish makes the store.", waiting)
        return not waiting

    def join(self, target: str, validation: float | None, shard: Shard) -> bool:
        """Makes the store from the parts. Returns False if another shard is making it."""
        with _locked(self._work / "join.lock") as is_free:
            if not is_free:
                log.info("This shard is done, and another is making the store.")
                return False
            summaries = [_summary(folder) for folder, _ in self._groups]
            if skipped := [summary for summary in summaries if summary.skipped]:
                count = sum(summary.skipped for summary in skipped)
                log.warning("Skipped %s bad record(s). The first: %s", f"{count:,}", skipped[0].first_skipped)
            # Where there are no locks, two shards may both get here. They make the same files.
            storage.remove_tree(str(store := self._work / f"store-{shard.number}"))
            parts: Parts = [], [], []
            for (folder, _), split, summary in zip(self._groups, self._splits, summaries, strict=True):
                parts[split].extend(folder / f"{block}.npz" for block in range(summary.blocks))
            self._write(store, parts, validation)
            try:
                put_in_place(store, target, DESCRIPTION)
            except OSError:
                log.warning("The tokens are kept in %s. The same command goes on from them.", self._work)
                raise
        discard(self._work)
        return True

    def _missing(
        self, folder: Path, group: FileGroup, reader: Reader, shard: Shard
    ) -> Iterator[tuple[Path, list[Any]]]:
        def is_due(number: int) -> bool:
            # A group's blocks are spread evenly over its bytes, so shards that share it get equal work.
            place = group.start + (group.size * (number * GOLDEN_RATIO % 2**32) >> 32)
            return place * shard.of // self._size == shard.number and not (folder / f"{number}.npz").exists()

        if (folder / "summary.json").exists() and not any(map(is_due, range(_summary(folder).blocks))):
            return
        folder.mkdir(exist_ok=True)
        count = 0
        for count, block in enumerate(self._blocks(reader, group.files), 1):
            if is_due(count - 1):
                yield folder / f"{count - 1}.npz", block
        summary = _Summary(PARTS_VERSION, count, reader.skipped, reader.first_skipped)
        storage.write(f"{folder}/summary.json", json.dumps(msgspec.to_builtins(summary)).encode())

    def _write_part(self, file: Path, block: list[Any]) -> int:
        arrays, content = self._encode(block), io.BytesIO()
        np.savez(content, **arrays)  # type: ignore[arg-type]
        storage.write(str(file), content.getvalue())
        return len(arrays["ids"])

    def _blocks(self, reader: Reader, files: list[Path]) -> Iterator[list[Any]]:
        return blocks(reader.documents(files), self._tokenizer)

    def _encode(self, block: list[Any]) -> dict[str, np.ndarray]:
        """What a block's part holds, by name."""
        tokens = encode(block, self._tokenizer)
        return {"ids": tokens.ids, "outline": tokens.outline}

    def _write(self, store: Path, parts: Parts, share: float | None) -> None:
        train, validation, test = parts

        def outlines(files: list[Path]) -> Callable[[], Iterator[np.ndarray]]:
            return lambda: (read_part(file, "outline") for file in files)

        def ids_of(stage: str, files: list[Path]) -> Iterator[np.ndarray]:
            tokens = 0
            for done, file in enumerate(files, 1):
                yield (ids := read_part(file, "ids"))
                self._on_progress(stage, done / len(files), tokens := tokens + len(ids))

        holdout = choose(outlines(train), outlines(validation), outlines(test), share)
        own = held_text(ids_of("Reading", train + validation), holdout, self._tokenizer)
        held_out = itertools.chain(own, ids_of("Reading", test))
        holdout = without_copies(holdout, held_out, lambda: ids_of("Comparing", train), self._tokenizer)
        write_store(store, ids_of("Joining", train + validation), self._tokenizer, holdout)


def read_part(file: Path, name: str) -> np.ndarray:
    try:
        with np.load(file) as stored:
            return stored[name]
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError, KeyError):
        storage.remove(str(file))
        raise UserError(f"{file} was lost or damaged. Run the command again, without --shard.") from None


def _groups(files: Sequence[Path], start: int) -> Iterator[FileGroup]:
    group = FileGroup([], start, 0)
    for file in files:
        if group.size >= GROUP_BYTES:
            yield group
            group = FileGroup([], group.start + group.size, 0)
        group.files.append(file)
        group = group._replace(size=group.size + max(1, file.stat().st_size))
    if group.files:
        yield group


def _name(files: Sequence[Path], reader: Reader, tokenizer: object) -> str:
    digest = hashlib.sha256(repr((PARTS_VERSION, reader, tokenizer)).encode())
    for file in files:
        status = file.stat()
        digest.update(repr((os.path.abspath(file), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:24]


def _summary(folder: Path) -> _Summary:
    file, fix = folder / "summary.json", "Remove it, and run the command again without --shard."
    return parse_record(file.read_bytes(), str(file), {PARTS_VERSION: _Summary}, fix, 1 << 20)


def _trained(work: Path, files: Sequence[Path], reader: Reader, size: int) -> Tokenizer:
    """Trains a vocabulary, or reads the one that an earlier shard or attempt trained."""
    file = work / f"{_name(files, reader, size)}.model"
    with _locked(work / "vocabulary.lock", wait=True):
        if not file.exists():
            trained = train_tokenizer(_sample_text(files, dataclasses.replace(reader)), size)
            storage.write(str(file), trained.content)
    return SentencePieceTokenizer(file.read_bytes(), str(file))


def _sample_text(files: Sequence[Path], reader: Reader) -> Iterator[str]:
    """An equal share from the start of each file, or of evenly spaced files if there are very many."""
    files = files[:: math.ceil(len(files) * MIN_SAMPLE_OF_FILE / SAMPLE_CHARS)]
    for file in files:
        left = SAMPLE_CHARS // len(files)
        for document in reader.documents([file]):
            chunks = []
            for chunk in [document] if isinstance(document, str) else document:
                chunks.append(chunk[:left])
                if (left := left - len(chunk)) <= 0:
                    break
            yield "".join(chunks)
            if left <= 0:
                break


@contextlib.contextmanager
def _locked(path: Path, wait: bool = False) -> Iterator[bool]:
    """Takes an flock. Yields False if another process holds it, and True where there are no locks."""
    with path.open("a") as file:
        is_free = True
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free
