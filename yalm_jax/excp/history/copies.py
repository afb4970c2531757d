"""Reads a saved state from its best copy: the exact one if that restores, and else the compressed one."""

import contextlib
import logging
import posixpath
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np

from yalm_jax.errors import CheckpointError, DamagedError, PeerError
from yalm_jax.excp.arrays import trees
from yalm_jax.excp.arrays.trees import PyTree
from yalm_jax.excp.chain import stock
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.restore import decode_state, describe_loss
from yalm_jax.excp.chain.verify import Verifier, explain_damage, recheck
from yalm_jax.excp.format.container import Container
from yalm_jax.excp.format.manifest import MANIFEST, WEIGHTS
from yalm_jax.excp.format.steps import CHAIN, EXACT_COPY, Step, copies_of, is_trainers, is_written
from yalm_jax.parallel import peers

T = TypeVar("T")

log = logging.getLogger(__name__)


class DroppedError(CheckpointError):
    """What a reader set out to read has since been deleted, moved or saved anew. Nothing is damaged."""


class Copies:
    """The directories that hold one saved state, best first. Every reader falls back through this."""

    def __init__(self, directories: Sequence[str]) -> None:
        self.directories = list(directories)
        self._left = self.directories
        self.problems: list[str] = []
        """Why each copy that was passed over could not be read."""
        self.ids: dict[str, str | None] = {}
        """If `pinned`, by directory: "" if the manifest was damaged, and None if the copy was gone."""
        self._opened: dict[str, Checkpoint] = {}
        self._start: tuple[str | None, dict[trees.Path, np.ndarray]] = None, {}
        self._is_checked = False

    @classmethod
    def pinned(cls, directories: Sequence[str]) -> "Copies":
        """For a reader that a live run may overtake. By their ids, no later state is taken for them."""
        copies = cls(directories)
        copies.ids = {directory: _id_of(directory) for directory in directories}
        return copies

    @classmethod
    def of(cls, step: Step, item: str = CHAIN, in_run: bool = False) -> "Copies":
        return cls.pinned(copies_of(f"{step.directory}/{item}", in_run))

    def read(self, work: Callable[[Checkpoint], T], together: bool = False, request: object = None) -> T:
        """Does `work` with the best copy, and again with the next if that one proves damaged or gone.

        With `together`, every process calls it, and all go on to the next copy if one must. A caller that
        tries one step after another gives an equal `request` each time, to find an ancestor's damage at once.

        Raises:
          DroppedError: if the last copy was pinned, and is no longer there.
          DamagedError: if it is damaged.
        """

        def block(directory: str) -> contextlib.AbstractContextManager[None]:
            return peers.together(f"restore {directory}") if together else contextlib.nullcontext()

        def attempt(directory: str) -> T:
            with block(directory):
                checkpoint = self._open(directory)
                if request is not None:
                    recheck(checkpoint, request)
                if together:
                    peers.raise_if_peer_failed()  # before the slow part
                return work(checkpoint)

        while len(left := self._left) > 1:
            with block(left[0]):  # which raises on all processes if one's error is not caught here
                try:
                    return attempt(left[0])
                except (DamagedError, PeerError) as error:
                    problem = f"{left[0]} was dropped meanwhile." if self.is_dropped(left[0]) else str(error)
            if self._left is left:  # or another thread has met the same damage
                self._left = left[1:]
                self.problems.append(problem)
                kind = "exact" if _is_exact_copy(left[1]) else "lossy"
                log.warning("%s So the step is read from its %s copy.", problem, kind)
        with explain_damage(left[0], request):
            try:
                return attempt(left[0])
            except DamagedError:
                if self.is_dropped(left[0]):
                    raise DroppedError(
                        f"{left[0]} was dropped or rolled back while it was being read. "
                        "`yalm ckpt ls` lists the steps that there are now."
                    ) from None
                raise

    def agree(self, step_directory: str) -> None:
        """Takes process 0's choice of copies, since a live run may have changed them between two listings."""
        paths = peers.on_first(lambda: [copy.removeprefix(step_directory) for copy in self._left])
        self._left = [step_directory + path for path in paths]

    def choose_for_weights(self) -> None:
        """Checks an exact copy's weights first, for a reader in parts that cannot begin again."""

        def check(checkpoint: Checkpoint) -> None:
            if len(self._left) > 1 and not self._is_checked:
                for name in checkpoint.own.names():
                    if name.startswith(WEIGHTS):
                        checkpoint.own.verify(name)

        self.read(check)
        self._is_checked = True

    def is_dropped(self, directory: str) -> bool:
        """Whether a pinned copy has gone, or another has taken its place."""
        if directory not in self.ids:
            return False
        then, now = self.ids[directory], _id_of(directory)
        if now is None:
            return True
        return "" not in (then, now) and now != then

    def _open(self, directory: str) -> Checkpoint:
        if directory not in self._opened:
            checkpoint = Checkpoint(directory)
            if self.ids.get(directory, "") not in (checkpoint.manifest.id, ""):
                raise DamagedError(directory, "was replaced")
            checkpoint.start_from(*self._start)
            self._opened[directory] = checkpoint
        return self._opened[directory]


