"""The stages of a save: a snapshot on the host, the choice of a parent, encoding, and writing.

Only the snapshot, and a user's own probe, need the thread that trains.
"""

import dataclasses
import logging
import math
from collections.abc import Callable, Collection

import numpy as np

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import trees
from yalm_jax.excp.arrays.host import HostArray
from yalm_jax.excp.arrays.roles import Roles, StateRoles
from yalm_jax.excp.arrays.samples import codable_roles
from yalm_jax.excp.arrays.seeded import Initial
from yalm_jax.excp.arrays.snapshot import Snapshot, take_snapshot
from yalm_jax.excp.arrays.trees import Path, PyTree
from yalm_jax.excp.chain import lineage
from yalm_jax.excp.chain.fidelity import Sketches, record_fidelity
from yalm_jax.excp.chain.lineage import Lineage, NoParent
from yalm_jax.excp.chain.pending import PendingItem, new_id
from yalm_jax.excp.chain.predecessors import Predecessors
from yalm_jax.excp.chain.probing import Judge, Probe, Probing
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.references import References
from yalm_jax.excp.codecs import protocol
from yalm_jax.excp.codecs.protocol import Codec, Encoded, Parameter
from yalm_jax.excp.format import entropy
from yalm_jax.excp.format.manifest import Manifest
from yalm_jax.excp.format.pieces import Mode
from yalm_jax.excp.format.steps import Step, locate
from yalm_jax.excp.format.writer import Draft
from yalm_jax.parallel import peers

KEYFRAME_EVERY = 32
FROZEN_SHARE = 0.05
"""If more of a state than this does not change, a keyframe would spend most of its bytes on that."""
MIN_BYTES_TO_WARN = 1 << 15

SuggestRoles = Callable[[Snapshot, Path], str]
"""Says what a user might give for an array of no known role, if anything."""

log = logging.getLogger(__name__)


