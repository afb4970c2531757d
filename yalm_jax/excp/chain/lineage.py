"""Chooses the parent of a new checkpoint, checks it, and makes sure that it cannot be taken away.

Where the storage has hard links, each step links its ancestors' weight files, and needs nothing outside its
own directory. Elsewhere a delta reads its ancestors' steps, which saves room only if those stay.
"""

import contextlib
import dataclasses
import os
import string
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

import jax

from yalm_jax import storage
from yalm_jax.errors import CheckpointError, PeerError, StorageError
from yalm_jax.excp.chain.reader import Checkpoint, Files
from yalm_jax.excp.format.manifest import WEIGHTS, Ancestor
from yalm_jax.excp.format.steps import Step, list_steps, locate, siblings, step_number
from yalm_jax.parallel import peers

LINKS = "ancestors"
LOOKS_BACK = 3
"""How many steps are listed one by one. For more, one listing of the whole folder is cheaper."""

T = TypeVar("T")


class NoParent(Exception):
    """The chain must begin anew, with exact weights, for the reason given."""


@dataclasses.dataclass
class Lineage:
    """What a new checkpoint builds on."""

    previous: list[Ancestor] = dataclasses.field(default_factory=list)
    """The previous checkpoint, after its own ancestors."""
    kept: int = 0
    """How many of those are the new one's ancestors."""
    level: int = 0
    position: int = 0
    note: str = ""
    """Why it has no ancestors."""
    is_seeded: bool = False
    """Whether it follows the chain's initial values."""

    @property
    def ancestors(self) -> list[Ancestor]:
        return self.previous[: self.kept]


def follow(previous: list[Ancestor], position: int, keyframe_every: float, max_links: int) -> Lineage:
    """Chooses the parent of the checkpoint that comes `position` places after its keyframe.

    That is the previous checkpoint, unless a restore would then decode over `max_links`. The save then
    passes over the last run of links that are of one level. These are the nested runs of binomial
    checkpointing (Griewank, 1992): most deltas span one interval, and no chain is ever too long.
    """
    if position >= keyframe_every:
        return Lineage(previous, note=f"keyframe_every is {keyframe_every}")
    kept, level = len(previous), 0
    while kept >= max_links:
        level = previous[kept - 1].level + 1
        while kept > 1 and previous[kept - 1].level == level - 1:
            kept -= 1
    return Lineage(previous, kept, level, position)


def steps_with(item: str, step: Step, earlier_only: bool) -> Iterator[Step]:
    """The other committed steps of a series that have the item, newest first. A failed listing raises."""
    others = siblings(step)
    numbers = [number for number in reversed(others) if not earlier_only or number < (step.number or 0)]
    for count, number in enumerate(numbers):
        if count == LOOKS_BACK:
            others = list_steps(step.folder, step.name.rstrip(string.digits))
        if number in others and others[number].is_committed() and others[number].has(item):
            yield others[number]


def newest_earlier(step: Step, item: str, leaving: Collection[int]) -> str | None:
    """The directory of the item in the newest committed step before this one that is not leaving."""
    name = ""
    if jax.process_index() == 0:  # alone, because a deletion or a cache can change what another would list
        others = steps_with(item, step, earlier_only=True)
        name = next((other.name for other in others if other.number not in leaving), "")
    name = os.fsdecode(peers.broadcast(os.fsencode(name)))
    return f"{Step(step.folder, name).directory}/{item}" if name else None


@contextlib.contextmanager
def reading_parent() -> Iterator[None]:
    """Raises `NoParent` if an earlier checkpoint is damaged, or cannot be read.

    A failed read is no damage, and the note says so. The chain begins anew then too, or one bad sector would
    fail every later save. Throttling is no fault of the parent's, and exact weights would only add to it.
    """
    try:
        yield
    except FileNotFoundError as error:
        raise NoParent(f"the parent is unusable: {error.filename} is missing") from None
    except OSError as error:
        if isinstance(error, StorageError) and error.is_throttled:
            raise
        raise NoParent(f"the storage failed while the parent was read: {str(error).rstrip('.')}") from None
    except PeerError:
        raise
    except CheckpointError as error:
        raise NoParent(f"the parent is unusable: {str(error).rstrip('.')}") from None


