"""Model folders: weights with no training state, from an import or an average. Each is a Zarr array."""

import dataclasses
import functools
import json
import logging
from typing import Any

import msgspec
import numpy as np

from yalm_jax import storage
from yalm_jax.config.parse import config_from_values
from yalm_jax.errors import UserError, require
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.layers import ParamSpec
from yalm_jax.model.specs import named_specs
from yalm_jax.parallel.compiler import release_compiler_memory
from yalm_jax.run import schemas
from yalm_jax.run.rounding import Read, bf16_divergence, has_room
from yalm_jax.run.schemas import MAX_LAYERS
from yalm_jax.storage import zarr
from yalm_jax.storage.records import parse_record

WRITTEN_VERSIONS = 2, 3
V2_FAMILIES, V2_ACTIVATIONS = ("yalm", "llama", "neox"), ("geglu", "swiglu", "gelu")
DESCRIPTION = "model.json"
IMPORT_RECORD, PRECISION_RECORD = "import.json", "precision.json"
MAX_DESCRIPTION_BYTES = 1 << 20
CHUNK_SIDE, CHUNKS_ALONG_A_FILE = 512, 8
_FIX = "Copy the model again, or make it anew."
MAX_DIVERGENCE = 0.01
"""In nats a token. SmolLM2-135M has a thirtieth of it, and Pythia-70m thirty times as much."""

log = logging.getLogger(__name__)


class ModelFolder:
    """Reads a model folder: its sizes at once, and its tensors a part at a time."""

    def __init__(self, folder: str) -> None:
        self.folder, file = folder, f"{folder}/{DESCRIPTION}"
        content = storage.read(file, slice(MAX_DESCRIPTION_BYTES + 1))
        stored = parse_record(content, file, schemas.MODEL, _FIX, MAX_DESCRIPTION_BYTES)
        try:
            self.config = _config_of(msgspec.structs.asdict(stored))
        except UserError as error:
            raise UserError(f"{file} is damaged: {error} {_FIX}") from None
        self.seq_len, self.max_length = stored.seq_len, stored.max_length or stored.seq_len
        self.masks_documents, self.learns_starts = stored.mask_documents, stored.learn_starts
        self.prepends_begin = stored.prepend_begin

    def read(self, name: str, box: Box) -> np.ndarray:
        return read_weights(self.folder, self._specs, name, box)

    @functools.cached_property
    def _specs(self) -> dict[str, ParamSpec]:
        """Only these need the code of a user's own parts."""
        return named_specs(self.config)


def _config_of(description: dict[str, Any]) -> ModelConfig:
    return config_from_values({"model": description}).model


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


def measure_need(config: ModelConfig, read: Read) -> bool:
    """Whether bf16 spoils the model's predictions."""
    log.info("Measuring whether the model can run in bf16.")
    divergence = bf16_divergence(config, read)
    # Weights that are not finite give NaN, and no precision mends them.
    needs_fp32 = divergence > MAX_DIVERGENCE
    verdict = "it needs fp32" if needs_fp32 else "bf16 is enough"
    log.info("bf16 moves its predictions by %.2g nats a token, so %s.", divergence, verdict)
    return needs_fp32


def record_need(folder: str, needs_fp32: bool) -> None:
    record = {"version": 1, "needs_fp32": needs_fp32}
    storage.write(f"{folder}/{PRECISION_RECORD}", json.dumps(record).encode() + b"\n")


def recorded_need(folder: str) -> bool | None:
    """What a model folder records, or None if it was never measured."""
    if not storage.is_file(file := f"{folder}/{PRECISION_RECORD}"):
        return None
    content = storage.read(file, slice(MAX_DESCRIPTION_BYTES + 1))
    fix = "Remove it, and the model is measured whenever it is opened."
    return parse_record(content, file, schemas.PRECISION, fix, MAX_DESCRIPTION_BYTES).needs_fp32


def _damaged(folder: str, problem: str) -> UserError:
    return UserError(f"{folder} is damaged: {problem}. {_FIX}")


def write_weights(
    folder: str,
    name: str,
    spec: ParamSpec,
    place: int | tuple[int, ...] | None,
    values: np.ndarray,
    dtype: str,
) -> None:
    """One tensor, or at `place` one layer or one expert of it. It is on the disk when this returns."""
    sides = spec.shape[-2:] if spec.is_matrix else spec.unstacked.shape
    chunk = [min(side, CHUNK_SIDE if spec.is_matrix else CHUNK_SIDE**2) for side in sides]
    file = [
        part * min(CHUNKS_ALONG_A_FILE, -(-side // part)) for side, part in zip(sides, chunk, strict=True)
    ]
    leading, address = [1] * (len(spec.shape) - len(sides)), f"{folder}/weights/{name}"
    array = zarr.create_array(address, dtype, spec.shape, leading + file, leading + chunk, compress=False)
    part, values = array if place is None else array[place], values.astype(dtype, copy=False)
    zarr.attempt(
        "write", address, lambda: part.write(values, can_reference_source_data_indefinitely=True).result()
    )


def describe(config: ModelConfig, seq_len: int) -> dict[str, Any]:
    """What model.json says of a model, in the earliest version that can hold all of it."""
    require(config.layers <= MAX_LAYERS, f"A model folder holds at most {MAX_LAYERS} layers.")
    values = dataclasses.asdict(config.architecture)
    # Version 2 would leave a later family's options to its row, and its readers do not know that name.
    is_early = config.family in V2_FAMILIES and values["activation"] in V2_ACTIVATIONS
    for version in WRITTEN_VERSIONS if is_early else WRITTEN_VERSIONS[1:]:
        held = {
            key: value for key, value in values.items() if key in schemas.MODEL[version].__struct_fields__
        }
        if _config_of(held).architecture == config.architecture:
            return {"version": version, **held, "seq_len": seq_len}
    lacking = ", ".join(f"model.{key}" for key in values if key not in held)
    raise UserError(f"No version of {DESCRIPTION} holds {lacking}. Add one to yalm_jax/run/schemas.py.")


def finish(folder: str, description: dict[str, Any]) -> None:
    """The description comes last, and marks the folder as whole."""
    storage.write(f"{folder}/{DESCRIPTION}", json.dumps(description, indent=1).encode() + b"\n")
