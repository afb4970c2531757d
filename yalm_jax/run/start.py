"""Gives a run that starts from `init.path` the architecture of the model that is there."""

import dataclasses
import logging

from yalm_jax.config.parse import LAST_LAUNCH, show_value
from yalm_jax.config.schema import Config
from yalm_jax.errors import UserError
from yalm_jax.model.config import ARCHITECTURE_KEYS, ModelConfig
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.model_source import ModelSource

log = logging.getLogger(__name__)


def with_start_architecture(config: Config) -> Config:
    """A run that has begun knows it by itself, so it outlives the model that it started from."""
    if config.init.path is None:
        return config
    folder = RunFolder(config.run_dir, is_writer=False)
    has_begun = folder.has(LAST_LAUNCH) and folder.steps()
    architecture = (
        folder.read_config().model if has_begun else ModelSource(config.init.path).config
    ).architecture
    given, unset = config.model, ModelConfig()
    replaced = [
        f"model.{key}={show_value(getattr(architecture, key))}"
        for key in ARCHITECTURE_KEYS
        if getattr(given, key) not in (getattr(unset, key), getattr(architecture, key))
    ]
    if replaced:
        log.warning("The model at init.path has %s, in place of the config's.", " ".join(replaced))
    return dataclasses.replace(config, model=given.with_architecture(architecture))


def with_planned_architecture(config: Config) -> Config:
    """For a plan, which may be made where `init.path` is out of reach."""
    try:
        return with_start_architecture(config)
    except UserError as error:
        log.warning("%s The plan is for the config's own model.", error)
        return config
