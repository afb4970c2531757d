"""Tells a file's split from its path, by the words that Hugging Face's `datasets` goes by."""

import re
from pathlib import PurePath

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def named_split(path: PurePath) -> str | None:
    """The split of a path in a data set. A folder called just that decides, or else the innermost name."""
    names = [name.lower() for name in path.parts]
    words = [word for name in reversed(names) for word in re.split(r"[-._= 0-9]", name)]
    return next((_SPLITS[word] for word in names[:-1] + words if word in _SPLITS), None)


def split_of_folder(folder: PurePath) -> str | None:
    """The split after which a folder is called."""
    return _SPLITS.get(folder.name.lower())
