"""Chooses the parent of a new checkpoint, checks it, and makes sure that it cannot be taken away.

Orbax tells a handler neither the retention options nor the deletions. So where the storage has hard links,
each step links its ancestors' weight files, and needs nothing outside its own directory. Elsewhere, only
`KeepAncestors` makes a delta safe.
"""

import contextlib
import dataclasses
import string
from collections.abc import Iterator

import jax

from yalm_jax.excp.arrays import collectives, pieces
from yalm_jax.excp.chain.reader import Checkpoint, Files
from yalm_jax.excp.errors import CheckpointError
from yalm_jax.excp.format import storage
from yalm_jax.excp.format.manifest import WEIGHTS, Ancestor
from yalm_jax.excp.format.steps import Step, list_steps, locate, siblings, step_number

LINKS = "ancestors"
LOOKS_BACK = 3
"""How many steps are listed one by one. For more, one listing of the whole folder is cheaper."""


class NoParent(Exception):
    """A keyframe must be written, for the reason given. All processes raise it together."""

    def __init__(self, reason: str, expected: bool = False) -> None:
        super().__init__(reason)
        self.expected = expected


def steps_with(item: str, step: Step, earlier_only: bool) -> Iterator[Step]:
    """The other committed steps of a series that have the item, newest first. A failed listing raises."""
    others = siblings(step)
    numbers = [number for number in reversed(others) if not earlier_only or number < (step.number or 0)]
    for count, number in enumerate(numbers):
        if count == LOOKS_BACK:
            others = list_steps(step.folder, step.name.rstrip(string.digits))
        if number in others and others[number].is_committed() and others[number].has(item):
            yield others[number]


def newest_earlier(step: Step, item: str) -> str | None:
    """The directory of the item in the newest committed step before this one."""
    name = ""
    if jax.process_index() == 0:  # alone, because a deletion or a cache can change what another would list
        name = next((other.name for other in steps_with(item, step, earlier_only=True)), "")
    name = collectives.broadcast(name)
    return f"{Step(step.folder, name).directory}/{item}" if name else None


@contextlib.contextmanager
def using_parent() -> Iterator[None]:
    """Raises `NoParent` on all processes if one finds the parent damaged, or cannot read it.

    A failed read is no damage, and the note says so. It gives a keyframe too, or one bad sector would fail
    every later save.
    """
    try:
        with collectives.all_or_none("use the parent"):
            yield
    except FileNotFoundError as error:
        raise NoParent(f"the parent is unusable: {error.filename} is missing") from None
    except OSError as error:
        raise NoParent(f"the storage failed while the parent was read: {str(error).rstrip('.')}") from None
    except CheckpointError as error:
        raise NoParent(f"the parent is unusable: {str(error).rstrip('.')}") from None


def secure_ancestors(parent: Checkpoint, directory: str, is_base: bool, is_protected: bool) -> list[Ancestor]:
    """Checks every byte of a new checkpoint's ancestors, links them into `directory`, and lists them."""
    manifest, folder = parent.manifest, locate(directory)[0].folder
    newest = Ancestor(manifest.id, parent.own.head.checksum, manifest.step, manifest.files[WEIGHTS], "")
    inherited = [*parent.ancestors, Files(parent.own.prefix, newest)]

    # A named base may be on another disk, where it stays the user's to keep.
    own = [files for files in inherited if not is_base and files.prefix.startswith(f"{folder}/")]
    foreign = [files for files in inherited if files not in own]
    linked = [files for group in (own, foreign) if group and _link(group, directory) for files in group]
    if own and own[0] not in linked and not is_protected:
        raise NoParent(
            "this storage has no hard links and the manager has not called excp.KeepAncestors, "
            "so deleting an older step could break a delta"
        )
    # The reference is cached, so nothing else would notice a file that has rotted since it was written.
    list(pieces.in_threads(lambda file: Files.verify(*file), _share(inherited)))

    def relocate(files: Files) -> Ancestor:
        assert files.ancestor is not None
        location = files.prefix
        if files in linked:
            location = f"{LINKS}/{files.id}."
        elif files in own:
            location = "../.." + files.prefix.removeprefix(folder)
        return dataclasses.replace(files.ancestor, location=location)

    return [relocate(files) for files in inherited]


def steps_needed(ancestors: list[Ancestor]) -> set[int]:
    """The other steps of the folder in whose directories these ancestors' files are."""
    names = [
        ancestor.location.split("/")[2] for ancestor in ancestors if ancestor.location.startswith("../../")
    ]
    return {number for name in names if (number := step_number(name)) is not None}


def discard_links(directory: str) -> None:
    """Removes the links of a save that needs no ancestor after all. No process is still linking."""
    if jax.process_index() == 0:
        storage.remove_tree(f"{directory}/{LINKS}")


def _share(ancestors: list[Files]) -> list[tuple[Files, str]]:
    """This process's part of the ancestors' files."""
    every = [(files, name) for files in ancestors for name in files.names()]
    return every[jax.process_index() :: jax.process_count()]


def _link(ancestors: list[Files], directory: str) -> bool:
    """Hard-links this process's share of the files, and returns whether every process could."""
    share, links = _share(ancestors), f"{directory}/{LINKS}"
    linked = all(storage.link(files.prefix + name, f"{links}/{files.id}.{name}") for files, name in share)
    if share and linked:
        storage.sync_directory(links)
    return not collectives.on_any_process(not linked)
