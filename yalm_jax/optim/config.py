"""The config keys under `optimizer`."""

import dataclasses
from typing import Literal

from yalm_jax.errors import require, require_at_least

GIVEN = "custom"
"""The name that a run records if its optimizer was given to `fit`, with a learning rate of its own."""


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    name: str | Literal["lamb", "adamw", "muon"] = "lamb"
    """`lamb`, `adamw`, [`muon`](../explanation/recipe.md#optimizers) or [your
    own](../how-to/extend.md#an-optimizer). Each needs a rate of its own, which
    [a ladder](../how-to/ladder.md) finds."""
    lr: float = 5e-3
    """The peak learning rate."""
    embedding_lr_factor: float = 1.0
    """Multiplies the rate for the embeddings."""
    vector_lr_factor: float = 1.0
    """Multiplies the rate for norms, biases and routers."""
    warmup: int = 1000
    """Steps of linear rise, at the start and after a resume that raises the rate."""
    decay: Literal["cosine", "linear", "wsd"] = "cosine"
    """How the rate falls: `cosine`, `linear`, or `wsd`, which stays at the peak and falls linearly at the
    end."""
    decay_steps: int | None = None
    """The steps in which `wsd` falls. Unset, it is a fifth of `steps`."""
    final_lr_fraction: float = 0.1
    """The last step's rate, over the peak."""
    beta1: float = 0.9
    """The decay of Adam's first moment."""
    beta2: float = 0.99
    """The decay of Adam's second moment."""
    eps: float = 1e-8
    """Added to the second moment's root."""
    weight_decay: float = 0.01
    """The weight decay of the matrices and the embeddings."""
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
