"""Logs of JSON lines, which a crash or a live writer may leave with a partial last line."""

import bisect
import contextlib
import json
import logging
import math
import os
import threading
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import Any

Row = dict[str, Any]
"""One line of a log. It always has a `step`."""

log = logging.getLogger(__name__)


class Log:
    """Appends rows to a file. Rows that the disk refuses wait in memory, since a log must not end a run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: FileIO | None = None
        self._unwritten, self._is_new, self._has_warned = bytearray(), True, False
        self._lock = threading.Lock()

    def append(self, row: Row) -> None:
        self._write(json_line(row))

    def close(self) -> None:
        """Puts the rows so far on the disk. A later row opens the file again."""
        if self._file or self._unwritten:
            self._write(b"", closing=True)

    def rows(self) -> Iterator[Row]:
        return (row for row, _ in read_rows(self.path))

    def cut_after(self, step: int, shelter: Path | None = None) -> None:
        """Drops the rows of later steps, or moves them to the file `shelter`."""
        self.close()
        self._unwritten.clear()
        with self.path.open("a+b") as file:
            file.seek(end := last_row_until(self.path, step)[1])
            if shelter and (later := file.read()):
                shelter.parent.mkdir(parents=True, exist_ok=True)
                shelter.write_bytes(later)
            file.truncate(end)

    def _write(self, line: bytes, closing: bool = False) -> None:
        with self._lock:
            self._unwritten += line
            try:
                self._file = file = self._file or self._open()
                while self._unwritten:
                    del self._unwritten[: file.write(self._unwritten)]
                if closing:
                    os.fsync(file.fileno())
            except OSError as error:
                if not self._has_warned:
                    log.warning("%s cannot be written for now: %s", self.path, error)
                self._has_warned = closing = True
            if closing and self._file:
                with contextlib.suppress(OSError):
                    self._file.close()
                self._file = None

    def _open(self) -> FileIO:
        file = FileIO(self.path, "a+")
        if self._is_new:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in (b"", b"\n"):  # an earlier launch died in the middle of a line
                self._unwritten[:0] = b"\n"
            self._is_new = False
        return file


def json_line(row: Row) -> bytes:
    return json.dumps(_finite(row), default=vars).encode() + b"\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def parse_row(line: bytes) -> Row | None:
    """The row that a line holds, or None if it is not a whole one."""
    with contextlib.suppress(ValueError, RecursionError):
        row = json.loads(line)
        if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int):
            return row
    return None


def read_rows(path: Path, start: int = 0) -> Iterator[tuple[Row, int]]:
    """Each whole row from an offset on, with the offset of its end."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(start)
        for line in iter(file.readline, b""):
            if row := parse_row(line):
                yield row, file.tell()


def last_row_until(path: Path, step: int) -> tuple[Row | None, int]:
    """The last row up to a step, and the offset of its end. It bisects, since logs grow large."""

    def is_later(offset: int) -> bool:
        return next((row["step"] for row, _ in read_rows(path, offset)), math.inf) > step

    after = bisect.bisect(range(path.stat().st_size if path.exists() else 0), False, key=is_later)
    return next(read_rows(path, after - 1)) if after else (None, 0)
