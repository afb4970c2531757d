"""A stored model's weights on a mesh, laid out for the forward pass alone."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np

from yalm_jax.data.tokenizer import Tokenizer
from yalm_jax.errors import UserError, require
from yalm_jax.excp.history import DroppedError
from yalm_jax.model.layers import Params, ParamSpec
from yalm_jax.model.ops.precision import DTYPES, ComputeContext, Precision
from yalm_jax.model.specs import model_specs, require_divisible_model, tensor_name
from yalm_jax.model.transformer import build_model
from yalm_jax.parallel.compiler import cache_if_safe, compiler_options
from yalm_jax.parallel.layout import Layout
from yalm_jax.parallel.mesh import MESH_AXES, REMAINING, MeshConfig, build_mesh, device_memory
from yalm_jax.parallel.rules import ShardingRules
from yalm_jax.run.model_source import ModelSource, choose_tokenizer
from yalm_jax.run.weights import Weights
from yalm_jax.storage.paths import Address

RULES = ShardingRules(hidden=("fsdp", "context"), vocab=("tensor", "fsdp", "context"))
"""Of the weights, `expert` splits only the experts. Any other would be gathered again for every token."""

log = logging.getLogger(__name__)


class ShardedModel:
    """A model on a mesh, with an array for each layer so that a matmul reads it in place."""

    params: Params
    step: int
    kind: str

    def __init__(
        self,
        source: ModelSource,
        precision: str | None,
        mesh: Mapping[str, int] | None,
        vocab_file: Address | None,
        step: int | None = None,
    ) -> None:
        """If the precision depends on a measurement, it is taken on `step`."""
        layout = Layout(_local_mesh(mesh or {}), RULES).fitted_to_vocabulary(source.config.vocab_size)
        require(
            precision in (None, "auto", *DTYPES),
            f"precision must be auto or one of {', '.join(DTYPES)}, not {precision!r}.",
        )
        if precision == "auto" and layout.mesh.devices.flat[0].platform == "cpu":
            precision = "fp32"  # most CPUs only emulate bf16
        elif precision in (None, "auto"):
            precision = "fp32" if source.needs_fp32(step) else "bf16"
        config = dataclasses.replace(source.config, attention="xla", scan=False, remat="none", dropout=0.0)
        require_divisible_model(layout, config)
        self.source, self.layout, self.tokenizer = source, layout, choose_tokenizer(source, vocab_file)
        self.model = build_model(config, ComputeContext(layout, cast(Precision, precision)))
        entries = sum(
            math.prod(layout.sharding(spec.axes).shard_shape(layout.padded(spec.shape, spec.axes)))
            for spec in jax.tree.leaves(model_specs(config))
        )
        needed = entries * np.dtype(self.model.compute.dtype).itemsize
        or_narrower = (
            ", or use --precision bf16" if precision == "fp32" and not source.known_to_need_fp32 else ""
        )
        require(
            needed <= (room := device_memory(layout.mesh, host_share=1)),
            f"The weights take {needed / 2**30:.1f} GiB of a device that has {room / 2**30:.1f}. "
            f"Spread them, as with --mesh tensor=8{or_narrower}.",
        )

    def fill(self, weights: Weights) -> None:
        """Puts a step's weights on the devices, in place of any that were there."""
        self.params = {}  # there may be no room for two
        layout, dtype = self.layout, self.model.compute.dtype

        def place(path: Any, spec: ParamSpec) -> Any:
            shape, axes = layout.padded(spec.shape, spec.axes)[spec.stacked :], spec.axes[spec.stacked :]
            arrays = []
            for part in weights.parts(tensor_name(path), spec):
                padded = np.zeros(shape, dtype if spec.is_matrix else np.float32)
                padded[tuple(map(slice, part.shape))] = part
                arrays.append(jax.block_until_ready(jax.device_put(padded, layout.sharding(axes))))
            return arrays if spec.stacked else arrays[0]

        self.params = jax.tree.map_with_path(place, model_specs(self.model.config))
        self.step, self.kind = weights.step, weights.kind
        log.info("Loaded step %d of %s (%s).", weights.step, self.source.address, weights.kind)

    def fill_each(self, steps: Sequence[int]) -> Iterator[Weights]:
        """Fills the model from each step in turn. Of several, it passes over one that a live run drops."""
        for weights in self.source.walk(steps):
            try:
                self.fill(weights)
            except DroppedError:
                if len(steps) == 1:
                    raise
                log.warning("Step %d was dropped or rolled back while it was being read.", weights.step)
            else:
                yield weights

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        mesh = self.layout.mesh
        return cache_if_safe(mesh)(jax.jit(function, compiler_options=compiler_options(mesh), **options))

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(f"{self.source.address} has no tokenizer. Give one with --vocab-file.")
        return self.tokenizer

    def encode(self, text: str) -> list[int]:
        tokenizer = self.require_tokenizer()
        ids: list[int] = tokenizer.encode([text])[0].tolist()
        return ids if ids and self.source.prepends_begin is False else [tokenizer.bos, *ids]

    def batch_rows(self, rows: int) -> int:
        """Rounds a number of rows up, so that they divide over the mesh."""
        return rows + -rows % self.layout.ways("batch")


def _local_mesh(sizes: Mapping[str, int]) -> jax.sharding.Mesh:
    unknown = ", ".join(sorted(map(str, sizes.keys() - set(MESH_AXES))))
    require(not unknown, f"The mesh has no axis {unknown}. Its axes are {', '.join(MESH_AXES)}.")
    config, devices = MeshConfig(**{"fsdp": 1, **sizes}), jax.local_devices()
    return build_mesh(
        config, devices if REMAINING in sizes.values() else devices[: math.prod(sizes.values())]
    )
