"""Finds the masters and moments in Megatron's distributed checkpoints, and refuses its other formats.

By default its optimizer saves flat buckets, and nothing says which parameters lie where in them. But each
chunk of a weight is the rounding of its masters, and so is found by its values.
"""

import bisect
import dataclasses
import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from yalm_jax.convert.history.layout import UnknownLayoutError
from yalm_jax.convert.history.tensors import Part, Parts, StoredTensor, flat_parts
from yalm_jax.excp.arrays import boxes, host, tiles
from yalm_jax.excp.arrays.boxes import Box

REMEDY = "Megatron saves one that can with --ckpt-format torch_dist --dist-ckpt-optim-fully-reshardable."
MAX_CONFIG_BYTES = 1 << 12
HEAD = 4
"""The first entries of a chunk, by which it is looked for."""
_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.")
_MASTER = re.compile(r"^(chained_\d+\.)?optimizer\.state\.(fp32_param|param)\.")
_BUCKET = re.compile(r"(.*optimizer\.distributed\.dp_group_idx_\d+\.gbuf_idx_.*\.bucket_idx_\d+)\.(\w+)")
_GATHERED = re.compile(r"optimizer\.distributed\.dp_group_idx_\d+\.param_state")

_Bucket = dict[str, StoredTensor]
"""Its masters as "param", and its moments under their own names."""
_Place = tuple[_Bucket, int]


def refuse_other_formats(file: Path) -> None:
    if file.name == "distrib_optim.pt":
        raise UnknownLayoutError(file.parent, "Megatron's legacy distributed optimizer", REMEDY)
    if file.name == "metadata.json" and _backend(file) == "zarr":
        raise UnknownLayoutError(file.parent, "Megatron's Zarr format", REMEDY)


def with_masters(folder: Path, tensors: list[StoredTensor], names: list[str]) -> list[StoredTensor]:
    """A folder's tensors, in which each master has its weight's name and shape, and comes before it.

    `names` are those of all that the folder holds.
    """
    if any(map(_GATHERED.search, names)):
        raise UnknownLayoutError(folder, "Megatron's optimizer as one gathered object", REMEDY)
    if any(map(_BUCKET.fullmatch, names)):
        tensors = _out_of_buckets(folder, tensors)
    masters = [dataclasses.replace(t, name=_MASTER.sub("", t.name)) for t in tensors if _MASTER.match(t.name)]
    return masters + [tensor for tensor in tensors if not _MASTER.match(tensor.name)]


def _out_of_buckets(folder: Path, tensors: list[StoredTensor]) -> list[StoredTensor]:
    """A weight that fits several places is left in the frames with them, where all stay exact.

    Such are the norms that each tensor-parallel rank holds, whose replicas must remain equal.
    """
    buckets: dict[str, _Bucket] = defaultdict(dict)
    for tensor in tensors:
        if (match := _BUCKET.fullmatch(tensor.name)) and len(tensor.shape) == 1:
            buckets[match[1]][match[2]] = tensor
    weights = [tensor for tensor in tensors if not _OPTIMIZER.match(tensor.name)]
    digests = {one: [_digest(one, part.box, one.dtype) for part in one.parts] for one in weights}
    counts = Counter(digest for own in digests.values() for digest in own)
    places = _find(weights, counts, [bucket for bucket in buckets.values() if "param" in bucket])

    found = [one for one in tensors if _OPTIMIZER.match(one.name) and not _BUCKET.fullmatch(one.name)]
    for weight, own in digests.items():
        if all(counts[digest] == len(places[digest]) == 1 for digest in own):
            found += [weight, *_state_of(weight, [places[digest][0] for digest in own])]
        elif not any(places[digest] for digest in own):  # it is frozen, or is a buffer
            found.append(weight)
    if not any(places.values()):
        layout = "Megatron's optimizer in flat buckets, whose masters do not round to the weights"
        raise UnknownLayoutError(folder, layout, REMEDY)
    return found


def _find(
    weights: list[StoredTensor], digests: Counter[bytes], buckets: list[_Bucket]
) -> dict[bytes, list[_Place]]:
    """The places of each digest. A chunk's masters follow another's, or begin where a bucket's chunk does."""
    sizes: dict[np.dtype, dict[bytes, set[int]]] = defaultdict(lambda: defaultdict(set))
    for weight in weights:
        for part in weight.parts:
            count = min(HEAD, boxes.size(part.box))
            first = StoredTensor.at(part.file, weight.name, part.start, weight.dtype, (count,))
            head = first.read_all().tobytes()
            sizes[weight.dtype][head].add(boxes.size(part.box))

    def fits(masters: StoredTensor, start: int) -> Iterator[tuple[int, bytes]]:
        values = masters.read(((start, min(start + HEAD, masters.size)),))
        for dtype, by_head in sizes.items():
            for size in sorted(by_head.get(_rounded(values, dtype), ()), reverse=True):
                box = ((start, start + size),)
                if start + size <= masters.size and (digest := _digest(masters, box, dtype)) in digests:
                    yield size, digest

    places = defaultdict(list)
    for bucket in buckets:
        masters, start = bucket["param"], 0
        ends = sorted(part.box[0][1] for part in masters.parts)
        while start < masters.size:
            size, digest = next(fits(masters, start), (ends[bisect.bisect_right(ends, start)] - start, None))
            if digest:
                places[digest].append((bucket, start))
            start += size
    return places


def _state_of(weight: StoredTensor, places: list[_Place]) -> Iterator[StoredTensor]:
    """A weight's masters and moments, given the place of each of its chunks."""
    for key, flat in places[0][0].items():
        if all(key in bucket and bucket[key].dtype == flat.dtype for bucket, _ in places):
            parts = Parts(
                part
                for chunk, (bucket, start) in zip(weight.parts, places, strict=True)
                for part in _as_block(bucket[key], start, chunk.box)
            )
            name = f"optimizer.state.{key}.{weight.name}"
            yield dataclasses.replace(weight, name=name, dtype=flat.dtype, parts=parts)


def _as_block(flat: StoredTensor, first: int, block: Box) -> Iterator[Part]:
    """The parts of a vector's entries from `first` on, as those of a block of another tensor."""
    last, itemsize = first + boxes.size(block), flat.dtype.itemsize
    for file, start, ((begin, end),) in flat.parts.touching(((first, last),)):
        entries = range(max(begin, first) - first, min(end, last) - first)
        yield from flat_parts(file, start + max(first - begin, 0) * itemsize, itemsize, block, entries)


def _digest(tensor: StoredTensor, box: Box, dtype: np.dtype) -> bytes:
    digest = hashlib.sha256()
    for part in boxes.split(box, tiles.MAX_TILE):
        digest.update(_rounded(tensor.read(part), dtype))
    return digest.digest()


@np.errstate(all="ignore")  # a bucket's padding is whatever was in memory
def _rounded(values: np.ndarray, dtype: np.dtype) -> bytes:
    return host.round_to(values, dtype).tobytes()


def _backend(config: Path) -> object:
    with config.open("rb") as stream:
        content = stream.read(MAX_CONFIG_BYTES)
    try:
        return json.loads(content)["sharded_backend"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None  # another trainer's file of that name
