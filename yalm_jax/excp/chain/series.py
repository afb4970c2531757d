"""The stages of a save: a snapshot on the host, the choice of a parent, encoding, and writing.

Only the snapshot, and a user's own probe, need the thread that trains.
"""

import dataclasses
import logging
import secrets

import numpy as np

from yalm_jax.excp.arrays import collectives, trees
from yalm_jax.excp.arrays.roles import Roles
from yalm_jax.excp.arrays.seeded import Initial
from yalm_jax.excp.arrays.snapshot import Snapshot, take_snapshot
from yalm_jax.excp.arrays.trees import Path, PyTree
from yalm_jax.excp.chain import lineage
from yalm_jax.excp.chain.lineage import Lineage, NoParent
from yalm_jax.excp.chain.pending import PendingItem
from yalm_jax.excp.chain.predecessors import Predecessors
from yalm_jax.excp.chain.probing import Evaluate, Judge, Probe
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.codecs.protocol import Codec, Encoded
from yalm_jax.excp.errors import CheckpointError
from yalm_jax.excp.format.steps import Step, locate
from yalm_jax.excp.format.writer import Draft

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Series:
    """Saves the checkpoints of one `Chain`. Every process makes the same calls."""

    codec_name: str
    codec: Codec
    probe: Probe | None
    needs_each_loss: bool
    keyframe_every: int
    initial: dict[Path, Initial]
    base: str | None
    roles: Roles | None

    protected_folder: str | None = None
    """Where no step is deleted while another needs it. Without hard links, only there are deltas written."""
    newest_step: Step | None = None
    newest_needs: set[int] = dataclasses.field(default_factory=set)
    """For `KeepAncestors`, which Orbax calls before the newest step has a manifest."""
    is_saving: bool = False
    _losses: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """The probe's, for the newest checkpoint, by its id. They spare the next save one call of the probe."""
    _warnings: set[str] = dataclasses.field(default_factory=set)

    def snapshot(self, state: PyTree, whole: bool = False) -> Snapshot:
        """Copies to the host what the codec needs of a state, or all of it."""
        snapshot = take_snapshot(state, self.roles, (lambda _: []) if whole else self.unneeded)
        if self.codec.is_lossy and not snapshot.parameters:
            self.warn_once("Found no weights in the state, so all of it is stored exactly. Pass excp.Roles.")
        if self.initial and (weights := self._weights(snapshot)) and not self.initial.keys() & weights:
            raise CheckpointError(
                "`initial` names no weight of the state. "
                f"It must use the same paths: {trees.path_name(weights[0])}."
            )
        return snapshot

    def layout(self, state: PyTree) -> Snapshot:
        """A snapshot without any array's values."""
        return take_snapshot(state, self.roles, Snapshot.arrays)

    def unneeded(self, snapshot: Snapshot) -> list[Path]:
        """The arrays whose values the codec does not read."""
        weights = set(self._weights(snapshot)) if self.codec.drops_first_moment else set()
        return [paths.first for paths in snapshot.parameters if paths.first and paths.weight in weights]

    def find_lineage(self, snapshot: Snapshot, directory: str) -> Lineage:
        """Chooses what a new checkpoint builds on. From then on, no deletion can take that away."""
        found = Lineage()
        if self._weights(snapshot):
            try:
                found = self._follow_previous(directory)
            except NoParent as reason:
                found = self._begin_anew(reason)
        step, needs = locate(directory)[0], lineage.steps_needed(found.ancestors)
        self.newest_needs = needs | (self.newest_needs if step == self.newest_step else set())
        self.newest_step = step
        return found

    def encode(
        self, snapshot: Snapshot, directory: str, found: Lineage, evaluate: Evaluate | None
    ) -> PendingItem:
        """Encodes a snapshot against its lineage, or with exact weights if that proves to be damaged."""
        try:
            return lineage.agree_on_parent(lambda: self._encode(snapshot, directory, found, evaluate))
        except NoParent as reason:
            return self._encode(snapshot, directory, self._begin_anew(reason), evaluate)

    def encode_protected(
        self, snapshot: Snapshot, directory: str, evaluate: Evaluate | None = None
    ) -> PendingItem:
        """Both of the above, for a caller that commits steps itself and deletes none that another needs."""
        self.protected_folder = locate(directory)[0].folder
        return self.encode(snapshot, directory, self.find_lineage(snapshot, directory), evaluate)

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)

    def _weights(self, snapshot: Snapshot) -> list[Path]:
        """Those that the codec takes."""
        arrays, every = snapshot.arrays(), snapshot.parameters if self.codec.is_lossy else []
        return [paths.weight for paths in every if arrays[paths.weight].size >= self.codec.min_size]

    def _begin_anew(self, reason: NoParent) -> Lineage:
        self.warn_once(f"Writing a keyframe, because {reason}.")
        return Lineage(note=str(reason))

    def _follow_previous(self, directory: str) -> Lineage:
        step, item = locate(directory)
        earlier = lineage.newest_earlier(step, item)
        # Late in a run whose steps were all deleted, the root is too far away to serve again.
        may_use_root = earlier is None and self.newest_step is None
        if may_use_root and self.initial:
            return Lineage(is_seeded=True)
        if (source := self.base if may_use_root else earlier) is None:
            return Lineage(note="there is no earlier step")

        @lineage.reading_parent()
        def secure() -> Lineage:
            previous = Checkpoint(source)
            links = lineage.secure(previous, directory, may_use_root, self.protected_folder == step.folder)
            return lineage.follow(
                links, previous.manifest.position + 1, self.keyframe_every, self.codec.max_links
            )

        return lineage.agree_on_parent(secure)

    def _encode(
        self, snapshot: Snapshot, directory: str, found: Lineage, evaluate: Evaluate | None
    ) -> PendingItem:
        checkpoint_id, draft = collectives.broadcast(secrets.token_bytes(6)).hex(), Draft()
        before = Predecessors(snapshot, directory, found, self.initial)
        weights = set(self._weights(snapshot))
        parameters = [before.parameter(paths) for paths in snapshot.parameters if paths.weight in weights]
        encoded = Encoded()
        if parameters:
            losses = self._losses.get(found.previous[-1].id) if found.previous else None
            previous = before.restored(parameters) if losses is None else losses
            judge = Judge(snapshot, evaluate, previous) if evaluate else None
            encoded = self.codec.encode(parameters, draft, judge, before.measured)
            if judge and "divergence" in encoded.measured:
                self._losses = {checkpoint_id: judge.losses[encoded.measured["divergence"]]}
        if encoded.warning:
            self.warn_once(encoded.warning)
        before.add_the_rest(draft, may_repeat=bool(parameters))
        return PendingItem(
            checkpoint_id, directory, self.codec_name, snapshot, found, draft, encoded.measured
        )
