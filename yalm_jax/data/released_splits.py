"""Folders of token files as release 0.2 split them: by any split's word in a name, even in a topic's."""

import re
from collections.abc import Collection

from yalm_jax import storage
from yalm_jax.data.corpus import Source, fingerprint
from yalm_jax.data.token_files import TokenFiles, bare_files, describe_file
from yalm_jax.data.tokenizer import Tokenizer
from yalm_jax.errors import UserError
from yalm_jax.storage.paths import local_path

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def open_as_released(address: str, tokenizer: Tokenizer) -> TokenFiles | None:
    """None unless the address is a folder in which that release found token files to train on."""
    names = bare_files(address) if storage.is_local(address) else []
    if "train" not in map(_split_of, names):
        return None
    folder = local_path(address, "token files")
    train, validation = (
        [describe_file(folder / name) for name in names if _split_of(name) == split]
        for split in ("train", "validation")
    )
    return TokenFiles(folder, train, validation, tokenizer)


def require_same_splits(source: Source, key: str, recorded: Collection[str]) -> None:
    """Refuses a source, with this fingerprint, that a run has recorded with its files split otherwise."""
    if key in recorded or not recorded or not isinstance(source.store, TokenFiles):
        return
    released = open_as_released(folder := str(source.store.folder), source.store.tokenizer)
    if released and fingerprint(released) in set(recorded) - {fingerprint(source.store)}:
        names = bare_files(folder)
        held, left = (
            ", ".join(name for name in names if _split_of(name) == split) or "no file"
            for split in ("validation", "test")
        )
        raise UserError(
            f"This run held out {held} and left out {left} in {folder}, but those names are now read "
            "otherwise, which would mix its held-out and its training text. Rename the files, keeping their "
            "order and splits: train_0001.bin and so on, then val_0001.bin and test_0001.bin."
        )


def _split_of(name: str) -> str:
    return next((_SPLITS[word] for word in re.split(r"[-._= 0-9]", name.lower()) if word in _SPLITS), "train")
