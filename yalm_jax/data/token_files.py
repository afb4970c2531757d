"""Other trainers' files of token ids, read where they lie: Megatron's, nanoGPT's and llm.c's."""

import bisect
import functools
import itertools
import logging
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yalm_jax import storage
from yalm_jax.data.kinds import HEAD_BYTES, refuse_other_formats, require_downloaded
from yalm_jax.data.registered import is_registered
from yalm_jax.data.splits import HELD_OUT, Siblings, read_name
from yalm_jax.data.store import SPLITS, SplitSummary, require_in_vocabulary
from yalm_jax.data.stream import Ranges, chunk_ranges
from yalm_jax.data.tokenizer import Tokenizer, UnknownTokenizer
from yalm_jax.errors import UserError, require
from yalm_jax.storage.paths import local_path

HELD_OUT_SHARE, MAX_HELD_OUT = 0.01, 1 << 24
LLM_C_HEADER = struct.Struct("<3i1012x")
LLM_C_TYPES = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
"""The version and the type of ids that go with each magic number: GPT-2's and Llama 3's."""
LLM_C_DATES, LLM_C_VERSIONS = range(20240101, 20250000), range(1, 16)
"""The magic number of each of its formats is a date."""
MEGATRON_HEADER, MEGATRON_MAGIC = struct.Struct("<9sQBQQ"), b"MMIDIDX\0\0"
MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f8", 8: "<u2"}
COMPRESSED = b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"

log = logging.getLogger(__name__)


class TokenFile(NamedTuple):
    path: Path
    dtype: np.dtype
    size: int
    """In tokens."""
    header_bytes: int = 0


class TokenFiles:
    """Files end to end, with a `TokenStore`'s interface. Without `validation`, the end is held out."""

    def __init__(
        self,
        folder: Path,
        train: Sequence[TokenFile],
        validation: Sequence[TokenFile] = (),
        tokenizer: Tokenizer | None = None,
        documents: int = 0,
    ) -> None:
        self.folder, self.tokenizer = folder, tokenizer or UnknownTokenizer()
        self._files = [*train, *validation]
        self._starts = list(itertools.accumulate((file.size for file in self._files), initial=0))
        self._size = self._starts[-1]
        held_out = sum(file.size for file in validation) or max(
            2, min(MAX_HELD_OUT, int(HELD_OUT_SHARE * self._size))
        )
        require(2 <= held_out <= self._size - 2, f"{folder} holds no tokens, or too few to split.")
        summaries = SplitSummary(documents, self._size - held_out), SplitSummary(0, held_out)
        self.summaries = dict(zip(SPLITS, summaries, strict=True))

    @functools.cached_property
    def max_id(self) -> int:
        """The largest id, found by reading every token."""
        return max(int(self.read([span]).max()) for span in chunk_ranges(self._size))

    def split(self, name: str) -> "Stretch":
        start = 0 if name == "train" else self.summaries["train"].tokens
        return Stretch(self, start, self.summaries[name].tokens)

    def whole(self) -> "Stretch":
        return Stretch(self, 0, self._size)

    def read(self, ranges: Ranges) -> np.ndarray:
        parts = [np.empty(0, np.int32)]
        for start, stop in ranges:
            while start < stop:
                number = bisect.bisect(self._starts, start) - 1
                count = min(stop, self._starts[number + 1]) - start
                parts.append(self._read(self._files[number], start - self._starts[number], count))
                start += count
        return np.concatenate(parts)

    def _read(self, file: TokenFile, start: int, count: int) -> np.ndarray:
        width = file.dtype.itemsize
        with file.path.open("rb", 0) as raw:
            content = os.pread(raw.fileno(), count * width, file.header_bytes + start * width)
        require(len(content) == count * width, f"{file.path} has shrunk. Copy it again.")
        ids = np.frombuffer(content, file.dtype)
        require_in_vocabulary(ids, self.tokenizer.vocab_size, str(file.path))
        require(
            file.dtype.kind != "f" or (ids % 1 == 0).all(), f"{file.path} holds fractions, not token ids."
        )
        return ids.astype(np.int32)


class Stretch:
    """One split of `TokenFiles`, or both."""

    def __init__(self, store: TokenFiles, start: int, size: int) -> None:
        self._store, self._start, self.size = store, start, size

    def read(self, ranges: Ranges) -> np.ndarray:
        return self._store.read([(self._start + start, self._start + stop) for start, stop in ranges])


def open_token_files(address: str, tokenizer: Tokenizer | None, held_out: bool = False) -> TokenFiles | None:
    """Opens Megatron's two files, a .bin file with no index, or a folder of those. Otherwise None.

    With `held_out`, it takes only a folder's validation files, or else its test files, if it has any.
    """
    if not is_bare(address) and (pair := find_pair(address)):
        return _open_megatron(pair, tokenizer)
    if is_bare(address) and storage.is_file(address):
        path = local_path(address, "token files")
        return TokenFiles(path, [describe_file(path)], (), tokenizer)
    if not (names := bare_files(address)):
        return None
    folder = local_path(address, "token files")
    placed = _splits_of(folder, names)

    def describe(paths: list[Path]) -> list[TokenFile]:
        try:
            return [describe_file(path) for path in paths]
        except UserError as error:
            raise UserError(f"{error} If it is no part of the data, move it out of {folder}.") from None

    train, validation, test = (
        [folder / name for name in names if placed[name] == split] for split in (*SPLITS, "test")
    )
    if held_out:
        return TokenFiles(folder, describe(validation or test or train), (), tokenizer)
    require(train, f"{folder} has no .bin file to train on. To read one such as {names[0]}, name that file.")
    log.info(
        "%s: %d token file(s) to train on, %d held out, and %d of a test split left out.",
        *(folder, len(train), len(validation), len(test)),
    )
    return TokenFiles(folder, describe(train), describe(validation), tokenizer)


