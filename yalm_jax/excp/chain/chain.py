"""`Chain`, which encodes each save of a series against its parent's reconstruction."""

import dataclasses
import functools
import logging
import numbers
import os
import secrets
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike

from yalm_jax.excp.arrays import collectives, pieces, trees
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.roles import Roles, find_parameters
from yalm_jax.excp.arrays.seeded import Initial, Normal, initial_values
from yalm_jax.excp.arrays.trees import Leaf, PyTree
from yalm_jax.excp.chain import lineage
from yalm_jax.excp.chain.lineage import NoParent
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.codecs.parameter import Parameter, Reference
from yalm_jax.excp.codecs.table import choose_codec, require_decodable
from yalm_jax.excp.errors import CheckpointError
from yalm_jax.excp.format import storage
from yalm_jax.excp.format.manifest import MAX_ANCESTORS, Ancestor, Manifest, StoredArray
from yalm_jax.excp.format.steps import Step, locate
from yalm_jax.excp.format.writer import Draft, PendingItem, require_storable

KEYFRAME_EVERY = 32

log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Parent:
    ancestors: list[Ancestor] = dataclasses.field(default_factory=list)
    note: str = ""
    """Why there is no parent."""
    measured: dict[str, float] = dataclasses.field(default_factory=dict)


class Chain:
    """A series of checkpoints, each stored as its difference from the one before. Give it to every `Save`.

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

    Example:
      >>> chain = excp.Chain("archive")
      >>> with ocp.CheckpointManager(folder / "history") as manager:
      ...     [manager.save(step, args=excp.Save(state, chain)) for step in (1, 2)]
      [True, True]
    """

    def __init__(
        self,
        codec: str = "resume",
        *,
        bits: float | None = None,
        probe: Callable[[PyTree], ArrayLike] | None = None,
        max_loss_rise: float | None = None,
        keyframe_every: int = KEYFRAME_EVERY,
        initial: PyTree = None,
        base: str | os.PathLike[str] | None = None,
        roles: Roles | None = None,
    ) -> None:
        if not 1 <= keyframe_every <= MAX_ANCESTORS:
            raise CheckpointError(f"keyframe_every must be from 1 to {MAX_ANCESTORS}, not {keyframe_every}.")
        if initial is not None and base is not None:
            raise CheckpointError("A chain has one root. Give either `initial` or `base`.")
        if probe is not None and not callable(probe):
            raise CheckpointError("`probe` must be a function that maps a state to its loss.")
        if max_loss_rise is not None and probe is None:
            raise CheckpointError("max_loss_rise needs a probe, which measures the loss.")
        self._codec_name, self._codec = codec, choose_codec(codec, bits, max_loss_rise)
        self._probe, self._keyframe_every, self._roles = probe, keyframe_every, roles
        self._initial = {
            path: _as_initial(path, leaf) for path, leaf in trees.flatten(initial).leaves.items()
        }
        self._base = None if base is None else storage.absolute(base)
        self._cached_id: str | None = None
        self._cache: dict[trees.Path, Reference] = {}
        self._warnings: set[str] = set()
        # Shared with KeepAncestors, which Orbax calls before the newest manifest exists.
        self._newest_step: Step | None = None
        self._newest_needs: set[int] = set()
        self._protected_folder: str | None = None

    def _prepare(self, state: PyTree, directory: str) -> PendingItem:
        """Encodes a state, which is the blocking half of a save. It succeeds on all processes or on none."""
        step = locate(directory)[0]
        with collectives.all_or_none(f"encode step {step.name}"):
            pending, parameters = self._encode(state, directory)
        # Only now, or the processes would differ in what they remember of a failed save.
        self._cached_id, self._cache = pending.manifest.id, {each.path: each.reference for each in parameters}
        needs = lineage.steps_needed(pending.manifest.ancestors)
        self._newest_needs = needs | (self._newest_needs if step == self._newest_step else set())
        self._newest_step = step
        return pending

    def _encode(self, state: PyTree, directory: str) -> tuple[PendingItem, list[Parameter]]:
        flat = trees.flatten(state)
        require_storable(flat.leaves)
        found = find_parameters(flat, self._roles)
        if self._codec.is_lossy and not found:
            self._warn_once("Found no weights in the state, so all of it is stored exactly. Pass excp.Roles.")
        parameters = [parameter for paths in found if (parameter := self._codec.cut(paths, flat.leaves))]
        parent = self._find_parent(parameters, directory) if parameters else _Parent()
        self._cached_id, self._cache = None, {}

        draft, measured = Draft(), {}
        if parameters:
            probe = None if self._probe is None else functools.partial(_probe_with, self._probe, state)
            encoded = self._codec.encode(parameters, draft, probe, parent.measured)
            measured = encoded.measured
            if encoded.warning:
                self._warn_once(encoded.warning)
        weights = {paths.weight for paths in found}
        for path, leaf in flat.leaves.items():
            if path not in draft.leaves:
                draft.add_exact(path, leaf, "weight" if path in weights else None)

        arrays = [leaf for leaf in draft.leaves.values() if isinstance(leaf, StoredArray)]
        if parent.ancestors and not any(leaf.needs_parent for leaf in arrays):
            parent = _Parent(
                note="the weights are too far from their parent's or not finite, or no delta kept the bound"
            )
        if parameters and not parent.ancestors:
            lineage.discard_links(directory)
        step, item = locate(directory)
        manifest = Manifest(
            id=collectives.broadcast(secrets.token_hex(6)),
            step=step.name,
            item=item,
            codec=self._codec_name,
            kind="delta" if any(leaf.is_residual for leaf in arrays) else "key" if parameters else "exact",
            note=parent.note,
            ancestors=parent.ancestors,
            files=draft.files,
            skeleton=flat.skeleton,
            leaves=draft.leaves,
            measured=measured,
        )
        require_decodable(manifest)
        return PendingItem(draft, manifest, directory), parameters

    def _find_parent(self, parameters: list[Parameter], directory: str) -> _Parent:
        try:
            return self._find_references(parameters, directory)
        except NoParent as reason:
            for parameter in parameters:
                parameter.has_reference, parameter.reference = False, {}
            if not reason.expected:
                self._warn_once(f"Writing a keyframe, because {reason}.")
            return _Parent(note=str(reason))

    def _find_references(self, parameters: list[Parameter], directory: str) -> _Parent:
        """Gives each parameter what its residual is taken against."""
        step, item = locate(directory)
        earlier = lineage.newest_earlier(step, item)
        # Late in a run whose steps were all deleted, the root is too far away to serve again.
        may_use_root = earlier is None and self._newest_step is None
        if may_use_root and self._initial:
            self._start_from_seed(parameters)
            return _Parent()
        source = self._base if may_use_root else earlier
        if source is None:
            raise NoParent("there is no earlier step", expected=True)

        with lineage.using_parent():
            parent = Checkpoint(source)
            if len(parent.manifest.ancestors) + 2 > self._keyframe_every:
                raise NoParent(f"keyframe_every is {self._keyframe_every}", expected=True)
            is_protected = self._protected_folder == step.folder
            ancestors = lineage.secure_ancestors(parent, directory, may_use_root, is_protected)
            self._continue_from(parent, parameters)
        return _Parent(ancestors, measured=parent.manifest.measured)

    def _start_from_seed(self, parameters: list[Parameter]) -> None:
        if not any(parameter.path in self._initial for parameter in parameters):
            example = trees.path_name(parameters[0].path)
            raise CheckpointError(
                f"`initial` names no weight of the state. It must use the same paths: {example}."
            )
        for parameter in parameters:
            if (initial := self._initial.get(parameter.path)) is not None:
                parameter.initial = initial
                _fill(parameter, functools.partial(initial_values, initial, parameter.weight.shape))

    def _continue_from(self, parent: Checkpoint, parameters: list[Parameter]) -> None:
        cache = self._cache if self._cached_id == parent.manifest.id else {}
        self._cached_id, self._cache = None, {}  # the codec consumes the reference as it goes
        stored = parent.manifest.weights()
        for parameter in parameters:
            cached, leaf = cache.pop(parameter.path, {}), stored.get(parameter.path)
            if leaf is None or leaf.shape != parameter.weight.shape:
                continue
            if cached.keys() == set(parameter.local):
                parameter.has_reference, parameter.reference = True, cached
            else:
                cached.clear()
                _fill(parameter, functools.partial(parent.reference, parameter.path))

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)


