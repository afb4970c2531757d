"""Starts a run from weights that were saved or imported earlier."""

import dataclasses
import logging

from yalm_jax.config.schema import Config, InitConfig
from yalm_jax.data.tokenizer import Tokenizer
from yalm_jax.errors import UserError, require
from yalm_jax.parallel.peers import peers
from yalm_jax.run.compatibility import is_same_start
from yalm_jax.run.folder import CONFIG, RunFolder
from yalm_jax.run.model_source import ModelSource
from yalm_jax.train.programs import State, TrainingPrograms

log = logging.getLogger(__name__)


def with_checked_start(config: Config, folder: RunFolder, tokenizer: Tokenizer | None) -> Config:
    """Checks `init.path` and fixes `init.step`, as that run may go on. Only a new run opens its source."""
    init = config.init
    if init.path is None:
        return config
    recorded = folder.read_config().init if folder.has(CONFIG) else InitConfig()
    if init.step is None and is_same_start(recorded.path, init.path):
        config = dataclasses.replace(config, init=(init := dataclasses.replace(init, step=recorded.step)))
    if peers.on_first(lambda: bool(folder.steps())):
        return config
    source = ModelSource(str(init.path))
    require(
        source.tokenizer is None or (tokenizer and tokenizer.content == source.tokenizer.content),
        f"The data's tokenizer is not that of init.path={init.path}. "
        f"Make the token store with `yalm prepare --tokenizer {init.path}`, and pass it as data.path. "
        f"For another trainer's token files, set data.tokenizer={init.path}.",
    )

    def choose() -> int:
        try:
            # A range leaves out the clock's steps, which the source may delete before this run has saved.
            return source.select("all")[-1] if init.step is None else source.choose(init.step)
        except UserError as error:
            raise UserError(f"{error} Set init.step, which an earlier launch may have chosen.") from None

    step = peers.on_first(choose)  # a live source may save between two processes' listings
    peers.on_first(lambda: source.require_trainable(step))
    return dataclasses.replace(config, init=dataclasses.replace(init, step=step))


def first_state(programs: TrainingPrograms) -> State:
    """The state at step 0, from the seed or from `init.path`. The moments and the schedule start anew."""
    init = programs.config.init
    if init.path is None:
        return programs.initial_state()
    source = ModelSource(init.path)
    weights = source.weights(init.step)
    source.require_trainable(weights.step)  # its exact copy may have gone since the first launch
    log.info("Starting from step %d of %s (%s).", weights.step, init.path, weights.kind)
    return programs.state_around(weights.restore(programs.abstract_state["params"]))
