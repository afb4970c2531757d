"""Brings a history up to date with a series of other checkpoints."""

import contextlib
import os
import posixpath
from collections.abc import Iterator

import msgspec

from yalm_jax import storage
from yalm_jax.errors import CheckpointError
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.format.steps import Step
from yalm_jax.excp.history.folder import History
from yalm_jax.excp.tools.backlog import Backlog, Source, Stored, find_backlog
from yalm_jax.excp.tools.compress import Compressor, drop_exact_copies, lossy_items
from yalm_jax.excp.tools.origin import ORIGIN, VERSION, Change, Origin, folder_id
from yalm_jax.storage.disk import Disk

SHARDS = ".shards"
"""In a history, while shards are at work on it."""
PLAN = f"{SHARDS}/plan.json"


def compress_series(source: Source, compressor: Compressor) -> Iterator[int]:
    """Adds the steps that the history lacks, and yields each one's number. Call it again to go on."""
    history = compressor.history
    with writing(history):
        if has_unfinished_shards(history.folder):
            raise CheckpointError(
                f"Shards have begun on {history.folder}. Repeat those that have not finished, or delete "
                f"{history.folder}/{SHARDS} once none is running."
            )
        backlog = prepare(source, compressor)
        add_exact_copies(source, compressor, compressor.exact - len(backlog.numbers))
        for number in add_steps(source, compressor, backlog, compressor.exact):
            if number == backlog.numbers[-1]:
                drop_older_copies(compressor)
            yield number
        if not backlog.numbers:
            drop_older_copies(compressor)


def has_unfinished_shards(target: str) -> bool:
    return storage.is_file(f"{target}/{PLAN}")


@contextlib.contextmanager
def writing(history: History) -> Iterator[None]:
    """Holds a history, and leaves no empty folder behind if nothing comes to be written."""
    if storage.is_file(target := history.folder):
        raise CheckpointError(f"Cannot write {target}: it is a file.")
    is_new = storage.is_local(target) and not os.path.exists(target)
    try:
        with history.writing("the compression"):
            yield
    finally:
        if is_new:
            Disk().remove_if_empty(target)


def prepare(source: Source, compressor: Compressor) -> Backlog:
    """Refuses a history that the source cannot be added to, or makes it ready."""
    history = compressor.history
    if not compressor.is_lossy and any(map(_is_lossy, _committed(history))):
        raise CheckpointError(
            f"{history.folder} already holds lossy steps, which would stay so. Choose an empty folder."
        )
    return find_backlog(source, history)


def add_steps(source: Source, compressor: Compressor, backlog: Backlog, exact: int) -> Iterator[int]:
    """Adds a backlog's steps, the last `exact` of them with an exact copy."""
    for index, number in enumerate(backlog.numbers):
        step = source.steps[number]
        backlog.taken.add(number)
        origin = Origin(VERSION, folder_id(source.folder), step.digests(), backlog.taken.stored())
        is_exact = index >= len(backlog.numbers) - exact
        compressor.add(number, step, {ORIGIN: msgspec.to_builtins(origin)}, is_exact)
        if index == 0 and backlog.superseded:
            storage.remove_tree(backlog.superseded)
            if storage.is_local(backlog.superseded):
                Disk().remove_if_empty(posixpath.dirname(backlog.superseded))
        yield number


def add_exact_copies(source: Source, compressor: Compressor, count: int) -> None:
    """Gives the newest `count` steps the exact copies that they lack, if the source still has them."""
    for step in _committed(compressor.history)[-count:] if count > 0 else []:
        stored, offered = Stored.of(step), source.steps.get(step.number or 0)
        if stored and offered and lossy_items(step) and stored.change_to(offered) is Change.NONE:
            compressor.add_exact_copies(step, offered)


def drop_older_copies(compressor: Compressor) -> None:
    """Drops the exact copies beyond the chain's `exact`. As in the handler, 0 adds none and drops none."""
    if compressor.exact:
        steps = _committed(compressor.history)
        counts = [len(one.origin.digests.tensors) for one in map(Stored.of, steps[-2:]) if one and one.origin]
        # A step with fewer tensor files than the one before may be all that a dying trainer got to write.
        drop_exact_copies(steps, compressor.exact + (counts != sorted(counts)))


def _committed(history: History) -> list[Step]:
    return [step for step in history.numbered().values() if step.is_committed()]


def _is_lossy(step: Step) -> bool:
    return any(Checkpoint(f"{step.directory}/{item}").manifest.kind != "exact" for item in step.items())
