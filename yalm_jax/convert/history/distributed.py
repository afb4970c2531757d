"""Reads a folder of `torch.distributed.checkpoint`, and joins each tensor's chunks.

Each rank's `.distcp` files are `torch.save` archives, one for each chunk, laid end to end. The pickle
`.metadata` says where each is, and where it belongs in its tensor.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from yalm_jax.convert.history import megatron
from yalm_jax.convert.history.layout import (
    CHUNKS_SUFFIX,
    MODEL_KEYS,
    StepLayout,
    UnknownLayoutError,
    dense_start,
    memory_order,
)
from yalm_jax.convert.history.tensors import Part, Parts, StoredTensor, flat_parts, is_taken
from yalm_jax.convert.torch_file import Member, Tensor, TorchFile, fields, read_pickle
from yalm_jax.errors import UserError, require
from yalm_jax.excp.arrays import boxes

METADATA = ".metadata"
MAX_METADATA_BYTES = 1 << 30
"""That describes about five million chunks."""

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 48)]
_Shape = tuple[_Count, ...]


class _Chunk(NamedTuple):
    file: Path
    start: int
    stop: int
    offsets: tuple[int, ...]
    """Its place in the tensor."""


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    chunks: list[_Chunk]
    unflattened: tuple[int, ...] | None
    """Its true shape, where Megatron has cut that into blocks and flattened each into the last axis."""


class _Metadata(NamedTuple):
    tensors: dict[str, _Entry]
    names: list[str]
    """Those of other objects too."""
    lengths: dict[Path, int]
    """The least of each file."""
    is_transformed: bool


class _Place(msgspec.Struct):
    relative_path: str
    offset: _Count
    length: _Count
    transform_descriptors: list[str] | None = None


def folders(files: list[Path]) -> list[Path]:
    """The folders among a step's files that are in this format."""
    return sorted({file.parent for file in files if file.suffix == CHUNKS_SUFFIX})


def shortfalls(folder: Path) -> Iterator[str]:
    """What a folder lacks. Its metadata is written after every rank's files."""
    if not _has_metadata_by_rank(folder):
        yield from _short_files(_read_metadata(folder))


def add_folder(layout: StepLayout, folder: Path) -> None:
    """Adds the tensors that `folder` holds."""
    if _has_metadata_by_rank(folder):
        remedy = "PyTorch saves one that can with use_collectives=True."
        raise UnknownLayoutError(folder, "a distributed checkpoint with metadata for each rank", remedy)
    metadata = _read_metadata(folder)
    for shortfall in _short_files(metadata):
        raise UserError(shortfall)
    if metadata.is_transformed:
        raise UnknownLayoutError(folder, "a distributed checkpoint whose chunks an extension has compressed")

    has_model = any(name.partition(".")[0] in MODEL_KEYS for name in metadata.tensors)
    joined = [
        _join(layout, folder, name, entry)
        for name, entry in sorted(metadata.tensors.items())
        # A tensor that lies beside the model, such as a history of losses, is no weight.
        if math.prod(entry.shape) > 1 and ("." in name or not has_model)
    ]
    layout.tensors += megatron.with_masters(folder, list(filter(None, joined)), metadata.names)


def _join(layout: StepLayout, folder: Path, name: str, entry: _Entry) -> StoredTensor | None:
    """Gives a tensor, and adds its checksums. One that is not dense, or of no type that we code, is None."""
    opened = [(chunk, _open_chunk(chunk)) for chunk in entry.chunks]
    opened = [
        (chunk, one) for chunk, one in opened if not isinstance(one.content, Tensor) or one.content.span
    ]
    views = [one.content for _, one in opened]
    if not (views and all(isinstance(view, Tensor) for view in views)):
        return None
    dtype = views[0].storage.dtype
    if not is_taken(dtype, entry.shape):
        return None
    problem = f"The chunks of {name} do not fit {folder / METADATA}. Download the step again."
    require(all(len(view.shape) == len(entry.shape) for view in views), problem)

    order = memory_order(max(views, key=lambda view: view.span))
    parts: list[Part] = []
    members: list[tuple[Path, Member]] = []
    for (chunk, one), view in zip(opened, views, strict=True):
        box = tuple((chunk.offsets[axis], chunk.offsets[axis] + view.shape[axis]) for axis in order)
        require(all(stop <= entry.shape[axis] for (_, stop), axis in zip(box, order, strict=True)), problem)
        if view.storage.dtype != dtype or (start := dense_start(one, view, order)) is None:
            return None
        parts.append(Part(chunk.file, start, box))
        members.append((chunk.file, one.members[view.storage.key]))
    shape = tuple(entry.shape[axis] for axis in order)
    if entry.unflattened:
        parts, shape = list(_unflatten(parts, shape, entry.unflattened, dtype.itemsize)), entry.unflattened
    if sum(boxes.size(part.box) for part in parts) != math.prod(shape):
        return None  # Megatron need not save the padding of a vocabulary
    for file, member in members:
        layout.add_checksums(file, member)
    is_permuted = order != sorted(order)
    return StoredTensor(folder / METADATA, name, dtype, shape, Parts(parts), is_permuted, is_sharded=True)


