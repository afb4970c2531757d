"""Finds a corpus's files, and sorts a data set's into its splits."""

import collections
import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from yalm_jax.data.prepare import compression
from yalm_jax.data.prepare.documents import TABLE_SUFFIXES, TEXT_SUFFIXES, WIKITEXT_SUFFIXES, Reader, suffix
from yalm_jax.data.signatures import TOKENS_ADVICE
from yalm_jax.data.split_names import named_split, split_of_folder
from yalm_jax.errors import require
from yalm_jax.paths import local_path

_METADATA = re.compile(
    r"(dataset_(infos?|dict)|state|config)\.json|cache-[0-9a-f]{16}\w*\.arrow", re.IGNORECASE
)
_NOTES = re.compile(
    r"(readme|licen[cs]e|citation|changelog|(md5|sha\d+)sums?)(([-_.][a-z]+)?\.(md|txt))?", re.IGNORECASE
)

log = logging.getLogger(__name__)


class Splits(NamedTuple):
    train: list[Path]
    validation: list[Path]


class _Found(NamedTuple):
    file: Path
    split: str | None
    """What its name says."""
    is_sorted: bool
    """Whether it is part of a data set, so that its name is to be believed."""

    @property
    def role(self) -> str:
        """The split that it is taken for."""
        return self.split if self.is_sorted and self.split else "train"


def find_files(
    inputs: Iterable[str | Path], reader: Reader | None = None, split: str = "validation"
) -> list[Path]:
    """Files as given, a pattern's matches, and a folder's data files. Of a data set it takes one split."""
    reader, files = reader or Reader(), []
    for given in inputs:
        found = _find(given, reader)
        present, has_splits = sorted({one.role for one in found}), any(o.is_sorted and o.split for o in found)
        if len(present) > 1 or (has_splits and split != "validation"):
            chosen = "test" if split == "validation" and split not in present else split
            require(chosen in present, f"{given} has no split {split!r}. Choose {' or '.join(present)}.")
            if unnamed := [one.file for one in found if one.role != chosen and not one.split]:
                log.warning("Leaving out %s, as training text. Name such files to read them.", _some(unnamed))
            found = [one for one in found if one.role == chosen]
            log.info("Reading the %s split: %s.", chosen, _some([one.file for one in found]))
        files += [one.file for one in found]
    _check(files, reader)
    return files


def find_splits(inputs: Iterable[str | Path], reader: Reader) -> Splits:
    """The files to train on, and those that a data set holds out. Its test split is left out."""
    found = []
    for given in inputs:
        own = _find(given, reader)
        has_training = any(one.role == "train" for one in own)  # if not, what it has was asked for
        found += own if has_training else [one._replace(is_sorted=False) for one in own]
    train, validation, test = (
        [one.file for one in found if one.role == split] for split in ("train", "validation", "test")
    )
    _check(train + validation, reader)
    # A data set's subsets often overlap, as C4's `en` and `en.noblocklist` do.
    if len(folders := sorted({file.parent for file in train})) > 1:
        log.info("Training on %d files from %d folders: %s.", len(train), len(folders), _some(folders, 4))
    elif validation or test:
        log.info("Training on %s.", _some(train))
    if validation:
        log.info("Holding out the validation split, in place of a share of the rest: %s.", _some(validation))
    if test:
        log.warning("Leaving out the test split: %s. With --as-is, it is trained on.", _some(test))
    # A shell's pattern may have expanded to the splits' own folders, or to the files in them.
    names = {one.file: one.split or split_of_folder(one.file.parent) for one in found}
    if not reader.as_is and (doubtful := [file for file in train if names[file] in ("validation", "test")]):
        log.warning("Training on %s, despite the name of a validation or test split.", _some(doubtful))
    return Splits(train, validation)


def _find(given: str | Path, reader: Reader) -> list[_Found]:
    path = local_path(given, "the text")
    matches = [path] if os.path.exists(path) else _matches(path)
    require(matches, f"{path} does not exist. Give files of text, JSON or tables, or folders of them.")
    files = [file for match in matches for file in _files_at(match, reader)]
    if reader.as_is:
        return [_Found(file, None, False) for file in files]
    if path.is_file():
        return [_Found(path, named_split(Path(path.name)), False)]
    return _sorted(files, next(folder for folder in (path, *path.parents) if folder.is_dir()), reader)