def _splits_of(folder: Path, names: Sequence[str]) -> dict[str, str]:
    """Each file's split, by the rule for text files: a word counts if the names beside it bear it out."""
    parsed = {name: read_name(Path(name).stem) for name in names}
    siblings, placed = Siblings(list(parsed.values())), dict.fromkeys(names, "train")
    for name, one in parsed.items():
        if one.split in HELD_OUT and (verdict := siblings.is_split(one, has_records=True)) is not False:
            require(
                verdict or all(other.split == one.split for other in parsed.values()),
                f"Cannot tell whether {folder / name} is the {one.split} split or only has such a word in "
                f"its name. If it is a split, call it {one.split}.bin and begin the training files' names "
                "with train_. If it is not, rename it.",
            )
            placed[name] = str(one.split)
    return placed


def bare_files(folder: str) -> list[str]:
    """The names of a folder's .bin files that have no index, in order."""
    if is_registered(folder):
        return []
    names = sorted(name for name in storage.children(folder) if not name.startswith("."))
    return [name for name in names if is_bare(f"{folder}/{name}")]


def is_bare(address: str) -> bool:
    """Whether this is the name of a .bin file that is not Megatron's, even if those have lost their index."""
    return bool(re.search(r"(?i)(?<!_document)(?<!_sentence)\.bin\Z", address)) and not any(
        storage.is_file(address[:-4] + end) for end in (".idx", ".IDX")
    )


def describe_file(path: Path) -> TokenFile:
    """Reads a file's header, and refuses one that does not hold token ids."""
    with path.open("rb") as file:
        head, size = file.read(HEAD_BYTES), path.stat().st_size
    magic, version, count = LLM_C_HEADER.unpack_from(head.ljust(LLM_C_HEADER.size, b"\0"))
    if magic in LLM_C_TYPES:
        known, dtype = LLM_C_TYPES[magic][0], np.dtype(LLM_C_TYPES[magic][1])
        require(version == known, f"{path} has llm.c's version {version}, and only version {known} is known.")
        described = LLM_C_HEADER.size + count * dtype.itemsize
        require(
            count >= 0 and size == described,
            f"{path} has {size:,} bytes, but its header describes {described:,}. Copy it again.",
        )
        return TokenFile(path, dtype, count, LLM_C_HEADER.size)
    require(
        magic not in LLM_C_DATES or version not in LLM_C_VERSIONS,
        f"{path} is one of llm.c's models, tokenizers or tasks, not token ids.",
    )
    # nanoGPT's have no header, and any bytes would pass for them.
    require(not head.startswith(COMPRESSED), f"{path} is compressed. Unpack it.")
    refuse_other_formats(str(path), head)
    require(
        re.search(rb"[\0-\x08\x0e-\x1f]", head),
        f"{path} holds text, not token ids. Make a token store from it with `yalm prepare`.",
    )
    require(size % 2 == 0, f"{path} has an odd number of bytes, so it is cut short or is not 16-bit ids.")
    require(
        not looks_32_bit(head),
        f"{path} seems to hold ids of over 16 bits, which need Megatron's .idx or llm.c's header. "
        f"If it is Megatron's, {path.stem}.idx is missing.",
    )
    return TokenFile(path, np.dtype("<u2"), size // 2)


def looks_32_bit(head: bytes) -> bool:
    """Whether every second 16-bit number is tiny, as the high half of a wider id is."""
    if len(head) < 64:  # too few to tell
        return False
    halves = np.frombuffer(head, "<u2")
    low, high = halves[::2], halves[1::2]
    return bool(high.max() < 4 and low.max() >= 4)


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


def is_megatron(address: str) -> bool:
    return not is_registered(address) and bool(find_pair(address)) and not is_bare(address)


def _open_megatron(pair: tuple[Path, Path], tokenizer: Tokenizer | None) -> TokenFiles:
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
            file.seek(MEGATRON_HEADER.size + offset)
            return struct.unpack(code, file.read(struct.calcsize(code)))[0]

        header = file.read(MEGATRON_HEADER.size)
        require(
            header.startswith(MEGATRON_MAGIC),
            f"{index} is not the index of a Megatron dataset of the kind `mmap`.",
        )
        if len(header) < MEGATRON_HEADER.size:
            raise damaged
        _, version, code, sequences, boundaries = MEGATRON_HEADER.unpack(header)
        require(version == 1, f"{index} has version {version}, and only Megatron's version 1 is known.")
        if (
            code not in MEGATRON_TYPES
            or index.stat().st_size < MEGATRON_HEADER.size + 12 * sequences + 8 * boundaries
        ):
            raise damaged
        dtype, size = np.dtype(MEGATRON_TYPES[code]), tokens.stat().st_size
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
