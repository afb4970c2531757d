"""Chooses the files to train on, to hold out and to evaluate.

A pattern is expanded first and all inputs are then judged together, so it does not matter who expanded it.
"""

import collections
import glob
import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from yalm_jax.data import kinds, splits
from yalm_jax.data.prepare import card, listing
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.listing import some
from yalm_jax.data.splits import Placed
from yalm_jax.errors import UserError, require

_BY_TOOLS = re.compile(
    r"cache-[0-9a-f]{16}\w*\.arrow|_(success|(common_)?metadata|(started|committed)_\d+)|thumbs\.db|"
    r"desktop\.ini|(md5|sha\d+)sums?(\.txt)?",
    re.IGNORECASE,
)
_CATALOGUES = re.compile(
    r"(dataset_(infos?|dict)|state|config|stats|statistics|meta(data)?|manifest|index|\w*catalog(ue)?)"
    r"\.(json|csv|tsv)",
    re.IGNORECASE,
)
_NOTES = re.compile(
    r"(readme|licen[cs]e|citation|changelog)(([-_.][a-z]+)?\.(md|txt))?|requirements\.txt|"
    r"notice|copying|authors|makefile|dockerfile",
    re.IGNORECASE,
)
_CAUTION = (None, "train", "validation", "test")
"""Of a file that a card lists twice, the later of these counts."""

log = logging.getLogger(__name__)


class Splits(NamedTuple):
    train: list[Path]
    validation: list[Path]
    test: Sequence[Path] = ()


def find_files(
    inputs: Iterable[str | Path], reader: Reader | None = None, split: str = "validation"
) -> list[Path]:
    """The files to evaluate: one split of each data set, and all that belong to none."""
    reader, given = reader or Reader(), listing.expand(inputs)
    placed, present = _place(given, reader), collections.defaultdict(set)
    if any(one.split == "train" for one in placed.values()):
        _require_no_doubt(placed)
    placed = {file: Placed() if one.doubt else one for file, one in placed.items()}
    for one in placed.values():
        present[one.data_set].add(one.split)
    chosen: dict[Path | None, str] = {None: "train"}
    for folder in filter(None, present):
        names = sorted(present[folder])
        order = ("validation", "test", "train") if split == "validation" else (split,)
        chosen[folder] = next((name for name in order if name in names), "")
        require(chosen[folder], f"{folder} has no split {split!r}. Choose {' or '.join(names)}.")
    files = [file for file, one in placed.items() if one.split == chosen[one.data_set]]
    if others := [file for file, one in placed.items() if one.split != chosen[one.data_set]]:
        unsure = sorted({file for file in others if placed[file].is_assumed}.intersection(given))
        require(
            not unsure,
            f"Cannot tell whether {some(unsure)} is the training split of {some(files, 1)}. Evaluate them "
            "one at a time, or add --no-splits to read them together.",
        )
        log.info("Reading %s. Leaving out the other splits: %s.", some(files), some(others))
    files = listing.with_content(_once(files), reader.allow_missing)
    require(files, "The input holds no text.")
    return files


def find_splits(inputs: Iterable[str | Path], reader: Reader) -> Splits:
    """The files to train on, and those that a data set holds out. Its test split is not stored."""
    _require_no_doubt(placed := _place(listing.expand(inputs), reader))
    train, validation, test = (
        _once([file for file, one in placed.items() if one.split == split])
        for split in ("train", "validation", "test")
    )
    if not train:
        require(
            not (validation and test),
            f"There are a validation split ({some(validation, 1)}) and a test split ({some(test, 1)}), but "
            "nothing to train on. Fetch the training split, or give only the files to train on.",
        )
        train, validation, test = validation + test, [], []  # one split alone is what was asked for
    test = [file for file in test if not file.is_file() or file.stat().st_size]  # nothing of it is stored
    train, validation, test = (
        listing.with_content(one, reader.allow_missing) for one in (train, validation, test)
    )
    require(train, "The input holds no text.")
    # A data set's subsets often overlap, as C4's `en` and `en.noblocklist` do.
    if len(folders := sorted({file.parent for file in train})) > 1:
        log.info("Training on %d files from %d folders: %s.", len(train), len(folders), some(folders, 4))
    elif validation or test:
        log.info("Training on %s.", some(train))
    if validation:
        log.info("Holding out the validation split, in place of a share of the rest: %s.", some(validation))
    if test:
        log.info("Leaving out the test split: %s.", some(test))
    return Splits(train, validation, test)


