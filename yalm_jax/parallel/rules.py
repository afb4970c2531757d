"""The config keys under `sharding`: a table from logical axes to mesh axes, and exceptions for tensors."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Mapping

from yalm_jax.errors import UserError, require
from yalm_jax.parallel.mesh import MeshAxis

Axes = tuple[str | None, ...]
"""The logical name of each dimension of a tensor; None is never split."""
Splits = dict[str, tuple[MeshAxis, ...]]
"""The mesh axes of each logical axis."""

WEIGHT_AXES = ("hidden", "heads", "ffn", "vocab", "embed", "layers", "experts")


@dataclasses.dataclass(frozen=True)
class TensorRule:
    """Other mesh axes for some logical axes of one tensor. Its remaining axes follow the table."""

    name: str
    """Such as blocks/qkv/kernel. A * stands for any text."""
    hidden: tuple[MeshAxis, ...] | None = None
    heads: tuple[MeshAxis, ...] | None = None
    ffn: tuple[MeshAxis, ...] | None = None
    vocab: tuple[MeshAxis, ...] | None = None
    embed: tuple[MeshAxis, ...] | None = None
    layers: tuple[MeshAxis, ...] | None = None
    experts: tuple[MeshAxis, ...] | None = None
    state: tuple[MeshAxis, ...] | None = None

    def __post_init__(self) -> None:
        require(
            self.splits,
            f"The rule for {self.name} in sharding.tensors names no axis. Add one, as in `hidden: []`.",
        )
        _require_distinct(self.splits, f"For {self.name}, ")

    @property
    def splits(self) -> Splits:
        return {axis: names for axis, names in vars(self).items() if isinstance(names, tuple)}

    def matches(self, tensor: str) -> bool:
        return fnmatch.fnmatchcase(tensor, self.name)


@dataclasses.dataclass(frozen=True)
class ShardingRules:
    """The mesh axes that split each logical axis. The defaults are ZeRO-3 with Megatron's tensor split."""

    batch: tuple[MeshAxis, ...] = ("data", "fsdp", "expert")
    """Rows of activations."""
    sequence: tuple[MeshAxis, ...] = ("context",)
    """Positions of activations."""
    stream: tuple[MeshAxis, ...] = ()
    """Also splits the positions of the residual stream and its norms: sequence parallelism."""
    hidden: tuple[MeshAxis, ...] = ("fsdp", "expert", "context")
    """The stream's width, in weights."""
    heads: tuple[MeshAxis, ...] = ("tensor",)
    """Attention heads."""
    ffn: tuple[MeshAxis, ...] = ("tensor",)
    """Feed-forward channels."""
    vocab: tuple[MeshAxis, ...] = ("tensor", "fsdp", "expert", "context")
    """Rows of the embedding, and logits."""
    embed: tuple[MeshAxis, ...] = ()
    """The embedding's width, in weights."""
    layers: tuple[MeshAxis, ...] = ()
    """The stack of layers."""
    experts: tuple[MeshAxis, ...] = ("expert",)
    """The experts of a layer. They are never gathered."""
    state: tuple[MeshAxis, ...] = ()
    """Also splits the master weights and the moments, but not the working copy: ZeRO-1."""
    tensors: tuple[TensorRule, ...] = ()
    """Exceptions for [single tensors](#a-rule-for-one-tensor)."""

    def __post_init__(self) -> None:
        _require_distinct(self.table, "sharding.")

    @property
    def table(self) -> Splits:
        return {axis: names for axis, names in vars(self).items() if axis != "tensors"}

    def mesh_axes(self, axis: str | None, tensor: str = "") -> tuple[str, ...]:
        """The mesh axes that split a logical axis: by the table, or in the tensor that has this name."""
        for rule in reversed(self.tensors if tensor else ()):
            if axis in rule.splits and rule.matches(tensor):
                return rule.splits[axis]
        if axis == "stream":
            return tuple(dict.fromkeys(self.sequence + self.stream))
        return getattr(self, axis) if axis else ()

    def used_for(self, *axes: str) -> set[str]:
        """The mesh axes that split any of these logical axes, in any tensor."""
        tables = self.table, *(rule.splits for rule in self.tensors)
        return {name for table in tables for axis in axes for name in table.get(axis, ())}

    def require_tensors(self, tensors: Mapping[str, Axes]) -> None:
        """Refuses a rule that would do nothing, since the model lacks its tensor or that lacks its axis."""
        for rule in self.tensors:
            if not (named := list(filter(rule.matches, tensors))):
                near = [name for name in tensors if rule.name.lower() in name.lower()]
                near = near or difflib.get_close_matches(rule.name, tensors, cutoff=0)
                raise UserError(
                    f"sharding.tensors names {rule.name}, but the model has no such tensor. "
                    f"The nearest are {', '.join(near)}. `yalm plan` lists them all."
                )
            own = [axis for axis in WEIGHT_AXES if any(axis in tensors[name] for name in named)] + ["state"]
            for axis in rule.splits:
                require(
                    axis in own,
                    f"In sharding.tensors, {rule.name} has no axis {axis}. It takes {', '.join(own)}.",
                )


def _require_distinct(splits: Splits, where: str) -> None:
    for axis, names in splits.items():
        require(len(set(names)) == len(names), f"{where}{axis} names a mesh axis twice.")
