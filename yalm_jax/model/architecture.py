"""What a model computes: its sizes and options, with nothing left to a default."""

import dataclasses
from typing import Any, Literal

from yalm_jax.errors import require, require_at_least

Family = Literal["yalm", "llama", "neox"]
NormKind = Literal["layer", "rms"]
Activation = Literal["geglu", "swiglu", "gelu"]

FAMILY_KEYS = (
    "norm",
    "activation",
    "attention_bias",
    "ffn_bias",
    "tied_head",
    "rotary_share",
    "parallel_residual",
)
FAMILIES: dict[Family, tuple[Any, ...]] = {
    "yalm": ("layer", "geglu", True, True, True, 1.0, False),
    "llama": ("rms", "swiglu", False, False, False, 1.0, False),
    "neox": ("layer", "gelu", True, True, False, 0.25, True),
}
"""Each family's value for each of `FAMILY_KEYS`."""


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

    @property
    def has_yalm_ends(self) -> bool:
        """Whether a norm follows the embedding in place of block 0's, and the head has a layer of its own."""
        return self.family == "yalm"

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

    def flops_per_token(self, length: int) -> int:
        """Matmul FLOPs, forward and backward, with causal attention at half and no recomputation."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        block = self.hidden * (attention + (3 if self.is_gated else 2) * self.ffn)
        head = self.embed * (self.vocab_size + (self.hidden if self.has_yalm_ends else 0))
        return 6 * (self.layers * (block + length * self.heads * self.head_size) + head)
