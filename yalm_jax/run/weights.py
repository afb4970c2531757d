"""A model's weights at one step, read a part at a time."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from yalm_jax.errors import DamagedError, UserError
from yalm_jax.excp.arrays import boxes
from yalm_jax.excp.chain import Checkpoint, assemble, explain_damage, require_match
from yalm_jax.excp.format import Step
from yalm_jax.excp.tools import open_in_order
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.layers import ParamSpec
from yalm_jax.model.specs import named_specs, tensor_name
from yalm_jax.model.transformer import Params
from yalm_jax.run.archive import explain_archived, is_only_archived
from yalm_jax.run.checkpoints import CHAIN, EXACT

READ_ENTRIES = 1 << 26


@dataclasses.dataclass(frozen=True)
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


class RunWeights:
    """The weights of a run's saved steps."""

    def __init__(self, address: str, steps: dict[int, Step], config: ModelConfig) -> None:
        self.address, self._steps, self.config = address, steps, config

    def weights(self, number: int) -> Weights:
        """A step's weights, from its exact copy if it has one."""
        saved = dataclasses.replace(self._steps[number], listed=None)  # a live run drops exact copies
        directory = f"{saved.directory}/{EXACT if saved.has(EXACT) else CHAIN}"
        with self._explained(number, directory):
            return self._of_checkpoint(number, Checkpoint(directory))

    def require_trainable(self, step: int) -> None:
        """Refuses a step as the start of a run if only the codec `archive` keeps it."""
        if self._steps and is_only_archived(dataclasses.replace(self._steps[step], listed=None)):
            raise UserError(f"{explain_archived(step, self.address, self._steps)} Choose another init.step.")

    def walk(self, steps: Sequence[int], only: str | None = None) -> Iterator[Weights]:
        """Yields the weights of rising steps, decoding each, or `only` one tensor, from the one before."""
        # A step's two items commit separately, so one that has the exact item may lack the other.
        compressed = [step for step in steps if not self._steps[step].has(EXACT)]
        directories = [f"{self._steps[step].directory}/{CHAIN}" for step in compressed]
        chain = open_in_order(directories, ("params", *only.split("/")) if only else None)
        for step in steps:
            yield self._of_checkpoint(step, next(chain)) if step in compressed else self.weights(step)

    def _of_checkpoint(self, step: int, checkpoint: Checkpoint) -> Weights:
        for name, spec in named_specs(self.config).items():
            require_match(
                checkpoint, ("params", *name.split("/")), jax.ShapeDtypeStruct(spec.shape, "float32")
            )

        def read(name: str, box: boxes.Box) -> np.ndarray:
            with self._explained(step, checkpoint.directory):
                return checkpoint.read(("params", *name.split("/")), box)

        return Weights(step, checkpoint.manifest.kind, read)

    @contextlib.contextmanager
    def _explained(self, step: int, directory: str) -> Iterator[None]:
        try:
            with explain_damage(directory):
                yield
        except DamagedError as error:
            if not (directory.endswith(EXACT) and self._steps[step].has(CHAIN)):
                raise
            raise UserError(f"{error} With {directory} gone, the step's compressed copy is used.") from None
