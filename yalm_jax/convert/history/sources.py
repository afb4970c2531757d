"""Lists and opens the steps of a trainer's folder, whichever kind of series it holds."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from yalm_jax import storage
from yalm_jax.convert.history.naming import Prefixes
from yalm_jax.convert.history.probing import SeriesProbe
from yalm_jax.convert.history.series import (
    FileSeries,
    FileStep,
    find_file_series,
    holds_tensors,
    is_whole,
    step_files,
)
from yalm_jax.convert.history.shortfall import shortfalls
from yalm_jax.errors import require
from yalm_jax.excp.format.steps import COMMIT_MARKER, STOCK_METADATA, Step
from yalm_jax.excp.tools.compress import Contents, SourceStep
from yalm_jax.excp.tools.origin import Digests
from yalm_jax.excp.tools.stock_series import StockStep, find_stock_series, stock_steps

DIGEST_BLOCKS, BLOCK_BYTES = 16, 1 << 15
"""A file's digest is of so many blocks, from its start to its end, since some tensors may be frozen."""

Listing = dict[int, list[str]]
"""Each step's files, relative to the folder and oldest first."""


class Stamp(NamedTuple):
    """What changes when a file is written to or replaced."""

    size: int = 0
    modified: int = 0
    inode: int = 0


Stamps = dict[str, Stamp]


def list_files(folder: str) -> Listing:
    """All the steps of a folder, even those that are still being written."""
    if steps := stock_steps(folder):
        return {
            number: [f"{step.name}/{path}" for path in paths]
            for number, step in steps.items()
            if (paths := storage.files(step.directory))
        }
    return step_files(folder) if storage.is_local(folder) else {}


def stamps_of(folder: str, files: Iterable[str]) -> Stamps:
    """Of those files that are still there. In a bucket a file appears at once, so its name is enough."""
    if not storage.is_local(folder):
        return dict.fromkeys(files, Stamp())
    stamps: Stamps = {}
    for path in files:
        try:
            status = os.stat(f"{folder}/{path}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        stamps[path] = Stamp(status.st_size, status.st_mtime_ns, status.st_ino)
    return stamps


def is_stock(files: list[str]) -> bool:
    return any(path.endswith(f"/{STOCK_METADATA}") for path in files)


def is_whole_step(folder: str, files: list[str], oldest: list[str]) -> bool:
    """Whether a step is complete, as far as its format can tell. The oldest step shows which that is."""
    if storage.is_local(folder) and not is_stock(files + oldest):
        return is_whole(folder, files)
    # On a disk, older releases of Orbax commit a step by renaming it, and leave no marker.
    return _is_marked(files) or (storage.is_local(folder) and is_stock(files) and not _is_marked(oldest))


def first_gap(folder: str, files: list[str]) -> str:
    """A sentence on why a step is not whole."""
    gap = next(shortfalls(Path(folder), files), None) if storage.is_local(folder) else None
    return gap or "It is not committed."


@dataclasses.dataclass
class SeriesReader:
    """Opens steps with the options that the user has given."""

    item: str | None
    prefixes: Prefixes | None
    probe: SeriesProbe | None
    is_lossy: bool

    def find(self, folder: str) -> Listing:
        """The steps for a single call, with a warning for what is left out."""
        if stock := find_stock_series(folder, self.item):
            return {n: [f"{one.step.name}/{path}" for path in one.step.files] for n, one in stock.items()}
        found = find_file_series(folder, self.prefixes, self.probe) if storage.is_local(folder) else {}
        return {number: step.series.paths[number] for number, step in found.items()}

    def open(self, folder: str, listing: Listing) -> Mapping[int, SourceStep]:
        if any(map(is_stock, listing.values())):
            require(
                self.probe is None or self.probe.text is None,
                "Orbax's checkpoints do not say what model they are. Leave out --probe-text.",
            )
            return {n: StockStep.of(Step(folder, _name(files)), self.item) for n, files in listing.items()}
        series = FileSeries(Path(folder), listing, self.prefixes, self.probe, self.is_lossy)
        return {n: _Files(FileStep(series, n), folder, files) for n, files in listing.items()}


class _Files:
    """A step of tensor files, which its trainer may still change."""

    def __init__(self, step: FileStep, folder: str, files: list[str]) -> None:
        self._step, self._folder, self._files = step, folder, files
        self._stamps = stamps_of(folder, files)

    def fingerprint(self) -> str:
        return self._step.fingerprint()

    def digests(self) -> Digests:
        return self._digests

    def has_changed(self) -> bool:
        return stamps_of(self._folder, self._files) != self._stamps

    def open(self) -> Contents:
        return self._step.open()

    @functools.cached_property
    def _digests(self) -> Digests:
        digests = Digests({}, {})
        for path in self._files:
            if digest := _digest(f"{self._folder}/{path}"):
                (digests.tensors if holds_tensors(path) else digests.others)[path] = digest
        return digests


def _digest(file: str) -> str | None:
    """None for a file that is empty, or has gone."""
    try:
        with open(file, "rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            digest, blocks = hashlib.sha256(b"%d " % size), min(DIGEST_BLOCKS, size // BLOCK_BYTES + 1)
            for block in range(blocks):
                stream.seek(max(size - BLOCK_BYTES, 0) * block // max(blocks - 1, 1))
                digest.update(stream.read(BLOCK_BYTES))
    except FileNotFoundError:
        return None
    return digest.hexdigest()[:16] if size else None


def _is_marked(files: list[str]) -> bool:
    return f"{_name(files)}/{COMMIT_MARKER}" in files


def _name(files: list[str]) -> str:
    return files[0].partition("/")[0]
