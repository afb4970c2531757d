"""Records each weight's error, and how far it has truly moved since the previous save.

The previous weights are gone by then, and their reconstruction has an error that may exceed the change. So
each tile leaves a count sketch (Charikar, Chen and Farach-Colton, 2002): sums of its entries under random
signs. The distance between two sketches is that between the tiles, to within a few percent.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.snapshot import Snapshot
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.arrays.trees import Path
from yalm_jax.excp.format.manifest import StoredArray
from yalm_jax.parallel import peers

BUCKETS = 1021
"""A prime, so that a row or a column of the usual widths is spread over all of them."""


class Sketch(NamedTuple):
    sums: np.ndarray
    energy: float


Sketches = dict[tuple[Path, Box], Sketch]


@np.errstate(all="ignore")
def record_fidelity(
    snapshot: Snapshot, weights: Mapping[Path, StoredArray], errors: Mapping[Path, float], before: Sketches
) -> Sketches:
    """Sets the weights' `error` and `change`, and returns their sketches. All processes call it.

    `errors` are the sums of the squared errors in this process's tiles.
    """
    places = [(path, box) for path in weights for box in snapshot.array(path).tiles]
    made = in_threads(lambda place: _sketch(snapshot.array(place[0]).read(place[1])), places)
    sketches = dict(zip(places, made, strict=True))

    totals = {path: np.array([0, errors.get(path, 0), 0], np.float64) for path in weights}
    for place, sketch in sketches.items():
        moved = sketch.sums.astype(np.float64) - before[place].sums if place in before else np.array([np.nan])
        totals[place[0]] += sketch.energy, 0, moved @ moved
    summed = peers.all_sum(np.array(list(totals.values())).reshape(-1, 3))
    for stored, (energy, error, change) in zip(weights.values(), summed, strict=True):
        stored.error = _share(error, energy) if error else None
        stored.change = _share(change, energy) if change else 0.0
    return sketches


@np.errstate(all="ignore")
def _sketch(values: np.ndarray) -> Sketch:
    entries = values.astype(np.float32, copy=False).reshape(-1)
    rows, rest = divmod(entries.size, BUCKETS)
    whole, signs = entries[: rows * BUCKETS].reshape(rows, BUCKETS), _signs(1 << rows.bit_length())[:rows]
    sums = np.einsum("ij,ij->j", whole, signs)
    sums[:rest] += (tail := entries[rows * BUCKETS :])
    return Sketch(sums, float(np.einsum("ij,ij->i", whole, whole).sum(dtype=np.float64) + tail @ tail))


@functools.cache
def _signs(rows: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2, size=(rows, BUCKETS), dtype=np.int8) * np.float32(2) - 1


def _share(squares: np.float64, energy: np.float64) -> float | None:
    """A ratio of norms, to the three digits that are worth storing."""
    share = np.sqrt(squares / energy)
    return float(f"{share:.3g}") if math.isfinite(share) and math.isfinite(energy) else None
