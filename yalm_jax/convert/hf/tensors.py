"""Translates between our parameters and the tensors of a `transformers` model."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from yalm_jax.convert.hf.classes import (
    EXPERT_MATRICES,
    FUSED_OUT,
    FUSED_ROUTER,
    FUSED_WIDENING,
    ROUTER,
    class_of,
)
from yalm_jax.data.carried import CONFIG
from yalm_jax.errors import require
from yalm_jax.model.architecture import Architecture
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.layers import ParamSpec
from yalm_jax.model.specs import named_specs
from yalm_jax.run.weights import Weights

BUFFERS = re.compile(r".*\.(rotary_emb\.inv_freq|attention\.(masked_)?bias)")
"""Constants that older versions of transformers saved, and that it now computes."""
FUSED_PLACES = dict(
    zip(EXPERT_MATRICES, [(FUSED_WIDENING, 0, 2), (FUSED_WIDENING, 1, 2), (FUSED_OUT, 0, 1)], strict=True)
)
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

    def pieces(self, theirs: Iterable[np.ndarray]) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
        """What `join` gives, in pieces that need little memory, each with its index in the layer."""
        yield (), self.join(list(theirs))

    def apart(self, theirs: Sequence[Any]) -> Any:
        """As `join`, but with no copy: a model also takes a tuple of the parts that it would interleave."""
        parts = tuple(one.T if self._is_kernel else one for one in theirs)
        return parts if len(parts) > 1 else parts[0]

    @property
    def _is_kernel(self) -> bool:
        """PyTorch keeps these as [outputs, inputs]."""
        return self.name.endswith("/kernel") or self.name == ROUTER

    @property
    def _widths(self) -> tuple[int, ...]:
        """The rows that each of their tensors gives to one turn of the interleaving."""
        return self.spec.parts if len(self.patterns) > 1 else (1,)


class ExpertsLink(Link):
    """A matrix of every expert, of which they have a tensor for each."""

    def shapes(self) -> list[tuple[int, ...]]:
        experts, inputs, outputs = self.spec.unstacked.shape
        return [(outputs, inputs)] * experts

    def split(self, ours: np.ndarray) -> list[np.ndarray]:
        return [matrix.T for matrix in ours]

    def join(self, theirs: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(theirs).swapaxes(1, 2)

    def pieces(self, theirs: Iterable[np.ndarray]) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
        return (((expert,), matrix.T) for expert, matrix in enumerate(theirs))

    def apart(self, theirs: Sequence[Any]) -> Any:
        """This does copy, since a model takes its experts as one array."""
        return jnp.stack(theirs).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class FusedLink(Link):
    """A matrix of every expert, in one tensor [experts, outputs, inputs] that may hold another's too."""

    place: int
    sharers: int
    """The links whose outputs follow one another in that tensor. `place` is this one's among them."""

    def shapes(self) -> list[tuple[int, ...]]:
        experts, inputs, outputs = self.spec.unstacked.shape
        return [(experts, self.sharers * outputs, inputs)]

    def split(self, ours: np.ndarray) -> list[np.ndarray]:
        raise TypeError("An export has a tensor for each expert, which every version of transformers reads.")

    def join(self, theirs: Sequence[np.ndarray]) -> np.ndarray:
        return self.apart(theirs)

    def pieces(self, theirs: Iterable[np.ndarray]) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
        return (((expert,), matrix) for expert, matrix in enumerate(self.join(list(theirs))))

    def apart(self, theirs: Sequence[Any]) -> Any:
        (fused,), outputs = theirs, self.spec.shape[-1]
        return fused[:, self.place * outputs : (self.place + 1) * outputs].swapaxes(1, 2)


def has_fused_experts(names: Iterable[str]) -> bool:
    """Whether tensors with these names hold each layer's experts together, as transformers 5 does."""
    return any(name.endswith((FUSED_WIDENING, FUSED_OUT)) for name in names)


def links(architecture: Architecture, fused: bool = False) -> Iterator[Link]:
    """A link for each parameter. Unless they are `fused`, any experts are named as in released models."""
    native = class_of(architecture)
    modules = native.modules | ({ROUTER: FUSED_ROUTER} if fused else {})
    for name, spec in named_specs(ModelConfig().with_architecture(architecture)).items():
        prefix = f"{native.layer_prefix}.{{}}." if spec.stacked else ""
        suffix = "bias" if name.endswith("/bias") else "weight"
        module = modules.get(name) or modules[name.rsplit("/", 1)[0]]
        if name not in EXPERT_MATRICES:
            yield Link(name, spec, tuple(f"{prefix}{one}.{suffix}" for one in module.split()))
        elif fused:
            tensor, place, sharers = FUSED_PLACES[name]
            yield FusedLink(name, spec, (prefix + tensor,), place, sharers)
        else:
            each = (module.format(expert=expert) for expert in range(architecture.experts))
            yield ExpertsLink(name, spec, tuple(f"{prefix}{one}.{suffix}" for one in each))


def native_shapes(architecture: Architecture, fused: bool = False) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor of theirs, by its name. A tied head is left out."""
    return {
        name: shape
        for link in links(architecture, fused)
        for layer in link.layers
        for name, shape in zip(link.names(layer), link.shapes(), strict=True)
    }


def table_names(architecture: Architecture) -> tuple[str, str]:
    """Their names for the embedding and for the output table."""
    modules = class_of(architecture).modules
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
