"""What a model computes: its sizes and options, with nothing left to a default."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

from yalm_jax.errors import require, require_at_least

Family = Literal["yalm", "llama", "neox"]
NormKind = Literal["layer", "rms"]
Activation = Literal["geglu", "swiglu", "gelu"]

Options = dict[str, Any]
"""A part's own options, by name."""

INIT_STD = 0.02
PART_KEYS = ("mlp", "self_attention")
"""The keys that name a block's parts. Each has its options under the same key with `_options`."""


class Ends(NamedTuple):
    """The options of what comes before and after the blocks. They have no config keys."""

    embedding_norm: bool = False
    """A norm follows the embedding, in place of block 0's first."""
    head_layer: bool = False
    """A linear map, GELU and a norm precede the output layer. So `embed` may be below `hidden`."""
    vocab_bias: bool = False
    """The logits have a bias."""


class FamilyOptions(NamedTuple):
    """A family's `ends`, and its value for each key that a config leaves unset."""

    norm: NormKind
    activation: Activation
    attention_bias: bool
    ffn_bias: bool
    tied_head: bool
    rotary_share: float
    parallel_residual: bool
    ends: Ends = Ends()


FAMILY_KEYS = FamilyOptions._fields[:-1]
YALM_ENDS = Ends(embedding_norm=True, head_layer=True, vocab_bias=True)
FAMILIES: dict[Family, FamilyOptions] = {
    "yalm": FamilyOptions("layer", "geglu", True, True, True, 1.0, False, YALM_ENDS),
    "llama": FamilyOptions("rms", "swiglu", False, False, False, 1.0, False),
    "neox": FamilyOptions("layer", "gelu", True, True, False, 0.25, True),
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that weights depend on for their shapes and meaning. docs/configuration.md describes each field."""

    family: Family
    layers: int
    hidden: int
    embed: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    vocab_size: int
    norm: NormKind
    norm_epsilon: float
    activation: Activation
    attention_bias: bool
    ffn_bias: bool
    tied_head: bool
    parallel_residual: bool
    qk_norm: bool
    rotary_base: float
    rotary_share: float
    rotary_scale: float
    rotary_original_length: int
    rotary_low_turns: float
    rotary_high_turns: float
    mlp: str
    mlp_options: Options = dataclasses.field(hash=False)
    self_attention: str
    self_attention_options: Options = dataclasses.field(hash=False)

    def __post_init__(self) -> None:
        require_at_least(1, self, "model.", "kv_heads", "head_size", "rotary_original_length")
        require_at_least(1, self, "model.", "rotary_base", "rotary_scale")
        require(self.norm_epsilon > 0, f"model.norm_epsilon must be positive, not {self.norm_epsilon}.")
        require(
            self.embed <= self.hidden,
            f"model.embed={self.embed} must not exceed model.hidden={self.hidden}. Lower model.embed.",
        )
        require(
            self.heads % self.kv_heads == 0,
            f"model.heads={self.heads} must be a multiple of model.kv_heads={self.kv_heads}.",
        )
        require(
            0 < self.rotary_share <= 1 and self.rotary_size in range(2, self.head_size + 1, 2),
            f"model.rotary_share={self.rotary_share} of a head's {self.head_size} channels must be an even "
            "number of them, because rotary attention pairs channels. Change it, or model.head_size.",
        )
        require(
            0 < self.rotary_low_turns < self.rotary_high_turns,
            "model.rotary_low_turns must be positive, and below model.rotary_high_turns.",
        )
        for key, values in self._by_layer().items():
            require(
                0 < len(values) <= self.layers,
                f"model.{key} has {len(values)} values for model.layers={self.layers}. "
                "Give one for each layer, or fewer, which repeat.",
            )

    @property
    def ends(self) -> Ends:
        return FAMILIES[self.family].ends

    @property
    def cycle(self) -> tuple["Architecture", ...]:
        """The first layers' own architectures, which the later layers repeat.

        In each, an option that is a list has given way to that layer's value.
        """
        length = math.lcm(*map(len, self._by_layer().values()))
        return tuple(map(self._of_layer, range(min(length, self.layers))))

    @property
    def residual_std(self) -> float:
        """The deviation with which a matrix starts if it writes to the residual stream."""
        return INIT_STD / math.sqrt(2 * self.layers)

    @property
    def is_gated(self) -> bool:
        return self.activation != "gelu"

    @property
    def rotary_size(self) -> int:
        """The channels of a head that are rotated."""
        return int(self.head_size * self.rotary_share)

    @property
    def qkv_parts(self) -> tuple[int, int, int]:
        """The widths of the queries, the key and the value of one key-value head."""
        return self.heads // self.kv_heads * self.head_size, self.head_size, self.head_size

    def _by_layer(self) -> dict[str, list[Any]]:
        """The options that differ by layer."""
        return {
            f"{key}_options.{name}": value
            for key in PART_KEYS
            for name, value in getattr(self, f"{key}_options").items()
            if isinstance(value, list)
        }

    def _of_layer(self, index: int) -> "Architecture":
        def own(value: Any) -> Any:
            return value[index % len(value)] if isinstance(value, list) else value

        changes: dict[str, Any] = {
            f"{key}_options": {name: own(value) for name, value in getattr(self, f"{key}_options").items()}
            for key in PART_KEYS
        }
        return dataclasses.replace(self, **changes)
