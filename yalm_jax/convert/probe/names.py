"""Finds each parameter of a model among the tensors of a checkpoint."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

from yalm_jax.convert.hf.tensors import (
    Link,
    has_fused_experts,
    links,
    native_shapes,
    require_shapes,
    table_names,
)
from yalm_jax.errors import require
from yalm_jax.model.architecture import Architecture

EMBEDDING, OUTPUT_TABLE = "embedding", "output_embedding"
WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_(fsdp|checkpoint)_wrapped_module)\.")
"""What torch.compile, data parallelism and rematerialisation add to a name, at any depth."""

Group = dict[str, list[str]]
"""For some of our parameters, the checkpoint's tensors that hold each."""


class Names(NamedTuple):
    """A checkpoint's tensors, in the groups that are read together."""

    embedding: str
    layers: list[Group]
    ends: Group
    """What comes before and after the layers, but for the two tables."""
    output: Group
    """The output table, and any bias of the logits."""
    is_fused: bool = False
    """Whether one tensor holds a matrix of all a layer's experts."""

    @property
    def output_table(self) -> str:
        """It is `embedding` if the head is tied and was saved once."""
        return self.output[OUTPUT_TABLE][0]

    def all(self) -> set[str]:
        groups = *self.layers, self.ends, self.output
        return {self.embedding, *(name for group in groups for names in group.values() for name in names)}


def find_names(architecture: Architecture, shapes: Mapping[str, tuple[int, ...]]) -> Names:
    """Matches a checkpoint's weights to an architecture, or raises `UserError`."""
    untied = dataclasses.replace(architecture, tied_head=False)
    is_fused = has_fused_experts(WRAPPERS.sub("", name) for name in shapes)
    wanted, (embedding, head) = native_shapes(untied, is_fused), table_names(untied)
    stored = _by_plain_name(list(shapes), next(name for name in wanted if name not in (embedding, head)))
    if architecture.tied_head and (table := stored.get(embedding) or stored.get(head)):
        stored = {embedding: table, head: table} | stored
    require_shapes(wanted, {plain: tuple(shapes[name]) for plain, name in stored.items()}, "it")

    def group(chosen: list[Link], layer: int | None = None) -> Group:
        return {link.name: [stored[name] for name in link.names(layer)] for link in chosen}

    stacked = [link for link in links(untied, is_fused) if link.spec.stacked]
    others = [link for link in links(untied) if not link.spec.stacked and link.name != EMBEDDING]
    return Names(
        stored[embedding],
        [group(stacked, layer) for layer in range(architecture.layers)],
        group([link for link in others if link.name != OUTPUT_TABLE]),
        group([link for link in others if link.spec.axes[0] == "vocab"]),
        is_fused,
    )


def _by_plain_name(names: list[str], landmark: str) -> dict[str, str]:
    """Each name under the one that `save_pretrained` would give. What precedes `landmark` is a prefix."""
    unwrapped = [WRAPPERS.sub("", name) for name in names]
    prefix = next((name.removesuffix(landmark) for name in unwrapped if name.endswith(landmark)), "")
    stored: dict[str, str] = {}
    for name, plain in zip(names, unwrapped, strict=True):
        first = stored.setdefault(plain.removeprefix(prefix), name)
        require(first == name, f"it has both {first} and {name}.")
    return stored
