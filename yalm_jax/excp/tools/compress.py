"""Adds other trainers' checkpoints to a chain, a few tensors at a time."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from yalm_jax import storage
from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays.roles import StateRoles
from yalm_jax.excp.arrays.trees import PyTree
from yalm_jax.excp.chain.chain import Chain, writer_of
from yalm_jax.excp.chain.lineage import Lineage
from yalm_jax.excp.chain.pending import PendingItem, new_id
from yalm_jax.excp.chain.predecessors import frozen_test
from yalm_jax.excp.chain.probing import ModelProbe
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.references import References
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.excp.chain.writer import ChainWriter
from yalm_jax.excp.format.manifest import MANIFEST
from yalm_jax.excp.format.steps import EXACT_COPY, Step, is_written, write_metadata
from yalm_jax.excp.format.writer import Draft
from yalm_jax.excp.guessing.guess import Guess, suggest_flags
from yalm_jax.excp.history.folder import History
from yalm_jax.excp.tools.origin import FINGERPRINT, ORIGINAL, Digests, custom_metadata
from yalm_jax.excp.tools.read_back import read_back

KEPT_BYTES = 1 << 31
"""Of decoded weights, from one step to the next. The rest of a larger model is decoded from its ancestors."""
MAX_LINKS = 16
"""No run waits for a restore from here, so it may decode more checkpoints, which takes fewer long links."""


class SourceChangedError(CheckpointError):
    """The trainer has changed or deleted a step while it was being read."""

    def __str__(self) -> str:
        return (
            f"Step {self.args[0]} changed in the source while it was read, and is left out. "
            "Repeat the command, or add --follow beside a live trainer."
        )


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

    def digests(self) -> Digests: ...

    def has_changed(self) -> bool:
        """Whether a file has been written to or removed since the step was listed."""

    def open(self) -> Contents: ...


class Compressor:
    """Writes the steps of one chain. Its caller holds the history, by `History.writing`."""

    def __init__(self, history: History, chain: Chain) -> None:
        self.history, self._template = history, writer_of(chain)
        self.exact, self.is_lossy = self._template.exact, self._template.codec.is_lossy
        self._writers: dict[str, ChainWriter] = {}

    def add(self, number: int, source: SourceStep, custom: Mapping[str, object], is_exact: bool) -> None:
        """Writes a step that the history lacks, reads it back, and commits it.

        `custom` goes into its metadata. With `is_exact` it gets an exact copy.
        """
        staged = self.history.staging(str(number))
        self.history.drop_unfinished(staged)
        try:
            with _unchanged(number, source):
                contents = source.open()
                own = {FINGERPRINT: source.fingerprint(), ORIGINAL: contents.original}
                write_metadata(staged, contents.states, {**own, **custom}, contents.handlers)
                storage.for_each(
                    lambda path: storage.copy(contents.copied[path], f"{staged}/{path}"), contents.copied
                )
                for item in contents.states:
                    self._write_item(contents, staged, item, is_exact)
        except Exception:
            with contextlib.suppress(OSError):  # the next call clears it, and the first error says more
                self.history.drop_unfinished(staged)
            raise
        self.history.commit(str(number), staged, contents.states)

    def add_exact_copies(self, step: Step, source: SourceStep) -> None:
        """Gives a committed step the exact copies that it lacks, from the source that it was made from."""
        contents = source.open()
        if json.loads(json.dumps(contents.original)) != original_of(step):  # another release laid it out
            return
        for item in lossy_items(step):
            writer, state = self._writer(item), contents.states[item]
            if item in contents.roles:
                snapshot = writer.snapshot(state, contents.roles[item], whole=True)
            else:
                guess = Guess(state, writer.roles, item)
                snapshot = guess.settle(writer.snapshot(state, guess.certain, whole=True))
            owner = PendingItem(new_id(), f"{step.directory}/{item}", "", snapshot, Lineage(), Draft(), {})
            copy = owner.exact_copy()
            try:
                with _unchanged(step.number or 0, source):  # readers take the copy once it has a manifest
                    copy.write_blobs()
                copy.write_manifest()
                read_back(copy.directory, snapshot, References())
            except Exception:
                _remove_copy(copy.directory)
                raise

    def _write_item(self, contents: Contents, step: str, item: str, is_exact: bool) -> None:
        pending = self._encode(contents, step, item)
        pending.write()
        read_back(pending.directory, pending.snapshot, self._writer(item).references)
        if is_exact and pending.manifest().kind != "exact":
            (copy := pending.exact_copy()).write()
            read_back(copy.directory, copy.snapshot, References())

    def _writer(self, item: str) -> ChainWriter:
        if item not in self._writers:
            self._writers[item] = dataclasses.replace(
                self._template,
                references=References(KEPT_BYTES),
                max_links=max(self._template.max_links, MAX_LINKS),
                protected_folder=self.history.folder,
            )
        return self._writers[item]

    def _encode(self, contents: Contents, step: str, item: str) -> PendingItem:
        writer, state, directory = self._writer(item), contents.states[item], f"{step}/{item}"
        found = writer.find_lineage(directory)
        if item in contents.roles:
            snapshot = writer.snapshot(state, contents.roles[item], whole=True)
            return writer.encode(snapshot, directory, found, contents.probe)
        guess = Guess(state, writer.roles, item)
        snapshot = writer.snapshot(state, guess.certain, whole=True)
        snapshot = guess.settle(snapshot, frozen_test(snapshot, directory, found))
        return writer.encode(snapshot, directory, found, None, suggest_flags)


def lossy_items(step: Step) -> list[str]:
    """The items of a step that have no exact copy, and are not exact themselves."""
    return [
        item
        for item in step.items()
        if not is_written(f"{step.directory}/{item}/{EXACT_COPY}")
        and Checkpoint(f"{step.directory}/{item}").manifest.kind != "exact"
    ]


def drop_exact_copies(steps: Sequence[Step], keep: int) -> None:
    """Removes the exact copies of all these steps but the last `keep` whose copies are sound."""
    places = [[f"{step.directory}/{item}/{EXACT_COPY}" for item in step.items()] for step in steps]
    copies = [own for step in places if (own := list(filter(storage.children, step)))]
    if len(copies) <= keep:
        return
    verifier = Verifier()
    while copies and keep:
        keep -= not any(map(verifier.problem, copies.pop()))
    for own in copies:
        for copy in own:
            _remove_copy(copy)


def original_of(step: Step) -> dict[str, Any]:
    """What a `Compressor` recorded of a step's source. A user's own metadata may have the same key."""
    custom = custom_metadata(step)
    return custom.get(ORIGINAL, {}) if FINGERPRINT in custom else {}


@contextlib.contextmanager
def _unchanged(number: int, source: SourceStep) -> Iterator[None]:
    """Raises if the source's step has changed by the block's end, which also explains any error within."""
    try:
        yield
    except Exception:
        if not source.has_changed():
            raise
        raise SourceChangedError(number) from None
    if source.has_changed():
        raise SourceChangedError(number)


def _remove_copy(copy: str) -> None:
    storage.remove(f"{copy}/{MANIFEST}")
    storage.remove_tree(copy)
