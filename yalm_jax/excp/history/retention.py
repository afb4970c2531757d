"""Which steps stay: those that are wanted, and the ancestors that they are decoded from."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import jax
from orbax.checkpoint.checkpoint_managers import PreservationPolicy

from yalm_jax import storage
from yalm_jax.errors import CheckpointError, DamagedError
from yalm_jax.excp.chain import lineage
from yalm_jax.excp.chain.chain import Chain, writer_of
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.format.manifest import MANIFEST
from yalm_jax.excp.format.steps import EXACT_COPY, Step, siblings
from yalm_jax.excp.history import marks

Needs = Callable[[Step], set[int]]

log = logging.getLogger(__name__)


def needs_of(step: Step) -> set[int]:
    """The other steps in whose directories a restore of this one reads. With hard links there are none."""
    manifests = [Checkpoint(f"{step.directory}/{item}").manifest for item in step.items()]
    return {number for manifest in manifests for number in lineage.steps_needed(manifest.ancestors)}


def with_ancestors(steps: Mapping[int, Step], wanted: Iterable[int], needs: Needs = needs_of) -> set[int]:
    """The wanted steps and all that they need. It raises if what a committed step needs cannot be read."""
    staying = set(wanted)
    for number in sorted(steps, reverse=True):
        try:
            if number in staying:
                staying |= needs(steps[number])
        except DamagedError:
            if steps[number].is_committed():
                raise
    return staying


@dataclasses.dataclass
class Retention:
    """What becomes of the steps that were not asked for."""

    dropped: list[int]
    needed: list[int]
    """These stay because a kept step, or the next save, is decoded from their files."""
    spared: list[int]


def retain(
    steps: Mapping[int, Step],
    keep_last: int,
    keep_every: int | None,
    spared: Collection[int],
    needs: Needs = needs_of,
) -> Retention:
    """Decides which steps may go. It reads all that it must, and changes nothing.

    A step that the clock saved, or that is not committed, takes none of the places of `keep_last`.
    """
    committed = {number: step for number, step in steps.items() if step.is_committed() and step.items()}
    lasting = [number for number, step in committed.items() if not marks.seems_clock_step(step)]
    multiples = [number for number in committed if keep_every and number % keep_every == 0]
    wanted = {*list(committed)[-1:], *lasting[-keep_last:], *multiples}
    next_parents = {item: number for number, step in committed.items() for item in step.items()}
    staying = {*wanted, *spared, *next_parents.values()}
    if steps.keys() - staying:
        staying = with_ancestors(steps, staying, needs).intersection(steps)
    return Retention(
        dropped=sorted(steps.keys() - staying),
        needed=sorted(staying.difference(wanted, spared)),
        spared=sorted((committed.keys() - wanted).intersection(spared)),
    )


def drop_old_copies(newest: Step, item: str, keep: int, leaving: Collection[int], is_finished: bool) -> None:
    """Removes the exact copies within an item, but for the newest `keep`. A failure only leaves some.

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
            if keep and storage.is_file(f"{copy}/{MANIFEST}"):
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


class KeepAncestors:
    """An Orbax preservation policy that keeps what another keeps, and the steps that those need.

    Without hard links, as on gs:// and s3://, a chain writes deltas only once a manager has called this
    policy. If the storage fails while it looks, it keeps everything.

    Args:
      chain: the chain that the manager's saves use.
      policy: the Orbax policy that chooses the steps to keep. By default all are kept.

    Example:
      >>> chain = excp.Chain()
      >>> policy = excp.KeepAncestors(chain, ocp.checkpoint_managers.LatestN(3))
      >>> options = ocp.CheckpointManagerOptions(preservation_policy=policy)
    """

    def __init__(self, chain: Chain, policy: PreservationPolicy | None = None) -> None:
        self._writer, self._policy = writer_of(chain), policy
        self._needs: dict[tuple[Step, datetime], set[int]] = {}

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> Sequence[bool]:
        """Says for each of a manager's checkpoints whether it stays. Orbax calls it at every save."""
        everything, newest = [True] * len(checkpoints), self._writer.newest_step
        if newest is None:
            return everything
        self._writer.protected_folder = newest.folder
        wanted = (
            everything if self._policy is None else self._policy.should_preserve(checkpoints, context=context)
        )
        if all(wanted):
            return everything

        times = {info.step: info.time for info in checkpoints}

        def needs(step: Step) -> set[int]:
            if (key := (step, times[step.number])) not in self._needs:
                self._needs[key] = needs_of(step)
            return self._needs[key]

        kept = {info.step for info, keep in zip(checkpoints, wanted, strict=True) if keep}
        if newest.number in kept:
            kept |= self._writer.newest_needs
        try:
            steps = {number: step for number, step in siblings(newest).items() if number in times}
            kept = with_ancestors(steps, kept, needs)
        except (CheckpointError, OSError) as error:
            log.warning("Deleting nothing, because a kept step's needs are unknown: %s", error)
            return everything
        return [info.step in kept for info in checkpoints]
