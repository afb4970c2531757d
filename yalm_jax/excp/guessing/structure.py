"""Finds weights and moments by a state's keys, types and shapes, in time that grows with its leaves."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import trees
from yalm_jax.excp.arrays.roles import LOSSY_DTYPES, Roles, StateRoles, WeightPaths
from yalm_jax.excp.arrays.trees import Path

MOMENT_FIELDS = {
    "mu": "first",
    "trace": "first",
    "nu": "second",
    "nu_max": "second",
    "sum_of_squares": "second",
    "v": "second",
    "ema": "first",
    "acc_grads": "first",
}
"""Optax's names. Where several fit one weight, the earlier is its own."""
WEIGHT_FIELDS = ("params", "model")
OPTIMIZER_KEY = re.compile(r"(^|_)(opt|optim|optimi[sz]er|adamw?|lamb)s?(_|\d|$)")
PLACEHOLDERS = ((), (1,))
"""The shapes of the single number that stands where Adafactor has factored a matrix's moment."""

Tree = dict[Path, Path]
"""A subtree's floating-point arrays: the path of each in the state, by its path within the subtree."""
Signature = tuple[tuple[Path, tuple[int, ...]], ...]
"""A tree's names and shapes. A tree that has them all *mirrors* it."""


class Moment(NamedTuple):
    """A tree of first or second moments."""

    order: str
    root: Path
    leaves: Tree
    hosts: list[Tree]
    """The trees whose moments it may hold. Moments of one signature share this list."""
    preferred: list[list[Tree]]
    """The hosts again, in shared lists that may overlap, the likeliest first."""
    is_typed: bool = False
    """Whether a class of Optax's says what it is, and not just a name."""


class Mirrors(NamedTuple):
    """Trees of the same names and shapes, at least one of which holds weights. Both are by root."""

    outside: dict[Path, Tree]
    """Those outside any optimizer's state."""
    inside: dict[Path, Tree]
    """The others, which can only be copies."""
    optimizers: int


@dataclasses.dataclass(frozen=True)
class Structure:
    """What a state's keys, types and shapes tell. The rest takes a look at its values."""

    weights: set[Path]
    """Those that are certain."""
    moments: list[Moment]
    mirrors: list[Mirrors]
    is_named: bool = False
    """Whether the user has said what the moments are."""


def find_structure(flat: trees.Flat, roles: Roles | None, item: str = "") -> Structure:
    """`item` is the name under which the state is saved."""
    finder = _Finder(flat)
    return finder.by_roles(roles) if roles else finder.by_itself(item)


def pair(weights: Iterable[Path], moments: Iterable[Moment]) -> StateRoles:
    """Gives each moment to the likeliest of its hosts that is a weight and has none of that order yet."""
    found: dict[Path, dict[str, Path]] = {path: {} for path in weights}
    others, hosted = {}, set[Path]()
    # These are by the identity of a shared list, so that each list is gone through once for a name.
    has_weights: dict[tuple[int, Path, str], bool] = {}
    untried: dict[tuple[int, Path, str], Iterator[Tree]] = {}

    def free_host(moment: Moment, name: Path) -> Path | None:
        for hosts in moment.preferred:
            for host in untried.setdefault((id(hosts), name, moment.order), iter(hosts)):
                if host[name] in found and moment.order not in found[host[name]]:
                    return host[name]
        return None

    for moment in moments:
        for name, path in moment.leaves.items():
            if (key := (id(moment.hosts), name, moment.order)) not in has_weights:
                mirrored = [host[name] for host in moment.hosts if host[name] in found]
                has_weights[key] = bool(mirrored)
                hosted.update(mirrored)
                if moment.order == "second":
                    for weight in mirrored:
                        found[weight].setdefault("guide", path)
            if (owner := free_host(moment, name)) is not None:
                found[owner][moment.order] = path
            elif has_weights[key] or not moment.hosts:
                others[path] = moment.order

    def described(weight: Path, own: dict[str, Path]) -> WeightPaths:
        first, second = own.get("first"), own.get("second")
        is_copy = weight in hosted and not (first or second)
        return WeightPaths(weight, first, second, None if second else own.get("guide"), is_copy)

    return StateRoles([described(weight, own) for weight, own in found.items()], others)