def _place(given: Sequence[Path], reader: Reader) -> dict[Path, Placed]:
    """The data among the inputs, in their order, each with its split."""
    files, named = list(dict.fromkeys(file for path in given for file in listing.files_at(path))), set(given)
    require(files, f"There is no file in {some(given)}.")
    listing.require_finished(files, reader.allow_missing)
    files, placed = _by_cards(files, reader.allow_missing)
    files = _without_metadata(files, named, placed, reader)
    listed = {file for file in placed if kinds.suffix(file) not in kinds.NO_TEXT}
    files = listing.readable(files, named | listed)
    if not reader.has_splits:
        return dict.fromkeys(files, Placed())
    if unplaced := [file for file in files if file not in placed]:
        by_names = splits.by_names([*map(_absolute, unplaced)], map(_absolute, given))
        placed |= {file: by_names[_absolute(file)] for file in unplaced}
    return {file: placed[file] for file in files}


def _require_no_doubt(placed: dict[Path, Placed]) -> None:
    doubtful = next((one for one in placed.values() if one.doubt), None)
    if doubtful and len({one.split for one in placed.values()}) > 1:
        raise UserError(
            f"Cannot tell whether {doubtful.doubt} is the {doubtful.split} split or only has such a word in "
            "its name. If it is a split, put it in a folder called "
            f"{doubtful.split} and the training files in one called train. If it is not, rename it, or add "
            "--no-splits to read all files alike."
        )


def _by_cards(files: Sequence[Path], allow_missing: bool) -> tuple[list[Path], dict[Path, Placed]]:
    """The files that no card among them leaves out, and what any card above a file says of it."""
    known = {_absolute(file): file for file in files}
    listed, left_out = dict[Path, Placed](), set[Path]()
    folders = {above for folder in {file.parent for file in known} for above in (folder, *folder.parents)}
    for folder in sorted(folders):  # a card further in comes later, and overrules
        if not (entries := card.read_card(folder / card.NAME)):
            continue
        matches = {entry: [file for file in entry.files(folder) if file in known] for entry in entries}
        if is_whole := folder / card.NAME in known:
            if any(found for entry, found in matches.items() if entry.is_default):
                matches = {entry: found for entry, found in matches.items() if entry.is_default}
            _require_listed(folder, matches, allow_missing)
            left_out |= {file for file in known if file.is_relative_to(folder)}
        for entry in sorted(matches, key=lambda entry: _CAUTION.index(entry.split)):
            if entry.split:
                listed |= {known[file]: Placed(entry.split, folder) for file in matches[entry]}
            left_out -= set(matches[entry])
        if is_whole and (unlisted := sorted(left_out - {folder / card.NAME})):
            log.info(
                "Leaving out what %s does not list for its default: %s.", folder / card.NAME, some(unlisted)
            )
    return [file for file in files if _absolute(file) not in left_out], listed


def _require_listed(folder: Path, matches: dict[card.Entry, list[Path]], allow_missing: bool) -> None:
    """Refuses a split that lacks a part. A whole split or subset may well have been left on the hub."""
    begun = {(entry.config, entry.split) for entry, found in matches.items() if found}
    for entry, found in matches.items():
        is_missing = not (found or glob.has_magic(entry.pattern)) and (entry.config, entry.split) in begun
        require(
            begun and (allow_missing or not is_missing),
            f"{folder / card.NAME} lists {entry.pattern}, which is missing. Fetch it, or choose the files "
            "that you have with a pattern that leaves out the card.",
        )


def _without_metadata(
    files: Sequence[Path], named: set[Path], listed: Iterable[Path], reader: Reader
) -> list[Path]:
    """Leaves out what describes the data. Among pages, a README is one more page."""
    metadata = {
        file
        for file in files
        if _BY_TOOLS.fullmatch(file.name)
        or (_CATALOGUES.fullmatch(file.name) and not reader.has_records(file))
    }
    notes = {file for file in files if _NOTES.fullmatch(file.name)}
    rest = [file for file in files if file not in metadata and file not in notes]
    has_card = any(file.name.lower() == card.NAME.lower() and card.front_matter(file) for file in notes)
    pages = {file for file in rest if kinds.suffix(file) == ".md"} - set(listed)
    texts = [file for file in rest if file not in pages and kinds.suffix(file) not in kinds.PAGES]
    placed = splits.by_names([*map(_absolute, texts)], []) if texts and notes else {}
    has_splits = any(one.data_set for one in placed.values())
    if has_card or has_splits or any(kinds.suffix(file) in kinds.RECORDS for file in rest):
        metadata |= notes | (pages if has_card and has_splits else set())
    else:
        metadata |= {file for file in notes if not file.suffix and file not in named}
    if len(metadata) == len(files):
        require(
            named.issuperset(files),
            f"There is only metadata, such as {files[0]}. Fetch the data. "
            "To read such files as text, name each of them.",
        )
        return list(files)
    if metadata:
        log.info("Leaving out metadata: %s.", some(sorted(metadata)))
    return [file for file in files if file not in metadata]


def _once(files: Sequence[Path]) -> list[Path]:
    """Drops the repeats that overlapping patterns and links make."""
    first = dict[str, Path]()
    for file in files:
        first.setdefault(os.path.realpath(file), file)
    return list(first.values())


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))
