"""A preservation policy for storage without hard links."""

import logging
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from orbax.checkpoint.checkpoint_managers import PreservationPolicy

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.chain import lineage
from yalm_jax.excp.chain.chain import Chain, writer_of
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.format.steps import Step, siblings

log = logging.getLogger(__name__)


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
        self._series, self._policy = writer_of(chain), policy
        self._needs: dict[tuple[Step, datetime], set[int]] = {}

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> Sequence[bool]:
        """Says for each of a manager's checkpoints whether it stays. Orbax calls it at every save."""
        everything, newest = [True] * len(checkpoints), self._series.newest_step
        if newest is None:
            return everything
        self._series.protected_folder = newest.folder
        wanted = (
            everything if self._policy is None else self._policy.should_preserve(checkpoints, context=context)
        )
        if all(wanted):
            return everything

        needed = {info.step for info, keep in zip(checkpoints, wanted, strict=True) if keep}
        if newest.number in needed:
            needed |= self._series.newest_needs
        try:
            on_disk = siblings(newest)
            for info in reversed(checkpoints):
                if info.step in needed and info.step in on_disk:
                    key = on_disk[info.step], info.time
                    if key not in self._needs:
                        self._needs[key] = needs_of(on_disk[info.step])
                    needed |= self._needs[key]
        except (CheckpointError, OSError) as error:
            log.warning("Deleting nothing, because a kept step's needs are unknown: %s", error)
            return everything
        return [info.step in needed for info in checkpoints]


def needs_of(step: Step) -> set[int]:
    """The other steps that must stay for this one to restore."""
    manifests = [Checkpoint(f"{step.directory}/{item}").manifest for item in step.items()]
    return {number for manifest in manifests for number in lineage.steps_needed(manifest.ancestors)}