class _Finder:
    """Its *keys* are paths without the `value` that ends those of NNX, so that a plain copy mirrors them."""

    def __init__(self, flat: trees.Flat) -> None:
        self._shapes = {
            path: leaf.shape
            for path, leaf in flat.leaves.items()
            if str(getattr(leaf, "dtype", "")) in LOSSY_DTYPES
        }
        self._paths = {path[:-1] if path[-1:] == ("value",) else path: path for path in self._shapes}
        self._nodes = {path[:length] for path in flat.leaves for length in range(len(path) + 1)}
        self._nnx_params = {path for path, kind in flat.node_types.items() if _is_nnx_param(kind)}
        self._optax_nodes = {
            path for path, kind in flat.node_types.items() if kind.__module__.startswith("optax.")
        }
        self._fields: dict[Path, Tree] = defaultdict(dict)
        self._others: dict[Path, Path] = {}
        for key, path in self._paths.items():
            root = next(filter(self._is_moment_field, (key[: n + 1] for n in range(len(key)))), None)
            if root and key not in self._nnx_params:
                self._fields[root][key[len(root) :]] = path
            else:
                self._others[key] = path

        # The roots under which a name is found: with a given shape, and (under None) with any.
        self._roots: dict[tuple[Path, tuple[int, ...] | None], list[Path]] = defaultdict(list)
        for key, path in self._others.items():
            for length in range(len(key) + 1):
                self._roots[key[length:], self._shapes[path]].append(key[:length])
                self._roots[key[length:], None].append(key[:length])
        self._fields_by_signature = self._by_signature(self._fields.items())

    def by_itself(self, item: str) -> Structure:
        certain = self._certain_trees(item)
        weights = {path for tree in certain for path in tree.values()}

        # For each set of trees that mirror one another, how many times each field has each name.
        claims: dict[tuple[Path, ...], Counter[tuple[str, Path]]] = defaultdict(Counter)
        for signature, fields in self._fields_by_signature.items():
            counts = claims[tuple(sorted(self._mirroring(signature, fields)))]
            counts.update((field[-1], name) for field in fields for name, _ in signature)
        for signature, count in Counter(map(self._signature, certain)).items():
            counts = claims[tuple(sorted(self._mirroring(signature, [])))]
            counts.update({("", name): count for name, _ in signature})

        mirrors = []
        for roots, counts in claims.items():
            found = {root: {name: self._others[root + name] for _, name in counts} for root in roots}
            outside = {root: found[root] for root in roots if not self._is_in_optimizer(root)} or found
            inside = {root: found[root] for root in roots if root not in outside}
            if len(outside) == 1:
                weights.update(*(tree.values() for tree in outside.values()))
            if len(found) > 1 and len(set(map(self._signature, found.values()))) == 1:
                mirrors.append(Mirrors(outside, inside, max(counts.values())))
        return Structure(weights, self._moments(weights), mirrors)

    def by_roles(self, roles: Roles) -> Structure:
        named = [("first", root) for root in _roots_of(roles.first_moment)]
        named += [("second", root) for root in _roots_of(roles.second_moment)]
        weight_roots = _roots_of(roles.weights)
        subtrees = self._named_trees([*weight_roots, *(root for _, root in named)])
        moments = self._named_moments(named, weight_roots, subtrees)
        given = {path: "a weight" for root in weight_roots for path in subtrees[root].values()}
        given |= {path: f"a {moment.order} moment" for moment in moments for path in moment.leaves.values()}
        weights = {path for path, role in given.items() if role == "a weight"}

        found = self._moments(weights)
        for moment in found:
            role = f"a {moment.order} moment"
            for path in moment.leaves.values():
                if given.get(path, role) != role:
                    raise CheckpointError(
                        f"The roles make {given[path]} of {trees.path_name(path)}, which is {role}, and "
                        "training could not go on from that. Name only the weights' subtrees as weights, "
                        "or leave the roles out."
                    )
        is_open = not named and not isinstance(roles.weights, str)
        return Structure(weights, found if is_open else moments, [], is_named=bool(named))

    def _certain_trees(self, item: str) -> list[Tree]:
        """The weights that a name or a type gives away. Frozen ones have no moments to show them."""
        named = {key[: key.index("params") + 1] for key in self._others if "params" in key[:3]}
        shallowest = min(map(len, named), default=0)
        roots = [root for root in named if len(root) == shallowest]
        is_plain = not (
            roots or self._fields or self._nnx_params or any(map(self._is_in_optimizer, self._others))
        )
        if is_plain and item in WEIGHT_FIELDS:
            roots = [()]
        by_name = list(_under(roots, self._others).values()) if len(roots) == 1 else []
        by_type: dict[Path, Tree] = defaultdict(dict)
        for key, path in self._others.items():
            if key in self._nnx_params and "opt_state" not in key:
                by_type[key[:1]][key[1:]] = path
        return [*by_name, *by_type.values()]

    def _moments(self, weights: set[Path]) -> list[Moment]:
        """The optimizers' fields that mirror some tree."""
        moments = {}
        for signature, fields in self._fields_by_signature.items():
            names = [name for name, _ in signature]
            hosts = {
                root: {name: self._others[root + name] for name in names}
                for root in self._mirroring(signature, fields)
            }
            shared, buckets = list(hosts.values()), self._by_likelihood(hosts, weights)
            whole = [name for name, shape in signature if all(self._shapes[h[name]] == shape for h in shared)]
            for field in fields:
                parent, tree = field[:-1], self._fields[field]
                # Adam's state may be an item of its own, with the weights in another.
                if not hosts and (weights or () in tree or not self._has(parent, "count", "mu", "nu")):
                    continue
                ranks = [(rank, field[:n]) for rank in range(4) for n in range(len(field), -1, -1)]
                moments[field] = Moment(
                    order=MOMENT_FIELDS[field[-1]],
                    root=field,
                    leaves={name: tree[name] for name in whole},
                    hosts=shared,
                    preferred=[buckets[rank] for rank in ranks if rank in buckets],
                    is_typed=parent in self._optax_nodes,
                )
        in_order = sorted(self._fields, key=lambda field: list(MOMENT_FIELDS).index(field[-1]))
        return [moments[field] for field in in_order if field in moments]

    def _by_likelihood(
        self, hosts: dict[Path, Tree], weights: set[Path]
    ) -> dict[tuple[int, Path], list[Tree]]:
        """The hosts under each node, by rank: certain weights come first, then those outside an optimizer."""
        buckets = defaultdict(list)
        for root in sorted(hosts, key=lambda root: "".join(root[-1:]) not in WEIGHT_FIELDS):
            is_certain = next(iter(hosts[root].values())) in weights
            rank = (0 if is_certain else 2) + self._is_in_optimizer(root)
            for length in range(len(root) + 1):
                buckets[rank, root[:length]].append(hosts[root])
        return buckets

    def _named_moments(
        self, named: list[tuple[str, Path]], weight_roots: list[Path], subtrees: dict[Path, Tree]
    ) -> list[Moment]:
        moment_roots = {root for _, root in named}
        candidates = [subtrees[root] for root in dict.fromkeys(weight_roots) if root not in moment_roots]
        hosts: dict[Signature, list[Tree]] = {}
        moments = []
        for order, root in named:
            if (signature := self._signature(subtrees[root])) not in hosts:
                hosts[signature] = [
                    tree
                    for tree in candidates
                    if all(name in tree and self._shapes[tree[name]] == shape for name, shape in signature)
                ]
            if not hosts[signature]:
                weights = " or ".join(map(trees.path_name, weight_roots))
                raise CheckpointError(
                    f"{trees.path_name(root)} does not mirror the names and shapes of {weights}, so it "
                    "cannot hold moments. Check the roles."
                )
            moments.append(Moment(order, root, subtrees[root], hosts[signature], [hosts[signature]]))
        return moments

    def _named_trees(self, roots: list[Path]) -> dict[Path, Tree]:
        # A root may also be spelt with its `value`.
        found = _under(roots, {path: path for path in self._shapes}) | _under(roots, self._paths)
        for root in roots:
            if root not in found:
                present = ", ".join(sorted({trees.path_name(key[:2]) for key in self._paths})[:8])
                raise CheckpointError(
                    f"The state has no floating-point array under {'/'.join(root)!r}. It has: {present}."
                )
        return found

    def _is_moment_field(self, field: Path) -> bool:
        """Whether this is an optimizer's field. A model or a normaliser may have a `mu` too."""
        parent, name = field[:-1], field[-1]
        if name not in MOMENT_FIELDS or "params" in parent:
            return False
        if name == "v":
            return self._has(parent, "v_row", "v_col")
        if name == "ema":  # Adafactor's momentum. Elsewhere it may as well be an average of the weights.
            return self._has(parent, "count") and self._has((*parent[:-1], "0"), "v_row", "v_col")
        siblings = [("count", "mu", "nu"), ("mu", "nu", "params"), ("mini_step", "acc_grads")]
        # As stock Orbax restores Lion's state. A normaliser's would be one array, and not a tree.
        is_in_chain = (
            "".join(parent[-1:]).isdecimal() and self._has(parent, "count") and field not in self._paths
        )
        return (
            self._is_in_optimizer(parent, directly=True)
            or is_in_chain
            or any(self._has(parent, *fields) for fields in siblings)
        )

    def _is_in_optimizer(self, node: Path, directly: bool = False) -> bool:
        above = [node] if directly else [node[:length] for length in range(len(node))]
        return any(map(OPTIMIZER_KEY.search, node)) or not self._optax_nodes.isdisjoint(above)

    def _has(self, node: Path, *fields: str) -> bool:
        return all((*node, field) in self._nodes for field in fields)

    def _signature(self, tree: Tree) -> Signature:
        return tuple((name, self._shapes[path]) for name, path in tree.items())

    def _by_signature(self, subtrees: Iterable[tuple[Path, Tree]]) -> dict[Signature, list[Path]]:
        roots = defaultdict(list)
        for root, tree in subtrees:
            roots[self._signature(tree)].append(root)
        return roots

    def _mirroring(self, signature: Signature, fields: list[Path]) -> list[Path]:
        """The roots of the subtrees that have a signature, other than the siblings of these fields."""
        wanted = {name: None if name and shape in PLACEHOLDERS else shape for name, shape in signature}
        parents = {field[:-1] for field in fields}

        def has(key: Path, shape: tuple[int, ...] | None) -> bool:
            return key in self._others and shape in (None, self._shapes[self._others[key]])

        return [
            root
            for root in min((self._roots[entry] for entry in wanted.items()), key=len)
            if (root[:-1] not in parents or root[-1:] in [(), ("params",)])
            and all(has(root + name, shape) for name, shape in wanted.items())
        ]


def _is_nnx_param(kind: type) -> bool:
    """By name, because this package does not import Flax."""
    return any(base.__name__ == "Param" and base.__module__.startswith("flax.") for base in kind.__mro__)


def _roots_of(paths: str | Iterable[str] | None) -> list[Path]:
    """The subtrees that one argument of `Roles` names."""
    names = [paths] if isinstance(paths, str) else paths or []
    return [tuple(filter(None, name.split("/"))) for name in names]


def _under(roots: list[Path], paths: dict[Path, Path]) -> dict[Path, Tree]:
    """The tree under each of the roots that has any of these keys."""
    wanted, found = set(roots), defaultdict[Path, Tree](dict)
    for key, path in paths.items():
        for length in range(len(key) + 1):
            if key[:length] in wanted:
                found[key[:length]][key[length:]] = path
    return dict(found)
