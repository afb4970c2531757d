"""The config keys under `optimizer`."""

import dataclasses
from typing import Literal

from yalm_jax.errors import require, require_at_least

GIVEN = "custom"
"""The name that a run records if its optimizer was given to `fit`, with a learning rate of its own."""


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    name: str | Literal["lamb", "adamw", "muon"] = "lamb"
    """One of ours, or one that a user has registered."""
    lr: float = 5e-3
    embedding_lr_factor: float = 1.0
    vector_lr_factor: float = 1.0
    """These multiply the rate for the embeddings, and for the norms, biases and routers."""
    warmup: int = 1000
    decay: Literal["cosine", "linear", "wsd"] = "cosine"
    decay_steps: int | None = None
    """Those at the end in which the rate of `wsd` falls; by default a fifth of all."""
    final_lr_fraction: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.01
    clip: float = 1.0
    """The limit on the gradient's global norm; 0 sets none."""

    def __post_init__(self) -> None:
        require_at_least(0, self, "optimizer.", "lr", "warmup", "final_lr_fraction", "weight_decay", "clip")
        require_at_least(0, self, "optimizer.", "embedding_lr_factor", "vector_lr_factor")
        require_at_least(1, self, "optimizer.", "decay_steps")
        require(
            self.decay == "wsd" or self.decay_steps is None,
            f"optimizer.decay_steps is for optimizer.decay=wsd, not {self.decay}. Set it to null.",
        )
        require(self.eps > 0, f"optimizer.eps must be positive, not {self.eps}.")
        for key in ("beta1", "beta2"):
            require(0 <= getattr(self, key) < 1, f"optimizer.{key} must be at least 0 and below 1.")