def _unflatten(
    parts: list[Part], stored: tuple[int, ...], shape: tuple[int, ...], itemsize: int
) -> Iterator[Part]:
    """All axes of the `stored` shape but its last count blocks, and that counts a block's entries."""
    sides = [size // count for size, count in zip(shape, stored, strict=False)]
    for file, start, (*position, entries) in parts:
        block = tuple((n * side, (n + 1) * side) for (n, _), side in zip(position, sides, strict=True))
        yield from flat_parts(file, start, itemsize, block, range(*entries))


def _open_chunk(chunk: _Chunk) -> TorchFile:
    try:
        return TorchFile(chunk.file, allows_objects=True, span=(chunk.start, chunk.stop))
    except UserError:
        with chunk.file.open("rb") as file:
            file.seek(chunk.start)
            if file.read(10).endswith(b'{"'):
                layout = "a distributed checkpoint with safetensors inside its .distcp files"
                raise UnknownLayoutError(chunk.file.parent, layout) from None
        raise


def _has_metadata_by_rank(folder: Path) -> bool:
    return not (folder / METADATA).exists() and (folder / f"__0{METADATA}").exists()


def _short_files(metadata: _Metadata) -> Iterator[str]:
    for file, length in metadata.lengths.items():
        if not file.is_file():
            yield f"{file} is missing."
        elif file.stat().st_size < length:
            yield f"{file} is cut short. Download it again."


def _read_metadata(folder: Path) -> _Metadata:
    path = folder / METADATA
    require(
        path.is_file(),
        f"{path} is missing. The step is unfinished, or was copied without the files that begin with a dot.",
    )
    require(path.stat().st_size <= MAX_METADATA_BYTES, f"{path} is larger than {MAX_METADATA_BYTES:,} bytes.")
    content = read_pickle(path, MAX_METADATA_BYTES)
    try:
        return _parse(folder, fields(content))
    except (LookupError, TypeError, ValueError, AttributeError):
        raise UserError(
            f"{path} is damaged, or is not the metadata of torch.distributed.checkpoint. Download it again."
        ) from None


def _parse(folder: Path, content: dict[str, Any]) -> _Metadata:
    described = dict(content["state_dict_metadata"])
    tensors = {}
    for name, entry in described.items():
        if entry and "size" in (own := fields(entry)):  # an object's entry has no fields
            shape = msgspec.convert(own["size"], _Shape)
            extra = (content.get("mcore_data") or {}).get(name, {})
            unflattened = msgspec.convert(extra.get("nd_reformulated_orig_global_shape"), _Shape | None)
            if unflattened and (len(unflattened) + 1, math.prod(unflattened)) != (
                len(shape),
                math.prod(shape),
            ):
                raise ValueError
            tensors[msgspec.convert(name, str)] = _Entry(shape, [], unflattened)

    files: dict[str, Path] = {}
    lengths, is_transformed = defaultdict[Path, int](int), False
    for index, info in content["storage_data"].items():
        key, place = fields(index), msgspec.convert(fields(info), _Place)
        if place.relative_path not in files:
            files[place.relative_path] = file = folder / place.relative_path
            if file.name != place.relative_path or file.suffix != CHUNKS_SUFFIX:
                raise ValueError
        file, stop = files[place.relative_path], place.offset + place.length
        lengths[file] = max(lengths[file], stop)
        is_transformed |= bool(place.transform_descriptors)
        if (entry := tensors.get(key["fqn"])) is not None:
            offsets = msgspec.convert(key["offset"], _Shape)
            if len(offsets) != len(entry.shape):
                raise ValueError
            entry.chunks.append(_Chunk(file, place.offset, stop, offsets))
    return _Metadata(tensors, list(map(str, described)), lengths, is_transformed)
