"""Tells the weights among a step's tensors from their moments, and finds which belong together."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from yalm_jax.convert.history.layout import StoredTensor

SAMPLE = 1 << 14
MOMENTS = {"first": "exp_avg|momentum_buffer", "second": "(?<!max_)exp_avg_sq|square_avg"}
"""PyTorch's names."""
SHORT_NAMES = {"first": "mu", "second": "nu"}
"""These count only within an optimizer's state."""
_OPTIMIZER = re.compile(r"^([^./]*[./])?(opt|opt_state|optim[a-z_]*|adamw?)[./]", re.IGNORECASE)
_STATISTIC = re.compile(r"running_(mean|var)$")

Slot = dict[str, StoredTensor]
"""The moments of one weight, by order: "first" and "second"."""


class Prefixes(NamedTuple):
    """How the names of a step's tensors begin, if the user says so."""

    weights: str
    first: str | None
    second: str | None


class Sorted(NamedTuple):
    """A step's tensors by role, under names that are the same in every step."""

    weights: dict[str, StoredTensor]
    slots: dict[str, Slot]
    others: dict[str, StoredTensor]


def sort_tensors(tensors: list[StoredTensor], prefixes: Prefixes | None) -> Sorted:
    found, taken = Sorted({}, defaultdict(dict), {}), set()
    for tensor in tensors:
        name = tensor.name
        while name in taken:  # by another file
            name = re.sub(r"\d+", "", tensor.file.stem) + f":{name}"
        taken.add(name)
        role, slot = _by_prefix(name, prefixes) if prefixes else _by_name(name, tensor.file.name)
        if role == "weights":
            found.weights[name] = tensor
        elif role and role not in found.slots[slot]:
            found.slots[slot][role] = tensor
        else:
            found.others[name] = tensor
    return found


def match_slots(step: Sorted, neighbour: Mapping[str, StoredTensor]) -> dict[str, str]:
    """The weight of each slot, given the weights of the step before or after.

    PyTorch numbers its slots in an order that no file records. But a weight moves along its own momentum
    and not along another's. A wrong match would only cost bits, since every tensor returns to its place.
    """
    matches: dict[str, str] = {}
    by_shape = defaultdict(list)
    for name, slot in step.slots.items():
        if len(shapes := {moment.shape for moment in slot.values()}) == 1:
            by_shape[shapes.pop()].append(name)
    for shape, slots in by_shape.items():
        if not (weights := [name for name, weight in step.weights.items() if weight.shape == shape]):
            continue
        earlier = {
            name: neighbour[name] for name in weights if name in neighbour and neighbour[name].shape == shape
        }
        moves = [
            _direction(_sample(step.weights[n]) - _sample(earlier.get(n, step.weights[n]))) for n in weights
        ]
        momenta = [
            _direction(_sample(step.slots[name].get("first") or step.slots[name]["second"])) for name in slots
        ]
        scores = abs(np.array(momenta) @ np.array(moves).T)
        scores += [
            [slot.endswith(weight.partition(".")[2] or weight) for weight in weights] for slot in slots
        ]
        free = set(weights)
        for row, column in zip(*np.unravel_index(np.argsort(-scores, None), scores.shape), strict=True):
            if weights[column] in free and slots[row] not in matches:
                matches[slots[row]] = weights[column]
                free.remove(weights[column])
                if len(free) == max(0, len(weights) - len(slots)):
                    break
    return matches


def _by_name(name: str, file_name: str) -> tuple[str | None, str]:
    """A tensor's role, and its name without the part that gives that."""
    is_optimizers = "optim" in file_name.lower() or _OPTIMIZER.match(name)
    for role, torch_names in MOMENTS.items():
        names = f"{torch_names}|{SHORT_NAMES[role]}" if is_optimizers else torch_names
        if match := re.search(rf"(^|[./_])({names})(?=$|[./])", name):
            return role, name[: match.start()] + name[match.end() :]
    return None if is_optimizers or _STATISTIC.search(name) else "weights", name


def _by_prefix(name: str, prefixes: Prefixes) -> tuple[str | None, str]:
    for role in ("second", "first", "weights"):
        prefix = getattr(prefixes, role)
        if prefix is not None and f"{name}.".replace("/", ".").startswith(
            prefix and f"{prefix}.".replace("/", ".")
        ):
            return role, name[len(prefix) :]
    return None, name


def _sample(tensor: StoredTensor) -> np.ndarray:
    entries = tensor.map().reshape(-1)
    return np.array(entries[:: entries.size // SAMPLE | 1], np.float32)


def _direction(values: np.ndarray) -> np.ndarray:
    """The signs, as a unit vector. The sizes would let a few entries decide."""
    signs = np.sign(np.nan_to_num(values))
    return signs / (np.linalg.norm(signs) or 1)
