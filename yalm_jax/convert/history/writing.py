"""Writes a step's files again, from their frames and their tensors. It holds a block of one at a time."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from yalm_jax.convert.history import record
from yalm_jax.convert.history.layout import BLOCK_BYTES, CRC_BYTES, Frame, crc32, gaps, with_checksums
from yalm_jax.convert.history.tensors import Part, Parts
from yalm_jax.excp.arrays import boxes, host, trees
from yalm_jax.excp.chain.reader import Checkpoint

BLOCK_ENTRIES = 1 << 26
"""A tile that straddles two blocks is decoded twice, so a block has many tiles."""

_Uses = list[tuple[np.dtype, Parts]]
"""The tensors in the files that have one array's values."""


def write_files(checkpoint: Checkpoint, files: Mapping[str, Path], version: int) -> None:
    """Writes each file to the path that its key has in `files`. A wrong record raises `ValueError`."""
    arrays = checkpoint.manifest.arrays()
    layout = record.unpack(checkpoint.read(("layout",)), version, arrays)
    targets = [files[key] for key in layout.checksums]
    holes: dict[Path, list[tuple[int, int]]] = defaultdict(list)
    uses: dict[trees.Path, _Uses] = defaultdict(list)
    for tensor in layout.tensors:
        dtype, parts = record.DTYPES[tensor.dtype], _parts(tensor, targets, arrays[tensor.path].shape)
        uses[tensor.path].append((dtype, Parts(parts)))
        for file, start, box in parts:
            holes[file].append((start, start + boxes.size(box) * dtype.itemsize))

    for key, checksums in layout.checksums.items():
        own = np.array(holes.pop(files[key], ()), np.int64).reshape(-1, 2)
        own = with_checksums(own, np.array(checksums, np.int64).reshape(-1, 3))
        size = arrays["files", key].size_in_bytes + int((own[:, 1] - own[:, 0]).sum())
        if any(stop > size for _, _, stop in checksums):
            raise ValueError("a checksum covers more than its file")
        _write_frame(checkpoint, key, Frame(files[key], gaps(own, size)))
    for path, tensors in uses.items():
        _write_array(checkpoint, path, arrays[path].shape, tensors)
    for key, checksums in layout.checksums.items():
        _write_checksums(files[key], checksums)


def _parts(tensor: record.TensorRecord, files: list[Path], shape: tuple[int, ...]) -> list[Part]:
    parts = [
        Part(files[number], start, tuple(zip(edges[::2], edges[1::2], strict=True)))
        for number, start, *edges in tensor.parts
    ]
    for part in parts:
        if not all(start < stop <= size for (start, stop), size in zip(part.box, shape, strict=True)):
            raise ValueError(f"a part lies outside {trees.path_name(tensor.path)}")
    return parts


def _write_frame(checkpoint: Checkpoint, key: str, frame: Frame) -> None:
    frame.file.parent.mkdir(parents=True, exist_ok=True)
    with frame.file.open("wb") as stream:
        for first in range(0, frame.size, BLOCK_BYTES):
            last = min(first + BLOCK_BYTES, frame.size)
            block = memoryview(checkpoint.read(("files", key), ((first, last),)).tobytes())
            for start, length in frame.locate(first, last):
                stream.seek(start)
                block = block[stream.write(block[:length]) :]


def _write_array(checkpoint: Checkpoint, path: trees.Path, shape: tuple[int, ...], tensors: _Uses) -> None:
    for block in boxes.split(boxes.whole(shape), BLOCK_ENTRIES):
        values = checkpoint.read(path, block)
        for dtype, parts in tensors:
            for file, start, box in parts.touching(block):
                # A block is a stretch of the array in row-major order, so it is one of each part too.
                common = boxes.overlap(box, block)
                corner = [span.start for span in boxes.within(common, box)]
                rounded = host.round_to(values[boxes.within(common, block)], dtype)
                with file.open("r+b") as stream:
                    stream.seek(start + int(np.ravel_multi_index(corner, boxes.shape(box))) * dtype.itemsize)
                    stream.write(np.ascontiguousarray(rounded).reshape(-1).view(np.uint8).data)


def _write_checksums(file: Path, checksums: list[tuple[int, int, int]]) -> None:
    with file.open("r+b") as stream:
        crcs = {span: crc32(stream, *span) for span in {entry[1:] for entry in checksums}}
        for at, start, stop in checksums:
            stream.seek(at)
            stream.write(crcs[start, stop].to_bytes(CRC_BYTES, "little"))
