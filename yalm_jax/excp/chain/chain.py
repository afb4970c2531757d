"""The caller's side of a series of saves: its options, and the reference that residuals are taken against."""

import dataclasses
import functools
import logging
import math
import numbers
import os
import secrets
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import numpy as np

from yalm_jax.excp.arrays import collectives, pieces, trees
from yalm_jax.excp.arrays.roles import Group, Roles, find_groups
from yalm_jax.excp.arrays.seeded import Initial, Normal, initial_values
from yalm_jax.excp.chain import lineage
from yalm_jax.excp.chain.lineage import NoParent
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.codecs.paper import codec as paper
from yalm_jax.excp.codecs.tensor import Reference, Tensor
from yalm_jax.excp.codecs.tiled import budget
from yalm_jax.excp.errors import CheckpointError
from yalm_jax.excp.format import storage
from yalm_jax.excp.format.manifest import MAX_ANCESTORS, Ancestor, Array, Manifest
from yalm_jax.excp.format.steps import Step, locate
from yalm_jax.excp.format.writer import Draft, PendingItem, require_storable

Codec = Literal["resume", "archive", "paper", "lossless"]
KEYFRAME_EVERY = 32
BITS_RANGE = (0.05, 10)

log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Parent:
    ancestors: list[Ancestor] = dataclasses.field(default_factory=list)
    note: str = ""
    """Why there is none."""
    coarseness: float | None = None


