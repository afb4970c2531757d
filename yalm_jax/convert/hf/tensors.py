"""Translates between our parameters and the tensors of a `transformers` model."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from yalm_jax.convert.hf.classes import class_of
from yalm_jax.data.carried import CONFIG
from yalm_jax.errors import require
from yalm_jax.model.architecture import Architecture
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.layers import ParamSpec
from yalm_jax.model.specs import named_specs
from yalm_jax.run.weights import Weights

BUFFERS = re.compile(r".*\.(rotary_emb\.inv_freq|attention\.(masked_)?bias)")
"""Constants that older versions of transformers saved, and that it now computes."""
MAX_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Link:
    """One of our parameters, and the tensors of theirs that hold each of its layers."""

    name: str
    spec: ParamSpec
    patterns: tuple[str, ...]
    """Their names, with {} for the layer."""

    @property
    def layers(self) -> Sequence[int | None]:
        return range(self.spec.shape[0]) if self.spec.stacked else [None]

    def names(self, layer: int | None) -> list[str]:
        return [pattern.format(layer) for pattern in self.patterns]

    def shapes(self) -> list[tuple[int, ...]]:
        rows, *rest = self.spec.unstacked.shape[:: -1 if self._is_kernel else 1]
        return [(rows // sum(self._widths) * width, *rest) for width in self._widths]

    def split(self, ours: np.ndarray) -> list[np.ndarray]:
        """Their tensors for one layer of ours."""
        rows = ours.T if self._is_kernel else ours
        groups = rows.reshape(-1, sum(self._widths), *rows.shape[1:])
        parts = np.split(groups, list(itertools.accumulate(self._widths[:-1])), axis=1)
        return [np.ascontiguousarray(part.reshape(-1, *rows.shape[1:])) for part in parts]

    def join(self, theirs: Sequence[np.ndarray]) -> np.ndarray:
        """The inverse of `split`."""
        rows, rest = theirs[0], theirs[0].shape[1:]
        if len(theirs) > 1:
            groups = [one.reshape(-1, width, *rest) for one, width in zip(theirs, self._widths, strict=True)]
            rows = np.concatenate(groups, axis=1).reshape(-1, *rest)
        return rows.T if self._is_kernel else rows

    def apart(self, theirs: Sequence[Any]) -> Any:
        """As `join`, but with no copy: a model also takes a tuple of the parts that it would interleave."""
        parts = tuple(one.T if self._is_kernel else one for one in theirs)
        return parts if len(parts) > 1 else parts[0]

    @property
    def _is_kernel(self) -> bool:
        """PyTorch keeps these as [outputs, inputs]."""
        return self.name.endswith("/kernel")

    @property
    def _widths(self) -> tuple[int, ...]:
        """The rows that each of their tensors gives to one turn of the interleaving."""
        return self.spec.parts if len(self.patterns) > 1 else (1,)


def links(architecture: Architecture) -> Iterator[Link]:
    native = class_of(architecture.family)
    for name, spec in named_specs(ModelConfig().with_architecture(architecture)).items():
        prefix = f"{native.layer_prefix}.{{}}." if spec.stacked else ""
        suffix = "bias" if name.endswith("/bias") else "weight"
        modules = native.modules[name.rsplit("/", 1)[0]].split()
        yield Link(name, spec, tuple(f"{prefix}{module}.{suffix}" for module in modules))


def native_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor of theirs, by its name. A tied head is left out."""
    return {
        name: shape
        for link in links(architecture)
        for layer in link.layers
        for name, shape in zip(link.names(layer), link.shapes(), strict=True)
    }


def table_names(architecture: Architecture) -> tuple[str, str]:
    """Their names for the embedding and for the output table."""
    modules = class_of(architecture.family).modules
    return f"{modules['embedding']}.weight", f"{modules['output_embedding']}.weight"


def require_shapes(
    shapes: Mapping[str, tuple[int, ...]], found: Mapping[str, tuple[int, ...]], source: str
) -> None:
    """Refuses a tensor that is missing, extra or of another shape."""
    missing = [name for name in shapes if name not in found]
    extra = [name for name in found if name not in shapes and not BUFFERS.fullmatch(name)]
    require(not missing, f"{source} lacks tensors that its {CONFIG} calls for: {listed(missing)}.")
    require(not extra, f"{source} has tensors that its {CONFIG} has no place for: {listed(extra)}.")
    for name, shape in shapes.items():
        require(
            found[name] == shape,
            f"{source} has {name} of shape {found[name]}, where its {CONFIG} calls for {shape}.",
        )


def listed(names: list[str]) -> str:
    return ", ".join(names[:MAX_SHOWN]) + (f" and {len(names) - MAX_SHOWN} more" if names[MAX_SHOWN:] else "")


def native_tensors(architecture: Architecture, weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the weights under the names and in the layouts of `transformers`, a layer at a time.

    The architecture must be one that `native_config` takes. A tied head is left out, as they leave it.
    """
    for link in links(architecture):
        for layer, ours in zip(link.layers, weights.parts(link.name, link.spec), strict=True):
            yield from zip(link.names(layer), link.split(ours), strict=True)
