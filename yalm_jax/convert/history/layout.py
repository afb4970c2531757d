"""Divides a step's files into their floating-point tensors and their *frames*, which are all the rest.

A frame is kept exactly and never interpreted. Other values for the tensors then make a file that its
own reader takes, whatever else it holds.
"""

import array
import functools
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors

from yalm_jax.convert.history.tensors import FLOAT_TYPES, StoredTensor, is_taken
from yalm_jax.convert.torch_file import Member, Tensor, TorchFile, is_torch_file
from yalm_jax.errors import UserError, require
from yalm_jax.excp.arrays import boxes
from yalm_jax.excp.arrays.boxes import Box

BLOCK_BYTES = 1 << 24
CRC_BYTES = 4
MAX_NESTING = 32
"""Tensors that lie deeper in a pickle stay in the frame."""
MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict")
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")
CHUNKS_SUFFIX = ".distcp"
TENSOR_SUFFIXES = (".safetensors", CHUNKS_SUFFIX, *TORCH_SUFFIXES)


class UnknownLayoutError(UserError):
    """A kind of checkpoint whose weights, masters and moments cannot be brought together."""

    def __init__(self, place: Path, layout: str, remedy: str = "") -> None:
        super().__init__(
            f"{place} holds {layout}, a layout that cannot be read. {remedy}{remedy and ' '}"
            "To store these steps bit for bit, give --codec lossless."
        )


class StepLayout:
    """A step's tensors, and the checksums that cover them. The reader of each format adds to it."""

    def __init__(self) -> None:
        self.tensors: list[StoredTensor] = []
        self._checksums: dict[Path, array.array[int]] = defaultdict(lambda: array.array("q"))

    def add_checksums(self, file: Path, member: Member) -> None:
        """Has a storage's CRC computed anew in an export. That would hide damage, so it is checked here."""
        if member.crc_places:
            with file.open("rb", buffering=0) as stream:
                is_sound = crc32(stream, member.start, member.stop) == member.crc
            require(is_sound, f"{file} fails its checksum. Download it again.")
        for at in member.crc_places:
            self._checksums[file].extend((at, member.start, member.stop))

    def checksums(self, file: Path) -> np.ndarray:
        """A row for each CRC-32 in a file: its place, and the start and the stop of what it covers."""
        return np.array(self._checksums.get(file, ()), np.int64).reshape(-1, 3)

    def frame(self, file: Path) -> "Frame":
        holes = np.array(self._holes.get(file, ()), np.int64).reshape(-1, 2)
        try:
            return Frame(file, gaps(with_checksums(holes, self.checksums(file)), file.stat().st_size))
        except ValueError as error:
            raise UserError(f"{file} is cut short or damaged: {error}. Download it again.") from None

    @functools.cached_property
    def _holes(self) -> dict[Path, "array.array[int]"]:
        holes: dict[Path, array.array[int]] = defaultdict(lambda: array.array("q"))
        for tensor in self.tensors:
            for file, start, box in tensor.parts:
                holes[file].extend((start, start + boxes.size(box) * tensor.dtype.itemsize))
        return holes