class Chain:
    """Pass one `Chain` to every `Save` of a series.

    The parent of each save is the newest committed earlier step on disk. The chain only caches that
    parent's reconstruction, and decodes it again whenever the disk holds something else: after a
    restart, a failed save, a deletion or a rollback.

    Args:
      codec: "resume" is for states that training may go on from, and "archive" for a history that is only
        looked at. "paper" is ExCP as published. "lossless" stores every step exactly and on its own.
      bits: the bits for each parameter, in place of the codec's own budget and bounds.
      probe: maps a state to its loss on a fixed batch. Each save then measures what a restore would give,
        and spends more bits while that is over the bound. Every process calls it, inside `save`.
      max_loss_rise: that bound, as a share of the true loss.
      keyframe_every: at most this many checkpoints are decoded to restore one.
      initial: a part of the state's tree with a `Normal` or a number in the place of each weight. The
        first save into an empty folder is then a delta against those values.
      base: the directory of another ExCP checkpoint, such as "run/checkpoints/1000/default", against
        which the first save into an empty folder is a delta.
      roles: where the weights and moments are, if their structure does not show it.
    """

    def __init__(
        self,
        codec: Codec = "resume",
        *,
        bits: float | None = None,
        probe: Callable[[Any], Any] | None = None,
        max_loss_rise: float | None = None,
        keyframe_every: int = KEYFRAME_EVERY,
        initial: Any = None,
        base: str | os.PathLike[str] | None = None,
        roles: Roles | None = None,
    ) -> None:
        if codec not in get_args(Codec):
            raise CheckpointError(f"Unknown codec {codec!r}. Choose one of: {', '.join(get_args(Codec))}.")
        if not 1 <= keyframe_every <= MAX_ANCESTORS:
            raise CheckpointError(f"keyframe_every must be from 1 to {MAX_ANCESTORS}, not {keyframe_every}.")
        if initial is not None and base is not None:
            raise CheckpointError("A chain has one root. Give either `initial` or `base`.")
        if probe is not None and not callable(probe):
            raise CheckpointError("`probe` must be a function that maps a state to its loss.")
        if max_loss_rise is not None and probe is None:
            raise CheckpointError("max_loss_rise needs a probe, which measures the loss.")
        self._goal, self._probe = choose_goal(codec, bits, max_loss_rise), probe
        self._codec, self._keyframe_every, self._roles = codec, keyframe_every, roles
        self._initial = {
            path: _as_initial(path, leaf) for path, leaf in trees.flatten(initial).leaves.items()
        }
        self._base = None if base is None else storage.absolute(base)
        self._cached_id: str | None = None
        self._cache: dict[trees.Path, Reference] = {}
        self._said: set[str] = set()
        # Shared with KeepAncestors, which Orbax calls before the newest manifest exists.
        self._newest_step: Step | None = None
        self._newest_needs: set[int] = set()
        self._protected_folder: str | None = None

    def _prepare(self, state: Any, directory: str) -> PendingItem:
        """The blocking half of a save. What it returns is yet to be written."""
        flat = trees.flatten(state)
        require_storable(flat.leaves)
        step, item = locate(directory)
        groups = find_groups(flat, self._roles)
        tensors = self._lossy_tensors(groups, flat)
        parent = self._find_parent(tensors, directory)
        self._cached_id, self._cache = None, {}

        draft = Draft()
        measured = self._encode(tensors, draft, state, parent.coarseness)
        weights = {group.weight for group in groups}
        for path, leaf in flat.leaves.items():
            if path not in draft.leaves:
                draft.add_exact(path, leaf, "weight" if path in weights else None)

        arrays = [leaf for leaf in draft.leaves.values() if isinstance(leaf, Array)]
        if parent.ancestors and not any(leaf.needs_parent for leaf in arrays):
            parent = _Parent(
                note="the weights are too far from their parent's or not finite, or no delta kept the bound"
            )
        if not parent.ancestors:
            lineage.discard_links(directory)
        manifest = Manifest(
            id=collectives.from_first(secrets.token_hex(6)),
            step=step.name,
            item=item,
            codec=self._codec,
            kind="delta" if any(leaf.is_residual for leaf in arrays) else "key" if tensors else "exact",
            note=parent.note,
            ancestors=parent.ancestors,
            files=draft.files,
            skeleton=flat.skeleton,
            leaves=draft.leaves,
            measured=measured,
        )

        self._cached_id, self._cache = manifest.id, {tensor.path: tensor.reference for tensor in tensors}
        needs = lineage.steps_needed(manifest.ancestors)
        self._newest_needs = needs | (self._newest_needs if step == self._newest_step else set())
        self._newest_step = step
        return PendingItem(draft, manifest, directory)

    def _lossy_tensors(self, groups: list[Group], flat: trees.Flat) -> list[Tensor]:
        if self._codec == "lossless":
            return []
        if not groups:
            self._say_once("Found no weights in the state, so all of it is stored exactly. Pass excp.Roles.")
        smallest = budget.MIN_SIZE if self._goal else paper.MIN_SIZE
        large = [group for group in groups if flat.leaves[group.weight].size >= smallest]
        return [Tensor(group, flat.leaves, tiled=self._goal is not None) for group in large]

    def _encode(
        self, tensors: list[Tensor], draft: Draft, state: Any, coarseness: float | None
    ) -> dict[str, float]:
        if self._goal and tensors:
            probe = self._probe and functools.partial(_probe_with, self._probe, state)
            return budget.encode(tensors, draft, self._goal, probe, coarseness)
        for tensor in tensors:
            paper.encode(tensor, draft)
        if lagging := [trees.show(tensor.path) for tensor in tensors if tensor.pruned_away]:
            self._say_once(
                f"The paper's pruning dropped nearly all of the change in {', '.join(lagging[:3])}"
                f"{' and more' * (len(lagging) > 3)}, so the restored values lag behind. Use another codec."
            )
        return {}

    def _find_parent(self, tensors: list[Tensor], directory: str) -> _Parent:
        try:
            return self._find_references(tensors, directory) if tensors else _Parent()
        except NoParent as reason:
            for tensor in tensors:
                tensor.has_reference, tensor.reference = False, {}
            if not reason.expected:
                self._say_once(f"Writing a keyframe, because {reason}.")
            return _Parent(note=str(reason))

    def _find_references(self, tensors: list[Tensor], directory: str) -> _Parent:
        """Gives each tensor what its residual is taken against."""
        step, item = locate(directory)
        earlier = lineage.newest_earlier(step, item)
        # Late in a run whose steps were all deleted, the root is too far away to serve again.
        may_use_root = earlier is None and self._newest_step is None
        if may_use_root and self._initial:
            self._start_from_seed(tensors)
            return _Parent()
        source = self._base if may_use_root else earlier
        if source is None:
            raise NoParent("there is no earlier step", expected=True)

        parent = lineage.open_parent(source)
        if len(parent.manifest.ancestors) + 2 > self._keyframe_every:
            raise NoParent(f"keyframe_every is {self._keyframe_every}", expected=True)
        ancestors = lineage.adopt(parent, directory, may_use_root, self._protected_folder == step.folder)
        problem = ""
        try:
            self._continue_from(parent, tensors)
        except (CheckpointError, OSError) as error:
            problem = str(error).rstrip(".")
        lineage.require_everywhere(problem)
        return _Parent(ancestors, coarseness=parent.manifest.measured.get("coarseness"))

    def _start_from_seed(self, tensors: list[Tensor]) -> None:
        if not any(tensor.path in self._initial for tensor in tensors):
            example = trees.show(tensors[0].path)
            raise CheckpointError(
                f"`initial` names no weight of the state. It must use the same paths: {example}."
            )
        for tensor in tensors:
            if (initial := self._initial.get(tensor.path)) is not None:
                tensor.initial = initial
                _fill(tensor, functools.partial(initial_values, initial, tensor.weight.shape))

    def _continue_from(self, parent: Checkpoint, tensors: list[Tensor]) -> None:
        cache = self._cache if self._cached_id == parent.manifest.id else {}
        self._cached_id, self._cache = None, {}  # the codec consumes the reference as it goes
        stored = parent.manifest.arrays()
        for tensor in tensors:
            cached, leaf = cache.pop(tensor.path, {}), stored.get(tensor.path)
            if leaf is None or (leaf.role, leaf.shape) != ("weight", tensor.weight.shape):
                continue
            if cached.keys() == set(tensor.local):
                tensor.has_reference, tensor.reference = True, cached
            else:
                cached.clear()
                _fill(tensor, functools.partial(parent.reference, tensor.path))

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("%s", message)


