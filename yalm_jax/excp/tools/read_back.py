"""Decodes a checkpoint that has just been written, and compares it with the state that it was made from."""

import functools
import math

import numpy as np

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import host, trees
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.host import HostArray, Reader
from yalm_jax.excp.arrays.snapshot import Snapshot
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.chain.reader import Checkpoint, plan_reads
from yalm_jax.excp.chain.references import References
from yalm_jax.excp.format.manifest import DROPPED, EXACT, StoredArray

SLACK = 1.02
"""A manifest records an error to three digits."""
FP32_NOISE = 1e-6


def read_back(directory: str, snapshot: Snapshot, references: References) -> None:
    """Raises unless every exact array has the snapshot's bits, and every weight is as near as it records.

    With `references`, the ancestors' records are checked but not decoded again, since the save just has.
    """
    checkpoint = Checkpoint(directory)
    paths = [path for path, stored in checkpoint.manifest.arrays().items() if stored.coding != DROPPED]
    plan_reads([(checkpoint, path, box) for path in paths for box in snapshot.array(path).tiles])
    for path in paths:
        if not _is_as_recorded(checkpoint, path, snapshot.array(path), references):
            raise CheckpointError(
                f"{trees.path_name(path)} does not read back from {directory} as it was written. "
                "Check the machine's memory and storage, and repeat the command."
            )


def _is_as_recorded(
    checkpoint: Checkpoint, path: trees.Path, true: HostArray, references: References
) -> bool:
    stored = checkpoint.manifest.leaves[path]
    assert isinstance(stored, StoredArray)

    restore = functools.partial(checkpoint.read, path)

    def unrounded(box: Box) -> np.ndarray:
        return checkpoint.unrounded(path, box, references.known((path, box)))

    if stored.error is not None:
        bound = SLACK * stored.error + FP32_NOISE
        if _error(unrounded, true) <= bound:
            return True
        # Rounding is slow, so it comes second. It can undo a small error, or at most double it.
        return true.dtype != np.float32 and _error(restore, true) <= 2 * bound
    if stored.coding != EXACT:  # nothing is promised of a lossy moment but that it decodes
        for _ in in_threads(unrounded, true.tiles):
            pass
        return True
    if all(in_threads(lambda box: host.have_same_bits(restore(box), true.read(box)), true.tiles)):
        return True
    # A weight that equals its parent's is not stored again, even if some of its zeros have changed sign.
    return stored.role == "weight" and stored.is_residual and _error(restore, true) <= FP32_NOISE


def _error(decode: Reader, true: HostArray) -> float:
    """The norm of what a restore gets wrong, over that of the array."""

    @np.errstate(all="ignore")
    def squares(box: Box) -> tuple[float, float]:
        values = true.read(box).astype(np.float32, copy=False).reshape(-1)
        wrong = decode(box).astype(np.float32, copy=False).reshape(-1) - values
        return float(np.square(wrong).sum()), float(np.square(values).sum())

    sums = list(in_threads(squares, true.tiles))
    return math.sqrt(sum(error for error, _ in sums) / (sum(energy for _, energy in sums) or 1))
