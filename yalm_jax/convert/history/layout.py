"""Divides a file into its floating-point tensors and its *frame*, which is all the rest.

The frame is kept exactly and never interpreted. Other values for the tensors then make a file that its
own reader takes, whatever else it holds.
"""

import dataclasses
import json
import math
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from yalm_jax.convert.torch_file import Tensor, TorchFile, data_start, is_torch_file
from yalm_jax.errors import UserError, require
from yalm_jax.excp.arrays import boxes
from yalm_jax.excp.arrays.boxes import Box

FLOAT_TYPES = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype(ml_dtypes.bfloat16)}
MAX_NESTING = 32
"""Tensors that lie deeper in a pickle stay in the frame."""
MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict")
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")
TENSOR_SUFFIXES = (".safetensors", *TORCH_SUFFIXES)


class StoredTensor(NamedTuple):
    """A tensor whose entries follow one another in a file."""

    file: Path
    name: str
    start: int
    dtype: np.dtype
    shape: tuple[int, ...]
    is_permuted: bool = False
    """Whether its reader takes its axes in another order than this, in which they lie."""

    @property
    def stop(self) -> int:
        return self.start + self.dtype.itemsize * math.prod(self.shape)

    def map(self) -> np.ndarray:
        return np.memmap(self.file, self.dtype, "r", self.start, self.shape)

    def read(self, box: Box) -> np.ndarray:
        return np.array(self.map()[boxes.within(box, boxes.whole(self.shape))])


class Checksum(NamedTuple):
    """The place of a zip file's CRC-32, and the bytes that it covers."""

    at: int
    start: int
    stop: int


@dataclasses.dataclass
class FileLayout:
    file: Path
    tensors: list[StoredTensor]
    checksums: list[Checksum]

    def __post_init__(self) -> None:
        holes = [(tensor.start, tensor.stop) for tensor in self.tensors]
        self.frame = gaps(holes + [(at, at + 4) for at, _, _ in self.checksums], self.file.stat().st_size)
        self.frame_bytes = sum(stop - start for start, stop in self.frame)

    def read_frame(self, box: Box) -> np.ndarray:
        ((first, last),) = box
        parts, passed = [], 0
        with self.file.open("rb") as file:
            for start, stop in self.frame:
                # The part of this stretch that is wanted, counted from its start.
                begin, end = max(first - passed, 0), min(last - passed, stop - start)
                if begin < end:
                    file.seek(start + begin)
                    parts.append(file.read(end - begin))
                passed += stop - start
        content = b"".join(parts)
        require(len(content) == last - first, f"{self.file} has changed while it was read. Try again.")
        return np.frombuffer(content, np.uint8)


def gaps(holes: list[tuple[int, int]], size: int) -> list[tuple[int, int]]:
    """The stretches of a file around some that do not overlap."""
    edges = [0, *(edge for hole in sorted(holes) for edge in hole), size]
    return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start != stop]


def lay_out(file: Path) -> FileLayout:
    """A file of any other kind than safetensors and PyTorch's is all frame."""
    if file.suffix.lower() == ".safetensors":
        return FileLayout(file, _safetensors(file), [])
    if file.suffix.lower() in TORCH_SUFFIXES and is_torch_file(file):
        return _torch(file)
    return FileLayout(file, [], [])


def safetensors_header(file: Path) -> tuple[int, dict[str, Any]]:
    """Where the data begins, and each tensor's entry."""
    try:
        with safetensors.safe_open(file, "numpy"), file.open("rb") as stream:  # the library checks the header
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is cut short or damaged ({error}). Download it again.") from None
    header.pop("__metadata__", None)
    return 8 + length, header


def _safetensors(file: Path) -> list[StoredTensor]:
    start, header = safetensors_header(file)
    return [
        StoredTensor(file, name, start + entry["data_offsets"][0], FLOAT_TYPES[entry["dtype"]], shape)
        for name, entry in header.items()
        if entry["dtype"] in FLOAT_TYPES and math.prod(shape := tuple(entry["shape"])) > 1
    ]


def _torch(file: Path) -> FileLayout:
    opened = TorchFile(file, allows_objects=True)
    starts, tensors = opened.storage_starts(), []
    content = opened.content
    if isinstance(content, dict) and any(isinstance(content.get(key), dict) for key in MODEL_KEYS):
        # A tensor that lies beside the model, such as a history of losses, is no weight.
        content = {key: value for key, value in content.items() if not isinstance(value, Tensor)}
    for name, view in _tensors_in(content, (), set()):
        # In the order of memory, so a transposed tensor is taken as it lies.
        axes = sorted(zip(view.strides, view.shape, strict=True), reverse=True)
        shape, dtype = tuple(size for _, size in axes), view.storage.dtype
        is_dense = all(
            size == 1 or stride == math.prod(shape[n + 1 :]) for n, (stride, size) in enumerate(axes)
        )
        if is_dense and dtype in FLOAT_TYPES.values() and math.prod(shape) > 1 and view.storage.key in starts:
            strides = [stride for stride, size in zip(view.strides, view.shape, strict=True) if size > 1]
            is_permuted = strides != sorted(strides, reverse=True)
            start = starts[view.storage.key] + view.offset * dtype.itemsize
            tensors.append(StoredTensor(file, name, start, dtype, shape, is_permuted))
    distinct: list[StoredTensor] = []
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, -tensor.stop)):
        if not distinct or tensor.start >= distinct[-1].stop:  # tied weights are views of the same bytes
            distinct.append(tensor)
    checksums = list(_zip_checksums(file, set(starts.values()))) if opened.is_zip and distinct else []
    return FileLayout(file, distinct, checksums)


def _tensors_in(node: Any, keys: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(node, Tensor):
        yield ".".join(keys), node
    elif isinstance(node, dict | list | tuple) and id(node) not in seen and len(keys) < MAX_NESTING:
        seen.add(id(node))
        for key, child in dict.items(node) if isinstance(node, dict) else enumerate(node):
            yield from _tensors_in(child, (*keys, str(key) if isinstance(key, str | int) else "?"), seen)


def _zip_checksums(file: Path, starts: set[int]) -> Iterator[Checksum]:
    """Both places of each storage's CRC. New ones would hide damage, so the old are checked first."""
    with zipfile.ZipFile(file) as archive, file.open("rb") as stream:
        require(archive.testzip() is None, f"{file} fails its checksum. Download it again.")
        entry = archive.start_dir
        for member in archive.infolist():
            start = data_start(stream, member)
            stop = start + member.compress_size
            if start in starts:
                stream.seek(stop)
                after_data = stop + 4 * (stream.read(4) == b"PK\x07\x08")
                yield Checksum(after_data if member.flag_bits & 8 else member.header_offset + 14, start, stop)
                yield Checksum(entry + 16, start, stop)
            stream.seek(entry + 28)
            entry += 46 + sum(struct.unpack("<3H", stream.read(6)))