def encode_item(chain: Chain, state: Any, directory: str) -> PendingItem:
    """Encodes a state for a caller that commits steps itself, and deletes none that another needs."""
    chain._protected_folder = locate(directory)[0].folder
    return chain._prepare(state, directory)


def choose_goal(codec: str, bits: float | None, max_loss_rise: float | None) -> budget.Goal | None:
    """None for a codec that has no budget."""
    goal = budget.GOALS.get(codec)
    if goal is None and (bits, max_loss_rise) != (None, None):
        raise CheckpointError(
            f"The codec {codec} takes neither bits nor max_loss_rise. Use resume or archive."
        )
    if goal and bits is not None:
        if not (isinstance(bits, numbers.Real) and BITS_RANGE[0] <= bits <= BITS_RANGE[1]):
            raise CheckpointError(f"bits must be from {BITS_RANGE[0]} to {BITS_RANGE[1]}, not {bits!r}.")
        goal = dataclasses.replace(goal, bits=float(bits), max_loss_rise=math.inf, max_error=math.inf)
    if goal and max_loss_rise is not None:
        if not (isinstance(max_loss_rise, numbers.Real) and 0 < max_loss_rise < 1):
            raise CheckpointError(f"max_loss_rise must be a share such as 0.005, not {max_loss_rise!r}.")
        goal = dataclasses.replace(goal, max_loss_rise=float(max_loss_rise))
    return goal


def _probe_with(probe: Callable[[Any], Any], state: Any, replaced: dict[trees.Path, Any]) -> float:
    loss = probe(jax.tree.map_with_path(lambda keys, leaf: replaced.get(trees.path_of(keys), leaf), state))
    if not (isinstance(loss, numbers.Real) or (trees.is_array(loss) and loss.shape == ())):
        raise CheckpointError(f"The probe must return one number, the loss, not a {type(loss).__name__}.")
    return float(loss)


def _fill(tensor: Tensor, values_of: Callable[[Any], np.ndarray]) -> None:
    tensor.has_reference = True
    tensor.reference = tensor.map(lambda piece: pieces.place(values_of(piece.box), piece))


def _as_initial(path: trees.Path, leaf: Any) -> Initial:
    if isinstance(leaf, Normal):
        return leaf
    if isinstance(leaf, int | float) and abs(leaf) <= 1e20:
        return float(leaf)
    raise CheckpointError(
        f"`initial` must hold an excp.Normal or a finite number at {trees.show(path)}. "
        "For weights that came from elsewhere, leave it out or use `base`."
    )
