"""The model from which a run with `init.path` starts, and what the run takes over from it."""

import dataclasses
import logging
import os
from typing import Any

from yalm_jax import storage
from yalm_jax.config.parse import config_from_values, show_value
from yalm_jax.config.schema import Config
from yalm_jax.errors import UserError, require
from yalm_jax.model.architecture import LAYER_KEYS, PART_KEYS
from yalm_jax.model.config import ARCHITECTURE_KEYS
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.model_source import ModelSource
from yalm_jax.run.record import ELSEWHERE, RunRecord, identity, read_record

FREQUENCY_KEYS = (
    "rotary_base",
    "rotary_scaling",
    "rotary_scale",
    "rotary_original_length",
    "rotary_low_turns",
    "rotary_high_turns",
    "yarn_low_turns",
    "yarn_high_turns",
    "yarn_gain",
    "window_rotary_base",
)
"""A config may set these anew, as is done to lengthen a model's context."""

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class StartModel:
    """What a launch needs to know of it, as JSON can carry it."""

    architecture: dict[str, Any]
    step: int | None = None
    max_length: int | None = None
    prepend_begin: bool | None = None
    needs_fp32: bool | None = None
    tokenizer: str | None = None
    """The `identity` of its tokenizer, if the data has to be checked against that."""


def is_start_of(record: RunRecord, path: str | None) -> bool:
    """Whether an absolute path names the model from which the run started, perhaps after both have moved."""
    recorded = record.config.init.path if record.config else None
    if recorded is None or path is None:
        return recorded == path
    recorded = storage.absolute(recorded)  # the first release kept it as it was typed
    if recorded == path:
        return True
    location = record.phases.facts.start_location
    if location is None or not storage.is_local(record.address):
        return False
    # A model that is still at its address has not moved, whatever else lies in its place beside the run.
    return path == os.path.normpath(os.path.join(record.address, location)) and not storage.children(recorded)


def require_same_start(config: Config, record: RunRecord) -> None:
    """Refuses to resume a run from another `init.path` than its own."""
    if last := record.trained:
        require(
            is_start_of(record, config.init.path),
            f"Cannot resume {record.address}: it was trained with init.path={last.init.path}, not "
            f"{config.init.path}. {ELSEWHERE}",
        )


def read_start(config: Config, record: RunRecord, to_train: bool = True) -> StartModel | None:
    """Describes the model at `init.path`. A run that has trained knows it from its own record.

    If it is read `to_train`, a step that is too noisy for that is refused.
    """
    if config.init.path is None:
        return None
    path, step = storage.absolute(config.init.path), config.init.step
    last = record.config if is_start_of(record, path) else None
    if last and step is None:  # its source may have gone on since
        step = last.init.step
    if last and record.steps:
        architecture, needs_fp32 = vars(last.model.architecture), record.phases.facts.start_needs_fp32
        return StartModel(architecture, step, last.init.max_length, last.init.prepend_begin, needs_fp32)

    source = ModelSource(path)
    try:
        # A range leaves out the clock's steps, which the source may delete before this run has saved.
        step = source.select("all")[-1] if step is None else source.choose(step)
    except UserError as error:
        raise UserError(f"{error} Set init.step, which an earlier launch may have chosen.") from None
    if to_train:
        source.require_trainable(step)
    return StartModel(
        architecture=vars(source.config.architecture),
        step=step,
        max_length=source.max_length,
        prepend_begin=source.prepends_begin,
        needs_fp32=source.known_to_need_fp32 if "precision" in config.given else source.needs_fp32(step),
        tokenizer=identity(source.tokenizer) if source.tokenizer else None,
    )


def with_start(config: Config, start: StartModel) -> Config:
    """With the model's architecture, but for frequencies that were given, and the precision it needs."""
    theirs = config_from_values({"model": start.architecture}).model.architecture
    given = {key: getattr(config.model, key) for key in ARCHITECTURE_KEYS if f"model.{key}" in config.given}
    if not given.get("vocab_size"):  # 0 asks for no size
        given.pop("vocab_size", None)
    given |= {key: getattr(config.model.architecture, key) for key in (*LAYER_KEYS, "mlp") if given.get(key)}
    conflicts = [key for key, value in given.items() if value not in (None, getattr(theirs, key))]
    kept = [key for key in conflicts if key in FREQUENCY_KEYS]
    replaced = [key for key in conflicts if key not in FREQUENCY_KEYS]

    def describe(*keys: str) -> str:
        values = (f"model.{key}={show_value(getattr(theirs, key))}" for key in keys)
        return f"The model at init.path has {' '.join(values)}"

    kind = f"has {theirs.experts} experts" if theirs.experts else "is dense"
    require(
        bool(given.get("experts", theirs.experts)) == bool(theirs.experts),
        f"The model at init.path {kind}, but the config has model.experts={given.get('experts')}. A run can "
        "neither add experts nor remove them. Leave out model.experts, as `continue` does, or init.path.",
    )
    for key in replaced:  # sizes come with any shipped config, but a part is named on purpose
        require(
            not key.startswith(PART_KEYS),
            f"{describe(key)}, and a run keeps the parts that it starts from. Leave out model.{key}, or "
            "init.path.",
        )
    if replaced:
        log.warning("%s, in place of the config's.", describe(*replaced))
    if kept:
        log.warning("%s, but the run takes the config's.", describe(*kept))
    return dataclasses.replace(
        config,
        precision="fp32" if start.needs_fp32 and "precision" not in config.given else config.precision,
        model=config.model.with_architecture(
            dataclasses.replace(theirs, **{key: given[key] for key in kept})
        ),
        init=dataclasses.replace(
            config.init, step=start.step, max_length=start.max_length, prepend_begin=start.prepend_begin
        ),
    )


def with_start_architecture(config: Config) -> Config:
    """`with_start` for a command that looks at a config and does not launch it."""
    if config.init.path is None:
        return config
    start = read_start(config, read_record(RunFolder(config.run_dir, is_writer=False)), to_train=False)
    assert start
    return with_start(config, start)


def with_planned_architecture(config: Config) -> Config:
    """For a plan, which may be made where `init.path` is out of reach."""
    try:
        return with_start_architecture(config)
    except UserError as error:
        log.warning("%s The plan is for the config's own model.", error)
        return config
