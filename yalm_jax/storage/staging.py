"""Builds a folder aside and then puts it in place, so that half of one never looks whole."""

import contextlib
import glob
import hashlib
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from yalm_jax import storage
from yalm_jax.errors import require

PARTIAL = ".partial"
PLACING = f"{PARTIAL}-files"
"""While a folder is being put in place, this file in it lists the files that are ours."""

log = logging.getLogger(__name__)


def require_vacant(target: str, marker: str) -> None:
    """Refuses a target unless it is absent, empty, or left unfinished by `put_in_place`."""
    names = storage.children(target)
    is_unfinished = PLACING in names and marker not in names
    is_empty = all(name.startswith(PARTIAL) or storage.is_partial(name) for name in names)
    require(
        (is_unfinished or is_empty) and not storage.is_file(target),
        f"{target} already exists and is not an empty folder. Choose another --out, or remove it.",
    )


def scratch_for(target: str) -> Path:
    """The hidden local folder in which a target is built. It is the same each time, and not yet made."""
    if not storage.is_local(target):
        (own := Path(tempfile.gettempdir(), f"yalm-{os.getuid()}")).mkdir(mode=0o700, exist_ok=True)
        require(own.lstat().st_uid == os.getuid(), f"{own} is another user's. Set TMPDIR to your own folder.")
        return own / hashlib.sha256(target.encode()).hexdigest()[:16]
    folder = Path(target).resolve()
    beside = folder.with_name(f".{folder.name}{PARTIAL}")
    # A folder that the user made may be a mount point, and files cannot be moved across one.
    return folder / PARTIAL if folder.is_dir() and not beside.exists() else beside


def put_in_place(built: Path, target: str, marker: str) -> None:
    """Moves or uploads a folder's files. `marker`, the file that makes it look whole, comes last.

    No directory is renamed, since gcsfuse cannot. After an interruption, build again and call this again.
    """
    require_vacant(target, marker)
    paths, listing = storage.files(str(built)), f"{target}/{PLACING}"
    if storage.is_file(listing):
        earlier = set(storage.read(listing).decode(errors="replace").splitlines())
        for stale in earlier.difference(paths).intersection(storage.files(target)):
            storage.remove(f"{target}/{stale}")
    storage.write(listing, "\n".join(paths).encode())
    for path in sorted(paths, key=lambda path: path == marker):
        if not storage.rename(f"{built}/{path}", f"{target}/{path}"):
            storage.copy(f"{built}/{path}", f"{target}/{path}")
    with contextlib.suppress(OSError):  # the folder is whole, and some buckets allow no deleting
        storage.remove(listing)


@contextlib.contextmanager
def building(target: str, marker: str) -> Iterator[Path]:
    """Gives an empty local folder, and puts its files in place if the block succeeds."""
    require_vacant(target, marker)
    with scratch_folder(target) as scratch:
        yield scratch
        put_in_place(scratch, target, marker)


@contextlib.contextmanager
def scratch_folder(target: str) -> Iterator[Path]:
    """Gives a new local folder in which to build a target, and deletes what is left in it afterwards."""
    stem = scratch_for(target)
    for other in glob.glob(f"{glob.escape(str(stem))}-{'[0-9a-f]' * 8}"):
        log.warning("%s is left from an interrupted command. Remove it, unless that still runs.", other)
    (scratch := Path(f"{stem}-{secrets.token_hex(4)}")).mkdir(parents=True)
    try:
        yield scratch
    finally:
        discard(scratch)


def discard(scratch: Path) -> None:
    """Deletes a scratch folder, as far as it can: what stays behind only takes room."""
    with contextlib.suppress(OSError):
        storage.remove_tree(str(scratch))