def in_order(states: Sequence[Copies], only: Collection[trees.Path] | None = None) -> Iterator[Copies]:
    """Yields the states of rising steps, each set to be decoded from the one before, not from its keyframe.

    That holds for all their weights, or `only` for some, which takes less memory.
    """

    def references(checkpoint: Checkpoint) -> tuple[str, dict[trees.Path, np.ndarray]]:
        paths = [path for path in checkpoint.manifest.weights() if only is None or path in only]
        return checkpoint.manifest.id, {path: checkpoint.reference(path) for path in paths}

    start: tuple[str | None, dict[trees.Path, np.ndarray]] = None, {}
    for copies in states:
        copies._start, copies._opened = start, {}
        yield copies
        if copies is not states[-1] and not _is_exact_copy(copies._left[0]):
            with contextlib.suppress(DroppedError):  # the next is then decoded from further back
                start = copies.read(references)
        copies._start, copies._opened = (None, {}), {}


def restore_best(item: str, target: PyTree, weights_only: bool) -> PyTree:
    """Restores any item that a manager may hold, on all processes from the same copy."""
    if peers.on_first(lambda: stock.is_stock(item)):
        return stock.restore_stock(item, target, weights_only)
    with peers.together(f"restore {item}"):
        copies = Copies(copies_of(item) if jax.process_index() == 0 else [])
        copies.agree(posixpath.dirname(item))
    checkpoint, finish = copies.read(
        lambda checkpoint: (checkpoint, decode_state(checkpoint, target, weights_only)),
        together=True,
        request=(jax.tree.structure(target), weights_only),
    )
    state, kind = finish(), checkpoint.manifest.kind
    log.info("Restored %s: kind %s, %s.", checkpoint.directory, kind, "exact" if kind == "exact" else "lossy")
    if not weights_only and jax.process_index() == 0:
        paths = [trees.path_of(keys) for keys, _ in jax.tree.leaves_with_path(target)]
        if loss := describe_loss(checkpoint, None if target is None else paths):
            log.warning(
                "%s is restored lossily: %s. Training goes on unchanged only from an exact copy, which "
                "excp.Chain(exact=N) keeps of the newest N steps.",
                item,
                loss,
            )
    return state


def states_of(step: Step) -> list[str]:
    """The items of a step that hold different states. A trainer's `exact` repeats its `default`."""
    items = step.items()
    return [CHAIN] if EXACT_COPY in items and is_trainers(step) else items


def problems_of(step: Step, verifier: Verifier) -> list[str]:
    """What is wrong with any copy of a step's states. That a live run has dropped one is no problem."""
    return [
        problem
        for copies in (Copies.of(step, state) for state in states_of(step))
        for directory in reversed(copies.directories)
        if (problem := verifier.problem(directory)) and not copies.is_dropped(directory)
    ]


def is_archived(copy: str) -> bool:
    """Whether the codec `archive` wrote it, too noisily to train on. Damage is left for a restore to find."""
    try:
        return Checkpoint(copy).manifest.codec == "archive"
    except DamagedError:
        return False


def _is_exact_copy(directory: str) -> bool:
    return posixpath.basename(directory) == EXACT_COPY


def _id_of(copy: str) -> str | None:
    """The id in a copy's manifest. It is "" if that is damaged, and None if there is no such copy."""
    try:
        return str(Container(f"{copy}/{MANIFEST}").header.get("id", ""))
    except DamagedError:
        return "" if is_written(copy) else None
