"""Finds weights and moments by a state's keys, types and shapes."""

import re
from collections import Counter, defaultdict

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import trees
from yalm_jax.excp.arrays.roles import LOSSY_DTYPES, Mirrors, Moment, Roles, Structure, Tree, roots_of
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


def find_structure(flat: trees.Flat, roles: Roles | None, item: str = "") -> Structure:
    """`item` is the name under which the state is saved."""
    finder = _Finder(flat)
    return finder.by_roles(roles) if roles else finder.by_itself(item)


class _Finder:
    """Its *keys* are paths without the `value` that ends those of NNX, so that a plain copy mirrors them."""

    def __init__(self, flat: trees.Flat) -> None:
        floats = [
            path for path, leaf in flat.leaves.items() if str(getattr(leaf, "dtype", "")) in LOSSY_DTYPES
        ]
        self._flat = flat
        self._paths = {path[: -1 if path[-1:] == ("value",) else None]: path for path in floats}
        self._nodes = {path[:length] for path in flat.leaves for length in range(len(path) + 1)}
        self._fields: dict[Path, Tree] = defaultdict(dict)
        self._others: dict[Path, Path] = {}
        for key, path in self._paths.items():
            root = next(filter(self._is_moment_field, (key[: n + 1] for n in range(len(key)))), None)
            if root and key not in flat.nnx_params:
                self._fields[root][key[len(root) :]] = path
            else:
                self._others[key] = path

    def by_itself(self, item: str) -> Structure:
        # Frozen weights have no moments, and neither has any weight under plain SGD.
        named = {key[: key.index("params") + 1] for key in self._others if "params" in key[:3]}
        roots = [root for root in named if len(root) == min(map(len, named))]
        is_plain = not (
            roots or self._fields or self._flat.nnx_params or any(map(self._is_in_optimizer, self._others))
        )
        if is_plain and item in WEIGHT_FIELDS:
            roots = [()]
        certain = [_under(roots[0], self._others)] if len(roots) == 1 else []
        params = [key for key in self._others if key in self._flat.nnx_params and "opt_state" not in key]
        for top in dict.fromkeys(key[:1] for key in params):
            certain.append({key[1:]: self._others[key] for key in params if key[:1] == top})
        weights = {path for tree in certain for path in tree.values()}

        # For each set of trees that mirror one another, how many times each field has each name.
        claims: dict[tuple[Path, ...], Counter[tuple[str, Path]]] = defaultdict(Counter)
        for root, tree in [*self._fields.items(), *((("", ""), tree) for tree in certain)]:
            claims[tuple(sorted(self._mirroring(tree, root)))].update((root[-1], name) for name in tree)
        mirrors = []
        for mirroring, counts in claims.items():
            outside = [root for root in mirroring if not self._is_in_optimizer(root)] or list(mirroring)
            ordered = [*outside, *(root for root in mirroring if root not in outside)]
            found = [{name: self._others[root + name] for _, name in counts} for root in ordered]
            if len(outside) == 1:
                weights.update(found[0].values())
            if len(found) > 1 and all(tree == self._same_shaped(tree, found[0]) for tree in found):
                mirrors.append(Mirrors(found, len(outside), max(counts.values())))
        return Structure(frozenset(weights), self._moments(weights), mirrors)

    def by_roles(self, roles: Roles) -> Structure:
        named = [("first", root) for root in roots_of(roles.first_moment)]
        named += [("second", root) for root in roots_of(roles.second_moment)]
        roots = {root: self._named_tree(root) for root in roots_of(roles.weights)}
        moments = []
        for order, root in named:
            tree = self._named_tree(root)
            hosts = [host for at, host in roots.items() if at != root and self._fits(tree, host)]
            if not hosts or tree != self._same_shaped(tree, hosts[0]):
                raise CheckpointError(
                    f"{trees.path_name(root)} does not mirror the names and shapes of "
                    f"{' or '.join(map(trees.path_name, roots))}, so it cannot hold moments. Check the roles."
                )
            moments.append(Moment(order, root, tree, hosts))
        given = {path: "a weight" for tree in roots.values() for path in tree.values()}
        given |= {path: f"a {moment.order} moment" for moment in moments for path in moment.leaves.values()}
        weights = {path for path, role in given.items() if role == "a weight"}

        found = self._moments(weights)
        for moment in found:
            for path in moment.leaves.values():
                if given.get(path, role := f"a {moment.order} moment") != role:
                    raise CheckpointError(
                        f"The roles make {given[path]} of {trees.path_name(path)}, which is {role}, and "
                        "training could not go on from that. Name only the weights' subtrees as weights, "
                        "or leave the roles out."
                    )
        is_open = not named and not isinstance(roles.weights, str)
        return Structure(frozenset(weights), found if is_open else moments, [], is_named=bool(named))

    def _moments(self, weights: set[Path]) -> list[Moment]:
        moments = []
        for root in sorted(self._fields, key=lambda root: list(MOMENT_FIELDS).index(root[-1])):
            tree, parent = self._fields[root], root[:-1]
            hosts = self._hosts(root, weights)
            if hosts:
                tree = self._same_shaped(tree, hosts[0])
                hosts = [host for host in hosts if tree == self._same_shaped(tree, host)]
            # Adam's state may be an item of its own, with the weights in another.
            elif weights or () in tree or not self._has(parent, "count", "mu", "nu"):
                continue
            moments.append(
                Moment(MOMENT_FIELDS[root[-1]], root, tree, hosts, parent in self._flat.optax_nodes)
            )
        return moments

    def _hosts(self, field: Path, weights: set[Path]) -> list[Tree]:
        """The trees that a moment mirrors, the likeliest to be its weights first."""
        tree = self._fields[field]

        def likelihood(root: Path) -> tuple[int, ...]:
            shared = next((n for n, key in enumerate(root) if field[n : n + 1] != (key,)), len(root))
            is_certain = self._others[root + next(iter(tree))] in weights
            return is_certain, not self._is_in_optimizer(root), shared, "".join(root[-1:]) in WEIGHT_FIELDS

        roots = sorted(self._mirroring(tree, field), key=likelihood, reverse=True)
        return [{name: self._others[root + name] for name in tree} for root in roots]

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
        return any(map(OPTIMIZER_KEY.search, node)) or not self._flat.optax_nodes.isdisjoint(above)

    def _has(self, node: Path, *fields: str) -> bool:
        return all((*node, field) in self._nodes for field in fields)

    def _mirroring(self, tree: Tree, field: Path) -> list[Path]:
        """The roots of the subtrees that have a field's names and shapes, other than its siblings."""
        name = next(iter(tree))
        roots = [key[: len(key) - len(name)] for key in self._others if key[len(key) - len(name) :] == name]
        return [
            root
            for root in roots
            if (root[:-1] != field[:-1] or root[-1:] in [(), ("params",)])
            and all(root + name in self._others for name in tree)
            and self._fits(tree, {name: self._others[root + name] for name in tree})
        ]

    def _fits(self, tree: Tree, host: Tree) -> bool:
        """Where Adafactor has factored a matrix's moment, a single number stands in its place."""
        shapes = {name: self._flat.leaves[path].shape for name, path in tree.items()}
        return all(
            name in host and (shape == self._flat.leaves[host[name]].shape or (name and shape in [(), (1,)]))
            for name, shape in shapes.items()
        )

    def _same_shaped(self, tree: Tree, host: Tree) -> Tree:
        leaves = self._flat.leaves
        return {name: path for name, path in tree.items() if leaves[path].shape == leaves[host[name]].shape}

    def _named_tree(self, root: Path) -> Tree:
        if not (
            tree := _under(root, self._paths) or _under(root, {path: path for path in self._paths.values()})
        ):
            present = ", ".join(sorted({trees.path_name(key[:2]) for key in self._paths})[:8])
            raise CheckpointError(
                f"The state has no floating-point array under {'/'.join(root)!r}. It has: {present}."
            )
        return tree


def _under(root: Path, paths: dict[Path, Path]) -> Tree:
    return {key[len(root) :]: path for key, path in paths.items() if key[: len(root)] == root}
