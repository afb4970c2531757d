"""TensorStore specs of checksummed Zarr 3 arrays, on a disk or in a bucket."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yalm_jax.paths import is_remote


def array_spec(folder: Path) -> dict[str, Any]:
    kvstore = {"driver": "file", "path": f"{folder.resolve()}/"} if not is_remote(folder) else _bucket(folder)
    return {
        "driver": "zarr3",
        "kvstore": kvstore,
        # Zarr would otherwise read a lost file as a run of zeros.
        "fill_missing_data_reads": False,
        "store_data_equal_to_fill_value": True,
    }


def new_array_spec(
    folder: Path, dtype: str, shape: Sequence[int], file: Sequence[int], chunk: Sequence[int], compress: bool
) -> dict[str, Any]:
    """`file` is the shape of what one file holds, and `chunk` of the least that can be read."""
    codecs = [
        {"name": "bytes", "configuration": {"endian": "little"}},
        *[{"name": "zstd"}] * compress,
        {"name": "crc32c"},
    ]
    metadata = {
        "shape": list(shape),
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(file)}},
        "codecs": [
            {"name": "sharding_indexed", "configuration": {"chunk_shape": list(chunk), "codecs": codecs}}
        ],
    }
    return {**array_spec(folder), "metadata": metadata}


def _bucket(folder: Path) -> dict[str, Any]:
    from yalm_jax.excp.format.storage import kvstore  # it brings Orbax, which is slow to import

    spec, key = kvstore(str(folder))
    return spec | {"path": f"{key}/"}
