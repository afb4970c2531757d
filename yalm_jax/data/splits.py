"""Sorts files into splits by the words in their names, where the names beside them leave no doubt.

The words are those that Hugging Face's `datasets` goes by.
"""

import collections
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from yalm_jax.data import kinds

HELD_OUT = ("validation", "test")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "holdout", "heldout"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_EVERYDAY = ("training", "dev", "testing", "eval", "evaluation")
_FILLERS = ("of", "part", "shard", "chunk", "split", "set", "data")
_EXTENSIONS = (*kinds.COMPRESSED, *kinds.PLAIN, *kinds.WIKITEXT, *kinds.RECORDS, *kinds.PAGES)


class SplitName(NamedTuple):
    split: str | None
    is_everyday: bool
    """Whether the word is as likely to be a topic's, as in `web-dev` or `dog-training`."""
    is_first: bool
    rest: tuple[str, ...]
    """The other words, without those that only number the shards."""


def read_name(name: str) -> SplitName:
    """What a name without its extension says. Of several words for splits, the last counts."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = [word for word in re.findall(r"[^\W\d_]+", parted) if word not in _FILLERS]
    word = next((word for word in reversed(words) if word in _SPLITS), "")
    rest = tuple(other for other in words if other != word)
    return SplitName(_SPLITS.get(word), word in _EVERYDAY, words[:1] == [word], rest)


class Siblings:
    """The names in one folder."""

    def __init__(self, names: Sequence[SplitName]) -> None:
        self._named = collections.defaultdict(set)
        for name in names:
            if name.split:
                self._named[name.rest].add(name)
        training = [name for name in names if name.split not in HELD_OUT]
        self._training_stems = {name.rest for name in training}
        self._have_twins = bool(training) and self._training_stems <= self._named.keys()
        self._mostly_named = 2 * sum(bool(name.split) for name in names) >= len(names)
        self._says_train = bool(training) and all(name.split and not name.is_everyday for name in training)
        self.all_named = all(name.split for name in training)

    def twins(self, name: SplitName) -> list[SplitName]:
        """The names that differ from this one only in their split, as `wiki.train` does from `wiki.test`."""
        return [other for other in self._named[name.rest] if other.split != name.split]

    def is_split(self, name: SplitName, has_records: bool) -> bool | None:
        """Whether the word in a name is a held-out split's, and not a topic's. None if it may be either."""
        if twins := self.twins(name):
            return self.all_named or not all(one.is_everyday for one in (name, *twins)) or None
        if self._says_train:  # train.jsonl and test_hard.jsonl
            return name.is_first or not name.is_everyday or None
        if not name.rest:  # corpus.jsonl and test.jsonl
            return (not name.is_everyday and len(self._training_stems) <= 1) or None
        if name.rest in self._training_stems:  # c4-af.json and c4-af-validation.json
            return (not name.is_everyday and self._have_twins) or None
        return None if not name.is_everyday and (has_records or self._mostly_named) else False


class Placed(NamedTuple):
    """The split of one file."""

    split: str = "train"
    data_set: Path | None = None
    """The folder whose names or card gave the split, if any did."""
    doubt: Path | None = None
    """The file or folder whose name may as well be a topic's."""
    is_assumed: bool = False
    """Whether it is training text only because the files beside it are held out."""


def by_names(files: Sequence[Path], given: Iterable[Path]) -> dict[Path, Placed]:
    """Places each file. All paths are absolute, and `given` are those that led to the files."""
    # A shell's `*/*.jsonl` leaves the splits' names in the paths, beside accidents such as ~/dev.
    outside = {folder for path in given for folder in (path if path.is_dir() else path.parent).parents}
    root = Path(os.path.commonpath([file.parent for file in files]))
    return dict(_walk(root, files, outside, None))


def of_card(names: Sequence[str]) -> dict[str, str]:
    """What each of the splits that a card lists is for. One such as `unsupervised` is trained on."""
    parsed = {name: read_name(name) for name in names}
    siblings = Siblings(list(parsed.values()))
    return {
        name: one.split if one.split in HELD_OUT and siblings.is_split(one, True) is not False else "train"
        for name, one in parsed.items()
    }


def _walk(
    folder: Path, files: Sequence[Path], outside: set[Path], data_set: Path | None
) -> Iterator[tuple[Path, Placed]]:
    entries, depth = collections.defaultdict(list), len(folder.parts)
    for file in files:
        entries[folder / file.parts[depth]].append(file)
    names = {entry: read_name(_stem(entry)) for entry in entries}
    siblings, verdicts = Siblings(list(names.values())), dict[Path, bool | None]()
    for entry, name in names.items():
        suffixes = {kinds.suffix(file) for file in entries[entry]}
        if name.split not in HELD_OUT:
            continue
        if entry in outside or suffixes <= set(kinds.PAGES):
            has_training = any(twin.split == "train" for twin in siblings.twins(name))
            verdicts[entry] = has_training and (siblings.all_named or entry in outside)
        else:
            verdicts[entry] = siblings.is_split(name, not suffixes.isdisjoint(kinds.RECORDS))
    has_splits = any(verdicts.values())
    for entry, inside in entries.items():
        name, verdict = names[entry], verdicts.get(entry, False)
        is_training = name.split == "train" and entry not in outside and (has_splits or not name.rest)
        home = folder if has_splits or (is_training and not name.is_everyday) else data_set
        if verdict is not False:
            placed = Placed(str(name.split), folder, None if verdict else entry)
            yield from ((file, placed) for file in inside)
        elif inside == [entry] or (is_training and has_splits):
            yield from (
                (file, Placed("train", home, is_assumed=not is_training and has_splits)) for file in inside
            )
        else:
            yield from _walk(entry, inside, outside, home)


def _stem(entry: Path) -> str:
    while entry.suffix.lower() in _EXTENSIONS:
        entry = entry.with_suffix("")
    return entry.name
