"""Finds what each array of a new checkpoint is compared with and coded against."""

import functools
import zlib
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from yalm_jax.excp.arrays import host
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.host import HostArray, Reader
from yalm_jax.excp.arrays.mixtures import names_experts
from yalm_jax.excp.arrays.roles import WeightPaths
from yalm_jax.excp.arrays.seeded import Initial, Normal, initial_values
from yalm_jax.excp.arrays.snapshot import Snapshot
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.arrays.trees import Path
from yalm_jax.excp.chain.lineage import Lineage, NoParent, reading_parent
from yalm_jax.excp.chain.reader import Checkpoint, open_ancestors, plan_reads
from yalm_jax.excp.chain.references import References
from yalm_jax.excp.codecs.protocol import Parameter
from yalm_jax.excp.format.manifest import STATE, WEIGHTS, StoredArray
from yalm_jax.excp.format.pieces import Mode
from yalm_jax.excp.format.writer import Draft
from yalm_jax.parallel import peers

MIN_REPEATED_BYTES = 1 << 12
"""An exact array this large is compared with the parent's, and not stored again if it has not changed."""


class Predecessors:
    """The previous checkpoint and the parent. Reading either raises `NoParent` if it is damaged."""

    @reading_parent()
    def __init__(
        self,
        snapshot: Snapshot,
        directory: str,
        found: Lineage,
        seed: Mapping[Path, Initial],
        references: References,
    ) -> None:
        self._arrays, self._references = snapshot.arrays(), references
        self._seed = seed if found.is_seeded else {}
        links = open_ancestors(directory, found.previous)
        self._previous = self._parent = Checkpoint(directory, links) if links else None
        if found.kept < len(links):
            self._parent = Checkpoint(directory, links[: found.kept]) if found.kept else None
        self._decoded_from: dict[Path, list[Checkpoint]] = {}
        self.measured = self._previous.manifest.measured if self._previous else {}

    @reading_parent()
    def parameter(self, paths: WeightPaths) -> Parameter:
        """A weight and its moments, with readers of its predecessors."""
        path, weight = paths.weight, self._arrays[paths.weight]
        named = {"first": paths.first, "second": paths.second}
        moments = {role: (at, self._arrays[at]) for role, at in named.items() if at}
        parameter = Parameter(paths, weight, moments, is_probed=not paths.is_copy)
        parameter.has_experts = paths.has_experts or names_experts(path)
        if guide := paths.second or paths.guide:
            parameter.guide = self._arrays[guide].read
        elif paths.first and paths.momentum_decay is not None:
            parameter.guide = _squares_from(self._arrays[paths.first].read, paths.momentum_decay)
        if path in self._seed:
            parameter.initial = self._seed[path]
            parameter.previous = parameter.reference = self._drawn(path, parameter.initial)
        elif self._previous and _holds(self._previous, path, weight, "weight"):
            parent = self._parent if self._parent and _holds(self._parent, path, weight, "weight") else None
            self._decoded_from[path] = [self._previous]
            parameter.previous = self._decoded(path, self._previous)
            if parent is None:
                parameter.initial = self._previous.initial(path) or 0.0
                parameter.reference = self._drawn(path, parameter.initial)
            elif parent is self._previous:
                parameter.previous = parameter.reference = self._kept(path, parent.own.id, parameter.previous)
            else:
                parameter.reference = self._kept(path, parent.own.id, self._decoded(path, parent))
                self._decoded_from[path].append(parent)
        return parameter

    @reading_parent()
    def plan_for_codec(self, parameters: list[Parameter], with_restored: bool) -> None:
        """Plans the reads of each tile's predecessors, and then perhaps those of `restored`."""
        self._references.begin_save({(each.path, box) for each in parameters for box in each.weight.tiles})
        reads = [
            (checkpoint, each.path, box)
            for each in parameters
            for box in each.weight.tiles
            for checkpoint in self._decoded_from.get(each.path, ())
        ]
        again = [read for read in reads if with_restored and read[0] is self._previous]
        plan_reads(reads + again, for_save=True)

    @reading_parent()
    def plan_for_exact(self, roles: Mapping[Path, str | None]) -> None:
        """Plans the reads of `add_exact`, for arrays with these roles."""
        reads = [
            (self._parent, path, box)
            for path, role in roles.items()
            if self._parent
            and _is_compared(array := self._arrays[path])
            and _holds(self._parent, path, array, role)
            for box in array.tiles
        ]
        plan_reads(reads, for_save=True)

    def restored(self, parameters: list[Parameter]) -> dict[Path, Reader]:
        """These weights as the previous checkpoint restores them, where it has them."""
        return {
            each.path: _decoding(self._previous.read, each.path) if self._previous else each.previous
            for each in parameters
            if each.previous
        }

    def has_changed(self, paths: Iterable[Path]) -> bool:
        """Whether this process's tiles of these arrays, which have no role, differ from the parent's."""
        return not all(self._is_repeat(path, None, box) for path in paths for box in self._arrays[path].tiles)

    def add_exact(self, draft: Draft, path: Path, role: str | None, checksums: dict[Path, int]) -> bool:
        """Stores an array exactly, or refers to the parent's, and returns whether it is known to change.

        `checksums` are those of the last save's arrays, and it brings them up to date.
        """
        array = self._arrays[path]
        if not _is_compared(array):
            draft.add_exact_array(path, array, role)
            return False
        repeats = list(in_threads(functools.partial(self._is_repeat, path, role), array.tiles))
        before, checksums[path] = checksums.get(path), 0
        if not any(repeats):
            checksums[path] = sum(in_threads(lambda box: zlib.crc32(array.read(box).tobytes()), array.tiles))
        earlier = self._previous.manifest.leaves.get(path) if self._previous else None
        was_still = isinstance(earlier, StoredArray) and earlier.pieces.has(Mode.SAME)
        is_still = was_still or any(repeats) or (bool(repeats) and checksums[path] == before)
        # Descendants hold on to the series of the weights, so what is known to change stays out of it.
        changes = not (role or earlier is None or peers.on_any_process(is_still))
        draft.add_array(path, array, role, STATE if changes else WEIGHTS)
        for box, is_repeat in zip(array.tiles, repeats, strict=True):
            if is_repeat:
                draft.add_same(path, box)
            else:
                draft.add_exact(path, array, box)
        return changes

    def _decoded(self, path: Path, checkpoint: Checkpoint) -> Reader:
        def decode(box: Box) -> np.ndarray:
            return checkpoint.reference(path, box, self._references.known((path, box)))

        return reading_parent()(decode)

    def _drawn(self, path: Path, initial: Initial) -> Reader:
        draw = functools.partial(initial_values, initial, self._arrays[path].shape)
        return self._kept(path, repr(initial), draw) if isinstance(initial, Normal) else draw

    def _kept(self, path: Path, source: str, decode: Reader) -> Reader:
        return lambda box: self._references.read((path, box), source, decode)

    def _is_repeat(self, path: Path, role: str | None, box: Box) -> bool:
        array = self._arrays[path]
        if not (self._parent and _holds(self._parent, path, array, role)):
            return False
        before = host.round_to(_decoding(self._parent.reference, path)(box), array.dtype)
        return host.have_same_bits(before, array.read(box))


