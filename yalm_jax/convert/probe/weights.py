"""Brings a checkpoint's weights to the device a group at a time, and makes a model of a group."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from yalm_jax.convert.hf.tensors import links
from yalm_jax.convert.probe.names import Group, Names
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.ops.precision import ComputeContext
from yalm_jax.model.specs import count_parameters
from yalm_jax.model.transformer import Transformer, build_model
from yalm_jax.parallel.mesh import device_memory

FP32_BYTES = 4
WORKING_LAYERS = 4
"""A running layer takes about this many times its fp32 weights, with their copies and their gradients."""

Tensors = Callable[[str], np.ndarray]
"""Gives a tensor by its name, in its stored type."""
Arrays = dict[str, list[jax.Array]]
"""The fp32 values of a `Group`, in the checkpoint's layouts."""


class CannotRun(Exception):
    """A checkpoint's model cannot be run. The text can follow "because", and has no final full stop."""


class Weights:
    """One version of a model's weights, for the length of one job.

    Args:
      config: the model, with its head untied.
      names: where its parameters are.
      tensors: reads them.
      room: the bytes of the device in which to keep layers. The others are read each time that they run.
    """

    def __init__(self, config: ModelConfig, names: Names, tensors: Tensors, room: int = 0) -> None:
        self.config, self.names, self._tensors, self._room = config, names, tensors, room
        self._keeps_fp32 = FP32_BYTES * count_parameters(config) <= room
        self._kept: dict[int, Arrays] = {}

    def embeddings(self, tokens: np.ndarray) -> np.ndarray:
        """The tokens' rows of the embedding, which stays on the host."""
        return self._embedding[tokens].astype(np.float32)

    def layer(self, index: int) -> Arrays:
        if index in self._kept:
            return _widened(self._kept[index])
        stored = self._read(self.names.layers[index])
        wide = _widened(stored)
        kept = wide if self._keeps_fp32 else stored
        if (size := sum(array.nbytes for array in jax.tree.leaves(kept))) <= self._room:
            self._kept[index], self._room = kept, self._room - size
        return wide

    @functools.cached_property
    def ends(self) -> Arrays:
        return _widened(self._read(self.names.ends))

    @functools.cached_property
    def output(self) -> Arrays:
        return _widened(self._read(self.names.output))

    @functools.cached_property
    def _embedding(self) -> np.ndarray:
        return np.asarray(self._tensors(self.names.embedding))

    def _read(self, group: Group) -> Arrays:
        @functools.cache  # fused experts hold two of our parameters
        def read(name: str) -> jax.Array:
            is_table = name == self.names.embedding
            return jax.device_put(self._embedding if is_table else np.asarray(self._tensors(name)))

        return jax.tree.map(read, group)


def spare_memory(config: ModelConfig) -> int:
    """The bytes of the device that are left beside the tables and one running layer."""
    table = config.vocab_size * config.architecture.embed
    layer = (count_parameters(config) - 2 * table) // config.layers
    memory = device_memory(jax.sharding.Mesh(jax.local_devices()[:1], ("probe",)))
    return memory - FP32_BYTES * (2 * table + WORKING_LAYERS * layer)


def bind(config: ModelConfig, arrays: Arrays) -> Transformer:
    """An fp32 model that holds only these weights. Under `jit`, their transposes fold into the matmuls."""
    is_fused = any(array.ndim == 3 for array in jax.tree.leaves(arrays))
    by_name = {link.name: link for link in links(config.architecture, is_fused)}
    params = {name: by_name[name].apart(theirs) for name, theirs in arrays.items()}
    return build_model(config, ComputeContext(precision="fp32")).bind(unflatten_dict(params, sep="/"))


def _widened(arrays: Arrays) -> Arrays:
    is_wide = all(array.dtype == jnp.float32 for array in jax.tree.leaves(arrays))
    return arrays if is_wide else _widen(arrays)


@jax.jit
def _widen(arrays: Arrays) -> Arrays:
    return jax.tree.map(lambda array: array.astype(jnp.float32), arrays)
