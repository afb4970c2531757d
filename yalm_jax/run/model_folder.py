"""Model folders: weights with no training state, as an import leaves them. Each tensor is a Zarr array."""

import json
from pathlib import Path

import numpy as np
import tensorstore as ts

from yalm_jax.errors import UserError, require
from yalm_jax.excp.arrays import Box
from yalm_jax.model.config import SHAPE_KEYS, ModelConfig
from yalm_jax.model.layers import ParamSpec
from yalm_jax.model.specs import named_specs
from yalm_jax.paths import replace_file
from yalm_jax.zarr import array_spec, new_array_spec

FORMAT_VERSION = 1
DESCRIPTION = "model.json"
IMPORT_RECORD = "import.json"
MAX_DESCRIPTION_BYTES, MAX_LAYERS = 1 << 20, 10_000
CHUNK_SIDE, CHUNKS_ALONG_A_FILE = 512, 8


class ModelFolder:
    def __init__(self, folder: Path) -> None:
        self.folder, description = folder, folder / DESCRIPTION
        try:
            with description.open("rb") as file:
                values = json.loads(file.read(MAX_DESCRIPTION_BYTES))
            if (version := values["version"]) == FORMAT_VERSION:
                sizes = {key: values[key] for key in (*SHAPE_KEYS, "seq_len")}
                require(all(type(size) is int and size > 0 for size in sizes.values()), "")
                require(sizes["layers"] <= MAX_LAYERS, "")
                self.seq_len: int = sizes.pop("seq_len")
                self.config = ModelConfig(**sizes)
        except (ValueError, TypeError, KeyError, RecursionError):
            raise self._damaged(f"{DESCRIPTION} does not describe a model") from None
        require(
            version == FORMAT_VERSION, f"{folder} has format version {version}. Upgrade yalm-jax to read it."
        )
        self._specs = named_specs(self.config)

    def read(self, name: str, box: Box) -> np.ndarray:
        try:
            array = ts.open(array_spec(self.folder / "weights" / name), read=True).result()
            if array.shape == self._specs[name].shape:
                return array[tuple(slice(*span) for span in box)].read().result()
        except ValueError:
            raise self._damaged(f"a file of weights/{name} is missing or fails its checksum") from None
        raise self._damaged(f"weights/{name} does not have the shape that {DESCRIPTION} gives it")

    def _damaged(self, problem: str) -> UserError:
        return UserError(f"{self.folder} is damaged: {problem}. Copy the model again, or import it anew.")


def write_weights(
    folder: Path, name: str, spec: ParamSpec, layer: int | None, values: np.ndarray, dtype: str
) -> None:
    """One tensor, or one layer of a stack. It is on the disk when this returns."""
    sides = spec.shape[spec.stacked :]
    chunk = [min(side, CHUNK_SIDE if spec.is_matrix else CHUNK_SIDE**2) for side in sides]
    file = [
        part * min(CHUNKS_ALONG_A_FILE, -(-side // part)) for side, part in zip(sides, chunk, strict=True)
    ]
    one_layer = [1] * spec.stacked
    wanted = new_array_spec(
        folder / "weights" / name, dtype, spec.shape, one_layer + file, one_layer + chunk, compress=False
    )
    try:
        array = ts.open(wanted, create=True, open=True).result()
        (array if layer is None else array[layer]).write(
            values.astype(dtype, copy=False), can_reference_source_data_indefinitely=True
        ).result()
    except ValueError as error:
        raise OSError(f"Cannot write into {folder}: {str(error).split(' [')[0]}") from None


def describe(config: ModelConfig, seq_len: int) -> dict[str, int]:
    return {
        "version": FORMAT_VERSION,
        **{key: getattr(config, key) for key in SHAPE_KEYS},
        "seq_len": seq_len,
    }


def finish(folder: Path, description: dict[str, int]) -> None:
    """The description comes last, and marks the folder as whole."""
    replace_file(folder / DESCRIPTION, json.dumps(description, indent=1).encode() + b"\n")
