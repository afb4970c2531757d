"""Names each of several runs by the settings in which they differ."""

from collections.abc import Sequence

from yalm_jax.config.parse import flatten_config, show_value
from yalm_jax.config.schema import Config
from yalm_jax.run.compatibility import HARMLESS_KEYS

MAX_LENGTH = 60


def differing_settings(configs: Sequence[Config]) -> list[str]:
    """For each config, `key=value` for the keys in which some differ."""
    flat = [flatten_config(config) for config in configs]
    keys = [
        key for key in flat[0] if key not in HARMLESS_KEYS and any(one[key] != flat[0][key] for one in flat)
    ]
    return [" ".join(f"{key}={show_value(one[key])}" for key in keys) for one in flat]


def short_labels(configs: Sequence[Config]) -> list[str]:
    """For a legend. The page's table has the settings in full, under the same numbers."""
    return [
        f"{number}. {text[:MAX_LENGTH]}{'…' * (len(text) > MAX_LENGTH)}" if text else f"run {number}"
        for number, text in enumerate(differing_settings(configs), 1)
    ]
