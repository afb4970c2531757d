"""Megatron's PREFIX.bin and PREFIX.idx, read where they lie. Opening them reads a few bytes."""

import struct
from pathlib import Path

import numpy as np

from yalm_jax import storage
from yalm_jax.data.signatures import HEAD_BYTES, require_downloaded
from yalm_jax.data.token_files import TokenFile, TokenFiles, is_bare
from yalm_jax.data.tokenizer import Tokenizer
from yalm_jax.errors import UserError, require
from yalm_jax.storage.paths import local_path

HEADER = struct.Struct("<9sQBQQ")
MAGIC = b"MMIDIDX\0\0"
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f8", 8: "<u2"}


def find_pair(path: str) -> tuple[Path, Path] | None:
    """The .bin and the .idx file, from their prefix or from either. None if neither exists."""
    prefix = path[:-4] if path.lower().endswith((".bin", ".idx")) else path
    tokens, index = (
        next(filter(storage.is_file, (prefix + end, prefix + end.upper())), None) for end in (".bin", ".idx")
    )
    if tokens is None and index is None:
        return None
    local = local_path(prefix, "Megatron's files")
    return Path(tokens or f"{local}.bin"), Path(index or f"{local}.idx")


def open_megatron(path: str, tokenizer: Tokenizer | None) -> TokenFiles | None:
    """Opens the two files, from their prefix or from either. None if the path is not Megatron's."""
    if not (pair := find_pair(path)) or is_bare(path):
        return None
    for file in pair:
        require(
            storage.is_file(str(file)),
            f"{file} is missing. Megatron's data is a .bin and an .idx file. "
            "Name nanoGPT's or llm.c's file with its .bin.",
        )
        with file.open("rb") as raw:
            require_downloaded(str(file), raw.read(HEAD_BYTES))
    tokens, index = pair
    dtype, size, documents = _read_index(index, tokens)
    return TokenFiles(tokens, [TokenFile(tokens, dtype, size)], (), tokenizer, documents)


def _read_index(index: Path, tokens: Path) -> tuple[np.dtype, int, int]:
    """The type of the tokens, their number, and that of the documents."""
    damaged = UserError(f"{index} is cut short or damaged. Copy it again.")
    with index.open("rb") as file:

        def number(code: str, offset: int) -> int:
            file.seek(HEADER.size + offset)
            return struct.unpack(code, file.read(struct.calcsize(code)))[0]

        header = file.read(HEADER.size)
        require(
            header.startswith(MAGIC), f"{index} is not the index of a Megatron dataset of the kind `mmap`."
        )
        if len(header) < HEADER.size:
            raise damaged
        _, version, code, sequences, boundaries = HEADER.unpack(header)
        require(version == 1, f"{index} has version {version}, and only Megatron's version 1 is known.")
        if code not in TYPES or index.stat().st_size < HEADER.size + 12 * sequences + 8 * boundaries:
            raise damaged
        dtype, size = np.dtype(TYPES[code]), tokens.stat().st_size
        # Code 7 is float64 in older versions of Megatron, and float32 in newer ones.
        if code == 7 and size == 4 * np.fromfile(file, "<i4", sequences).sum(dtype=np.int64):
            dtype = np.dtype("<f4")
        end, bounded = 0, 0
        if sequences:  # the last one's offset and length
            end = number("<q", 12 * sequences - 8) + number("<i", 4 * sequences - 4) * dtype.itemsize
        if boundaries:
            bounded = number("<q", 12 * sequences + 8 * boundaries - 8)
    require(
        end == size and size % dtype.itemsize == 0,
        f"{tokens} has {size:,} bytes, but {index.name} describes {end:,}. Copy both again.",
    )
    if not 0 <= bounded <= sequences:
        raise damaged
    # Merging two datasets adds sequences but no boundaries, so each of those counts as a document.
    return dtype, size // dtype.itemsize, max(0, boundaries - 1) + sequences - bounded
