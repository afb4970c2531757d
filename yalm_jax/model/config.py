"""The model's sizes, and the choices of how to run it."""

import dataclasses
from typing import Literal

from yalm_jax.errors import require, require_at_least

AttentionKernel = Literal["auto", "cudnn", "splash", "xla"]

SHAPE_KEYS = ("layers", "hidden", "embed", "heads", "ffn", "vocab_size")
"""The keys that a checkpoint depends on. The others may change from one launch to the next."""


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The model's sizes and options: the config keys under `model`."""

    layers: int = 12
    hidden: int = 768
    embed: int = 768
    heads: int = 12
    ffn: int = 2048
    vocab_size: int = 0
    """0 takes the tokenizer's size, rounded up to a multiple of 128."""
    dropout: float = 0.0
    attention: AttentionKernel = "auto"
    scan: bool = True
    remat: Literal["none", "matmuls", "full"] = "none"
    loss_chunk: int = 1024
    """Tokens whose logits a device holds at one time."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "model.", "layers", "hidden", "embed", "heads", "ffn", "loss_chunk")
        require_at_least(0, self, "model.", "vocab_size")
        require(
            self.hidden % (2 * self.heads) == 0,
            f"model.hidden={self.hidden} must be a multiple of twice model.heads={self.heads}, "
            "because rotary attention pairs the channels of each head.",
        )
        require(
            self.embed <= self.hidden,
            f"model.embed={self.embed} must not exceed model.hidden={self.hidden}. Lower model.embed.",
        )
        require(0 <= self.dropout < 1, f"model.dropout must be at least 0 and below 1, not {self.dropout}.")

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    def flops_per_token(self, length: int) -> int:
        """Matmul FLOPs, forward and backward, with causal attention at half and no recomputation."""
        block = 4 * self.hidden**2 + 3 * self.hidden * self.ffn
        head = self.embed * (self.hidden + self.vocab_size)
        return 6 * (self.layers * (block + length * self.hidden) + head)
