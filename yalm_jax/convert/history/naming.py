"""Tells the weights among a step's tensors from their moments, and finds which belong together."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from yalm_jax.convert.history.layout import StoredTensor

SAMPLE = 1 << 14
MAX_PREFIXES = 16
CANDIDATES = 256
"""The weights that are kept in mind for each slot, and the slots that are scored at one time."""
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
    found = Sorted({}, defaultdict(dict), {})
    for name, tensor in _uniquely_named(tensors).items():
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
    for slot, moments in step.slots.items():
        if len(shapes := {moment.shape for moment in moments.values()}) == 1:
            by_shape[shapes.pop()].append(slot)
    for shape, slots in by_shape.items():
        if not (weights := [name for name, weight in step.weights.items() if weight.shape == shape]):
            continue
        moves = [_move(step.weights[name], neighbour.get(name)) for name in weights]
        momenta = [_sample(step.slots[name].get("first") or step.slots[name]["second"]) for name in slots]
        free = dict.fromkeys(weights)
        for slot, weight in _likeliest_pairs(slots, momenta, weights, moves):
            if weight in free and slot not in matches:
                matches[slot] = weight
                del free[weight]
        matches.update(zip([slot for slot in slots if slot not in matches], free, strict=False))
    return matches


def _likeliest_pairs(
    slots: list[str], momenta: list[np.ndarray], weights: list[str], moves: list[np.ndarray]
) -> Iterator[tuple[str, str]]:
    """Each slot with its likeliest weights, by falling score. A name in common outweighs any direction."""
    columns_by_end = defaultdict(list)
    for column, weight in enumerate(weights):
        columns_by_end[weight.partition(".")[2] or weight].append(column)
    directions, kept = np.array(list(map(_direction, moves))), min(CANDIDATES, len(weights))
    columns, scores = np.zeros((len(slots), kept), int), np.zeros((len(slots), kept), np.float32)
    for start in range(0, len(slots), CANDIDATES):
        rows = slice(start, start + CANDIDATES)
        block = abs(np.array(list(map(_direction, momenta[rows]))) @ directions.T)
        for row, slot in zip(block, slots[rows], strict=True):
            row[[column for n in range(len(slot)) for column in columns_by_end.get(slot[n:], ())]] += 1
        columns[rows] = np.sort(np.argpartition(-block, kept - 1)[:, :kept])
        scores[rows] = np.take_along_axis(block, columns[rows], 1)
    for index in np.argsort(-scores, None):
        yield slots[index // kept], weights[columns.flat[index]]


def _uniquely_named(tensors: list[StoredTensor]) -> dict[str, StoredTensor]:
    """A name that another file has taken gets its own file's in front, and in the end a number."""
    named: dict[str, StoredTensor] = {}
    repeats = Counter[str]()
    for tensor in tensors:
        name, prefix = tensor.name, re.sub(r"\d+", "", tensor.file.stem)  # without the step's number
        for _ in range(MAX_PREFIXES):
            if name in named:
                name = f"{prefix}:{name}"
        while name in named:
            repeats[tensor.name] += 1
            name = f"{prefix}{repeats[tensor.name]}:{tensor.name}"
        named[name] = tensor
    return named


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
        if prefix is not None and (not prefix or _dotted(name).startswith(_dotted(prefix))):
            return role, name[len(prefix) :]
    return None, name


def _dotted(name: str) -> str:
    return f"{name}.".replace("/", ".")


def _sample(tensor: StoredTensor) -> np.ndarray:
    entries = tensor.map().reshape(-1)
    return np.array(entries[:: entries.size // SAMPLE | 1], np.float32)


def _move(weight: StoredTensor, neighbour: StoredTensor | None) -> np.ndarray:
    """A sample of a weight's change, or zeros if there is nothing to compare it with."""
    return _sample(weight) - _sample(neighbour if neighbour and neighbour.shape == weight.shape else weight)


def _direction(values: np.ndarray) -> np.ndarray:
    """The signs, as a unit vector. The sizes would let a few entries decide."""
    signs = np.sign(np.nan_to_num(values))
    return signs / (np.linalg.norm(signs) or 1)
