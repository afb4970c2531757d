"""Everything that a checkpoint of a run holds, and its layout there."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from yalm_jax.config.schema import Config
from yalm_jax.errors import require
from yalm_jax.run.logs import Row
from yalm_jax.run.model_source import ModelSource
from yalm_jax.train.programs import TrainingPrograms
from yalm_jax.train.stability.guard import Guard, Memory
from yalm_jax.train.step import State

FORMAT_VERSION = 2
"""Version 1 has no leaf `version`, and keeps the loss scale among the guard's fields."""
FIRST_SCALE, MAX_SCALE, STEPS_TO_DOUBLE = 2.0**16, 2.0**30, 200

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Progress:
    """The counters that, with the rollback log, determine the data and the schedule from here on."""

    step: int = 0
    tokens: int = 0
    position: int = 0
    """In the token stream."""


@dataclasses.dataclass
class LossScale:
    """Dynamic loss scaling, which keeps fp16 gradients between underflow and overflow."""

    value: float = FIRST_SCALE
    changed_at: int = 0
    previous: float = FIRST_SCALE
    """The value before the newest step was observed."""

    def observe(self, row: Row) -> bool:
        """Follows a step, and returns whether only its gradient overflowed, which a lower scale will mend."""
        self.previous = self.value
        if "loss_scale" not in row:
            return False
        used = row["loss_scale"]
        overflowed = math.isfinite(row["loss"]) and not math.isfinite(row["grad_norm"]) and used > 1
        if overflowed:
            self.value, self.changed_at = max(1.0, used / 4), row["step"]
        elif row["step"] - self.changed_at >= STEPS_TO_DOUBLE:
            self.value, self.changed_at = min(2 * self.value, MAX_SCALE), row["step"]
        return overflowed


@dataclasses.dataclass
class RunState:
    arrays: State
    progress: Progress
    guard: Guard
    loss_scale: LossScale
    kind: str = "seed"
    """What it was restored from: exact, key, delta or seed."""
    dropped: frozenset[tuple[str, ...]] = frozenset()
    """The paths of the arrays that the checkpoint did not hold, and that are still zero."""

    @classmethod
    def new(cls, config: Config, arrays: State) -> "RunState":
        guard = _guard(config, Memory.new(config.model.layers))
        return cls(arrays, Progress(), guard, LossScale())

    @classmethod
    def template(cls, config: Config, arrays: State, leaves: Mapping[tuple[str, ...], Any]) -> dict[str, Any]:
        """The tree into which to restore a checkpoint whose manifest has these leaves."""
        version, tree = leaves.get(("version",), 1), cls.new(config, arrays).to_tree()
        require(
            version in (1, FORMAT_VERSION),
            f"The run's state has version {version}. Upgrade yalm-jax to resume it.",
        )
        if version == 1:
            del tree["version"], tree["loss_scale"]
            tree["guard"] |= {"loss_scale": FIRST_SCALE, "scaled_since": 0, "earlier_limits": np.zeros(3)}
        return tree

    @classmethod
    def from_tree(cls, config: Config, tree: dict[str, Any], kind: str) -> "RunState":
        memory = tree.pop("guard")
        if tree.pop("version", 1) == 1:
            *limits, previous = memory["earlier_limits"]
            memory["earlier_limits"] = np.array(limits)
            scale = LossScale(memory.pop("loss_scale"), memory.pop("scaled_since"), float(previous))
        else:
            scale = LossScale(**tree.pop("loss_scale"))
        progress = Progress(**tree.pop("progress"))
        return cls(cast(State, tree), progress, _guard(config, Memory(**memory)), scale, kind)

    def to_tree(self) -> dict[str, Any]:
        """What a checkpoint holds. A change of its keys needs a new version."""
        return self.arrays | {
            "version": FORMAT_VERSION,
            "progress": dataclasses.asdict(self.progress),
            "guard": dataclasses.asdict(self.guard.memory),
            "loss_scale": dataclasses.asdict(self.loss_scale),
        }

    def drop_arrays(self) -> None:
        """Frees the devices' memory before a restore, since there may be no room for two states."""
        self.arrays = cast(State, {})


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


def _guard(config: Config, memory: Memory) -> Guard:
    return Guard(config.guard, memory, config.model.vocab_size, config.seq_len)
