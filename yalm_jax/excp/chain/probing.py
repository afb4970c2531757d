"""Measures how far weights are from the true ones, by a probe's losses.

The *divergence* is half the mean squared difference of each token's loss. To second order that is the KL
divergence from the true model, and it takes no more than the losses themselves.
"""

import numbers
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import ArrayLike

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import host, trees
from yalm_jax.excp.arrays.host import Reader, Shards
from yalm_jax.excp.arrays.snapshot import Snapshot
from yalm_jax.excp.arrays.trees import Leaf, Path, PyTree
from yalm_jax.excp.codecs import protocol
from yalm_jax.excp.codecs.protocol import Parameter
from yalm_jax.parallel import peers

MAX_LOSSES = 1 << 24
MIN_TOKENS, MIN_LOAD = 16, 0.1
"""A probe answers for an expert only if that gets so many of its tokens, and this much of an even share."""


class Routed(NamedTuple):
    """What the trainer's probe gives for a mixture of experts."""

    losses: np.ndarray
    expert_tokens: np.ndarray
    """[layers, experts]: how many of its tokens chose each."""


Probe = Callable[[PyTree], ArrayLike | Routed]
Evaluate = Callable[[dict[Path, Shards]], np.ndarray | Routed]
"""The probe's losses for the saved state with these weights replaced. It may use the devices."""


class ModelProbe(Protocol):
    """A model that runs on the host's arrays, in place of a user's probe."""

    def prepare(self, parameters: list[Parameter], is_first: bool) -> protocol.Judge | None:
        """Tells the parameters what it knows of them, and returns their judge. None if it cannot run."""


Probing = Evaluate | ModelProbe | None


class Judge:
    """Compares candidates for one save with the true state. All processes call it together.

    Args:
      snapshot: the true state.
      evaluate: runs the probe.
      previous: the previous checkpoint's losses, or else its weights.
      parameters: those that its first call tells which of their experts the probe reaches.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        evaluate: Evaluate,
        previous: np.ndarray | Mapping[Path, Reader],
        parameters: list[Parameter],
    ) -> None:
        self._experts = [each for each in parameters if each.has_experts]
        self._arrays, self._evaluate, self._previous = snapshot.arrays(), evaluate, previous
        self._true: np.ndarray | None = None
        self._known: dict[str, float] = {}
        self.losses: dict[float, np.ndarray] = {}
        """Each candidate's, by its divergence."""

    @np.errstate(all="ignore")
    def __call__(self, candidate: Mapping[Path, Reader]) -> dict[str, float]:
        if self._true is None:
            self._true = self._losses({})
            self._known["loss"] = float(self._true.mean())
            if self._true.size > 1:
                previous = (
                    self._previous if isinstance(self._previous, np.ndarray) else self._losses(self._previous)
                )
                if np.isfinite(divergence := self._divergence(previous)):
                    self._known["previous_divergence"] = divergence
        if not candidate:
            return self._known
        losses = self._losses(candidate)
        measured = self._known | {"restored_loss": float(losses.mean())}
        if self._true.size > 1:
            measured["divergence"] = self._divergence(losses)
            self.losses[measured["divergence"]] = losses
        return measured

    def _divergence(self, losses: np.ndarray) -> float:
        assert self._true is not None
        return float(np.mean((losses - self._true) ** 2) / 2) if losses.shape == self._true.shape else np.nan

    def _losses(self, replaced: Mapping[Path, Reader]) -> np.ndarray:
        shards = {path: self._arrays[path].shards(read) for path, read in replaced.items()}
        peers.raise_if_peer_failed()  # the probe has collectives of its own
        losses = self._evaluate(shards)
        if isinstance(losses, Routed):
            losses, tokens = losses
            for each in self._experts:
                if self._true is None and each.weight.shape[: tokens.ndim] == tokens.shape:
                    each.reached = have_enough(tokens)
        return np.frombuffer(peers.broadcast(losses.astype(np.float64).tobytes()))


def have_enough(expert_tokens: np.ndarray) -> np.ndarray:
    """Which of each layer's experts get enough of a probe's tokens for it to answer for them."""
    return expert_tokens >= np.maximum(MIN_TOKENS, MIN_LOAD * expert_tokens.mean(-1, keepdims=True))


def evaluate_on(state: PyTree, snapshot: Snapshot, probe: Probe, needs_each_loss: bool) -> Evaluate:
    """Runs a user's probe on their own state, so only for as long as that may not change."""

    def evaluate(shards: dict[Path, Shards]) -> np.ndarray | Routed:
        replaced = host.to_devices(snapshot.arrays(), shards)
        losses: Leaf = probe(
            jax.tree.map_with_path(lambda keys, leaf: replaced.get(trees.path_of(keys), leaf), state)
        )
        if isinstance(losses, Routed):
            return losses
        if not (
            isinstance(losses, numbers.Real) or (trees.is_array(losses) and 0 < losses.size <= MAX_LOSSES)
        ):
            raise CheckpointError(
                f"The probe must return one number, the loss, or an array of up to {MAX_LOSSES:,} losses. "
                f"It gave a {type(losses).__name__} of shape {getattr(losses, 'shape', ())}."
            )
        if needs_each_loss and np.size(losses) == 1:
            raise CheckpointError(
                "max_divergence needs a probe that gives each token's loss, not their mean."
            )
        if isinstance(losses, jax.Array) and not losses.is_fully_addressable:
            losses = multihost_utils.process_allgather(losses, tiled=True)
        return np.asarray(losses)

    return evaluate
