"""Reads one column of a Parquet, Arrow, CSV or TSV file, through pyarrow and a batch at a time."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import pyarrow
import pyarrow.csv
import pyarrow.parquet

from yalm_jax.data.prepare.decoding import UNDECODABLE
from yalm_jax.errors import UserError, require

PARQUET_ROWS = 64
BLOCK_CHARS, MAX_ROW_CHARS = 1 << 20, 1 << 26
_BAD_BYTES = "\uffffbad\uffff"
"""Carries `UNDECODABLE` through pyarrow, which takes only valid UTF-8."""

Choose = Callable[[list[str]], str]
"""Picks a column by its name."""


class Dialect(NamedTuple):
    delimiter: str
    has_quotes: bool


def parquet_cells(raw: IO[bytes], choose: Choose) -> Iterator[Any]:
    with _reading(raw.name, "Parquet"):
        table = pyarrow.parquet.ParquetFile(
            raw, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        column = choose(table.schema_arrow.names)
        for batch in table.iter_batches(PARQUET_ROWS, columns=[column], use_threads=False):
            yield from map(_value, batch[0])


def arrow_cells(raw: io.BufferedReader, choose: Choose) -> Iterator[Any]:
    """Reads Arrow's stream format, which `save_to_disk` writes, or its file format."""
    with _reading(raw.name, "Arrow"):
        if raw.peek().startswith(b"ARROW1"):
            table = pyarrow.ipc.open_file(raw)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = table = pyarrow.ipc.open_stream(raw)
        column = table.schema.names.index(choose(table.schema.names))
        for batch in batches:
            batch[column].validate(full=True)  # the format has no checksum, and a bad offset would crash
            yield from map(_value, batch[column])


def header(stream: IO[str], name: str, dialect: Dialect) -> list[str]:
    """Reads the names of the columns, from the first line that is not blank."""
    lines = iter(lambda: stream.readline(MAX_ROW_CHARS), "")
    line = next((line for line in lines if line.strip(f"{dialect.delimiter} \t\n")), "")
    return _parse(f"{line}\n", name, dialect)[0].column_names if line else []


def delimited_cells(
    stream: IO[str], name: str, dialect: Dialect, choose: Choose, reject: Callable[[UserError], None]
) -> Iterator[str]:
    """Each cell as it is written, so that `007` and `NA` are text. A row of another width is rejected."""
    if not (names := header(stream, name, dialect)):
        return
    delimiter = dialect.delimiter
    # pyarrow's streaming reads in a thread, which crashes if it is left early, and lets a quote stay open.
    # So it gets blocks, with an ending that makes the unfinished row too wide, to have that handed back.
    ending, column = 'x"' + delimiter * len(names), names.index(choose(names))
    unfinished, rows, has_more = "", 0, True
    while has_more:
        require(
            len(unfinished) <= MAX_ROW_CHARS,
            f"{name}, row {rows + 1} exceeds {MAX_ROW_CHARS:,} characters. Split it, or close its quote.",
        )
        has_more = bool(block := stream.read(max(BLOCK_CHARS, len(unfinished))))
        text = unfinished + (block or "\n") + ending
        table, (*uneven, last) = _parse(text, name, dialect, len(names), column)
        for row in uneven:
            if row.text.strip(f"{delimiter} \t"):
                reject(
                    UserError(
                        f"{name}, row {rows + row.number} has {row.actual_columns} cell(s), and the header "
                        f"{len(names)}. Put quotes around a cell that holds {delimiter!r} or a line break."
                    )
                )
        yield from (cell.replace(_BAD_BYTES, UNDECODABLE) for cell in table[0].to_pylist())
        unfinished, rows = last.text.removesuffix(ending), rows + len(table) + len(uneven)
    require(
        not unfinished, f"{name}, row {rows + 1} has a quote that is never closed. Check that it is whole."
    )


def _parse(text: str, name: str, dialect: Dialect, width: int = 0, column: int = 0) -> tuple[Any, list[Any]]:
    """One column of the rows of that width, and the other rows. With no width, the text is a header."""
    uneven: list[Any] = []

    def set_aside(row: Any) -> str:
        uneven.append(row)
        return "skip"

    content, names = text.replace(UNDECODABLE, _BAD_BYTES).encode(), [*map(str, range(width))]
    wanted = names[column : column + 1]
    with _reading(name, "a table"):
        table = pyarrow.csv.read_csv(
            pyarrow.BufferReader(content),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char='"' if dialect.has_quotes else False,
                newlines_in_values=True,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(wanted, "string"), include_columns=wanted),
        )
    return table, uneven


def _value(cell: Any) -> Any:
    try:
        return cell.as_py()
    except UnicodeDecodeError as error:
        return error.object


@contextlib.contextmanager
def _reading(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError, MemoryError) as error:
        raise UserError(
            f"Cannot read {name} as {kind}: {str(error).rstrip('.')}. Check that it is whole."
        ) from None
