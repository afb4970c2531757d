"""A model's weights at one step, read a part at a time."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from yalm_jax.errors import UserError
from yalm_jax.excp.arrays import boxes
from yalm_jax.excp.chain.leaves import assemble
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.restore import require_match
from yalm_jax.excp.format.steps import Step, copies_of
from yalm_jax.excp.history import CHAIN, EXACT_COPY, Copies, DroppedError, in_order, is_archived
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.layers import ParamSpec
from yalm_jax.model.specs import named_specs, tensor_name
from yalm_jax.model.transformer import Params

READ_ENTRIES = 1 << 26

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Weights:
    step: int
    kind: str
    """exact, key or delta."""
    read: Callable[[str, boxes.Box], np.ndarray]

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


class _StepWeights(Weights):
    """A saved step's weights. If its exact copy fails, they and their `kind` are its compressed copy's."""

    def __init__(self, number: int, step: Step, copies: Copies, config: ModelConfig) -> None:
        def checked_kind(checkpoint: Checkpoint) -> str:
            for name, spec in named_specs(config).items():
                require_match(checkpoint, _path(name), jax.ShapeDtypeStruct(spec.shape, "float32"))
            return checkpoint.manifest.kind

        super().__init__(number, copies.read(checked_kind), self._read)
        self._directory, self._copies = step.directory, copies

    def _read(self, name: str, box: boxes.Box) -> np.ndarray:
        self._copies.choose_for_weights()
        return self._copies.read(lambda checkpoint: self._of(checkpoint).read(name, box))

    def restore(self, target: Params) -> Params:
        is_shared = not all(leaf.sharding.is_fully_addressable for leaf in jax.tree.leaves(target))
        if is_shared:
            self._copies.agree(self._directory)
        return self._copies.read(lambda checkpoint: self._of(checkpoint).restore(target), together=is_shared)

    def _of(self, checkpoint: Checkpoint) -> Weights:
        self.kind = checkpoint.manifest.kind
        return Weights(self.step, self.kind, lambda name, box: checkpoint.read(_path(name), box))


class RunWeights:
    """The weights of a run's saved steps. A step stays the one that was first read under its number."""

    def __init__(self, address: str, steps: dict[int, Step], config: ModelConfig) -> None:
        self.address, self._steps, self.config = address, steps, config
        self._copies: dict[int, Copies] = {}

    def weights(self, number: int) -> Weights:
        return _StepWeights(number, self._steps[number], self._copies_of(number), self.config)

    def require_trainable(self, step: int) -> None:
        require_trainable(self.address, self._steps, step, "Choose another init.step.")

    def walk(self, steps: Sequence[int], only: str | None = None) -> Iterator[Weights]:
        """Yields the weights of rising steps, decoding each, or `only` one tensor, from the one before.

        Of several steps, it passes over those that a live run has dropped before their turn.
        """
        states = in_order([self._copies_of(step) for step in steps], _path(only) if only else None)
        for step, _ in zip(steps, states, strict=True):
            try:
                weights = self.weights(step)
            except DroppedError:
                if len(steps) == 1:
                    raise
                log.warning("Step %d was dropped or rolled back before it could be read.", step)
            else:
                yield weights

    def _copies_of(self, number: int) -> Copies:
        if number not in self._copies:
            self._copies[number] = Copies.of(self._steps[number], in_run=True)
        return self._copies[number]


def require_trainable(run: str, steps: dict[int, Step], number: int, fix: str) -> None:
    """Refuses to train on from a step that only the codec `archive` keeps, and names one that will do."""
    if is_archived(copies_of(f"{steps[number].directory}/{CHAIN}", in_run=True)[0]):
        exact = [other for other, step in steps.items() if other != number and step.has(EXACT_COPY)]
        others = f"The newest exact step is {exact[-1]}." if exact else "The run has no exact step."
        raise UserError(
            f"Step {number} of {run} is kept only by the codec `archive`, too noisily to train on. "
            f"{others} {fix}"
        )


def _path(name: str) -> tuple[str, ...]:
    return "params", *name.split("/")
