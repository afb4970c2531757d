"""Forks a run at a step, with a schedule that falls from that step's rate to its floor."""

import dataclasses

from yalm_jax.config.curriculum import Stage
from yalm_jax.config.schema import MAX_STEPS, Config
from yalm_jax.data.config import DataConfig
from yalm_jax.errors import require
from yalm_jax.optim.config import GIVEN
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.phases import RECORDED, Phases
from yalm_jax.run.record import read_record
from yalm_jax.run.rewind import requested_rollback, write_fork
from yalm_jax.storage.paths import parse_address

ROUNDING = 1e-6
"""A rate this near its floor has reached it, and so falls to 0."""
ANY_BATCH = 1 << 30
"""A stage is capped at `batch_size`, so one with this many rows follows it."""


def fork_cooldown(address: str, step: int | None, steps: int, out: str) -> RunFolder:
    """Does what `yalm cooldown` is asked, and returns the new folder. After an interruption, repeat it."""
    source = RunFolder(address)
    record = read_record(source)
    config, phases = record.last_config, record.phases
    require(
        config.optimizer.name != GIVEN,
        f"The rate of {address} is set by the optimizer that was given to fit(..., optimizer=), so a "
        "cooldown cannot lower it. An optimizer that you register by name takes the config's schedule.",
    )
    source.fetch()
    rollback_log = requested_rollback(source, record, step, [], None)
    step = rollback_log.target
    require(step, f"A cooldown begins at a saved step. `yalm ckpt ls {address}` lists them.")
    phase = phases.at(step)
    then = dataclasses.replace(_with_batch_of(step, phase.config), data=_data_of(step, phases))
    rate = phase.rate(step)
    floor = then.optimizer.lr * then.optimizer.final_lr_fraction
    require(
        rate, f"The rate of step {step} is 0, so there is nothing to cool down. Choose an earlier --step."
    )
    rollback_log.lr_factor = phases.stretch_at(step).lr_factor  # rollbacks since then may have changed it
    optimizer = dataclasses.replace(
        then.optimizer,
        lr=rate,
        warmup=min(then.optimizer.warmup, step),
        decay="wsd",
        decay_steps=steps,
        final_lr_fraction=floor / rate if rate > floor * (1 + ROUNDING) else 0.0,
    )
    config = dataclasses.replace(config, **{key: getattr(then, key) for key in RECORDED})
    config = dataclasses.replace(config, steps=step + steps, tokens=None, stop_at=None, optimizer=optimizer)
    return write_fork(source, RunFolder(parse_address(out)), config, phases, rollback_log)


def _with_batch_of(step: int, config: Config) -> Config:
    """With a step's shape of batch for good, in place of the stages that would follow it."""
    if not any(stage.until >= step for stage in config.curriculum):
        return config
    shape = config.stages().shape_at(step)
    # `seq_len` cuts the data into windows, and cannot fall. So shorter rows need a stage that never ends.
    stages = () if shape.seq_len == config.seq_len else (Stage(MAX_STEPS, ANY_BATCH, shape.seq_len),)
    return dataclasses.replace(config, batch_size=shape.batch_size, curriculum=stages)


def _data_of(step: int, phases: Phases) -> DataConfig:
    """A step's sources, with the weights that they had then and no schedule."""
    data = phases.data_at(step)
    if not data.schedule:
        return data
    weights, keys = dict(phases.data_phase_at(step).weights), phases.at(step).fingerprints
    pairs = zip(data.sources, keys, strict=True)
    sources = tuple(dataclasses.replace(source, weight=weights.get(key, 0.0)) for source, key in pairs)
    return dataclasses.replace(data, sources=sources, schedule=())
