"""Where a checkpoint's bytes go: its subtrees, each with the one role that its arrays have."""

import dataclasses
from collections import defaultdict

from yalm_jax.excp.arrays import trees
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.format.manifest import Manifest, StoredArray
from yalm_jax.excp.format.pieces import Mode


@dataclasses.dataclass
class Subtree:
    path: str
    role: str | None
    state_bytes: int
    """Its size in memory."""
    bytes: int
    """The size of its records. One that a second moment shares counts for its weight."""
    exact_bytes: int
    """The size in memory of what this step stores exactly."""
    unchanged_bytes: int
    """Likewise, of what it takes from its parent as it is."""


def by_subtree(manifest: Manifest) -> dict[str, list[StoredArray]]:
    """The arrays, under the largest subtrees below the root that hold only one role."""
    roles = defaultdict(set)
    for path, array in manifest.arrays().items():
        for length in range(1, len(path) + 1):
            roles[path[:length]].add(array.role)
    groups = defaultdict(list)
    for path, array in manifest.arrays().items():
        length = next((n for n in range(1, len(path)) if len(roles[path[:n]]) == 1), len(path))
        groups[trees.path_name(path[:length])].append(array)
    return groups


def stored_exactly(manifest: Manifest) -> dict[str, int]:
    """The size in memory of what a step stores exactly, for each subtree that has any."""
    sizes = {name: _total(arrays, Mode.EXACT) for name, arrays in by_subtree(manifest).items()}
    return {name: size for name, size in sizes.items() if size}


def measure_subtrees(checkpoint: Checkpoint) -> list[Subtree]:
    """The subtrees, the dearest first. It reads the header of every blob."""
    counted: set[tuple[str, int]] = set()
    subtrees = []
    groups = by_subtree(checkpoint.manifest).items()
    for name, arrays in sorted(groups, key=lambda group: group[1][0].role != "weight"):
        records = {
            (f"{array.series}.{piece.file}", piece.record)
            for array in arrays
            for piece in array.pieces
            if piece.mode != Mode.SAME
        }
        stored = sum(checkpoint.own.blob(blob).record_size(record) for blob, record in records - counted)
        counted |= records
        size = sum(array.size_in_bytes for array in arrays)
        subtrees.append(
            Subtree(name, arrays[0].role, size, stored, _total(arrays, Mode.EXACT), _total(arrays, Mode.SAME))
        )
    return sorted(subtrees, key=lambda subtree: (-subtree.bytes, -subtree.state_bytes))


def _total(arrays: list[StoredArray], mode: Mode) -> int:
    return sum(array.bytes_in(mode) for array in arrays)
