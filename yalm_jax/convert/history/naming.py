"""Tells the weights among a step's tensors from their moments, and from copies of them."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from yalm_jax.convert.history.tensors import StoredTensor
from yalm_jax.excp.arrays import boxes, host, tiles

MAX_PREFIXES = 16
MOMENTS = {"first": "exp_avg|momentum_buffer", "second": "(?<!max_)exp_avg_sq|square_avg"}
"""PyTorch's names."""
SHORT_NAMES = {"first": "mu", "second": "nu"}
"""These count only within an optimizer's state."""
_OPTIMIZER = re.compile(r"^([^./]*[./])?(opt|opt_state|optim[a-z_]*|adamw?)[./]", re.IGNORECASE)
_STATISTIC = re.compile(r"running_(mean|var)$")
_WRAPPERS = ("", "module.", "model.")
"""What DeepSpeed and FSDP put before the names that a model's own file has."""
_HEAD = re.compile(r"(^|\.)(lm_head|lm_head\.w_out|embed_out|output|output_layer)\.weight$")
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|embeddings?|wte|shared)\.weight$")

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
    copies: dict[StoredTensor, str]
    """The tensors that equal a weight, or its rounding to their own type, and so need not be stored."""


def sort_tensors(tensors: list[StoredTensor], prefixes: Prefixes | None) -> Sorted:
    found = Sorted({}, defaultdict(dict), {}, {})
    for name, tensor in _uniquely_named(tensors).items():
        role, slot = _by_prefix(name, prefixes) if prefixes else _by_name(name, tensor.file.name)
        if role in (None, "weights") and (original := _original(tensor, found.weights)):
            found.copies[tensor] = original
        elif role == "weights":
            found.weights[name] = tensor
        elif role and role not in found.slots[slot]:
            found.slots[slot][role] = tensor
        else:
            found.others[name] = tensor
    _tie_heads(found)
    return found


def _original(tensor: StoredTensor, weights: Mapping[str, StoredTensor]) -> str | None:
    """The weight of the same name that a tensor is a copy of, if there is one."""
    names = (prefix + tensor.name for prefix in _WRAPPERS)
    return next((name for name in names if name in weights and _is_rounding(tensor, weights[name])), None)


def _tie_heads(step: Sorted) -> None:
    """A sharded format saves a tied head beside the embedding. Coded apart, they would come back unequal."""
    tables = [name for name in step.weights if _EMBEDDING.search(name)]
    for head in [name for name, tensor in step.weights.items() if tensor.is_sharded and _HEAD.search(name)]:
        tensor, end = step.weights[head], ".".join(head.split(".")[-2:])
        table = next((name for name in tables if _is_rounding(tensor, step.weights[name])), None)
        if table and not any(slot.endswith(f".{end}") for slot in step.slots):
            del step.weights[head]
            step.copies.update({copy: table for copy, name in step.copies.items() if name == head})
            step.copies[tensor] = table


@np.errstate(all="ignore")
def _is_rounding(copy: StoredTensor, weight: StoredTensor) -> bool:
    """Whether an export would make the copy from the weight, bit for bit."""
    if (copy.shape, copy.is_permuted) != (weight.shape, weight.is_permuted):
        return False
    return all(
        host.have_same_bits(host.round_to(weight.read(box), copy.dtype), copy.read(box))
        for box in boxes.split(boxes.whole(copy.shape), tiles.MAX_TILE)
    )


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
