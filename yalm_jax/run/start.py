"""Gives a run that starts from `init.path` the architecture and the precision of the model that is there."""

import dataclasses
import logging

from yalm_jax import storage
from yalm_jax.config.parse import LAST_LAUNCH, show_value
from yalm_jax.config.schema import Config, is_default
from yalm_jax.errors import UserError
from yalm_jax.model.config import ARCHITECTURE_KEYS, ModelConfig
from yalm_jax.parallel.peers import peers
from yalm_jax.run.compatibility import is_same_start
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.model_source import ModelSource

FREQUENCY_KEYS = (
    "rotary_base",
    "rotary_scale",
    "rotary_original_length",
    "rotary_low_turns",
    "rotary_high_turns",
)
"""A config may set these anew, as is done to lengthen a model's context."""

log = logging.getLogger(__name__)


def with_start_architecture(config: Config) -> Config:
    """A run that has begun knows it by itself, so it outlives the model that it started from."""
    if (path := config.init.path) is None:
        return config
    folder = RunFolder(config.run_dir, is_writer=False)
    last = folder.read_config() if folder.has(LAST_LAUNCH) and folder.has_steps() else None
    if last and is_same_start(last.init.path, storage.absolute(path)):
        model, length, prepend_begin = last.model, last.init.max_length, last.init.prepend_begin
        needs_fp32 = last.init.needs_fp32
    else:
        source = ModelSource(path)
        model, length, prepend_begin = source.config, source.max_length, source.prepends_begin
        needs_fp32 = source.known_to_need_fp32
        if needs_fp32 is None and is_default(config.precision):
            needs_fp32 = peers.on_first(lambda: source.needs_fp32(config.init.step))

    architecture, unset = model.architecture, ModelConfig()
    conflicts = {
        key: value
        for key in ARCHITECTURE_KEYS
        if (value := getattr(config.model, key)) not in (getattr(unset, key), getattr(architecture, key))
    }
    kept = {key: value for key, value in conflicts.items() if key in FREQUENCY_KEYS}
    for keys, outcome in (conflicts.keys() - kept, "in place of"), (kept, "but the run takes"):
        if theirs := [
            f"model.{key}={show_value(getattr(architecture, key))}" for key in conflicts if key in keys
        ]:
            log.warning("The model at init.path has %s, %s the config's.", " ".join(theirs), outcome)
    return dataclasses.replace(
        config,
        precision="fp32" if needs_fp32 and is_default(config.precision) else config.precision,
        model=config.model.with_architecture(dataclasses.replace(architecture, **kept)),
        init=dataclasses.replace(
            config.init, max_length=length, prepend_begin=prepend_begin, needs_fp32=needs_fp32
        ),
    )


def with_planned_architecture(config: Config) -> Config:
    """For a plan, which may be made where `init.path` is out of reach."""
    try:
        return with_start_architecture(config)
    except UserError as error:
        log.warning("%s The plan is for the config's own model.", error)
        return config
