"""Holds a trainer's files by hard links, in a folder of our own, so that its deleting them loses nothing."""

import os
import posixpath
from collections.abc import Collection

from yalm_jax import storage
from yalm_jax.errors import StorageError
from yalm_jax.excp.tools.origin import folder_id
from yalm_jax.storage.disk import Disk

TRIAL, RELEASED = ".trial", ".released"


def places(source: str, target: str) -> list[str]:
    """Where a source's steps may be held, best first: beside the history, or beside the source.

    Links cannot leave a file system. Within the history they would count to its size, and be copied with it.
    """
    if not storage.is_local(source):
        return []
    name = f".{folder_id(source)[:8]}{folder_id(target)[:8]}.held"  # with a last digit it would be a step
    parents = [os.path.dirname(os.path.realpath(path)) for path in (target, source) if storage.is_local(path)]
    return [posixpath.join(parent, name) for parent in dict.fromkeys(parents)]


def find_held(source: str, target: str) -> str | None:
    """The folder in which an earlier or another call holds steps, if there is one."""
    return next(filter(storage.children, places(source, target)), None)


def choose_place(source: str, target: str, file: str) -> str | None:
    """The first place that takes a link to a file of the source. It raises if that file has gone."""
    for place in places(source, target):
        try:
            storage.remove(f"{place}/{TRIAL}")
            if storage.link(os.path.realpath(f"{source}/{file}"), f"{place}/{TRIAL}"):
                storage.remove(f"{place}/{TRIAL}")
                return place
        except StorageError as error:
            if error.transient:
                raise
        Disk().remove_if_empty(place)
    return None


def hold(source: str, place: str, files: Collection[str], before: Collection[str]) -> None:
    """Makes a held step, which has the files `before`, equal to the source's."""
    for path in files:
        original, held = os.path.realpath(f"{source}/{path}"), f"{place}/{path}"
        identity = storage.identity(original)
        if storage.is_file(held) and storage.identity(held) == identity:
            continue
        storage.remove(held)
        if not storage.link(original, held):  # a symbolic link may lead to another file system
            storage.copy(original, held)
    for path in before:
        if path not in files:
            storage.remove(f"{place}/{path}")


def release(place: str, files: Collection[str]) -> None:
    """Lets a step go. A folder is renamed first, so that a kill leaves no half of it."""
    for name in {path.partition("/")[0] for path in files}:
        if name in files:
            storage.remove(f"{place}/{name}")
        elif storage.children(f"{place}/{name}"):
            storage.remove_tree(trash := f"{place}/{RELEASED}")
            storage.remove_tree(trash if storage.rename(f"{place}/{name}", trash) else f"{place}/{name}")
