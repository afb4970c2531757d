"""A model's weights at one step, read a part at a time."""

import abc
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from yalm_jax.errors import UserError
from yalm_jax.excp.arrays import boxes, seeded, trees
from yalm_jax.excp.chain.leaves import assemble
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.restore import describe_error, require_match
from yalm_jax.excp.format.steps import Step, copies_of
from yalm_jax.excp.history import CHAIN, EXACT_COPY, Copies, DroppedError, in_order, is_archived
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.layers import Params, ParamSpec
from yalm_jax.model.specs import model_specs, named_specs, tensor_name
from yalm_jax.run.initial import initial_values

READ_ENTRIES = 1 << 26

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Weights:
    step: int
    kind: str
    """exact, key or delta."""
    read: Callable[[str, boxes.Box], np.ndarray]
    loss: str = ""
    """If they are lossy, a phrase that says by how much."""

    def parts(self, name: str, spec: ParamSpec) -> Iterator[np.ndarray]:
        """Each layer of a stack, or else the whole tensor."""
        whole = boxes.whole(spec.shape)
        if not spec.stacked:
            yield self.read(name, whole)
            return
        layers, at_once = spec.shape[0], max(1, READ_ENTRIES // math.prod(spec.shape[1:]))
        for first in range(0, layers, at_once):
            yield from self.read(name, ((first, min(first + at_once, layers)), *whole[1:]))

    def restore(self, target: Params) -> Params:
        """Reads the weights into a tree's shapes and shardings. Each process reads only its own shards."""

        def one(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.Array:
            name = tensor_name(path)
            return assemble(leaf.shape, leaf.sharding, lambda box: self.read(name, box).astype(leaf.dtype))

        return jax.tree.map_with_path(one, target)


def seeded_weights(config: ModelConfig, seed: int) -> Weights:
    """The weights with which a run of this seed begins."""
    specs = named_specs(config)
    initial = {
        tensor_name(path): start
        for path, start in jax.tree.leaves_with_path(initial_values(model_specs(config), seed))
    }
    return Weights(0, "exact", lambda name, box: seeded.initial_values(initial[name], specs[name].shape, box))


class _StepWeights(Weights):
    """A saved step's weights. If its exact copy fails, they and what describes them are the other's."""

    def __init__(self, number: int, saved: "SavedWeights") -> None:
        super().__init__(number, "", self._read)
        self._saved, self._copies = saved, saved.copies(number)
        self._checked: str | None = None
        self._copies.read(self._of)

    def _read(self, name: str, box: boxes.Box) -> np.ndarray:
        self._copies.choose_for_weights()
        return self._copies.read(lambda checkpoint: self._of(checkpoint).read(name, box))

    def restore(self, target: Params) -> Params:
        is_shared = not all(leaf.sharding.is_fully_addressable for leaf in jax.tree.leaves(target))
        if is_shared:
            self._copies.agree(self._saved.steps[self.step].directory)
        return self._copies.read(lambda checkpoint: self._of(checkpoint).restore(target), together=is_shared)

    def _of(self, checkpoint: Checkpoint) -> Weights:
        if checkpoint.manifest.id != self._checked:
            self._saved.check(self.step, checkpoint)
            self.kind, self.loss = checkpoint.manifest.kind, describe_error(checkpoint)
            self._checked = checkpoint.manifest.id
        return Weights(self.step, self.kind, functools.partial(self._saved.read, checkpoint))


class SavedWeights(abc.ABC):
    """The weights of a history's steps. A step stays the one that was first read under its number."""

    is_of_run: bool

    def __init__(self, address: str, steps: dict[int, Step]) -> None:
        self.address, self.steps = address, steps
        self._copies: dict[int, Copies] = {}

    @abc.abstractmethod
    def check(self, number: int, checkpoint: Checkpoint) -> None:
        """Refuses a copy of a step unless it holds the model's weights."""

    @abc.abstractmethod
    def read(self, checkpoint: Checkpoint, name: str, box: boxes.Box) -> np.ndarray:
        """Decodes a box of one of the model's parameters, from a copy that was checked."""

    @abc.abstractmethod
    def paths(self, name: str) -> Collection[trees.Path]:
        """The stored arrays that hold a parameter."""

    def weights(self, number: int) -> Weights:
        return _StepWeights(number, self)

    def walk(self, steps: Sequence[int], only: str | None = None) -> Iterator[Weights]:
        """Yields the weights of rising steps, decoding each, or `only` one tensor, from the one before.

        Of several steps, it passes over those that a live run has dropped before their turn.
        """
        states = in_order([self.copies(step) for step in steps], self.paths(only) if only else None)
        for step, _ in zip(steps, states, strict=True):
            try:
                weights = self.weights(step)
            except DroppedError:
                if len(steps) == 1:
                    raise
                log.warning("Step %d was dropped or rolled back before it could be read.", step)
            else:
                yield weights

    def copies(self, number: int) -> Copies:
        if number not in self._copies:
            self._copies[number] = Copies.of(self.steps[number], in_run=self.is_of_run)
        return self._copies[number]


class RunWeights(SavedWeights):
    """Weights as the trainer saves them."""

    is_of_run = True

    def __init__(self, address: str, steps: dict[int, Step], config: ModelConfig) -> None:
        super().__init__(address, steps)
        self._config = config

    def check(self, number: int, checkpoint: Checkpoint) -> None:
        for name, spec in named_specs(self._config).items():
            require_match(checkpoint, _path(name), jax.ShapeDtypeStruct(spec.shape, "float32"))

    def read(self, checkpoint: Checkpoint, name: str, box: boxes.Box) -> np.ndarray:
        return checkpoint.read(_path(name), box)

    def paths(self, name: str) -> Collection[trees.Path]:
        return [_path(name)]


def require_trainable(run: str, steps: dict[int, Step], number: int, fix: str) -> None:
    """Refuses to train on from a step that only the codec `archive` keeps, and names one that will do."""
    if is_archived(copies_of(f"{steps[number].directory}/{CHAIN}", in_run=True)[0]):
        exact = [other for other, step in steps.items() if other != number and step.has(EXACT_COPY)]
        others = f"The newest exact copy is of step {exact[-1]}." if exact else "The run has no exact copy."
        raise UserError(
            f"Step {number} of {run} is kept only by the codec `archive`, too noisily to train on. "
            f"{others} {fix}"
        )


def _path(name: str) -> tuple[str, ...]:
    return "params", *name.split("/")
