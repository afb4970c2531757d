"""Tells what kind of thing a file holds, by its name and by its first bytes."""

import re
from pathlib import PurePath

from yalm_jax.errors import UserError


def _suffixes(names: str) -> tuple[str, ...]:
    return tuple(f".{name}" for name in names.split())


PLAIN, WIKITEXT = _suffixes("txt text md"), _suffixes("tokens raw")
JSON = _suffixes("jsonl ndjson json")
DELIMITED, COLUMNAR = _suffixes("csv tsv"), _suffixes("parquet pq arrow")
RECORDS = JSON + DELIMITED + COLUMNAR
TEXT = PLAIN + RECORDS
"""What is taken from a folder, beside WikiText's files."""
CODE = _suffixes(
    "py pyi pyx ipynb sh bash bat ps1 c h cc cpp hpp cu cs go rs java kt scala swift js jsx ts tsx css php "
    "rb pl lua r jl hs sql yaml yml toml ini cfg"
)
PAGES = CODE + _suffixes("md rst html htm tex")
"""Files that are called after their subject, which may well be tests or training."""
NO_TEXT = _suffixes(
    "png jpg jpeg gif webp svg bmp tif tiff ico raw wav mp3 flac ogg mp4 mov avi mkv webm ttf woff woff2 "
    "md5 sha1 sha256 sha512 crc sig asc idx lock log pyc model vocab tokens cff"
)
"""Pictures, sound, checksums and what tools leave beside a corpus."""
COMPRESSED = _suffixes("gz gzip zst zstd xz bz2")
UNFINISHED = _suffixes("part partial filepart crdownload download incomplete aria2 tmp temp gstmp !qb")

HEAD_BYTES = 1 << 12
TOKENS_ADVICE = "Token ids need no preparing: give them to `yalm train` as data.path."
_UNPACK, _EXTRACT = "Unpack it, and give the files in it.", "Extract its text first."
_DOWNLOADS = {
    rb"\Z": "empty, as a failed download is. Download it again, or remove it.",
    rb"version https://git-lfs\.github\.com/spec/": "a Git LFS pointer. Fetch the data with `git lfs pull`.",
}
_FORMATS = {
    rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/|word/|mimetype)": (
        "a workbook, a document or an e-book. Save it as CSV or as text."
    ),
    rb"PK\x03\x04": f"a zip archive, as Office's and PyTorch's files are too. {_UNPACK}",
    rb".{257}ustar(\x0000|  \x00)": f"a tar archive. {_UNPACK}",
    rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07|\x04\x22\x4d\x18": f"a 7z, RAR or LZ4 archive. {_UNPACK}",
    rb"%PDF-\d": f"a PDF file. {_EXTRACT}",
    rb"WARC/1\.\d\r?\n": f"a web archive, with headers between its pages. {_EXTRACT}",
    rb"SQLite format 3\x00": f"an SQLite database. {_EXTRACT}",
    rb"\x89PNG|\xff\xd8\xff[\xe0\xe1]": "a picture. Leave it out.",
    rb"\x93NUMPY": "a NumPy array. If it holds token ids, write them with `.astype('uint16').tofile(...)`.",
    rb"PAR1\x15": "a Parquet file. Name it *.parquet, and prepare it.",
    rb"ARROW1\x00\x00|\xff{4}..\x00\x00\x10\x00": "an Arrow file. Name it *.arrow, and prepare it.",
    rb"MMIDIDX\x00": f"the index of Megatron's token ids. {TOKENS_ADVICE}",
}


def suffix(file: PurePath) -> str:
    """The extension in lower case, before that of a compression."""
    name = PurePath(file.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSED else name).suffix


def require_downloaded(name: str, head: bytes) -> None:
    """Refuses what a download leaves in the place of a file."""
    _refuse(name, head, _DOWNLOADS)


def refuse_other_formats(name: str, head: bytes) -> None:
    """Refuses a file that is neither text nor bare token ids, and says what it is."""
    _refuse(name, head, _DOWNLOADS | _FORMATS)


def _refuse(name: str, head: bytes, kinds: dict[bytes, str]) -> None:
    for pattern, kind in kinds.items():
        if re.match(pattern, head, re.DOTALL):
            raise UserError(f"{name} is {kind}")
