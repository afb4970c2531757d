"""Names each of several runs by the settings in which they differ."""

from collections.abc import Sequence

from yalm_jax.config.parse import flatten_config, show_value
from yalm_jax.report.history import History
from yalm_jax.run.resolve import HARMLESS_KEYS

MAX_LENGTH = 60


def differing_settings(runs: Sequence[History]) -> list[str]:
    """For each run, `key=value` for the keys in which some differ."""
    shown = [_settings(run) for run in runs]
    keys = [key for key in shown[0] if any(one[key] != shown[0][key] for one in shown)]
    return [" ".join(f"{key}={one[key]}" for key in keys) for one in shown]


def short_labels(runs: Sequence[History]) -> list[str]:
    """For a legend. The page's table has the settings in full, under the same numbers."""
    return [
        f"{number}. {text[:MAX_LENGTH]}{'…' * (len(text) > MAX_LENGTH)}" if text else f"run {number}"
        for number, text in enumerate(differing_settings(runs), 1)
    ]


def _settings(run: History) -> dict[str, str]:
    flat = flatten_config(run.config)
    shown = {key: show_value(value) for key, value in flat.items() if key not in HARMLESS_KEYS}
    # A rescued run must not win a sweep for a rate that it could not bear.
    if run.rollback_log.lr_factor != 1:
        shown["optimizer.lr"] = f"{run.peak_rate} (configured as {shown['optimizer.lr']})"
    return shown