def agree_on_parent(work: Callable[[], T]) -> T:
    """Runs `work` on all processes. If it raises `NoParent` on any, and no other error, it does on all."""
    problem = None
    try:
        with peers.together("use the parent"):
            return work()
    except (NoParent, PeerError) as error:
        problem = str(error)
    peers.raise_if_peer_failed()  # one that had another error says so now
    raise NoParent(problem)


def secure(checkpoint: Checkpoint, directory: str, is_base: bool, is_protected: bool) -> list[Ancestor]:
    """Links a checkpoint and its ancestors into a new one's `directory`, and lists them."""
    manifest, folder = checkpoint.manifest, locate(directory)[0].folder
    newest = Ancestor(
        manifest.id, checkpoint.own.checksum, manifest.step, manifest.files[WEIGHTS], "", manifest.level
    )
    inherited = [*checkpoint.ancestors, Files(checkpoint.own.prefix, newest)]

    own = [files for files in inherited if not is_base and files.prefix.startswith(f"{folder}/")]
    foreign = [files for files in inherited if files not in own]
    linked = [files for group in (own, foreign) if group and _link(group, directory) for files in group]
    if own and own[0] not in linked and not is_protected:
        raise NoParent(
            "this storage has no hard links and the manager has not called excp.KeepAncestors, "
            "which keeps the steps that a delta is decoded from"
        )
    if foreign and foreign[0] not in linked:  # they are another run's, which may delete them at any time
        copy_in(_share(foreign), directory)
        linked += foreign

    def relocate(files: Files) -> Ancestor:
        assert files.ancestor is not None
        location = f"{LINKS}/{files.id}." if files in linked else "../.." + files.prefix.removeprefix(folder)
        return dataclasses.replace(files.ancestor, location=location)

    return [relocate(files) for files in inherited]


def copy_in(share: list[tuple[Files, str]], directory: str) -> None:
    """Copies ancestors' files, each given with its name, to where an item's links to them would be."""

    def copy(file: tuple[Files, str]) -> None:
        files, name = file
        storage.copy(files.prefix + name, f"{directory}/{LINKS}/{files.id}.{name}")

    storage.for_each(copy, share)


def steps_needed(ancestors: list[Ancestor]) -> set[int]:
    """The other steps of the folder in whose directories these ancestors' files are."""
    names = [
        ancestor.location.split("/")[2] for ancestor in ancestors if ancestor.location.startswith("../../")
    ]
    return {number for name in names if (number := step_number(name)) is not None}


def prune_links(directory: str, ancestors: list[Ancestor]) -> None:
    """Removes the links to all but these ancestors, and makes the rest durable."""
    links, needed = f"{directory}/{LINKS}", {ancestor.id for ancestor in ancestors}
    if not any(ancestor.location.startswith(LINKS) for ancestor in ancestors):
        storage.remove_tree(links)
        return
    unneeded = [name for name in storage.children(links) if name.partition(".")[0] not in needed]
    storage.for_each(storage.remove, [f"{links}/{name}" for name in unneeded])
    storage.sync_directory(links)


def _share(ancestors: list[Files]) -> list[tuple[Files, str]]:
    """This process's part of the ancestors' files."""
    every = [(files, name) for files in ancestors for name in files.names()]
    return every[jax.process_index() :: jax.process_count()]


def _link(ancestors: list[Files], directory: str) -> bool:
    """Hard-links this process's share of the files, and returns whether every process could."""
    share, links = _share(ancestors), f"{directory}/{LINKS}"
    linked = all(storage.link(files.prefix + name, f"{links}/{files.id}.{name}") for files, name in share)
    return not peers.on_any_process(not linked)
