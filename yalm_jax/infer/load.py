"""A trained or imported model, ready to run."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from yalm_jax.data.store import require_in_vocabulary
from yalm_jax.errors import require
from yalm_jax.infer.generate import Completion, Generator, Prompt, Settings
from yalm_jax.infer.sharded_model import ShardedModel
from yalm_jax.model.layers import ParamSpec
from yalm_jax.model.precision import ComputeContext
from yalm_jax.model.transformer import YaLM, build_model
from yalm_jax.run.model_source import ModelSource


class Model:
    """Maps token ids [rows, length] or [length] to fp32 logits with one more dimension."""

    def __init__(self, placed: ShardedModel) -> None:
        self._placed, self._generator = placed, Generator(placed)
        self._forward = jax.jit(lambda params, tokens: placed.model.bind(params)(tokens))

    @property
    def step(self) -> int:
        return self._placed.step

    @property
    def kind(self) -> str:
        """What the weights came from: exact, key or delta."""
        return self._placed.kind

    @functools.cached_property
    def module(self) -> YaLM:
        """The model as a Flax NNX module. Its fp32 weights are read from the folder on first use."""
        placed = self._placed
        config = dataclasses.replace(placed.saved.config, attention="auto")
        module = build_model(config, ComputeContext(precision=placed.model.compute.precision))

        def target(spec: ParamSpec) -> jax.ShapeDtypeStruct:
            sharding = placed.layout.stored(spec.shape, spec.axes)
            return jax.ShapeDtypeStruct(spec.shape, "float32", sharding=sharding)

        return module.bind(placed.saved.weights(self.step).restore(jax.tree.map(target, module.specs())))

    def __call__(self, tokens: Any) -> jax.Array:
        if not isinstance(tokens, jax.core.Tracer):
            tokens = np.asarray(tokens)
            well_formed = tokens.ndim in (1, 2) and tokens.size and np.issubdtype(tokens.dtype, np.integer)
            require(well_formed, "Give the model integer token ids of shape [rows, length] or [length].")
            require_in_vocabulary(tokens, self._placed.model.config.vocab_size, "The input")
        logits = self._forward(self._placed.params, tokens.reshape(-1, tokens.shape[-1]).astype(np.int32))
        return logits.reshape(*tokens.shape, -1)

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt, from the one that begins a document on."""
        return self._placed.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        tokenizer = self._placed.require_tokenizer()
        require_in_vocabulary(np.asarray(ids), tokenizer.vocab_size, "The input")
        return tokenizer.decode(np.asarray(ids).tolist())

    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]:
        """A prompt is text or token ids. The options are the flags of `yalm generate`, such as top_p=0.9."""
        require(not isinstance(prompts, str), "Give a list of prompts, even if there is only one.")
        return list(self._generator.complete(prompts, Settings(**options)))

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """The continuation of one prompt, in pieces as they come."""
        return self._generator.stream(prompt, Settings(**options))


def load(
    path: str | os.PathLike[str],
    step: int | None = None,
    precision: str = "bf16",
    *,
    mesh: Mapping[str, int] | None = None,
    vocab_file: str | os.PathLike[str] | None = None,
) -> Model:
    """Loads a model folder or a step of a run, by default the newest. It prefers the exact tier.

    Without a `mesh`, such as {"tensor": 8}, it takes one device.
    """
    saved = ModelSource(path)
    placed = ShardedModel(saved, precision, mesh, vocab_file)
    placed.fill(saved.weights(step))
    return Model(placed)
