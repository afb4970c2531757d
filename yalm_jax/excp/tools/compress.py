"""Compresses a series of other checkpoints into a chain, a few tensors at a time."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from yalm_jax import storage
from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays.roles import StateRoles
from yalm_jax.excp.arrays.trees import PyTree
from yalm_jax.excp.chain.chain import Chain, writer_of
from yalm_jax.excp.chain.pending import PendingItem
from yalm_jax.excp.chain.predecessors import frozen_test
from yalm_jax.excp.chain.probing import ModelProbe
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.references import References
from yalm_jax.excp.chain.writer import ChainWriter
from yalm_jax.excp.format.steps import (
    COMMIT_MARKER,
    METADATA,
    Step,
    write_metadata,
)
from yalm_jax.excp.guessing.guess import Guess, suggest_roles
from yalm_jax.excp.history.folder import History
from yalm_jax.storage.disk import Disk

KEPT_BYTES = 1 << 31
"""Of decoded weights, from one step to the next. The rest of a larger model is decoded from its ancestors."""
MAX_LINKS = 16
"""No run waits for a restore from here, so it may decode more checkpoints, which takes fewer long links."""
FINGERPRINT, ORIGINAL = "compressed_from", "original"
"""The keys of a compressed step's custom metadata."""


@dataclasses.dataclass
class Contents:
    """What a step of the source holds."""

    states: dict[str, PyTree]
    """By item. Large arrays are `host.on_demand`."""
    original: dict[str, Any]
    """What it takes to give the step back in its own layout, as JSON."""
    copied: dict[str, str] = dataclasses.field(default_factory=dict)
    """The addresses of the files that are copied as they are, by their paths in the step."""
    handlers: dict[str, str] = dataclasses.field(default_factory=dict)
    """Orbax's, for the items among those."""
    roles: dict[str, StateRoles] = dataclasses.field(default_factory=dict)
    """By item, where the source knows them. The others' are guessed."""
    probe: ModelProbe | None = None
    """Runs the model, where the source knows the roles."""


class SourceStep(Protocol):
    def fingerprint(self) -> str:
        """Tells it from any other step, wherever it is moved."""

    def open(self) -> Contents: ...


def compress_series(steps: Mapping[int, SourceStep], target: str, chain: Chain) -> Iterator[int]:
    """Saves each step to a chain, and yields its number. Call it again to go on, also with later steps."""
    if storage.is_file(target):
        raise CheckpointError(f"Cannot write {target}: it is a file.")
    is_new = storage.is_local(target) and not os.path.exists(target)
    try:
        with History(target).writing("the compression") as history:
            yield from _compress(steps, history, chain)
    finally:
        if is_new:  # the lock has made it, even for a source that is then refused
            Disk().remove_if_empty(target)


def _compress(steps: Mapping[int, SourceStep], history: History, chain: Chain) -> Iterator[int]:
    target = history.folder
    # A kill in the middle of a step's first file leaves nothing that tells whose it is, or that matters.
    written = {
        n: step for n, step in history.numbered().items() if not all(map(storage.is_partial, step.files))
    }
    for number, step in written.items():
        is_gone = number not in steps and number != max(written)  # a live trainer deletes its old steps
        stored = custom_metadata(step).get(FINGERPRINT)
        if not (stored and (is_gone or (number in steps and stored == steps[number].fingerprint()))):
            raise CheckpointError(
                f"{target} already holds a step {number} from elsewhere. Choose an empty folder."
            )
        if not step.is_committed() and number != max(written):
            raise CheckpointError(f"{step.directory} has lost its {COMMIT_MARKER}. Choose an empty folder.")
    if passed := [number for number in steps if number not in written and number < max(written, default=0)]:
        raise CheckpointError(f"{target} lacks step {passed[0]}, but has later ones. Choose an empty folder.")

    template, chains = writer_of(chain), dict[str, ChainWriter]()
    if not template.codec.is_lossy and any(map(_is_lossy, written.values())):
        raise CheckpointError(
            f"{target} already holds lossy steps, which would stay so. Choose an empty folder."
        )
    links = max(template.max_links, MAX_LINKS)
    for number, source in steps.items():
        if number in written and written[number].is_committed():
            continue
        contents, step = source.open(), Step(target, str(number))
        staged = _begin(history, step, contents, source.fingerprint())
        for item, state in contents.states.items():
            if item not in chains:
                chains[item] = dataclasses.replace(
                    template, references=References(KEPT_BYTES), max_links=links, protected_folder=target
                )
            _encode(chains[item], state, contents.roles.get(item), contents.probe, staged, item).write()
        history.commit(step.name, staged, contents.states)
        yield number


def custom_metadata(step: Step) -> dict[str, Any]:
    """That which a step was saved with. It is written first, so an unfinished step has it."""
    try:
        return dict(json.loads(storage.read(f"{step.directory}/{METADATA}"))["custom_metadata"])
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return {}


def original_of(step: Step) -> dict[str, Any]:
    """What `compress_series` recorded of a step's source. A user's own metadata may have the same key."""
    custom = custom_metadata(step)
    return custom.get(ORIGINAL, {}) if FINGERPRINT in custom else {}


def _encode(
    writer: ChainWriter,
    state: PyTree,
    roles: StateRoles | None,
    probe: ModelProbe | None,
    step: str,
    item: str,
) -> PendingItem:
    directory = f"{step}/{item}"
    found = writer.find_lineage(directory)
    if roles:
        return writer.encode(writer.snapshot(state, roles), directory, found, probe)
    guess = Guess(state, writer.roles, item)
    snapshot = writer.snapshot(state, guess.certain)
    snapshot = guess.settle(snapshot, frozen_test(snapshot, directory, found))
    return writer.encode(snapshot, directory, found, None, suggest_roles)


def _is_lossy(step: Step) -> bool:
    items = step.items() if step.is_committed() else []
    return any(Checkpoint(f"{step.directory}/{item}").manifest.kind != "exact" for item in items)


def _begin(history: History, step: Step, contents: Contents, fingerprint: str) -> str:
    """Writes all but a step's states, over what an interrupted call left, and returns the directory."""
    staged = history.staging(step.name)
    if step.files:  # its metadata stays, to show whose it is after another interruption
        for item in contents.states:
            history.drop_item(step.name, item)
        staged = step.directory
    else:
        storage.remove_tree(staged)
    custom = {FINGERPRINT: fingerprint, ORIGINAL: contents.original}
    write_metadata(staged, contents.states, custom, contents.handlers)
    storage.for_each(lambda path: storage.copy(contents.copied[path], f"{staged}/{path}"), contents.copied)
    return staged
