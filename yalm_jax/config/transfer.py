"""Carries the settings that were tuned at one size of run over to another.

docs/explanation/forecasts.md has the rules.
"""

import dataclasses
import logging
import math
from typing import NamedTuple

from yalm_jax.config.schema import Config, Scale
from yalm_jax.errors import require


class Rule(NamedTuple):
    """The powers of the width, the depth, the batch and the tokens that the best learning rate follows."""

    width: float
    depth: float
    batch: float
    tokens: float
    is_relative: bool = False
    """Whether each tensor's step is a share of its own size, as in LAMB. Its decay and factors then stay."""


RULES = {
    "lamb": Rule(width=0.0, depth=-0.25, batch=0.5, tokens=-0.5, is_relative=True),
    "adamw": Rule(width=-1.0, depth=-0.25, batch=0.25, tokens=0.0),
    "muon": Rule(width=-1.0, depth=-0.25, batch=0.25, tokens=0.0),
}
BETA2_RANGE = 0.95, 0.999
"""The rule takes `beta2` no further than this, unless it was tuned beyond it."""
MAX_STEP_DECAY = 0.01
"""The rule raises the decay only until a step takes this share of a weight, as in a very short run."""

log = logging.getLogger(__name__)


def transferred(config: Config) -> Config:
    """Applies `tuned_at` and clears it, so that what a run stores is what it trains with."""
    given = {key: value for key, value in vars(config.tuned_at).items() if value is not None}
    if not given:
        return config
    require(
        config.epochs is None,
        "tuned_at needs the run's length before the data is opened. Set tokens or steps in place of epochs.",
    )
    require(
        config.init.path is None,
        "tuned_at is for a model that starts from its seed, not from init.path. Set tuned_at=null.",
    )
    config = transfer(config, dataclasses.replace(config.scale, **given))
    settings = " ".join(f"{key}={value:g}" for key, value in transferred_settings(config).items())
    log.info("For a run of this size, tuned_at gives %s.", settings)
    return config


def transfer(config: Config, tuned_at: Scale) -> Config:
    """Takes the config's settings as the best for a run of another size, and fits them to its own."""
    optimizer, rule = config.optimizer, rule_of(config)
    width, depth, batch, tokens = (
        own / tuned
        for own, tuned in zip(dataclasses.astuple(config.scale), dataclasses.astuple(tuned_at), strict=True)
    )
    rate = width**rule.width * depth**rule.depth * batch**rule.batch * tokens**rule.tokens
    # Adam's second moment then averages over as many tokens as it did.
    low, high = min(BETA2_RANGE[0], optimizer.beta2), max(BETA2_RANGE[1], optimizer.beta2)
    beta2 = min(max(optimizer.beta2**batch, low), high)
    optimizer = dataclasses.replace(
        optimizer, lr=rounded(optimizer.lr * rate), beta2=round(1 - rounded(1 - beta2), 12)
    )
    if not rule.is_relative:
        # The matrices' rate falls since a wider one sums more inputs. A table or a gain does not.
        embedding_factor = rounded(optimizer.embedding_lr_factor * math.sqrt(width))
        # The matrices then forget over the same share of the run.
        decay = optimizer.weight_decay / (rate * tokens / batch)
        highest_rate = optimizer.lr * max(1, embedding_factor)
        if highest_rate * decay > MAX_STEP_DECAY:
            decay = min(decay, max(optimizer.weight_decay, MAX_STEP_DECAY / highest_rate))
        optimizer = dataclasses.replace(
            optimizer,
            embedding_lr_factor=embedding_factor,
            vector_lr_factor=rounded(optimizer.vector_lr_factor * math.sqrt(width)),
            weight_decay=rounded(decay),
        )
    model = dataclasses.replace(config.model, init_std=rounded(config.model.init_std / math.sqrt(width)))
    return dataclasses.replace(config, model=model, optimizer=optimizer, tuned_at=Scale())


def rule_of(config: Config) -> Rule:
    require(
        config.optimizer.name in RULES,
        f"No rule transfers the settings of optimizer.name={config.optimizer.name} to another size. "
        f"Choose one of {', '.join(RULES)}.",
    )
    return RULES[config.optimizer.name]


def transferred_settings(config: Config) -> dict[str, float]:
    """The keys that `transfer` sets, with their values."""
    keys = "lr", "embedding_lr_factor", "vector_lr_factor", "weight_decay", "beta2"
    settings = {f"optimizer.{key}": getattr(config.optimizer, key) for key in keys}
    return settings | {"model.init_std": config.model.init_std}


def rounded(value: float) -> float:
    """To three digits, which people can read and every machine computes alike."""
    return float(f"{value:.3g}")
