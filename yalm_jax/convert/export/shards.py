"""Writes tensors as the safetensors files that `transformers` looks for."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors.numpy

SHARD_BYTES = 1 << 31

log = logging.getLogger(__name__)


def write_shards(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes one file, or several and their index. It holds one shard at a time."""
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        try:
            safetensors.numpy.save_file(held, folder / str(len(shards)), {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write into {folder.parent}: {error}") from None
        shards.append(list(held))
        held.clear()

    for name, values in tensors:
        if held and sum(one.nbytes for one in held.values()) + values.nbytes > SHARD_BYTES:
            flush()
            log.info("Wrote %.1f GB.", total / 1e9)
        held[name], total = values, total + values.nbytes
    flush()
    files = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    for number, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        (folder / str(number)).rename(folder / file).chmod(folder.stat().st_mode & 0o666)
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
