"""Megatron's PREFIX.bin and PREFIX.idx, read where they lie. Opening them reads a few bytes."""

import functools
import os
import struct
from pathlib import Path

import numpy as np

from yalm_jax.data.store import SPLITS, SplitSummary, require_in_vocabulary
from yalm_jax.data.tokenizer import Tokenizer, UnknownTokenizer
from yalm_jax.errors import UserError, require
from yalm_jax.paths import local_path, storage

HEADER = struct.Struct("<9sQBQQ")
MAGIC = b"MMIDIDX\0\0"
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f8", 8: "<u2"}
HELD_OUT_SHARE, MAX_HELD_OUT = 0.01, 1 << 24
SCAN_TOKENS = 1 << 22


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


class MegatronStore:
    """Megatron's two files, with a `TokenStore`'s interface. The last tokens are held out."""

    def __init__(self, tokens: Path, index: Path, tokenizer: Tokenizer | None = None) -> None:
        for file in (tokens, index):
            require(
                storage.is_file(str(file)), f"{file} is missing. Megatron's data is a .bin and an .idx file."
            )
        self.folder, self.tokenizer = tokens, tokenizer or UnknownTokenizer()
        self._dtype, self._size, documents = _read_index(index, tokens)
        require(self._size >= 4, f"{tokens} holds no tokens, or too few to split.")
        held_out = max(2, min(MAX_HELD_OUT, int(HELD_OUT_SHARE * self._size)))
        summaries = SplitSummary(documents, self._size - held_out), SplitSummary(0, held_out)
        self.summaries = dict(zip(SPLITS, summaries, strict=True))

    @functools.cached_property
    def max_id(self) -> int:
        """The largest id, found by reading every token."""
        ranges = (
            (start, min(start + SCAN_TOKENS, self._size)) for start in range(0, self._size, SCAN_TOKENS)
        )
        return max(int(self.read([span]).max()) for span in ranges)

    def split(self, name: str) -> "MegatronSplit":
        start = 0 if name == "train" else self.summaries["train"].tokens
        return MegatronSplit(self, start, self.summaries[name].tokens)

    def read(self, ranges: list[tuple[int, int]]) -> np.ndarray:
        width, parts = self._dtype.itemsize, []
        with self.folder.open("rb", 0) as file:
            for start, stop in ranges:
                content = os.pread(file.fileno(), (stop - start) * width, start * width)
                require(len(content) == (stop - start) * width, f"{self.folder} has shrunk. Copy it again.")
                require_in_vocabulary(
                    part := np.frombuffer(content, self._dtype), self.tokenizer.vocab_size, str(self.folder)
                )
                if self._dtype.kind == "f":
                    require((part % 1 == 0).all(), f"{self.folder} holds fractions, not token ids.")
                parts.append(part.astype(np.int32))
        return np.concatenate(parts)


class MegatronSplit:
    def __init__(self, store: MegatronStore, start: int, size: int) -> None:
        self._store, self._start, self.size = store, start, size

    def read(self, ranges: list[tuple[int, int]]) -> np.ndarray:
        return self._store.read([(self._start + start, self._start + stop) for start, stop in ranges])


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
