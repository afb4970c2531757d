"""A trained or imported model, ready to run."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from yalm_jax.convert.history.model import open_model
from yalm_jax.data.store import require_in_vocabulary
from yalm_jax.errors import require
from yalm_jax.infer.generate import Completion, Generator, Prompt, Settings
from yalm_jax.infer.sharded_model import ShardedModel
from yalm_jax.model.layers import ParamSpec
from yalm_jax.model.ops.precision import ComputeContext
from yalm_jax.model.transformer import Transformer
from yalm_jax.storage.paths import Address


class Model:
    """Maps token ids [rows, length] or [length] to fp32 logits with one more dimension."""

    def __init__(self, sharded: ShardedModel) -> None:
        self._sharded, self._generator = sharded, Generator(sharded)
        self._forward = jax.jit(lambda params, tokens: sharded.model.bind(params)(tokens))

    @property
    def step(self) -> int:
        return self._sharded.step

    @property
    def kind(self) -> str:
        """What the weights came from: exact, key or delta."""
        return self._sharded.kind

    @property
    def precision(self) -> str:
        """What it computes in: bf16, fp16 or fp32."""
        return self._sharded.model.compute.precision

    @functools.cached_property
    def module(self) -> Transformer:
        """The model as a Flax NNX module. Its fp32 weights are read from the folder on first use."""
        sharded = self._sharded
        config = dataclasses.replace(sharded.source.config, attention="auto")
        module = Transformer(
            config, ComputeContext(precision=sharded.model.compute.precision), nnx.Rngs(dropout=0)
        )

        def target(spec: ParamSpec) -> jax.ShapeDtypeStruct:
            sharding = sharded.layout.stored(spec.shape, spec.axes)
            return jax.ShapeDtypeStruct(spec.shape, "float32", sharding=sharding)

        return module.bind(sharded.source.weights(self.step).restore(jax.tree.map(target, module.specs())))

    def __call__(self, tokens: Any) -> jax.Array:
        if not isinstance(tokens, jax.core.Tracer):
            tokens = np.asarray(tokens)
            well_formed = tokens.ndim in (1, 2) and tokens.size and np.issubdtype(tokens.dtype, np.integer)
            require(well_formed, "Give the model integer token ids of shape [rows, length] or [length].")
            require_in_vocabulary(tokens, self._sharded.model.config.vocab_size, "The input")
        logits = self._forward(self._sharded.params, tokens.reshape(-1, tokens.shape[-1]).astype(np.int32))
        return logits.reshape(*tokens.shape, -1)

    def encode(self, text: str) -> list[int]:
        """The begin id and the text's ids. An import whose own tokenizer adds no begin id gets none."""
        return self._sharded.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        tokenizer = self._sharded.require_tokenizer()
        require_in_vocabulary(np.asarray(ids), tokenizer.vocab_size, "The input")
        return tokenizer.decode(np.asarray(ids).tolist())

    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]:
        """Continues prompts, of text or ids. Options are the flags of `yalm generate`, such as top_p=0.9.

        With chat=True it answers them, and each is a user's message or a list of messages.
        """
        require(not isinstance(prompts, str), "Give a list of prompts, even if there is only one.")
        return list(self._generator.complete(prompts, Settings(**options)))

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """The continuation of one prompt, in pieces as they come."""
        return self._generator.stream(prompt, Settings(**options))


def load(
    path: Address,
    step: int | None = None,
    precision: str | None = None,
    *,
    mesh: Mapping[str, int] | None = None,
    vocab_file: Address | None = None,
) -> Model:
    """Loads a model folder, or a step of a run or a history, from its exact copy if it has one.

    Args:
      path: a run folder, a model folder or a history, which may be in a bucket. "hf://ORG/NAME" is a
        portable history on the Hugging Face Hub.
      step: by default the newest. 0 is the weights that a run began with.
      precision: "bf16", "fp16" or "fp32". Left out, it is bf16, or fp32 for a model that needs that.
        "auto" is the same, but always fp32 on a CPU.
      mesh: sizes of axes, such as {"tensor": 8}. By default, one device.
      vocab_file: a tokenizer, for a model that has none.

    Example:
      >>> model = yalm_jax.load("runs/tiny", precision="fp32")
      >>> model([[1, 2, 3]]).shape
      (1, 3, 384)
    """
    source = open_model(path, step)
    sharded = ShardedModel(source, precision, mesh, vocab_file, step)
    sharded.fill(source.weights(step))
    return Model(sharded)