def frozen_test(snapshot: Snapshot, directory: str, found: Lineage) -> Callable[[Iterable[Path]], bool]:
    """A test of whether the parent has some arrays as they are now. All processes call that together."""
    predecessors = functools.cache(lambda: Predecessors(snapshot, directory, found, {}, References()))

    def is_frozen(paths: Iterable[Path]) -> bool:
        try:
            has_changed = predecessors().has_changed(paths)
        except NoParent:
            has_changed = True
        return not peers.on_any_process(has_changed)

    return is_frozen


def _squares_from(momentum: Reader, decay: float) -> Reader:
    """Estimates the mean square of a noisy gradient from a decaying sum of them."""
    energy = 1 / (1 - decay**2)
    return lambda box: np.square(momentum(box), dtype=np.float32) / energy


def _is_compared(array: HostArray) -> bool:
    return array.size * array.dtype.itemsize >= MIN_REPEATED_BYTES


def _holds(checkpoint: Checkpoint, path: Path, array: HostArray, role: str | None) -> bool:
    wanted = StoredArray(array.container, array.dtype, array.shape, role)
    return wanted.continues(checkpoint.manifest.leaves.get(path))


def _decoding(decode: Callable[[Path, Box], np.ndarray], path: Path) -> Reader:
    return reading_parent()(functools.partial(decode, path))
