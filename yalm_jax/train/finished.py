"""Decides what becomes of a launch that has no step left to train."""

import logging

from yalm_jax.config.parse import show_value
from yalm_jax.errors import require
from yalm_jax.parallel.peers import peers
from yalm_jax.run.compatibility import HARMLESS_KEYS, Changes, differences
from yalm_jax.run.phases import RECORDED, Settings
from yalm_jax.train.setup import Setup

INCIDENTAL = {
    *HARMLESS_KEYS,
    *("tokens", "micro_batch", "cpu_devices", "mesh", "sharding"),
    *("model.attention", "model.scan", "model.remat", "model.loss_chunk"),
    *("eval", "checkpoint", "thermometers", "profile", "watchdog", "wandb", "showcase"),
}
"""Keys and sections that say how a model is computed, watched or stored. `tokens` acts through `steps`."""
MASK_KEYS = "data.mask_documents", "data.learn_starts"
MAX_SHOWN = 80

log = logging.getLogger(__name__)


def confirm_finished(setup: Setup, step: int) -> None:
    """Says that there is nothing to do if the run's model is the one that is asked for, and else refuses."""
    length = "tokens" if setup.config.tokens else "steps"
    unmet = ", ".join(
        f"{key}={_brief(new)} (it has {_brief(old)})" for key, (old, new) in _unmet(setup, step).items()
    )
    with peers.together():
        require(
            not unmet,
            f"{setup.folder.address} is already at step {step}, and was not trained with {unmet}. Choose "
            f"another run_dir for a new run. To go on with these settings, raise {length} or stop_at.",
        )
    log.info("Nothing to do: the run is at step %d. Raise %s or stop_at to go on.", step, length)


def _unmet(setup: Setup, step: int) -> Changes:
    """The settings that would give another model than those which trained `step`."""
    then, now = setup.phases.settings_at(step), Settings.of(setup.config, step, setup.corpus.fingerprints)
    # The last launch may have changed the recorded keys, and then never trained.
    changes = {key: pair for key, pair in setup.changed.items() if _section(key) not in RECORDED}
    changes |= differences(then.config, now.config)
    # Data is known by its text, so a store may move, and another may take its place.
    text = {
        key: changes.pop(key) for key in changes.copy() if _section(key) == "data" and key not in MASK_KEYS
    }
    if then.mixtures() != now.mixtures():
        changes |= text or {"data.fingerprint": (then.fingerprints, now.fingerprints)}
    return {key: pair for key, pair in changes.items() if INCIDENTAL.isdisjoint((key, _section(key)))}


def _section(key: str) -> str:
    return key.partition(".")[0]


def _brief(value: object) -> str:
    text = show_value(value)
    return text if len(text) <= MAX_SHOWN else f"{text[:MAX_SHOWN]}..."
