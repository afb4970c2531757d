"""Which leaves are weights, and which are their moments. Only these are ever stored lossily."""

import dataclasses
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from yalm_jax.excp.arrays import trees
from yalm_jax.excp.arrays.trees import Path
from yalm_jax.excp.errors import CheckpointError

LOSSY_DTYPES = ("float32", "bfloat16", "float16")
MOMENT_FIELDS = {"mu": "first", "trace": "first", "nu": "second"}
WEIGHT_FIELDS = ("params", "model")
OPTIMIZER_KEY = re.compile(r"(^|_)(opt|optim|optimi[sz]er|adamw?|lamb)s?(_|\d|$)")


@dataclasses.dataclass(frozen=True)
class Roles:
    """Says where a state's weights and moments are, if its structure does not show it.

    Args:
      weights: the path of the weights' subtree, with "/" between keys. "" is the whole state.
      first_moment: the path of a subtree that mirrors the weights and holds the gradients' mean.
      second_moment: likewise, for the mean of their squares.

    Example:
      >>> chain = excp.Chain(roles=excp.Roles("model", "optimizer/m", "optimizer/v"))
    """

    weights: str
    first_moment: str | None = None
    second_moment: str | None = None


class ParameterPaths(NamedTuple):
    """Where a weight and its moments are in a state."""

    weight: Path
    first: Path | None = None
    second: Path | None = None


def find_parameters(flat: trees.Flat, roles: Roles | None) -> list[ParameterPaths]:
    """The weights of a state with their moments, in the order of its leaves."""
    shapes = {path: leaf.shape for path, leaf in flat.leaves.items() if _is_float(leaf)}
    moments, weights = _by_structure(flat, shapes) if roles is None else _by_name(roles, shapes)
    found: dict[Path, dict[str, Path]] = {path: {} for path in shapes if path in weights}
    for (order, moment_root), weight_root in moments.items():
        for suffix in _under(moment_root, shapes):
            if weight_root + suffix in found:
                found[weight_root + suffix].setdefault(order, moment_root + suffix)
    return [ParameterPaths(weight, **paths) for weight, paths in found.items()]


Shapes = dict[Path, tuple[int, ...]]
Mirrors = dict[tuple[str, Path], Path]
"""For each moment tree, given by its order and its root, the root of the weights that it mirrors."""


def _by_name(roles: Roles, shapes: Shapes) -> tuple[Mirrors, set[Path]]:
    def root_of(name: str) -> Path:
        root = tuple(part for part in name.split("/") if part)
        if not _under(root, shapes):
            present = ", ".join(sorted({trees.path_name(path[:2]) for path in shapes})[:8])
            raise CheckpointError(f"The state has no floating-point array under {name!r}. It has: {present}.")
        return root

    weight_root = root_of(roles.weights)
    named = {"first": roles.first_moment, "second": roles.second_moment}
    moments = {(order, root_of(name)): weight_root for order, name in named.items() if name is not None}
    for _, root in moments:
        if root == weight_root or not _mirrors(_under(root, shapes), weight_root, shapes):
            raise CheckpointError(
                f"{trees.path_name(root)} does not mirror the names and shapes of "
                f"{trees.path_name(weight_root)}, so it cannot hold its moments. Check the roles."
            )
    weights = {weight_root + suffix for suffix in _under(weight_root, shapes)}
    return moments, {path for path in weights if not any(path[: len(root)] == root for _, root in moments)}


def _by_structure(flat: trees.Flat, shapes: Shapes) -> tuple[Mirrors, set[Path]]:
    """Finds moments as Optax keeps them: in a field `mu`, `nu` or `trace` that mirrors the weights."""
    nodes = {path[:length] for path in flat.leaves for length in range(len(path) + 1)}

    def is_moment_field(field: Path) -> bool:
        """Whether this is an optimizer's field. A model or a normaliser may have a `mu` too."""
        parent = field[:-1]
        if field[-1] not in MOMENT_FIELDS or "params" in parent:
            return False
        siblings = {name for name in ("mu", "nu", "count", "params") if (*parent, name) in nodes}
        return parent in flat.optax_nodes or any(map(OPTIMIZER_KEY.search, parent)) or siblings > {"mu", "nu"}

    candidates: dict[Path, Shapes] = defaultdict(dict)
    for path, shape in shapes.items():
        root = next(filter(is_moment_field, (path[: length + 1] for length in range(len(path)))), None)
        if root and path[:-1] not in flat.nnx_params:
            candidates[root][path[len(root) :]] = shape
    in_moments = {root + suffix for root, members in candidates.items() for suffix in members}
    others = {path: shape for path, shape in shapes.items() if path not in in_moments}

    mirrored = {root: _mirrored_root(root, members, others) for root, members in candidates.items()}
    claims = {
        root: [found + suffix for suffix in candidates[root]]
        for root, found in mirrored.items()
        if found is not None
    }
    claimed = Counter((root[-1], path) for root, paths in claims.items() for path in paths)
    moments: Mirrors = {}
    weights: set[Path] = set()
    for root, paths in claims.items():
        if all(claimed[root[-1], path] == 1 for path in paths):  # two optimizers cannot both be right
            moments[MOMENT_FIELDS[root[-1]], root] = mirrored[root] or ()
            weights.update(paths)

    # Frozen weights have no moments, and neither has any weight under plain SGD.
    named = {path[: path.index("params") + 1] for path in others if "params" in path[:3]}
    roots = [root for root in named if len(root) == min(map(len, named))]
    if len(roots) == 1:
        weights.update(roots[0] + suffix for suffix in _under(roots[0], others))
    weights.update(path for path in others if path[:-1] in flat.nnx_params and "opt_state" not in path)
    return moments, weights


def _mirrored_root(moment_root: Path, members: Shapes, others: Shapes) -> Path | None:
    """Finds the weights of a moment tree, or None if several trees fit equally well."""
    sample = next(iter(members))
    roots = [path[: len(path) - len(sample)] for path in others if path[len(path) - len(sample) :] == sample]
    # The optimizer's other fields, such as a running maximum, have the same shapes but are no weights.
    outside = [root for root in roots if root[:-1] != moment_root[:-1] or root[-1:] in [(), ("params",)]]
    roots = [root for root in outside if _mirrors(members, root, others)]

    def plausibility(root: Path) -> tuple[bool, bool, int]:
        shared = next(
            (i for i, pair in enumerate(zip(root, moment_root, strict=False)) if len(set(pair)) > 1), 0
        )
        return "opt_state" not in root, bool(root) and root[-1] in WEIGHT_FIELDS, shared

    best = [root for root in roots if plausibility(root) == max(map(plausibility, roots))]
    return best[0] if len(best) == 1 else None


def _mirrors(members: Shapes, root: Path, shapes: Shapes) -> bool:
    return all(shapes.get(root + suffix) == shape for suffix, shape in members.items())


def _under(root: Path, shapes: Shapes) -> Shapes:
    return {path[len(root) :]: shape for path, shape in shapes.items() if path[: len(root)] == root}


def _is_float(leaf: object) -> bool:
    return trees.is_array(leaf) and str(getattr(leaf, "dtype", None)) in LOSSY_DTYPES
