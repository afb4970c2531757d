"""Finds the weight of each slot of moments, by its name or else by its direction."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from yalm_jax.convert.history.naming import Sorted
from yalm_jax.convert.history.tensors import StoredTensor

SAMPLE = 1 << 14
SLOTS = 512
"""So many are matched at a time, with the next weights of their shape: twice as many, in the names' order."""
_SEPARATOR = re.compile(r"[./]")


def match_slots(step: Sorted, neighbour: Callable[[], Mapping[str, StoredTensor]]) -> dict[str, str]:
    """The weight of each slot. `neighbour` gives the weights of the step before or after.

    PyTorch numbers its slots in an order that no file records. But a weight moves along its own momentum
    and not along another's. A wrong match would only cost bits, since every tensor returns to its place.
    """
    slots, weights = defaultdict(list), defaultdict(list)
    for slot, moments in step.slots.items():
        if len(shapes := {moment.shape for moment in moments.values()}) == 1:
            slots[shapes.pop()].append(slot)
    for name in sorted(step.weights, key=_natural_order):
        weights[step.weights[name].shape].append(name)

    matches: dict[str, str] = {}
    for shape, own in slots.items():
        found = _by_name(own, weights[shape])
        unnamed, free = _left(found, own, weights[shape])
        if unnamed and len(free) > 1:
            found |= _by_direction(step, unnamed, free, neighbour())
        matches |= found | dict(zip(*_left(found, own, weights[shape]), strict=False))
    return matches


def _left(matches: dict[str, str], slots: list[str], weights: list[str]) -> tuple[list[str], list[str]]:
    taken = set(matches.values())
    return [slot for slot in slots if slot not in matches], [name for name in weights if name not in taken]


def _by_name(slots: list[str], weights: list[str]) -> dict[str, str]:
    """A slot's name ends in its weight's, perhaps without the first key of that."""
    by_end = defaultdict(list)
    for name in weights:
        by_end[tuple(_SEPARATOR.split(name)[1:])].append(name)
    by_end.update({tuple(_SEPARATOR.split(name)): [name] for name in weights})
    owners: dict[str, str] = {}
    for slot in slots:
        keys = tuple(_SEPARATOR.split(slot))
        ends = (keys[n:] for n in range(len(keys)) if not "".join(keys[n:]).isdecimal())
        if len(named := next((by_end[end] for end in ends if end in by_end), [])) == 1:
            owners.setdefault(named[0], slot)
    return {slot: name for name, slot in owners.items()}


def _by_direction(
    step: Sorted, slots: list[str], weights: list[str], neighbour: Mapping[str, StoredTensor]
) -> dict[str, str]:
    """Slots come in about the order of their weights' names, so the work is linear in their count."""
    moves, matches = _moves(step, weights, neighbour), {}
    candidates: dict[str, np.ndarray] = {}
    for start in range(0, len(slots), SLOTS):
        candidates |= itertools.islice(moves, 2 * SLOTS - len(candidates))
        if not candidates:
            break
        own, names = slots[start : start + SLOTS], list(candidates)
        momenta = [_sample(step.slots[slot].get("first") or step.slots[slot]["second"]) for slot in own]
        scores = abs(np.array(list(map(_direction, momenta))) @ np.array(list(candidates.values())).T)
        for index in np.argsort(-scores, None, kind="stable").tolist():
            slot, name = own[index // len(names)], names[index % len(names)]
            if slot not in matches and name in candidates:
                matches[slot] = name
                del candidates[name]
    return matches


def _moves(
    step: Sorted, names: list[str], neighbour: Mapping[str, StoredTensor]
) -> Iterator[tuple[str, np.ndarray]]:
    """The direction of each weight that is known to have moved."""
    for name in names:
        weight, other = step.weights[name], neighbour.get(name)
        if other and other.shape == weight.shape:
            direction = _direction(_sample(weight) - _sample(other))
            if direction.any():
                yield name, direction


def _natural_order(name: str) -> list[tuple[int, str]]:
    """Puts expert 9 before expert 10."""
    return [(len(part) * (n % 2), part) for n, part in enumerate(re.split(r"([0-9]+)", name))]


def _sample(tensor: StoredTensor) -> np.ndarray:
    entries = tensor.read_all().reshape(-1)
    return np.array(entries[:: entries.size // SAMPLE | 1], np.float32)


def _direction(values: np.ndarray) -> np.ndarray:
    """The signs, as a unit vector. The sizes would let a few entries decide."""
    signs = np.sign(np.nan_to_num(values))
    return signs / (np.linalg.norm(signs) or 1)
