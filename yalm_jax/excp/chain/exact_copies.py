"""The lossless copies that `Chain(exact=...)` keeps within its newest steps' items."""

import dataclasses
import itertools
import logging
from collections.abc import Collection

import jax

from yalm_jax import storage
from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays.snapshot import Snapshot
from yalm_jax.excp.chain import lineage
from yalm_jax.excp.chain.pending import PendingItem, new_id
from yalm_jax.excp.format.manifest import MANIFEST
from yalm_jax.excp.format.steps import EXACT_COPY, Step
from yalm_jax.excp.format.writer import Draft

log = logging.getLogger(__name__)


def copy_within(directory: str) -> str | None:
    """The directory of an item's exact copy, if it has one."""
    copy = f"{directory}/{EXACT_COPY}"
    return copy if storage.is_file(f"{copy}/{MANIFEST}") else None


def copy_of(item: PendingItem) -> PendingItem:
    # With the item's own id, a decoder could take the copy for the parent of the next step.
    directory = f"{item.directory}/{EXACT_COPY}"
    return dataclasses.replace(item.with_all_exact(), id=new_id(), directory=directory, is_copy=True)


def in_place_of_item(snapshot: Snapshot, directory: str) -> PendingItem:
    """The exact state as the item itself, for a save whose codec has failed."""
    if jax.process_index() == 0:
        lineage.settle_links(directory, [])
    return PendingItem(new_id(), directory, "", snapshot, lineage.Lineage(), Draft(), {}).with_all_exact()


def drop_old(newest: Step, item: str, keep: int, leaving: Collection[int], is_finished: bool) -> None:
    """Removes all but the copies of the newest `keep` committed steps. A failure only leaves some.

    Orbax calls no handler after a commit. So this runs during the next save, and when the manager closes.
    """
    if jax.process_index():
        return
    try:
        steps = lineage.steps_with(item, newest, earlier_only=True)
        if is_finished and (last := Step(newest.folder, newest.name)).is_committed():
            steps = itertools.chain([last], steps)
        old, gaps = [], 0
        for step in (step for step in steps if step.number not in leaving):
            copy = f"{step.directory}/{item}/{EXACT_COPY}"
            if keep and copy_within(f"{step.directory}/{item}"):
                keep -= 1
            elif storage.children(copy):
                old.append(copy)
            elif (gaps := gaps + 1) == lineage.LOOKS_BACK:
                break
        for copy in reversed(old):  # oldest first, so that the next call finds what this one leaves
            storage.remove(f"{copy}/{MANIFEST}")
            storage.remove_tree(copy)
    except (CheckpointError, OSError) as error:
        log.warning("Older exact copies stay for now: %s", error)
