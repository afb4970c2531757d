"""Reads the list of files in a data set's card: the YAML at the top of a Hugging Face README.md."""

import glob
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import yaml

from yalm_jax.data import splits
from yalm_jax.data.prepare.decoding import decoded
from yalm_jax.errors import UserError, require

NAME = "README.md"
MAX_CHARS, MAX_PATTERNS = 1 << 23, 100_000
_START = re.compile(r"\s*---[ \t]*\n")
_END = re.compile(r"^---[ \t]*$", re.MULTILINE)
_CONFIGS = re.compile(r"""^\s*["']?configs["']?\s*:""", re.MULTILINE)


class Entry(NamedTuple):
    """One pattern of a card."""

    config: str
    is_default: bool
    split: str | None
    """None where the card gives only a folder, and leaves the splits to the names in it."""
    pattern: str

    def files(self, folder: Path) -> list[Path]:
        return [folder / name for name in glob.glob(self.pattern, root_dir=folder, recursive=True)]


def front_matter(file: Path) -> str | None:
    """The YAML with which a README begins, if it is a card."""
    if not file.is_file():
        return None
    with file.open("rb") as raw, decoded(raw, None, checked=False) as stream:  # type: ignore[arg-type]
        text = stream.read(MAX_CHARS)
    if not (start := _START.match(text)):
        return None
    end = _END.search(text, start.end())
    require(end or len(text) < MAX_CHARS, f"The YAML in {file} exceeds {MAX_CHARS:,} characters. Shorten it.")
    return text[: end.start() if end else None]


def read_card(file: Path) -> list[Entry]:
    """The patterns that a card lists, which are none if it has no list or is no card."""
    if not _CONFIGS.search(text := front_matter(file) or ""):
        return []
    try:
        configs = yaml.load(text, yaml.BaseLoader).get("configs") or []
        entries = list(itertools.islice(_entries(configs), MAX_PATTERNS + 1))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{file}, line {line} is not YAML ({error.problem}). Mend it, with plain spaces for blanks."
        ) from None
    except (yaml.YAMLError, RecursionError, AttributeError, KeyError, TypeError):
        raise UserError(
            f"Cannot read the list of files in {file}. `configs` must be a list, and each one's `data_files` "
            "a pattern or a list of items with `split` and `path`."
        ) from None
    require(len(entries) <= MAX_PATTERNS, f"{file} lists over {MAX_PATTERNS:,} patterns. Use wildcards.")
    for entry in entries:
        require(
            not (
                os.path.isabs(entry.pattern) or ".." in PurePath(entry.pattern).parts or "\0" in entry.pattern
            ),
            f"{file} lists {entry.pattern!r}, which is not in its folder. Mend the card.",
        )
    return entries


def _entries(configs: Any) -> Iterator[Entry]:
    for config in _listed(configs):
        if isinstance(config, str):  # early cards list only names
            continue
        name, folder = config.get("config_name", "default"), config.get("data_dir", "")
        if not isinstance(name, str):
            raise TypeError(name)
        is_default = name == "default" or config.get("default") in ("true", "True")
        if not (files := config.get("data_files")):
            yield Entry(name, is_default, None, os.path.join(glob.escape(folder), "**"))
            continue
        if isinstance(files, dict) and "path" not in files:
            files = [{"split": split, "path": path} for split, path in files.items()]
        items = [{"path": item} if isinstance(item, str) else item for item in _listed(files)]
        purposes = splits.of_card([item.get("split", "train") for item in items])
        for item in items:
            for path in _listed(item["path"]):
                yield Entry(
                    name, is_default, purposes[item.get("split", "train")], os.path.join(folder, path)
                )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
