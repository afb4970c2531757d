"""Model folders: weights with no training state, from an import or an average. Each is a Zarr array."""

import dataclasses
import functools
import json
from typing import Any

import numpy as np

from yalm_jax import storage
from yalm_jax.config.parse import config_from_values
from yalm_jax.errors import UserError, require
from yalm_jax.excp.arrays import Box
from yalm_jax.model.config import ARCHITECTURE_KEYS, SIZE_KEYS, ModelConfig
from yalm_jax.model.layers import ParamSpec
from yalm_jax.model.specs import named_specs
from yalm_jax.parallel.compiler import release_compiler_memory
from yalm_jax.run.precision import measure_need, record_need
from yalm_jax.run.rounding import has_room
from yalm_jax.storage import zarr

KEYS_BY_VERSION = {1: SIZE_KEYS, 2: ARCHITECTURE_KEYS}
"""A YaLM with no options is still written as version 1, which every release reads."""
DESCRIPTION = "model.json"
IMPORT_RECORD = "import.json"
MAX_DESCRIPTION_BYTES, MAX_LAYERS = 1 << 20, 10_000
CHUNK_SIDE, CHUNKS_ALONG_A_FILE = 512, 8


class ModelFolder:
    """Reads a model folder: its sizes at once, and its tensors a part at a time."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        content = storage.read(f"{folder}/{DESCRIPTION}", slice(MAX_DESCRIPTION_BYTES))
        try:
            values = json.loads(content)
            if (version := values["version"]) in KEYS_BY_VERSION:
                self.max_length: int = values.get("max_length", values["seq_len"])
                sizes = [self.max_length, *(values[key] for key in (*SIZE_KEYS, "seq_len"))]
                require(all(type(size) is int and size > 0 for size in sizes), "")
                require(values["layers"] <= MAX_LAYERS, "")
                self.seq_len: int = values["seq_len"]
                model = {key: values[key] for key in KEYS_BY_VERSION[version]}
                self.config = config_from_values({"model": model}).model
                self.masks_documents = values.get("mask_documents") is True
                self.learns_starts = values.get("learn_starts") is True
                begins = values.get("prepend_begin")
                self.prepends_begin = None if begins is None else bool(begins)
        except (ValueError, TypeError, KeyError, RecursionError):
            raise _damaged(folder, f"{DESCRIPTION} does not describe a model") from None
        require(
            version in KEYS_BY_VERSION, f"{folder} has format version {version}. Upgrade yalm-jax to read it."
        )
        self._specs = named_specs(self.config)

    def read(self, name: str, box: Box) -> np.ndarray:
        return read_weights(self.folder, self._specs, name, box)


def read_weights(folder: str, specs: dict[str, ParamSpec], name: str, box: Box) -> np.ndarray:
    address, region = f"{folder}/weights/{name}", tuple(slice(*span) for span in box)
    try:
        array = zarr.open_array(address)
        if array.shape == specs[name].shape:
            return zarr.attempt("read", address, lambda: array[region].read().result())
    except zarr.DamagedArrayError:
        raise _damaged(folder, f"a file of weights/{name} is missing or fails its checksum") from None
    raise _damaged(folder, f"weights/{name} does not have the shape that {DESCRIPTION} gives it")


def record_precision(folder: str, config: ModelConfig) -> None:
    """Measures whether the weights that were written need fp32, and records that beside them.

    If this machine has no room for that, it is left to those that open the model, which hold all of it.
    """
    if not has_room(config):
        return
    release_compiler_memory()  # writing them has left as much behind as compiling does
    record_need(folder, measure_need(config, functools.partial(read_weights, folder, named_specs(config))))


def _damaged(folder: str, problem: str) -> UserError:
    return UserError(f"{folder} is damaged: {problem}. Copy the model again, or make it anew.")


def write_weights(
    folder: str, name: str, spec: ParamSpec, layer: int | None, values: np.ndarray, dtype: str
) -> None:
    """One tensor, or one layer of a stack. It is on the disk when this returns."""
    sides = spec.shape[spec.stacked :]
    chunk = [min(side, CHUNK_SIDE if spec.is_matrix else CHUNK_SIDE**2) for side in sides]
    file = [
        part * min(CHUNKS_ALONG_A_FILE, -(-side // part)) for side, part in zip(sides, chunk, strict=True)
    ]
    one_layer, address = [1] if spec.stacked else [], f"{folder}/weights/{name}"
    array = zarr.create_array(address, dtype, spec.shape, one_layer + file, one_layer + chunk, compress=False)
    part, values = array if layer is None else array[layer], values.astype(dtype, copy=False)
    zarr.attempt(
        "write", address, lambda: part.write(values, can_reference_source_data_indefinitely=True).result()
    )


def describe(config: ModelConfig, seq_len: int) -> dict[str, Any]:
    """What model.json says of a model. It refuses one that `ModelFolder` would not read."""
    values = dataclasses.asdict(config.architecture)
    require(config.layers <= MAX_LAYERS, f"A model folder holds at most {MAX_LAYERS} layers.")
    config_from_values({"model": values})
    version = 1 if config.is_plain_yalm else 2
    return {"version": version, **{key: values[key] for key in KEYS_BY_VERSION[version]}, "seq_len": seq_len}


def finish(folder: str, description: dict[str, Any]) -> None:
    """The description comes last, and marks the folder as whole."""
    storage.write(f"{folder}/{DESCRIPTION}", json.dumps(description, indent=1).encode() + b"\n")
