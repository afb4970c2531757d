"""Reads one column of a Parquet, Arrow, CSV or TSV file, through pyarrow and a batch at a time."""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow
import pyarrow.csv
import pyarrow.parquet

from yalm_jax.data.prepare.compression import ChunkReader
from yalm_jax.data.prepare.decoding import UNDECODABLE
from yalm_jax.errors import UserError, require

PARQUET_ROWS = 64
MAX_ROW_BYTES, MAX_HEADER_CHARS = 1 << 24, 1 << 20
_LAST_ROW = "\uffffend\uffff"
"""Is put after a file's rows. If it does not come back, a quote was left open, which pyarrow allows."""
_BAD_BYTES = "\uffffbad\uffff"
"""Carries `UNDECODABLE` through pyarrow, which takes only valid UTF-8."""

Choose = Callable[[list[str]], str]
"""Picks a column by its name."""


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


def header(stream: IO[str], name: str, delimiter: str) -> list[str]:
    """Reads the names of the columns, from the first line that is not blank."""
    lines = iter(lambda: stream.readline(MAX_HEADER_CHARS), "")
    if not (line := next((line for line in lines if line.strip(f"{delimiter} \t\n")), "")):
        return []
    with _reading(name, "a table"):
        content = pyarrow.BufferReader(line.encode(errors="replace") + b"\n")
        options = pyarrow.csv.ReadOptions(use_threads=False, block_size=MAX_ROW_BYTES)
        return pyarrow.csv.read_csv(
            content, options, pyarrow.csv.ParseOptions(delimiter=delimiter)
        ).column_names


def delimited_cells(
    stream: IO[str], name: str, delimiter: str, choose: Choose, reject: Callable[[UserError], None]
) -> Iterator[str]:
    """Each cell as it is written, so that `007` and `NA` are text. A row of another width is rejected."""
    if not (names := header(stream, name, delimiter)):
        return
    column, uneven = str(names.index(choose(names))), list[Any]()
    chunks = itertools.chain(
        iter(lambda: stream.read(1 << 16), ""), ["\n", delimiter.join([_LAST_ROW] * len(names))]
    )
    content = ChunkReader(chunk.replace(UNDECODABLE, _BAD_BYTES).encode() for chunk in chunks)

    def set_aside(row: Any) -> str:
        uneven.append(row)
        return "skip"

    has_ended = False
    with _reading(
        name, "a table", f"Each quote must be closed, and a row have at most {MAX_ROW_BYTES:,} bytes."
    ):
        batches = pyarrow.csv.open_csv(
            io.BufferedReader(content),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=MAX_ROW_BYTES, column_names=[*map(str, range(len(names)))]
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=set_aside
            ),
            pyarrow.csv.ConvertOptions(column_types={column: pyarrow.string()}, include_columns=[column]),
        )
        for batch in batches:
            rows, uneven[:] = uneven[:], []
            for row in rows:
                if row.text.strip(f"{delimiter} \t") and _LAST_ROW not in row.text:
                    reject(_uneven(row, name, delimiter))
            for cell in batch[0]:
                text = cell.as_py().replace(_BAD_BYTES, UNDECODABLE)
                if not (has_ended := text == _LAST_ROW) and _LAST_ROW not in text:
                    yield text
    require(has_ended, f"{name} has a quote that is never closed. Check that the file is whole.")


def _uneven(row: Any, name: str, delimiter: str) -> UserError:
    return UserError(
        f"{name}, row {row.number} has {row.actual_columns} cell(s), and the header {row.expected_columns}. "
        f"Put quotes around a cell that holds {delimiter!r} or a line break."
    )


def _value(cell: Any) -> Any:
    try:
        return cell.as_py()
    except UnicodeDecodeError as error:
        return error.object


@contextlib.contextmanager
def _reading(name: str, kind: str, advice: str = "Check that it is whole.") -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError, MemoryError) as error:
        raise UserError(f"Cannot read {name} as {kind}: {str(error).rstrip('.')}. {advice}") from None
