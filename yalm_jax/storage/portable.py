"""Opens portable histories, which come from strangers. docs/reference/format.md describes them.

Such a folder has an index of its files, so a reader on the Hub needs no listing. Nothing in it may lead
outside it: this module checks the index and the symbolic links, and `excp.chain.reader` the ancestors.
"""

import json
import os
import posixpath
import re
from pathlib import Path
from typing import Annotated

import msgspec

from yalm_jax import storage
from yalm_jax.errors import CheckpointError, StorageError, UserError, require
from yalm_jax.storage.hub import HubFolder, Repository, is_on_hub
from yalm_jax.storage.paths import Address, parse_address
from yalm_jax.storage.records import parse_record

INDEX, VERSION = "portable.json", 1
MAX_INDEX_BYTES = 1 << 26
"""About a million files."""
_PLAIN_NAME = re.compile(r"(?!\.\.?$)[^\x00-\x1f\x7f\\:\ud800-\udfff]{1,255}")
_FIX = "Make it again with `yalm ckpt copy --portable`, or ask its owner to."


class IndexV1(msgspec.Struct):
    files: dict[str, Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]]
    """The bytes of every file but the index, by its path."""
    seed: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] | None
    """That of the initial weights, if the history is of a run that began from one."""


def open_folder(address: Address) -> str:
    """As `parse_address`, for a folder that is only read. It may be a portable history, even on the Hub."""
    if is_on_hub(str(address)):
        return _mount(str(address))
    folder = parse_address(address)
    if is_portable(folder):
        if storage.is_local(folder):
            _require_contained(Path(folder).resolve())
        _require_whole(folder)
    return folder


def is_portable(folder: str) -> bool:
    # An index that is a link to nothing, or to a device, must not switch the checks off.
    index = f"{folder}/{INDEX}"
    return os.path.lexists(index) if storage.is_local(folder) else storage.is_file(index)


def require_changeable(folder: str) -> None:
    """Refuses a portable history, whose index a change would make untrue."""
    if is_portable(folder):
        raise CheckpointError(
            f"{folder} is a portable history, which is never changed. Change its source, and copy that again."
        )


def read_index(folder: str) -> IndexV1:
    return _parse(storage.read(f"{folder}/{INDEX}", slice(MAX_INDEX_BYTES + 1)), f"{folder}/{INDEX}")


def write_index(folder: str, files: dict[str, int], seed: int | None) -> None:
    for path in files:
        require(_is_plain(path), f"The name {path!r} is not portable. Rename that file in the source.")
    index = {"version": VERSION, "seed": seed, "files": dict(sorted(files.items()))}
    storage.write(f"{folder}/{INDEX}", json.dumps(index, separators=(",", ":")).encode())


def _parse(content: bytes, file: str) -> IndexV1:
    index = parse_record(content, file, {1: IndexV1}, _FIX, MAX_INDEX_BYTES)
    for path in index.files:
        require(_is_plain(path), f"{file} lists {path!r:.200}, which is no path inside the history. {_FIX}")
    return index


def _is_plain(path: str) -> bool:
    return all(map(_PLAIN_NAME.fullmatch, path.split("/")))


def _require_whole(folder: str) -> None:
    """Refuses a folder that lacks steps or has further ones, where the wrong one may pass for the newest."""
    present, listed = set(storage.files(folder)), read_index(folder).files
    missing = [path for path in listed if path not in present]
    if missing:
        raise UserError(
            f"{folder} lacks {len(missing)} of the files that its {INDEX} lists, such as {missing[0]}. "
            "Download or copy it again."
        )
    # An uploader keeps the files of earlier uploads, whose steps may have been rolled back since.
    if stale := [path for path in present if path.endswith("/manifest") and path not in listed]:
        raise UserError(
            f"{folder} holds {len(stale)} checkpoint(s) that its {INDEX} does not list, as an earlier upload "
            f"may leave them. Remove those, such as {posixpath.dirname(min(stale))}."
        )


def _mount(address: str) -> str:
    """Makes a repository readable through `storage`, and returns the address of its present commit."""
    repository = Repository(address)
    try:
        file = repository.download(INDEX)
    except StorageError as error:
        raise UserError(f"Cannot open {address}, because {error}") from None
    if file is None:
        raise UserError(
            f"{address} has no {INDEX}, so it is no history that `yalm ckpt copy --portable` wrote. "
            f"If it is a model for transformers, convert it: `yalm import {address} --out DIR`."
        )
    index = _parse(storage.read(str(file), slice(MAX_INDEX_BYTES + 1)), f"{address}/{INDEX}")
    folder = HubFolder(repository, index.files | {INDEX: file.stat().st_size})
    storage.mounts[folder.address] = folder
    return folder.address


def _require_contained(folder: Path) -> None:
    """Refuses a symbolic link that leads outside a folder or to a directory, and any special file."""
    homes = [folder]
    if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
        # In the Hub's cache, each file is a link to a blob of its repository, or to one that several share.
        homes += [folder.parents[1] / "blobs", folder.parents[2] / "blobs"]
    for directory, directories, files in os.walk(folder):
        links = [name for name in directories if os.path.islink(f"{directory}/{name}")]
        for path in (Path(directory, name) for name in files + links):
            real = Path(os.path.realpath(path)) if path.is_symlink() else path
            require(
                any(map(real.is_relative_to, homes)) and real.is_file(),
                f"{path} is not a file inside {folder}, and a portable history may lead nowhere else. "
                "Remove it, or replace it with the file itself if you trust it.",
            )
