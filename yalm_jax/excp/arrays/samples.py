"""What samples of a snapshot's values say about its arrays. All processes ask together."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from yalm_jax.excp.arrays.mixtures import names_router_bias
from yalm_jax.excp.arrays.roles import StateRoles
from yalm_jax.excp.arrays.snapshot import Snapshot
from yalm_jax.excp.arrays.trees import Path
from yalm_jax.parallel import peers


class Signs(NamedTuple):
    """A number for each of some arrays, from its sample."""

    negative: np.ndarray
    """How many entries are below zero."""
    small: np.ndarray
    """How many are below half of its root mean square."""
    energy: np.ndarray
    """The sum of their squares."""


@np.errstate(all="ignore")
def signs(snapshot: Snapshot, paths: Iterable[Path]) -> Signs:
    samples = (snapshot.sample(path).astype(np.float64) for path in paths)
    own = [[(x < 0).sum(), (4 * x.size * x * x < x @ x).sum(), x @ x] for x in samples]
    return Signs(*peers.all_sum(np.array(own, np.float64).reshape(-1, 3)).T)


def cosine(snapshot: Snapshot, pairs: list[tuple[Path, Path]]) -> float:
    """Of the angle within each pair of arrays, averaged by their sizes."""
    return _mean(snapshot, pairs, lambda both, this, that: both / np.sqrt(this * that))


def closeness(snapshot: Snapshot, pairs: list[tuple[Path, Path]]) -> float:
    """Like `cosine`, but it is 1 only for equal arrays, and not for multiples."""
    return _mean(snapshot, pairs, lambda both, this, that: 2 * both / (this + that))


def codable_roles(snapshot: Snapshot) -> StateRoles:
    """The snapshot's roles in the order of its leaves, without those that a lossy codec would corrupt.

    A second moment with negative entries is none, and then the others are not trusted either. And a weight
    that no optimizer vouches for may be a variance, which any error could turn negative. A router's bias
    stays exact too, and its moments then belong to no weight.
    """
    by_weight = {paths.weight: paths for paths in snapshot.roles.weights}
    weights = [by_weight[path] for path in snapshot.leaves if path in by_weight]
    others = dict(snapshot.roles.other_moments)
    exact = {paths for paths in weights if paths.is_exact or names_router_bias(paths.weight)}
    for paths in filter(exact.__contains__, weights):
        others |= {path: order for path, order in ((paths.first, "first"), (paths.second, "second")) if path}
    weights = [paths for paths in weights if paths not in exact]

    seconds = [paths.second for paths in weights if paths.second]
    seconds += [path for path, order in others.items() if order == "second"]
    if signs(snapshot, seconds).negative.any():
        weights = [paths._replace(second=None, guide=None) for paths in weights]
        others = {path: order for path, order in others.items() if order == "first"}

    bare = [paths.weight for paths in weights if len(paths.arrays()) == 1 and not paths.is_copy]
    negative, small, _ = signs(snapshot, bare)
    variances = {path for n, path in enumerate(bare) if small[n] and not negative[n]}
    snapshot.forget_samples()  # the codec, which comes next, needs the room
    return StateRoles([paths for paths in weights if paths.weight not in variances], others)


@np.errstate(all="ignore")
def _mean(snapshot: Snapshot, pairs: list[tuple[Path, Path]], likeness: Callable[..., np.ndarray]) -> float:
    """Averages a function of x·y, x·x and y·y over the pairs for which it is finite."""
    products = np.zeros((len(pairs), 3))
    for n, (this, that) in enumerate(pairs):
        if snapshot.array(this).tiles == snapshot.array(that).tiles:  # or else the samples do not match
            x, y = snapshot.sample(this).astype(np.float64), snapshot.sample(that).astype(np.float64)
            products[n] = x @ y, x @ x, y @ y
    values = likeness(*peers.all_sum(products).T)
    sizes = np.isfinite(values) * [snapshot.array(this).size for this, _ in pairs]
    return float(np.nan_to_num(values, posinf=0, neginf=0) @ sizes / max(sizes.sum(), 1))
