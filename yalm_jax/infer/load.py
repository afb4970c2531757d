"""A trained model from a run folder."""

import dataclasses
import logging
import os
from typing import Any

import jax
import numpy as np

from yalm_jax.data.store import require_in_vocabulary
from yalm_jax.errors import require
from yalm_jax.model.precision import DTYPES, Compute, Precision
from yalm_jax.model.transformer import Params, YaLM
from yalm_jax.parallel.layout import Layout
from yalm_jax.parallel.mesh import MeshConfig, build_mesh
from yalm_jax.train.checkpoints import CHAIN, EXACT, restore_item
from yalm_jax.train.run_folder import RunFolder

log = logging.getLogger(__name__)


class Model:
    """Maps token ids [rows, length] or [length] to fp32 logits with one more dimension."""

    def __init__(self, architecture: YaLM, params: Params, step: int, kind: str) -> None:
        self.step = step
        self.kind = kind
        """What the weights came from: exact, key or delta."""
        self._params, self._vocab_size = params, architecture.config.vocab_size
        self._forward = jax.jit(lambda params, tokens: architecture.bind(params)(tokens))

    def __call__(self, tokens: Any) -> jax.Array:
        if not isinstance(tokens, jax.core.Tracer):
            tokens = np.asarray(tokens)
            well_formed = tokens.ndim in (1, 2) and tokens.size and np.issubdtype(tokens.dtype, np.integer)
            require(well_formed, "Give the model integer token ids of shape [rows, length] or [length].")
            require_in_vocabulary(tokens, self._vocab_size, "The input")
        logits = self._forward(self._params, tokens.reshape(-1, tokens.shape[-1]).astype(np.int32))
        return logits.reshape(*tokens.shape, -1)


def load(path: str | os.PathLike[str], step: int | None = None, precision: Precision = "bf16") -> Model:
    """Loads a step of a run, by default the newest, onto one device. It prefers the exact tier."""
    require(precision in DTYPES, f"precision must be one of {', '.join(DTYPES)}, not {precision!r}.")
    folder = RunFolder(path)
    config = dataclasses.replace(folder.read_config().model, attention="xla", scan=True, remat="none")
    steps = folder.steps()
    require(steps, f"{folder.address} has no checkpoint yet.")
    step = max(steps) if step is None else step
    require(step in steps, f"{folder.address} has no step {step}. `yalm ckpt ls` lists those that it has.")

    compute = Compute(Layout(build_mesh(MeshConfig(), jax.local_devices()[:1])), precision)
    architecture = YaLM(config, compute)
    target = jax.tree.map(
        lambda spec: jax.ShapeDtypeStruct(
            spec.shape, compute.dtype if spec.is_matrix else np.float32, sharding=compute.layout.sharding(())
        ),
        architecture.specs(),
    )
    state, kind = restore_item(steps[step], EXACT if steps[step].has(EXACT) else CHAIN, {"params": target})
    log.info("Loaded step %d of %s (%s).", step, folder.address, kind)
    return Model(architecture, state["params"], step, kind)
