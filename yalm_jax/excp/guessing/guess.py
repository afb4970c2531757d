"""The roles that a state's structure shows, and those that only samples of its values can settle."""

from yalm_jax.excp.arrays import trees
from yalm_jax.excp.arrays.roles import Roles, StateRoles
from yalm_jax.excp.arrays.trees import PyTree
from yalm_jax.excp.guessing.structure import find_structure, pair


def optax_roles(state: PyTree, weights: str = "params") -> StateRoles:
    """The roles in a state whose weights are under one path, and whose optimizer is any of Optax's kind.

    It reads no values, so the state may be abstract. A first moment counts only if a class of Optax's holds
    it, or if a second moment lies beside it.
    """
    flat = trees.flatten(state)
    structure = find_structure(flat, Roles([weights]))
    with_second = {moment.root[:-1] for moment in structure.moments if moment.order == "second"}
    moments = [moment for moment in structure.moments if moment.is_typed or moment.root[:-1] in with_second]
    return pair([path for path in flat.leaves if path in structure.weights], moments)
