"""The stored record of where a step's tensors lay in its files. See docs/reference/format.md."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from yalm_jax.convert.history.layout import StepLayout
from yalm_jax.convert.history.tensors import FLOAT_TYPES, StoredTensor
from yalm_jax.excp.arrays import boxes, trees
from yalm_jax.excp.format.manifest import StoredArray

LAYOUT_VERSION = 2
DTYPES = {dtype.name: dtype for dtype in FLOAT_TYPES.values()}

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 48)]


class TensorRecord(msgspec.Struct):
    path: tuple[str, ...]
    """That of its values in the state."""
    dtype: str
    """That in the files, to which the values are rounded."""
    parts: list[tuple[_Count, ...]]
    """The number of a file, an offset in it, and a start and a stop for each dimension."""


class LayoutRecord(msgspec.Struct):
    checksums: dict[str, list[tuple[_Count, _Count, _Count]]]
    """Those of every file, by its key. The files are numbered in this order."""
    tensors: list[TensorRecord]


class _FileV1(msgspec.Struct):
    tensors: list[list[Any]]
    """Each one's offset in the file, and then the keys of its path in the state."""
    checksums: list[tuple[_Count, _Count, _Count]]


def pack(
    layout: StepLayout, keys: Mapping[Path, str], places: Mapping[StoredTensor, trees.Path]
) -> np.ndarray:
    """The record's bytes, given each file's key and each tensor's path."""
    numbers = {file: number for number, file in enumerate(keys)}

    def describe(item: Path | StoredTensor) -> object:
        if isinstance(item, Path):
            return layout.checksums(item).tolist()
        parts = [(numbers[file], start, *sum(box, ())) for file, start, box in item.parts]
        return {"path": places[item], "dtype": item.dtype.name, "parts": parts}

    # Items are described one at a time, since all together may be millions of Python's objects.
    content = {"checksums": {key: file for file, key in keys.items()}, "tensors": layout.tensors}
    return np.frombuffer(json.dumps(content, separators=(",", ":"), default=describe).encode(), np.uint8)


def unpack(content: np.ndarray, version: int, arrays: Mapping[trees.Path, StoredArray]) -> LayoutRecord:
    """Reads a record of any version, for a state with these arrays."""
    stored = json.loads(content.tobytes())
    if version > 1:
        return msgspec.convert(stored, LayoutRecord)
    files, tensors = msgspec.convert(stored, dict[str, _FileV1]), []
    for number, file in enumerate(files.values()):
        for start, *path in file.tensors:
            array = arrays[tuple(path)]
            part = number, msgspec.convert(start, _Count), *sum(boxes.whole(array.shape), ())
            tensors.append(TensorRecord(tuple(path), array.dtype.name, [part]))
    return LayoutRecord({key: file.checksums for key, file in files.items()}, tensors)