class Frame:
    """Some stretches of a file, as one string of bytes."""

    def __init__(self, file: Path, stretches: np.ndarray) -> None:
        self.file, self._starts = file, stretches[:, 0]
        self._edges = np.concatenate([[0], np.cumsum(stretches[:, 1] - stretches[:, 0])])
        self.size = int(self._edges[-1])

    def locate(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """The offset in the file and the length of each stretch that holds its bytes from first to last."""
        for index in range(np.searchsorted(self._edges, first, "right") - 1, len(self._starts)):
            edge, following = self._edges[index : index + 2].tolist()
            if edge >= last:
                return
            begin = max(first, edge)
            yield int(self._starts[index]) + begin - edge, min(last, following) - begin

    def read(self, box: Box) -> np.ndarray:
        ((first, last),) = box
        content = bytearray()
        with self.file.open("rb") as file:
            for start, length in self.locate(first, last):
                file.seek(start)
                content += file.read(length)
        require(len(content) == last - first, f"{self.file} has changed while it was read. Try again.")
        return np.frombuffer(content, np.uint8)


def with_checksums(holes: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """Adds the places of checksums to rows of a start and a stop."""
    return np.concatenate([holes, checksums[:, :1] + np.array([0, CRC_BYTES])])


def gaps(holes: np.ndarray, size: int) -> np.ndarray:
    """The stretches of a file around some holes. Both are rows of a start and a stop."""
    stretches = np.concatenate([[0], holes[holes[:, 0].argsort()].reshape(-1), [size]]).reshape(-1, 2)
    if (stretches[:, 0] > stretches[:, 1]).any():
        raise ValueError("its tensors overlap, or lie outside it")
    return stretches[stretches[:, 0] < stretches[:, 1]]


def crc32(stream: IO[bytes], start: int, stop: int) -> int:
    stream.seek(start)
    crc = 0
    for position in range(start, stop, BLOCK_BYTES):
        crc = zlib.crc32(stream.read(min(BLOCK_BYTES, stop - position)), crc)
    return crc


def add_file(layout: StepLayout, file: Path) -> None:
    """Adds a file's tensors. One of any other kind than safetensors and PyTorch's is all frame."""
    if file.suffix.lower() == ".safetensors":
        layout.tensors += _safetensors(file)
    elif file.suffix.lower() in TORCH_SUFFIXES and is_torch_file(file):
        opened = TorchFile(file, allows_objects=True)
        add_torch_tensors(layout, opened, opened.content)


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


def add_torch_tensors(layout: StepLayout, opened: TorchFile, content: Any) -> None:
    """Adds the tensors in a file's `content`, or in a part of that."""
    if isinstance(content, dict) and any(isinstance(content.get(key), dict) for key in MODEL_KEYS):
        # A tensor that lies beside the model, such as a history of losses, is no weight.
        content = {key: value for key, value in content.items() if not isinstance(value, Tensor)}
    views = [
        (start, name, view)
        for name, view in _tensors_in(content, (), set())
        if is_taken(view.storage.dtype, view.shape)
        and (start := dense_start(opened, view, memory_order(view))) is not None
    ]
    end, keys = 0, set()
    for start, name, view in sorted(views, key=lambda each: (each[0], -each[2].span)):
        if start >= end:  # tied weights are views of the same bytes
            order, dtype = memory_order(view), view.storage.dtype
            shape = tuple(view.shape[axis] for axis in order)
            layout.tensors.append(
                StoredTensor.at(opened.path, name, start, dtype, shape, order != sorted(order))
            )
            end = start + view.span * dtype.itemsize
            keys.add(view.storage.key)
    for key in sorted(keys):
        layout.add_checksums(opened.path, opened.members[key])


def memory_order(view: Tensor) -> list[int]:
    """Its axes as they lie in memory, so that a transposed tensor is taken as it lies."""
    long = [axis for axis, size in enumerate(view.shape) if size > 1]
    by_stride = iter(sorted(long, key=lambda axis: -view.strides[axis]))
    return [next(by_stride) if size > 1 else axis for axis, size in enumerate(view.shape)]


def dense_start(opened: TorchFile, view: Tensor, order: list[int]) -> int | None:
    """Where a view begins in its file, if its entries follow one another with the axes in this order."""
    sizes = [view.shape[axis] for axis in order]
    is_dense = all(
        view.shape[axis] == 1 or view.strides[axis] == math.prod(sizes[n + 1 :])
        for n, axis in enumerate(order)
    )
    member = opened.members.get(view.storage.key)
    return member.start + view.offset * view.storage.dtype.itemsize if member and is_dense else None


def _safetensors(file: Path) -> list[StoredTensor]:
    start, header = safetensors_header(file)
    return [
        StoredTensor.at(file, name, start + entry["data_offsets"][0], dtype, shape)
        for name, entry in header.items()
        if entry["dtype"] in FLOAT_TYPES
        and is_taken(dtype := FLOAT_TYPES[entry["dtype"]], shape := tuple(entry["shape"]))
    ]


def _tensors_in(node: Any, keys: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(node, Tensor):
        yield ".".join(keys), node
    elif isinstance(node, dict | list | tuple) and id(node) not in seen and len(keys) < MAX_NESTING:
        seen.add(id(node))
        for key, child in dict.items(node) if isinstance(node, dict) else enumerate(node):
            yield from _tensors_in(child, (*keys, str(key) if isinstance(key, str | int) else "?"), seen)