def promise_to_keep_ancestors(chain: Chain, folder: str) -> None:
    """Tells a chain that no step of this folder is deleted while another needs it.

    Where the storage has no hard links, the chain writes deltas only after this.
    """
    chain._protected_folder = folder


def encode_item(chain: Chain, state: PyTree, directory: str) -> PendingItem:
    """Encodes a state for a caller that commits steps itself, and deletes none that another needs."""
    promise_to_keep_ancestors(chain, locate(directory)[0].folder)
    return chain._prepare(state, directory)


def _probe_with(
    probe: Callable[[PyTree], ArrayLike], state: PyTree, replaced: dict[trees.Path, Leaf]
) -> float:
    collectives.raise_if_peer_failed()  # the probe has collectives of its own
    loss: Leaf = probe(
        jax.tree.map_with_path(lambda keys, leaf: replaced.get(trees.path_of(keys), leaf), state)
    )
    if not (isinstance(loss, numbers.Real) or (trees.is_array(loss) and loss.shape == ())):
        raise CheckpointError(f"The probe must return one number, the loss, not a {type(loss).__name__}.")
    return float(loss)


def _fill(parameter: Parameter, values_of: Callable[[Box], np.ndarray]) -> None:
    parameter.has_reference = True
    parameter.reference = parameter.map(lambda piece: pieces.place(values_of(piece.box), piece))


def _as_initial(path: trees.Path, leaf: Leaf) -> Initial:
    if isinstance(leaf, Normal):
        return leaf
    if isinstance(leaf, int | float) and abs(leaf) <= 1e20:
        return float(leaf)
    raise CheckpointError(
        f"`initial` must hold an excp.Normal or a finite number at {trees.path_name(path)}. "
        "For weights that came from elsewhere, leave it out or use `base`."
    )
