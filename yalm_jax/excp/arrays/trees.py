"""Pytrees as paths and leaves, with a JSON skeleton that rebuilds them without their classes."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from yalm_jax.errors import CheckpointError

Path = tuple[str, ...]
"""The keys from a tree's root to one of its nodes."""
PyTree: TypeAlias = Any
Leaf: TypeAlias = Any
"""An array, a random key or a Python value."""
Value = bool | int | float | str | bytes
"""A Python leaf, which the manifest holds itself."""
Skeleton: TypeAlias = Any
"""A tree's structure as JSON: None, "leaf", or a kind of node with its children by key."""
MAX_DEPTH = 100
NUMERIC_TYPE = re.compile(r"bool|bfloat16|(u?int|float|complex)\d+(_e\w+)?")
_SEQUENCES = {"list": list, "tuple": tuple}
_LEAF = "leaf"


@dataclasses.dataclass
class Flat:
    """A flattened pytree, with the type of each node that is no leaf."""

    skeleton: Skeleton = None
    leaves: dict[Path, Leaf] = dataclasses.field(default_factory=dict)
    node_types: dict[Path, type] = dataclasses.field(default_factory=dict)


def path_name(path: Path) -> str:
    return "/".join(path) or "the root"


def path_of(keys: tuple[Any, ...]) -> Path:
    return tuple(str(_plain_key(key)) for key in keys)


def flatten(tree: PyTree) -> Flat:
    flat = Flat()

    def visit(node: PyTree, path: Path) -> Skeleton:
        if len(path) > MAX_DEPTH:
            raise CheckpointError(f"The state nests deeper than {MAX_DEPTH} levels at {path_name(path[:5])}.")
        if node is None:
            return None
        children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        if children and not children[0][0]:
            if is_function(node):
                return None
            if path in flat.leaves:
                raise CheckpointError(
                    f"Two leaves of the state are both named {path_name(path)}. Rename one."
                )
            flat.leaves[path] = node
            return _LEAF
        flat.node_types[path] = type(node)
        entries = [[_plain_key(key), visit(child, path + path_of((key,)))] for (key,), child in children]
        return [type(node).__name__ if type(node) in _SEQUENCES.values() else "dict", entries]

    flat.skeleton = visit(tree, ())
    return flat


def leaf_paths(skeleton: Skeleton, path: Path = ()) -> list[Path]:
    """The leaves' paths in stored order. It raises `ValueError` for a skeleton that is unsafe to rebuild."""
    if skeleton is None or skeleton == _LEAF:
        return [path] if skeleton else []
    kind, entries = skeleton
    if kind not in ("dict", *_SEQUENCES) or len(path) > MAX_DEPTH:
        raise ValueError("the tree has an unknown kind of node, or nests too deep")
    if any(type(key) not in (str, int) for key, _ in entries):
        raise ValueError("the tree has a key that is neither text nor an integer")
    return [leaf for key, child in entries for leaf in leaf_paths(child, (*path, str(key)))]


def rebuild(skeleton: Skeleton, leaves: Mapping[Path, Leaf], path: Path = ()) -> PyTree:
    """Builds the tree from dicts, lists and tuples. Any other node becomes a dict of its fields."""
    if skeleton is None or skeleton == _LEAF:
        return leaves[path] if skeleton else None
    kind, entries = skeleton
    children = {key: rebuild(child, leaves, (*path, str(key))) for key, child in entries}
    return children if kind == "dict" else _SEQUENCES[kind](children.values())


def prune(skeleton: Skeleton, keep: set[Path], path: Path = ()) -> Skeleton:
    """Drops branches without a kept leaf. In a sequence they become None, so that positions hold."""
    if skeleton is None or skeleton == _LEAF:
        return skeleton if path in keep else None
    kind, entries = skeleton
    pruned = [[key, prune(child, keep, (*path, str(key)))] for key, child in entries]
    kept = [entry for entry in pruned if entry[1] is not None]
    return [kind, kept if kind == "dict" else pruned] if kept else None


def is_function(leaf: Leaf) -> bool:
    """Whether this is code, such as an Equinox module's activation. A target supplies that again."""
    return callable(leaf) and (hasattr(leaf, "__name__") or isinstance(leaf, functools.partial))


def is_key(leaf: Leaf) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_array(leaf: Leaf) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _plain_key(key: Any) -> str | int:
    value = next((getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field)), key)
    return value if type(value) is int else str(value)
