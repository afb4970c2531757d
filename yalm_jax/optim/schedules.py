"""The learning rate's schedule."""

from typing import Any

import numpy as np

from yalm_jax.optim.config import OptimizerConfig

WSD_DECAY_SHARE = 0.2


def scheduled_rate(config: OptimizerConfig, steps: int, step: Any, xp: Any = np) -> Any:
    """The rate of a step, counted from 1, in a run of `steps`. Inside a compiled step, `xp` is jax.numpy."""
    peak_until = config.warmup
    if config.decay == "wsd":
        peak_until = max(peak_until, steps - (config.decay_steps or max(1, round(WSD_DECAY_SHARE * steps))))
    progress = xp.clip((step - peak_until) / max(1, steps - peak_until), 0, 1)
    left = 0.5 + 0.5 * xp.cos(xp.pi * progress) if config.decay == "cosine" else 1 - progress
    decayed = config.final_lr_fraction + (1 - config.final_lr_fraction) * left
    return config.lr * xp.minimum(1, step / max(1, config.warmup)) * decayed
