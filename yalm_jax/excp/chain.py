"""The caller's side of a series of saves: its options, and the reference that residuals are taken against."""

import logging
import os
import secrets
from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np

from yalm_jax.excp import folder, lineage, paper, pieces, processes, storage, trees
from yalm_jax.excp.draft import Draft, require_storable
from yalm_jax.excp.errors import CheckpointError
from yalm_jax.excp.lineage import NoParent
from yalm_jax.excp.manifest import MAX_ANCESTORS, Ancestor, Manifest
from yalm_jax.excp.reader import Checkpoint
from yalm_jax.excp.roles import MIN_LOSSY_SIZE, Roles, find_groups
from yalm_jax.excp.seeded import Initial, Normal, initial_values
from yalm_jax.excp.tensor import Reference, Tensor

Codec = Literal["paper", "lossless"]
KEYFRAME_EVERY = 32
MIN_SIZE_TO_WARN = 4096
"""A norm's few entries often move all alike for a while, and catch up later."""

log = logging.getLogger(__name__)


class Chain:
    """Pass one `Chain` to every `Save` of a series.

    The parent of each save is the newest committed earlier step on disk. The chain only caches that
    parent's reconstruction, and decodes it again whenever the disk holds something else: after a
    restart, a failed save, a deletion or a rollback.

    Args:
      codec: "paper" is ExCP as published. "lossless" stores every step exactly and on its own.
      keyframe_every: at most this many checkpoints are decoded to restore one.
      initial: a part of the state's tree with a `Normal` or a number in the place of each weight. The
        first save into an empty folder is then a delta against those values.
      base: the directory of another ExCP checkpoint, such as "run/checkpoints/1000/default", against
        which the first save into an empty folder is a delta.
      roles: where the weights and moments are, if their structure does not show it.
    """

    def __init__(
        self,
        codec: Codec = "paper",
        *,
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
        self._codec, self._keyframe_every, self._roles = codec, keyframe_every, roles
        self._initial = {
            path: _as_initial(path, leaf) for path, leaf in trees.flatten(initial).leaves.items()
        }
        self._base = None if base is None else storage.absolute(base)
        self._cached_id: str | None = None
        self._cache: dict[trees.Path, Reference] = {}
        self._said: set[str] = set()
        # Shared with KeepAncestors, which Orbax calls before the newest manifest exists.
        self._newest_step: folder.Step | None = None
        self._newest_needs: set[int] = set()
        self._protected_folder: str | None = None

    def _prepare(self, state: Any, directory: str) -> Callable[[], None]:
        """The blocking half of a save into an existing directory. It returns the half that writes."""
        flat = trees.flatten(state)
        require_storable(flat.leaves)
        step, item = folder.locate(directory)
        groups = find_groups(flat, self._roles)
        lossy = [
            g for g in groups if self._codec != "lossless" and flat.leaves[g.weight].size >= MIN_LOSSY_SIZE
        ]
        if self._codec != "lossless" and not groups:
            self._say_once("Found no weights in the state, so all of it is stored exactly. Pass excp.Roles.")
        tensors = [Tensor(group, flat.leaves) for group in lossy]

        ancestors: list[Ancestor] = []
        note = ""
        try:
            if tensors:
                ancestors = self._find_references(tensors, directory)
        except NoParent as reason:
            note = str(reason)
            for tensor in tensors:
                tensor.has_reference, tensor.reference = False, {}
            if not reason.expected:
                self._say_once(f"Writing a keyframe, because {note}.")
        self._cached_id, self._cache = None, {}

        draft = Draft()
        for tensor in tensors:
            paper.encode(tensor, draft)
            if tensor.pruned_away and tensor.weight.size >= MIN_SIZE_TO_WARN:
                self._say_once(
                    f"The paper's pruning dropped nearly all of the change in {trees.show(tensor.path)}, "
                    "so its restored values lag behind. Save less often, or use the lossless codec."
                )
        weights = {group.weight for group in groups}
        for path, leaf in flat.leaves.items():
            if path not in draft.leaves:
                draft.add_exact(path, leaf, "weight" if path in weights else None)

        identity = processes.from_first(secrets.token_hex(6))
        manifest = Manifest(
            identity,
            step.name,
            item,
            self._codec,
            "",
            note,
            ancestors,
            draft.files,
            flat.skeleton,
            draft.leaves,
        )
        codings = {leaf.coding for leaf in manifest.arrays().values()}
        manifest.kind = "delta" if "residual" in codings else "key" if tensors else "exact"
        if not any(leaf.needs_parent for leaf in manifest.arrays().values()):
            if ancestors:
                manifest.note = "the weights are too far from their parent's, or are not finite"
            manifest.ancestors = []
            lineage.discard_links(directory)

        self._cached_id, self._cache = identity, {tensor.path: tensor.reference for tensor in tensors}
        needs = lineage.steps_needed(manifest.ancestors)
        self._newest_needs = needs | (self._newest_needs if step == self._newest_step else set())
        self._newest_step = step
        return lambda: _write(draft, directory, manifest)

    def _find_references(self, tensors: list[Tensor], directory: str) -> list[Ancestor]:
        """Gives each tensor what its residual is taken against, and returns the ancestors."""
        step, item = folder.locate(directory)
        earlier = lineage.newest_earlier(step, item)
        # Late in a run whose steps were all deleted, the root is too far away to serve again.
        may_use_root = earlier is None and self._newest_step is None
        if may_use_root and self._initial:
            self._start_from_seed(tensors)
            return []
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
        return ancestors

    def _start_from_seed(self, tensors: list[Tensor]) -> None:
        if not any(tensor.path in self._initial for tensor in tensors):
            example = trees.show(tensors[0].path)
            raise CheckpointError(
                f"`initial` names no weight of the state. It must use the same paths: {example}."
            )
        for tensor in tensors:
            if (initial := self._initial.get(tensor.path)) is not None:
                tensor.initial = initial
                _fill(tensor, lambda box, t=tensor, i=initial: initial_values(i, t.weight.shape, box))  # type: ignore[misc]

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
                _fill(tensor, lambda box, path=tensor.path: parent.read(path, box, np.dtype(np.float32)))  # type: ignore[misc]

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("%s", message)


def _fill(tensor: Tensor, values_of: Callable[[Any], np.ndarray]) -> None:
    tensor.has_reference = True
    tensor.reference = tensor.map(lambda piece: pieces.place(values_of(piece.box), piece))


def _write(draft: Draft, directory: str, manifest: Manifest) -> None:
    try:
        if os.path.isdir(links := f"{directory}/{lineage.LINKS}") and manifest.ancestors:
            storage.sync_directory(links)
        draft.write(directory, manifest)
    except Exception as error:
        # Orbax raises it only at the next wait, and with several processes only as a timeout.
        log.error("Saving step %s failed; earlier steps are unharmed. %s", manifest.step, error)
        raise


def _as_initial(path: trees.Path, leaf: Any) -> Initial:
    if isinstance(leaf, Normal):
        return leaf
    if isinstance(leaf, int | float) and abs(leaf) <= 1e20:
        return float(leaf)
    raise CheckpointError(
        f"`initial` must hold an excp.Normal or a finite number at {trees.show(path)}. "
        "For weights that came from elsewhere, leave it out or use `base`."
    )
