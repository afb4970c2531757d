"""Tells from a file's name what kind of thing it holds."""

from pathlib import PurePath

from yalm_jax.data.prepare import compression


def _suffixes(names: str) -> tuple[str, ...]:
    return tuple(f".{name}" for name in names.split())


PLAIN, WIKITEXT = _suffixes("txt text md"), _suffixes("tokens raw")
JSON, DELIMITED, COLUMNAR = (
    _suffixes("jsonl ndjson json"),
    _suffixes("csv tsv"),
    _suffixes("parquet pq arrow"),
)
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
UNFINISHED = _suffixes("part partial filepart crdownload download incomplete aria2 tmp temp gstmp !qb")


def suffix(file: PurePath) -> str:
    """The extension in lower case, before that of a compression."""
    name = PurePath(file.name.lower())
    return (name.with_suffix("") if name.suffix in compression.SUFFIXES else name).suffix
