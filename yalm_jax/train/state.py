"""Everything that a checkpoint of a run holds, and its layout there."""

import dataclasses
import logging
from typing import Any, cast

import numpy as np

from yalm_jax.config.curriculum import Shape
from yalm_jax.config.schema import Config
from yalm_jax.run.logs import Row
from yalm_jax.run.model_source import ModelSource
from yalm_jax.train.programs import TrainingPrograms
from yalm_jax.train.stability.guard import Alarm, Guard, Memory
from yalm_jax.train.stability.loss_scale import LossScale
from yalm_jax.train.step import Controls, State

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Progress:
    """The counters that, with the rollback log, determine the data and the schedule from here on."""

    step: int = 0
    tokens: int = 0
    position: int = 0
    """In the token stream."""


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
    def from_tree(cls, config: Config, tree: dict[str, Any], kind: str) -> "RunState":
        progress, memory = Progress(**tree.pop("progress")), tree.pop("guard")
        *limits, previous_scale = memory.pop("earlier_limits")
        scale = LossScale(memory.pop("loss_scale"), memory.pop("scaled_since"), float(previous_scale))
        guard = _guard(config, Memory(**memory, earlier_limits=np.array(limits)))
        return cls(cast(State, tree), progress, guard, scale, kind)

    def to_tree(self) -> dict[str, Any]:
        """Its keys are paths in every stored run, among them the loss scale's place under `guard`."""
        memory, scale = self.guard.memory, self.loss_scale
        guard = dataclasses.asdict(memory) | {
            "loss_scale": scale.value,
            "scaled_since": scale.changed_at,
            "earlier_limits": np.array([*memory.earlier_limits, scale.previous]),
        }
        return self.arrays | {"progress": dataclasses.asdict(self.progress), "guard": guard}

    def drop_arrays(self) -> None:
        """Frees the devices' memory before a restore, since there may be no room for two states."""
        self.arrays = cast(State, {})

    def controls(self, step: int, shape: Shape, setting: int, repeats: bool) -> Controls:
        """A step's inputs. They follow from the steps up to two before: the last may still be running."""
        is_last_known = self.guard.memory.step == step - 1
        scale = self.loss_scale.previous if is_last_known else self.loss_scale.value
        return Controls(*self.guard.limits(step, shape, setting, repeats), loss_scale=scale)

    def observe(self, row: Row) -> Alarm | None:
        """Takes each step's results in turn."""
        return self.guard.observe(row, is_excused=self.loss_scale.observe(row))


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
