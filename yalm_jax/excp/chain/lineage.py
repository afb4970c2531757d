"""Chooses the parent of a new checkpoint, and makes sure that it cannot be taken away.

Orbax tells a handler neither the retention options nor the deletions. So on a local disk each step
holds hard links to its ancestors' weight files, and needs nothing outside its own directory. Where
links are impossible, only `KeepAncestors` makes a delta safe.
"""

import dataclasses
import logging
import os
import posixpath
import shutil

import jax

from yalm_jax.excp.arrays import collectives, pieces
from yalm_jax.excp.chain.reader import Checkpoint, Files
from yalm_jax.excp.errors import CheckpointError
from yalm_jax.excp.format import storage
from yalm_jax.excp.format.manifest import MANIFEST, WEIGHTS, Ancestor
from yalm_jax.excp.format.steps import Step, locate, siblings

LINKS = "ancestors"

log = logging.getLogger(__name__)


class NoParent(Exception):
    """A keyframe must be written, for the reason given. All processes raise it together."""

    def __init__(self, reason: str, expected: bool = False) -> None:
        super().__init__(reason)
        self.expected = expected


def newest_earlier(step: Step, item: str) -> str | None:
    """The directory of the item in the newest committed step before this one."""
    name = ""
    if jax.process_index() == 0:  # alone, because a deletion or a cache can change what another would list
        earlier = [other for n, other in siblings(step).items() if n < (step.number or 0)]
        name = next((other.name for other in earlier[::-1] if other.is_committed() and other.has(item)), "")
    name = collectives.from_first(name)
    return f"{Step(step.folder, name).directory}/{item}" if name else None


def open_parent(directory: str) -> Checkpoint:
    """Opens a checkpoint and the trailers of all files that a child would need."""
    problem = ""
    try:
        parent = Checkpoint(directory)
        for _ in pieces.in_threads(lambda entry: _check(*entry), _share(_inherited(parent))):
            pass
    except (CheckpointError, OSError) as error:
        problem = str(error).rstrip(".")
    require_everywhere(problem)
    return parent


def require_everywhere(problem: str) -> None:
    if collectives.anywhere(bool(problem)):
        raise NoParent(f"the parent is unusable: {problem or 'another process cannot read it'}")


def adopt(parent: Checkpoint, directory: str, is_base: bool, is_protected: bool) -> list[Ancestor]:
    """The ancestors of a child that is being written into `directory`, which already exists."""
    inherited = _inherited(parent)
    step, _ = locate(directory)

    def inside(files: Files) -> bool:
        return not is_base and files.prefix.startswith(f"{step.folder}/")

    # A named base may be on another disk, where it stays the user's to keep.
    own = [files for files in inherited if inside(files)]
    foreign = [files for files in inherited if not inside(files)]
    linked = [files for group in (own, foreign) if group and _link(group, directory) for files in group]
    if own and own[0] not in linked and not is_protected:
        raise NoParent(
            "this storage has no hard links and the manager has not called excp.KeepAncestors, "
            "so deleting an older step could break a delta"
        )

    def relocate(files: Files) -> Ancestor:
        assert files.ancestor is not None
        location = files.prefix
        if files in linked:
            location = f"{LINKS}/{files.ancestor.id}."
        elif inside(files):
            location = "../.." + files.prefix.removeprefix(step.folder)
        return dataclasses.replace(files.ancestor, location=location)

    return [relocate(files) for files in inherited]


def steps_needed(ancestors: list[Ancestor]) -> set[int]:
    """The other steps of the folder in whose directories these ancestors' files are."""
    names = [
        ancestor.location.split("/")[2] for ancestor in ancestors if ancestor.location.startswith("../../")
    ]
    return {number for name in names if (number := Step("", name).number) is not None}


def discard_links(directory: str) -> None:
    """For a save that turned out to need no ancestor. All processes have finished linking by then."""
    if jax.process_index() == 0 and storage.is_local(directory):
        shutil.rmtree(posixpath.join(directory, LINKS), ignore_errors=True)


def _inherited(parent: Checkpoint) -> list[Files]:
    manifest = parent.manifest
    as_ancestor = Ancestor(manifest.id, parent.own.head.checksum, manifest.step, manifest.files[WEIGHTS], "")
    return [*parent.ancestors, Files(parent.own.prefix, as_ancestor)]


def _share(ancestors: list[Files]) -> list[tuple[Files, str]]:
    """This process's part of the ancestors' files."""
    entries = [(files, name) for files in ancestors for name in [MANIFEST, *files.blob_names()]]
    return entries[jax.process_index() :: jax.process_count()]


def _check(files: Files, name: str) -> object:
    return files.head if name == MANIFEST else files.blob(name)


def _link(ancestors: list[Files], directory: str) -> bool:
    """Whether every process linked its share."""
    if not all(map(storage.is_local, [directory, *(files.prefix for files in ancestors)])):
        return False
    failed, problem = False, ""
    try:
        os.makedirs(f"{directory}/{LINKS}", exist_ok=True)
        for files, name in _share(ancestors):
            assert files.ancestor is not None
            os.link(files.prefix + name, f"{directory}/{LINKS}/{files.ancestor.id}.{name}")
        storage.sync_directory(f"{directory}/{LINKS}")
    except FileNotFoundError as error:
        problem = f"{error.filename} was deleted during the save"
    except OSError as error:
        log.debug("Cannot link into %s: %s", directory, error)
        failed = True
    require_everywhere(problem)
    return not collectives.anywhere(failed)
