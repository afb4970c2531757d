"""Reads a saved state from its best copy: the exact one if that restores, and else the compressed one."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np

from yalm_jax.errors import CheckpointError, DamagedError, PeerError
from yalm_jax.excp.arrays import trees
from yalm_jax.excp.arrays.trees import PyTree
from yalm_jax.excp.chain import stock
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.restore import describe_loss, open_and_restore
from yalm_jax.excp.chain.verify import Verifier, explain_damage
from yalm_jax.excp.format.container import Container
from yalm_jax.excp.format.manifest import MANIFEST, WEIGHTS
from yalm_jax.excp.format.steps import CHAIN, EXACT_COPY, Step, copies_of, is_written
from yalm_jax.parallel import peers

T = TypeVar("T")

log = logging.getLogger(__name__)


class DroppedError(CheckpointError):
    """What a reader set out to read has since been deleted, moved or saved anew. Nothing is damaged."""


class Copies:
    """The copies of one saved state, best first, for a reader that a live run may overtake.

    Each is known by the id that it had when this was made, so that no later state is taken for it.
    """

    def __init__(self, directories: Sequence[str]) -> None:
        self.ids = {directory: _id_of(directory) for directory in directories}
        """By directory: "" for a copy whose manifest was damaged, and None for one that was gone already."""
        self._left, self._is_checked = list(directories), False
        self._opened: dict[str, Checkpoint] = {}
        self._start: tuple[str | None, dict[trees.Path, np.ndarray]] = None, {}

    @classmethod
    def of(cls, step: Step, item: str = CHAIN) -> "Copies":
        return cls(copies_of(f"{step.directory}/{item}"))

    @property
    def directory(self) -> str:
        """The best copy that has not failed so far."""
        return self._left[0]

    def read(self, work: Callable[[Checkpoint], T], together: bool = False) -> T:
        """Does `work` with the best copy, and again with the next if that one proves damaged or gone.

        With `together`, every process calls it, and all go on to the next copy if one must.

        Raises:
          DroppedError: if the last copy is no longer there.
          DamagedError: if it is there, and damaged.
        """
        block = peers.together if together else contextlib.nullcontext
        while len(left := self._left) > 1:
            with block():  # which passes on any other error of another process
                try:
                    with block():
                        return work(self._open(left[0]))
                except (DamagedError, PeerError) as error:
                    reason = f"{left[0]} was dropped meanwhile." if self.is_dropped(left[0]) else error
            if self._left is left:  # or another thread has met the same damage
                self._left = left[1:]
                log.warning("%s So the step is read from its lossy copy.", reason)
        try:
            with block():
                return work(self._open(left[0]))
        except DamagedError:
            if self.is_dropped(left[0]):
                raise DroppedError(
                    f"{left[0]} was dropped or rolled back while it was being read. "
                    "`yalm ckpt ls` lists the steps that there are now."
                ) from None
            with explain_damage(left[0]):
                raise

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
        """Whether a copy has gone, or another has taken its place."""
        then, now = self.ids[directory], _id_of(directory)
        return now is None or (bool(now) and then != "" and now != then)

    def _open(self, directory: str) -> Checkpoint:
        if directory not in self._opened:
            checkpoint = Checkpoint(directory)
            if self.ids[directory] not in (checkpoint.manifest.id, ""):
                raise DamagedError(directory, "was replaced")
            checkpoint.start_from(*self._start)
            self._opened[directory] = checkpoint
        return self._opened[directory]


def in_order(states: Sequence[Copies], only: trees.Path | None = None) -> Iterator[Copies]:
    """Yields the states of rising steps, each set to be decoded from the one before, not from its keyframe.

    That holds for all their weights, or `only` for one, which takes less memory.
    """

    def references(checkpoint: Checkpoint) -> tuple[str, dict[trees.Path, np.ndarray]]:
        paths = [path for path in checkpoint.manifest.weights() if only in (None, path)]
        return checkpoint.manifest.id, {path: checkpoint.reference(path) for path in paths}

    start: tuple[str | None, dict[trees.Path, np.ndarray]] = None, {}
    for copies in states:
        copies._start, copies._opened = start, {}
        yield copies
        if copies is not states[-1] and not copies.directory.endswith(f"/{EXACT_COPY}"):
            with contextlib.suppress(DroppedError):  # the next is then decoded from further back
                start = copies.read(references)
        copies._start, copies._opened = (None, {}), {}


def restore_best(item: str, target: PyTree, weights_only: bool) -> PyTree:
    """Restores any item that a manager may hold, on all processes from the same copy."""
    is_stock, (*exact_copies, last) = peers.on_first(lambda: (stock.is_stock(item), copies_of(item)))
    if is_stock:
        return stock.restore_stock(item, target, weights_only)
    for copy in exact_copies:
        with peers.together():
            try:
                return open_and_restore(copy, target, weights_only)[1]
            except (DamagedError, PeerError) as error:
                log.warning("The exact copy is damaged, so this restore is lossy. %s", error)
    checkpoint, state = open_and_restore(last, target, weights_only)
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
    """The items of a step that hold different states. A trainer's exact tier is a copy of `default`."""
    items = step.items()
    return [CHAIN] if items and set(items) <= {CHAIN, EXACT_COPY} else items


def problems_of(step: Step, verifier: Verifier) -> list[str]:
    """What is wrong with any copy of a step's states. That a live run has dropped one is no problem."""
    return [
        problem
        for copies in (Copies.of(step, state) for state in states_of(step))
        for directory in reversed(copies.ids)
        if (problem := verifier.problem(directory)) and not copies.is_dropped(directory)
    ]


def tiers(step: Step) -> list[str]:
    """The items that a trainer's step has, the exact one first. Both hold the same state."""
    return [item for item in (EXACT_COPY, CHAIN) if step.has(item)]


def is_archived(copy: str) -> bool:
    """Whether the codec `archive` wrote it, too noisily to train on. Damage is left for a restore to find."""
    try:
        return Checkpoint(copy).manifest.codec == "archive"
    except DamagedError:
        return False


def _id_of(copy: str) -> str | None:
    """The id in a copy's manifest. It is "" if that is damaged, and None if there is no such copy."""
    try:
        return str(Container(f"{copy}/{MANIFEST}").header.get("id", ""))
    except DamagedError:
        return "" if is_written(copy) else None