@dataclasses.dataclass
class ChainWriter:
    """Saves the checkpoints of one `Chain`. Every process makes the same calls."""

    codec_name: str
    codec: Codec
    probe: Probe | None
    needs_each_loss: bool
    keyframe_every: int
    initial: dict[Path, Initial]
    base: str | None
    roles: Roles | None
    exact: int
    max_links: int

    is_probe_narrow: bool = False
    """Whether the model has learned from kinds of text that the probe lacks, and so needs the safe bound."""
    references: References = dataclasses.field(default_factory=References)
    protected_folder: str | None = None
    """Where no step is deleted while another needs it. Without hard links, only there are deltas written."""
    newest_step: Step | None = None
    newest_needs: set[int] = dataclasses.field(default_factory=set, init=False)
    """For `KeepAncestors`, which Orbax calls before the newest step has a manifest."""
    leaving: Collection[int] = ()
    """The steps that a manager is deleting in the background."""
    is_saving: bool = False
    _losses: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """The probe's, for the newest checkpoint, by its id. They spare the next save one call of the probe."""
    _sketches: dict[str, Sketches] = dataclasses.field(default_factory=dict, init=False)
    """Those of the newest checkpoint's true weights, by its id."""
    _checksums: dict[Path, int] = dataclasses.field(default_factory=dict, init=False)
    _warnings: set[str] = dataclasses.field(default_factory=set)

    def snapshot(self, state: PyTree, roles: StateRoles, whole: bool = False) -> Snapshot:
        """Copies to the host what the codec needs of a state, or all of it."""
        snapshot = take_snapshot(state, roles, (lambda _: []) if whole else self.unneeded)
        weights = sorted(roles.weight_paths()) if self.codec.is_lossy else []
        if self.initial and weights and not self.initial.keys() & snapshot.leaves.keys():
            raise CheckpointError(
                "`initial` names no weight of the state. "
                f"It must use the same paths: {trees.path_name(weights[0])}."
            )
        return snapshot

    def layout(self, state: PyTree, roles: StateRoles) -> Snapshot:
        """A snapshot without any array's values."""
        return take_snapshot(state, roles, Snapshot.arrays)

    def unneeded(self, snapshot: Snapshot) -> list[Path]:
        """The arrays whose values the codec does not read."""
        dropped = snapshot.roles.unused_first_moments() if self.codec.drops_first_moment else []
        return [path for path in dropped if snapshot.array(path).size >= self.codec.min_size]

    def find_lineage(self, directory: str) -> Lineage:
        """Chooses what a new checkpoint builds on. From then on, no deletion can take that away."""
        found = Lineage()
        if self.codec.is_lossy:
            try:
                found = self._follow_previous(directory)
            except NoParent as reason:
                found = self._begin_anew(reason)
        step, needs = locate(directory)[0], lineage.steps_needed(found.ancestors)
        self.newest_needs = needs | (self.newest_needs if step == self.newest_step else set())
        self.newest_step = step
        return found

    def encode(
        self,
        snapshot: Snapshot,
        directory: str,
        found: Lineage,
        evaluate: Probing,
        suggest_roles: SuggestRoles | None = None,
    ) -> PendingItem:
        """Encodes a snapshot against its lineage, or with exact weights if that proves to be damaged."""
        try:
            return lineage.agree_on_parent(
                lambda: self._encode(snapshot, directory, found, evaluate, suggest_roles)
            )
        except NoParent as reason:
            return self._encode(snapshot, directory, self._begin_anew(reason), evaluate, suggest_roles)

    def encode_protected(self, snapshot: Snapshot, directory: str, evaluate: Probing = None) -> PendingItem:
        """Chooses a parent and encodes. The caller must keep the steps that the new one is decoded from."""
        self.protected_folder = locate(directory)[0].folder
        return self.encode(snapshot, directory, self.find_lineage(directory), evaluate)

    def warn_once(self, message: str, topic: str = "") -> None:
        if (topic or message) not in self._warnings:
            self._warnings.add(topic or message)
            log.warning("%s", message)

    def _begin_anew(self, reason: NoParent) -> Lineage:
        self.warn_once(f"Writing a keyframe, because {reason}.")
        return Lineage(note=str(reason))

    def _follow_previous(self, directory: str) -> Lineage:
        step, item = locate(directory)
        earlier = lineage.newest_earlier(step, item, self.leaving)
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
            every = self._keyframe_interval(previous.manifest)
            return lineage.follow(links, previous.manifest.position + 1, every, self.max_links)

        return lineage.agree_on_parent(secure)

    def _keyframe_interval(self, previous: Manifest) -> float:
        arrays = previous.arrays().values()
        frozen, size = sum(a.bytes_in(Mode.SAME) for a in arrays), sum(a.size_in_bytes for a in arrays)
        may_go_without = self.max_links < KEYFRAME_EVERY <= self.keyframe_every
        return math.inf if may_go_without and frozen > FROZEN_SHARE * size else self.keyframe_every

    def _encode(
        self,
        snapshot: Snapshot,
        directory: str,
        found: Lineage,
        evaluate: Probing,
        suggest_roles: SuggestRoles | None,
    ) -> PendingItem:
        checkpoint_id, draft = new_id(), Draft()
        before, arrays = (
            Predecessors(snapshot, directory, found, self.initial, self.references),
            snapshot.arrays(),
        )
        pending = PendingItem(checkpoint_id, directory, self.codec_name, snapshot, found, draft, {})
        if not self.codec.is_lossy:
            return pending.with_all_exact()

        codable = codable_roles(snapshot)
        taken = {path for path in arrays if arrays[path].size >= self.codec.min_size}
        parameters = [before.parameter(paths) for paths in codable.weights if paths.weight in taken]
        for parameter in parameters:
            parameter.is_probe_narrow = self.is_probe_narrow
        encoded = self._encode_parameters(pending, parameters, before, evaluate)
        pending.measured = encoded.measured
        for path, role in codable.other_moments.items():
            if path in taken:
                self.codec.encode_moment(path, arrays[path], role, draft)

        weights = snapshot.roles.weight_paths()
        rest = [path for path in arrays if path not in draft.arrays]
        roles = dict.fromkeys(weights, "weight")
        before.plan_for_exact({path: roles.get(path) for path in rest})
        changing = [path for path in rest if before.add_exact(draft, path, roles.get(path), self._checksums)]
        sketches = self._sketches.get(found.previous[-1].id, {}) if found.previous else {}
        stored = {path: array for path, array in draft.arrays.items() if array.role == "weight"}
        self._sketches = {checkpoint_id: record_fidelity(snapshot, stored, encoded.errors, sketches)}
        # Until a second save, nothing tells a frozen array from one that is stored anew each time.
        unknown = changing if weights or codable.other_moments else rest
        sizes = {path: arrays[path].size * arrays[path].dtype.itemsize for path in unknown}
        coded = self.codec.bytes_per_parameter(keyframe=False) * sum(each.weight.size for each in parameters)
        limit = max(coded, MIN_BYTES_TO_WARN)
        if sum(sizes.values()) > limit:
            sizes |= _packed_sizes({path: arrays[path] for path in sizes if arrays[path].dtype == np.uint8})
        if sum(sizes.values()) > limit or (rest == list(arrays) and not weights):
            self._warn_of_exact(snapshot, sizes, suggest_roles)
        return pending

    def _encode_parameters(
        self, pending: PendingItem, parameters: list[Parameter], before: Predecessors, evaluate: Probing
    ) -> Encoded:
        earlier = pending.lineage.previous
        losses = self._losses.get(earlier[-1].id) if earlier else None
        before.plan_for_codec(parameters, with_restored=callable(evaluate) and losses is None)
        judge: protocol.Judge | None = None
        if callable(evaluate):
            previous = before.restored(parameters) if losses is None else losses
            judge = Judge(pending.snapshot, evaluate, previous, parameters)
        elif evaluate:
            judge = evaluate.prepare(parameters, is_first=not earlier)
        encoded = self.codec.encode(parameters, pending.draft, judge, before.measured)
        if isinstance(judge, Judge) and "divergence" in encoded.measured:
            self._losses = {pending.id: judge.losses[encoded.measured["divergence"]]}
        if encoded.warning:
            self.warn_once(encoded.warning)
        return encoded

    def _warn_of_exact(
        self, snapshot: Snapshot, sizes: dict[Path, int], suggest_roles: SuggestRoles | None
    ) -> None:
        if not sizes or "exact" in self._warnings:
            return
        largest = max(sizes, key=sizes.__getitem__)
        finding = "Found no weights in the state, so all of it is"
        if snapshot.roles.weights:
            finding = "Most of each checkpoint is"
        advice = ""
        if suggest_roles and (remedy := suggest_roles(snapshot, largest)):
            advice = f"If they are what they look like, {remedy}. "
        self.warn_once(
            f"{finding} stored exactly: {sum(sizes.values()):,} bytes in arrays of no known role, such as "
            f"{trees.path_name(largest)}. {advice}`yalm ckpt ls` shows the bytes by subtree.",
            topic="exact",
        )


def _packed_sizes(arrays: dict[Path, HostArray]) -> dict[Path, int]:
    """About what arrays of bytes take, which may be a file's repetitive text. All processes call it."""
    own = np.zeros((len(arrays), 2), np.int64)
    for row, array in zip(own, arrays.values(), strict=True):
        for tile in map(array.read, array.tiles[:1]):
            row[:] = tile.size, len(entropy.pack_exact(tile, level=3))
    sampled = peers.all_sum(own).tolist() if arrays else []
    return {
        path: array.size * packed // max(raw, 1)
        for (path, array), (raw, packed) in zip(arrays.items(), sampled, strict=True)
    }
