"""Finds what a step's files lack, as far as their own formats can tell."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from yalm_jax.convert.history import distributed, zero
from yalm_jax.convert.history.layout import TORCH_SUFFIXES, safetensors_header
from yalm_jax.convert.torch_file import TorchFile, is_torch_file
from yalm_jax.errors import UserError

_NUMBERED_SHARD = re.compile(r"(.*-)(\d{1,6})-of-(\d{1,6})(\.\w+)")


def shortfalls(root: Path, files: list[str]) -> Iterator[str]:
    """Yields a sentence for each thing that is missing or cut short. The cheapest checks come first."""
    paths = [root / file for file in files]
    try:
        yield from _missing_shards(paths)
        for ranks in zero.find(paths):
            yield from zero.shortfalls(ranks)
        for folder in distributed.folders(paths):
            yield from distributed.shortfalls(folder)
        for path in paths:
            _check_length(path)
    except FileNotFoundError as error:
        yield f"{error.filename or error} is missing."
    except UserError as error:
        yield str(error)


def _missing_shards(paths: list[Path]) -> Iterator[str]:
    """Shards are promised by an index, and by names such as model-00001-of-00003.safetensors."""
    present, groups = set(paths), set[tuple[Path, str, str, str]]()
    for path in paths:
        if path.name.endswith((".safetensors.index.json", ".bin.index.json")):
            for name in _shards_in_index(path):
                if path.parent / name not in present:
                    yield f"{path.parent / name} is missing."
        elif shard := _NUMBERED_SHARD.fullmatch(path.name):
            groups.add((path.parent, shard[1], shard[3], shard[4]))
    for folder, start, count, suffix in sorted(groups):
        shards = [folder / f"{start}{n:0{len(count)}}-of-{count}{suffix}" for n in range(int(count) + 1)]
        if sum(shard in present for shard in shards) < int(count):  # they may count from 0 or from 1
            yield f"{next(shard for shard in shards[1:] if shard not in present)} is missing."


def _shards_in_index(index: Path) -> list[str]:
    try:
        return sorted({str(name) for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UserError(f"{index} is cut short or damaged. Download it again.") from None


def _check_length(path: Path) -> None:
    size, suffix = path.stat().st_size, path.suffix.lower()
    if suffix == ".safetensors":
        safetensors_header(path)
    elif suffix in TORCH_SUFFIXES and not size:
        raise UserError(f"{path} is empty.")
    elif suffix in TORCH_SUFFIXES and is_torch_file(path):
        TorchFile(path, allows_objects=True)
