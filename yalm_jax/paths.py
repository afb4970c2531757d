"""Folders that are either local or in a bucket, at gs:// or s3://."""

import contextlib
import importlib.util
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from etils import epath
from etils.epath import backend

from yalm_jax.errors import require

PARTIAL = ".partial"
EXTRAS = {"gs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3")}


def is_remote(address: object) -> bool:
    return "://" in str(address)


def require_known(key: str, address: str) -> None:
    scheme, separator, rest = address.partition("://")
    require(
        not separator or (scheme in EXTRAS and rest.strip("/")),
        f"{key} must be a local folder, gs://BUCKET/PATH or s3://BUCKET/PATH, not {address}.",
    )


def folder_at(address: str | os.PathLike[str]) -> Path:
    """In a bucket it has the methods of a `Path` that make sense there."""
    if not is_remote(address):
        return Path(address).expanduser()
    require_known("A folder", text := str(address).rstrip("/"))
    package, extra = EXTRAS[text.partition("://")[0]]
    require(importlib.util.find_spec(package), f"{text} needs the extra `{extra}`: pip install '.[{extra}]'.")
    # TensorStore and other processes write behind this client's back, so a cached listing would be wrong.
    client = backend.fsspec_backend.fs(text)
    client.dircache.use_listings_cache = False
    client.invalidate_cache()
    return epath.Path(text)  # type: ignore[return-value]


def is_vacant(folder: Path) -> bool:
    return not folder.exists() or (
        folder.is_dir() and all(child.name.startswith(PARTIAL) for child in folder.iterdir())
    )


def partial_of(target: Path) -> Path:
    """A hidden place to build a local folder. One that exists may be a mount point, so it is inside that."""
    target = target.resolve()
    return target / PARTIAL if target.is_dir() else target.with_name(f".{target.name}{PARTIAL}")


def put_in_place(built: Path, target: Path, marker: str) -> None:
    """The file `marker`, which makes the folder look whole, comes last."""
    if not target.is_dir():
        built.rename(target.resolve())
        return
    for child in sorted(built.iterdir(), key=lambda child: child.name == marker):
        child.rename(target / child.name)


@contextlib.contextmanager
def building(target: Path, marker: str) -> Iterator[Path]:
    (partial := Path(f"{partial_of(target)}-{secrets.token_hex(4)}")).mkdir(parents=True)
    try:
        yield partial
        put_in_place(partial, target, marker)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def replace_file(file: Path, content: bytes | memoryview, shared: bool = False) -> None:
    """At once, and durably. `shared` is for a file that several processes may write together."""
    partial = file.with_name(f".{file.name}.partial{secrets.token_hex(4) * shared}")
    with partial.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(file)


def copy_tree(source: Path, target: Path) -> None:
    """Between any two kinds of folder, one file at a time."""
    if not source.is_dir():
        target.parent.mkdir(parents=True, exist_ok=True)
        epath.Path(source).copy(target, overwrite=True)
        return
    for child in source.iterdir():
        if not is_remote(child) or child.exists():  # some S3 servers list a folder for a while after its end
            copy_tree(child, target / child.name)


def remove_tree(folder: Path) -> None:
    epath.Path(folder).rmtree(missing_ok=True)


def move_tree(source: Path, target: Path) -> None:
    """At once on a disk. A bucket has no renaming."""
    if is_remote(source):
        copy_tree(source, target)
        remove_tree(source)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
