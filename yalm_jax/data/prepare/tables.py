"""Reads tables: CSV and TSV in the dialect that DuckDB finds, and Parquet and Arrow through pyarrow.

Both libraries are slow to import, so only a function that needs one does.
"""

import contextlib
import csv
import io
import itertools
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from yalm_jax.data.kinds import HEAD_BYTES, require_downloaded
from yalm_jax.errors import UserError, require

SAMPLE_CHARS, MAX_ROW_CHARS = 1 << 18, 1 << 26
NO_QUOTES = "If the table was written without quoting, add --no-quotes."
ADVICE = (
    "Remove any title rows above the header and notes below the table, and put quotes around each cell that "
    f"holds a delimiter or a line break. {NO_QUOTES}"
)
_ONE_COLUMN = "\x1f"
"""The delimiter of a table that has none, so that a comma in its rows is text."""
_PINNED = {"header": True, "all_varchar": True, "comment": "", "strict_mode": True}
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
PARQUET_ROWS = 64

Choose = Callable[[list[str]], list[str]]
"""Picks columns by their names."""


class Dialect(NamedTuple):
    delimiter: str
    has_quotes: bool
    titles: int
    """The number of rows above the header."""


class Row(NamedTuple):
    line: int
    source: str
    cells: list[str]


def sniff(stream: IO[str], name: str, may_quote: bool, skip_bad: bool) -> Dialect:
    """Asks DuckDB for the dialect of a table's first rows."""
    import duckdb

    lines = stream.read(SAMPLE_CHARS).split("\n")
    if stream.read(1):  # a sample that ends inside a row or a quote would look damaged
        marks = list(itertools.accumulate(line.count('"') * may_quote for line in lines[:-1]))
        lines = lines[: max((n for n, count in enumerate(marks, 1) if count % 2 == 0), default=1)]
    known = _PINNED | {"ignore_errors": skip_bad} | ({} if may_quote else {"quote": ""})
    if declared := re.fullmatch(r'"?sep=(.)"?\1*', lines[0], re.IGNORECASE):  # Excel's, unknown to DuckDB
        known["delim"], lines = declared[1], lines[1:]
    sample = "".join(f"{line if line.strip() else ''}\n" for line in lines)
    options = ", ".join(f"{key} = ?" for key in known)
    query = f"SELECT Delimiter, Quote, SkipRows, len(Columns) FROM sniff_csv(?, {options})"
    with tempfile.NamedTemporaryFile() as file, duckdb.connect(config=dict(_OFFLINE)) as database:
        file.write(sample.encode(errors="replace"))
        file.flush()
        try:
            [found] = database.execute(query, [file.name, *known.values()]).fetchall()
        except duckdb.Error:
            raise UserError(f"{name} does not begin as a table with rows of one width. {ADVICE}") from None
    delimiter, quote, titles, width = found
    # A first quote may come after the sample, and outside TSV a stray one is more likely damage than text.
    is_unquoted = delimiter == "\t" and quote != '"' and '"' in sample
    return Dialect(
        delimiter if width > 1 else _ONE_COLUMN, may_quote and not is_unquoted, titles + bool(declared)
    )


def rows(stream: IO[str], name: str, dialect: Dialect) -> Iterator[Row]:
    """Every row from the top of the file, with its cells as they are written."""
    taken: list[str] = []
    number, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        while line := stream.readline(MAX_ROW_CHARS + 1):
            if (size := size + len(line)) > MAX_ROW_CHARS:
                raise csv.Error(f"a row exceeds {MAX_ROW_CHARS:,} characters")
            taken.append(line)
            yield line.removeprefix("\ufeff")

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    quoting: Any = csv.QUOTE_MINIMAL if dialect.has_quotes else csv.QUOTE_NONE
    try:
        for cells in csv.reader(lines(), delimiter=dialect.delimiter, quoting=quoting, strict=True):
            yield Row(number, "".join(taken), cells)
            number, size = number + len(taken), 0
            taken.clear()
    except csv.Error as error:
        raise UserError(
            f"{name}, line {number}: {error}. Close each quote at the end of its cell, and write one inside "
            f'it as "". {NO_QUOTES}'
        ) from None


def is_padded_title(row: Row) -> bool:
    return len(row.cells) > 1 and not any(map(str.strip, row.cells[1:]))


def with_sure_quotes(body: Iterator[Row], name: str, dialect: Dialect, column: int) -> Iterator[Row]:
    """Passes rows on, up to one whose quotation marks may as well be text as enclose a cell."""
    has_bare, has_enclosed = False, False
    for row in body:
        if '"' in row.source and column < len(row.cells):
            text, lines = row.cells[column], row.source.removesuffix("\n").split("\n")
            is_enclosed = '"' + text.replace('"', '""') + '"' in row.source
            has_bare, has_enclosed = (
                has_bare or ('"' in text and not is_enclosed),
                has_enclosed or is_enclosed,
            )
            are_whole = all(line.count(dialect.delimiter) == len(row.cells) - 1 for line in lines)
            if not dialect.has_quotes:
                is_doubtful = text.startswith('"') and text.endswith('"') and '""' in text[1:-1]
            elif not has_bare and (not are_whole or '"' in text):  # only quoting explains this row
                yield from itertools.chain([row], body)
                return
            else:
                is_needless = is_enclosed and bool(text) and set(text).isdisjoint(",;")
                is_odd = dialect.delimiter == "\t" and (is_needless or (has_bare and has_enclosed))
                is_doubtful = is_odd or (are_whole and len(lines) > 1)  # two stray marks join rows
            require(
                not is_doubtful,
                f"{name}, line {row.line} has quotation marks that may be text or may enclose a cell. "
                f"{NO_QUOTES} Otherwise put quotes around the names of its columns too.",
            )
        yield row


def columnar_rows(raw: io.BufferedReader, kind: str, choose: Choose) -> Iterator[dict[str, Any]]:
    """The chosen cells of each row of a Parquet or an Arrow file, which is read a batch at a time."""
    require_downloaded(raw.name, raw.peek()[:HEAD_BYTES])
    return (_arrow_rows if kind == ".arrow" else _parquet_rows)(raw, choose)


def _parquet_rows(raw: io.BufferedReader, choose: Choose) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    with _reading(raw.name, "Parquet"):
        table = pyarrow.parquet.ParquetFile(
            raw, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        names = choose(table.schema_arrow.names)
        for batch in table.iter_batches(PARQUET_ROWS, columns=names, use_threads=False):
            yield from _records(batch, names)


def _arrow_rows(raw: io.BufferedReader, choose: Choose) -> Iterator[dict[str, Any]]:
    """Reads Arrow's stream format, which `save_to_disk` writes, or its file format."""
    import pyarrow

    with _reading(raw.name, "Arrow"):
        if raw.peek().startswith(b"ARROW1"):
            table = pyarrow.ipc.open_file(raw)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = table = pyarrow.ipc.open_stream(raw)
        names = choose(table.schema.names)
        for batch in batches:
            for name in names:  # the format has no checksum, and a bad offset would crash
                batch[batch.schema.names.index(name)].validate(full=True)
            yield from _records(batch, names)


def _records(batch: Any, names: list[str]) -> Iterator[dict[str, Any]]:
    columns = (map(_value, batch[batch.schema.names.index(name)]) for name in names)
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def _value(cell: Any) -> Any:
    try:
        return cell.as_py()
    except UnicodeDecodeError as error:
        return error.object


@contextlib.contextmanager
def _reading(name: str, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError, MemoryError) as error:
        raise UserError(
            f"Cannot read {name} as {kind}: {str(error).rstrip('.')}. Check that it is whole."
        ) from None
