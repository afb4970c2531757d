"""Expands folders and patterns into files, and refuses a corpus of which a part cannot be read."""

import collections
import glob
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from yalm_jax.data import kinds
from yalm_jax.data.kinds import TOKENS_ADVICE
from yalm_jax.data.splits import read_name
from yalm_jax.errors import UserError, require
from yalm_jax.storage.paths import local_path

MAX_DEPTH = 200
MAX_SCRIPTS = 5
"""With more files of code than this, and more than of data, the code may be the corpus."""
_SHARD = re.compile(r"(.*?)([0-9]{1,9})([-_]of[-_][0-9]+\b.*)")

log = logging.getLogger(__name__)


def expand(inputs: Iterable[str | Path]) -> list[Path]:
    """The files and folders that a shell would have passed on."""
    paths = []
    for given in inputs:
        path = local_path(given, "the text")
        matches = [path] if os.path.exists(path) else _matches(path)
        require(matches, f"{path} does not exist. Give files of text, JSON or tables, or folders of them.")
        paths += matches
    return paths


def files_at(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """A file, or those below a folder that are not hidden. It follows links, but not in circles."""
    if not path.is_dir():
        yield path
    elif path.resolve() not in above:
        require(len(above) < MAX_DEPTH, f"{path} lies over {MAX_DEPTH} folders deep. Move it up.")
        for child in sorted(path.iterdir()):
            if not child.name.startswith((".", "~$", "__MACOSX")):
                yield from files_at(child, above | {path.resolve()})


def readable(files: Sequence[Path], asked_for: set[Path]) -> list[Path]:
    """Those that were asked for or are of a known kind. The others must be of a kind that is no data."""
    found, others = list[Path](), list[Path]()
    for file in files:
        suffix = kinds.suffix(file)
        is_known = suffix in kinds.TEXT or (suffix in kinds.WIKITEXT and read_name(file.name).split)
        (found if is_known or file in asked_for else others).append(file)
    if not others:
        return found
    suffixes = ", ".join(kinds.TEXT)
    code = [file for file in others if kinds.suffix(file) in kinds.CODE]
    unread = [file for file in others if kinds.suffix(file) not in kinds.CODE + kinds.NO_TEXT]
    unread += code if len(code) > max(MAX_SCRIPTS, len(found)) else []
    if not found:
        has_tokens = any(kinds.suffix(file) == ".bin" for file in others)
        advice = TOKENS_ADVICE if has_tokens else "Name other text files one by one, or by a pattern."
        raise UserError(
            f"{os.path.commonpath([f.parent for f in others])} holds no file ending in {suffixes}. {advice}"
        )
    if unread:
        raise UserError(
            f"Cannot tell how to read {some(unread)}: a folder's data must end in {suffixes}. Convert or "
            "move such files, name them too if they are text, or choose the others with a pattern such as "
            f"'{found[0].parent / ('*' + found[0].suffix)}'."
        )
    log.info("Leaving out files that are not data: %s.", some(others))
    return found


def require_finished(files: Sequence[Path], allow_missing: bool) -> None:
    """Refuses a download in progress, among the files or beside them, and a gap in a series of shards."""
    shapes = {_shape(file) for file in files}
    counts = collections.Counter((file.parent, kinds.suffix(file)) for file in files)
    unfinished = [file for file in files if file.suffix.lower() in kinds.UNFINISHED]
    for folder in sorted({file.parent for file in files}):
        numbers = collections.defaultdict(set)
        for other in sorted(folder.iterdir()):
            # A pattern such as *.jsonl passes over the shard that is still called *.jsonl.part.
            whole = other.with_suffix("")
            if other.suffix.lower() in kinds.UNFINISHED:
                if _shape(whole) in shapes or (whole.suffix and counts[folder, kinds.suffix(whole)] > 1):
                    unfinished.append(other)
            elif (shard := _SHARD.fullmatch(other.name)) and _shape(other) in shapes:
                numbers[shard[1], len(shard[2]), shard[3]].add(int(shard[2]))
        for (start, digits, end), present in numbers.items():
            gap = next(number for number in itertools.count(min(present)) if number not in present)
            require(
                unfinished or allow_missing or gap > max(present),
                f"{folder / start}{gap:0{digits}}{end} is missing from its series. Download it, or add "
                "--allow-missing if it is left out on purpose.",
            )
    require(not unfinished, f"The download of {some(unfinished)} is unfinished. Finish it, or remove it.")


def with_content(files: Sequence[Path], allow_missing: bool) -> list[Path]:
    """Those that are not empty. Only code, such as __init__.py, is meant to be."""
    for file in files:
        require(file.exists(), f"{file} is a link to nothing. Fetch its data, or remove it.")
        require(file.is_file(), f"{file} is not a regular file. Save its content to a file first.")
        require(
            file.stat().st_size or allow_missing or kinds.suffix(file) in kinds.CODE,
            f"{file} is empty, as a failed download is. Download it again, or remove it. "
            "If it is meant to be empty, `prepare` and `eval` take --allow-missing.",
        )
    return [file for file in files if file.stat().st_size]


def some(paths: Sequence[Path], shown: int = 3) -> str:
    return ", ".join(map(str, paths[:shown])) + (f" and {len(paths) - shown:,} more" if paths[shown:] else "")


def _shape(file: Path) -> tuple[Path, str]:
    """What the shards of one series have in common."""
    return file.parent, re.sub(r"[0-9]+", "0", file.name)


def _matches(pattern: Path) -> list[Path]:
    """Expands a pattern. Folders that exist are literal, and matches inside a match are dropped."""
    root = next(folder for folder in pattern.parents if folder.is_dir())
    found = set(map(Path, glob.glob(str(glob.escape(str(root)) / pattern.relative_to(root)), recursive=True)))
    return sorted(match for match in found if found.isdisjoint(match.parents))