def _check(files: Sequence[Path], reader: Reader) -> None:
    """Warns of repeats, and refuses an empty file that is named as data. __init__.py is meant to be empty."""
    counts = collections.Counter(map(os.path.realpath, files))
    if repeated := [file for file, count in counts.items() if count > 1]:
        log.warning(
            "%d file(s) are given more than once, and will be read so: %s.", len(repeated), repeated[0]
        )
    empty = [file for file in files if not file.stat().st_size]
    for file in empty:
        require(
            reader.as_is or file.suffix.lower() not in (*reader.suffixes, *compression.SUFFIXES),
            f"{file} is empty, as a failed download is. Download it again, or remove it. "
            "If it is meant to be empty, `prepare` and `eval` take --as-is.",
        )
    if empty:
        log.warning("Found nothing in %s. If a download failed, repeat it.", _some(empty))


def _sorted(files: list[Path], root: Path, reader: Reader) -> list[_Found]:
    """The data among the files of one folder or pattern, each with its split."""
    splits = {
        file: named_split(file.relative_to(root))
        for file in files
        if not (_METADATA.fullmatch(file.name) or _NOTES.fullmatch(file.name))
    }
    has_card = any(map(_is_card, files))
    if has_card and "train" in splits.values():  # then any other text or plain .json is about the data
        unnamed = [file for file, split in splits.items() if not split]
        if notes := [f for f in unnamed if suffix(f) in TEXT_SUFFIXES or f.suffix.lower() == ".json"]:
            log.warning("Leaving out %s, which belong to no split of the data set.", _some(notes, 4))
            for file in notes:
                del splits[file]
    texts = [file for file in splits if suffix(file) in TEXT_SUFFIXES]
    # A few books or pages may have `test` or `training` in their titles.
    texts_are_sorted = sum(splits[file] is not None for file in texts) > len(texts) / 2
    is_data_set = texts_are_sorted or len(texts) < len(splits) or has_card
    if not is_data_set:
        splits |= {file: None for file in files if _NOTES.fullmatch(file.name)}
    if metadata := [file for file in files if file not in splits]:
        require(
            splits,
            f"{root} has only metadata, such as {metadata[0].name}. Fetch its data, or add --as-is.",
        )
        log.info("Leaving out metadata: %s.", _some(metadata))
    tables = [file for file in splits if suffix(file) in TABLE_SUFFIXES and not splits[file]]
    if any(suffix(file) not in TABLE_SUFFIXES for file in splits) and (
        catalogues := [file for file in tables if file.stat().st_size and not reader.has_field(file)]
    ):
        log.warning("Leaving out tables that have no column %r: %s.", reader.field, _some(catalogues))
        for file in catalogues:
            del splits[file]
    return [
        _Found(file, splits[file], texts_are_sorted or suffix(file) not in TEXT_SUFFIXES)
        for file in files
        if file in splits
    ]


def _is_card(file: Path) -> bool:
    """Whether this is the README of a Hugging Face data set, which begins with YAML."""
    if file.name.lower() != "readme.md":
        return False
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        return text.readline(8).strip() == "---"


def _some(paths: Sequence[Path], shown: int = 1) -> str:
    return ", ".join(map(str, paths[:shown])) + (f" and {len(paths) - shown:,} more" if paths[shown:] else "")


def _matches(pattern: Path) -> list[Path]:
    """Expands a pattern. Folders that exist are literal, and matches inside a match are dropped."""
    root = next(folder for folder in pattern.parents if folder.is_dir())
    found = set(map(Path, glob.glob(str(glob.escape(str(root)) / pattern.relative_to(root)), recursive=True)))
    return sorted(match for match in found if found.isdisjoint(match.parents))


def _files_at(path: Path, reader: Reader) -> list[Path]:
    if not path.is_dir():
        require(path.is_file(), f"{path} is not a regular file. Save its content to a file first.")
        return [path]
    visible = sorted(_visible_files(path, frozenset()))
    found = [
        file
        for file in visible
        if suffix(file) in reader.suffixes
        and (suffix(file) not in WIKITEXT_SUFFIXES or named_split(Path(file.name)))  # not an image's .raw
    ]
    suffixes = ", ".join(one for one in reader.suffixes if one not in WIKITEXT_SUFFIXES)
    has_tokens = any(suffix(file) == ".bin" for file in visible)
    advice = TOKENS_ADVICE if has_tokens else "Name other text files one by one."
    require(found, f"{path} holds no file ending in {suffixes}. {advice}")
    if skipped := sorted(set(visible) - set(found)):
        log.warning(
            "Leaving out %d file(s) not ending in %s, such as %s.", len(skipped), suffixes, skipped[0]
        )
    return found


def _visible_files(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Yields the files below a folder that are not hidden. It follows links, but not in circles."""
    if folder.resolve() not in above:
        for child in folder.iterdir():
            if not child.name.startswith("."):
                yield from _visible_files(child, above | {folder.resolve()}) if child.is_dir() else [child]
