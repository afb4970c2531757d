"""The values of a JSON file, one at a time: from lines, from an array, or set out over several lines."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from yalm_jax.errors import UserError

MAX_RECORD_CHARS = 1 << 28
CHUNK_CHARS = 1 << 16
_DECODER = json.JSONDecoder(strict=False)  # raw tabs in strings are common
_BLANKS = "\ufeff \t\n"  # joined files keep each part's byte-order mark
_SPREAD = re.compile(rf"[{_BLANKS}]*(\[\s*([{{\]\"]|\Z)|\{{[ \t]*\n)")
_GAP = re.compile(rf"[{_BLANKS},]*")
_LONGEST_LITERAL = len("-Infinity")


class Value(NamedTuple):
    line: int
    source: str
    parsed: Any
    problem: str | None = None


def json_values(stream: IO[str], name: str) -> Iterator[Value]:
    """Yields each value. A bad line has a `problem`; a bad array is an error, as it cannot be skipped."""
    head = stream.read(CHUNK_CHARS)
    if _SPREAD.match(head):
        yield from _spread_values(head, stream, name)
        return
    rest = iter(lambda: stream.readline(MAX_RECORD_CHARS + 1), "")
    for number, line in enumerate(itertools.chain(io.StringIO(head + next(rest, "")), rest), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise _too_long(name, number)
        if line := line.lstrip(_BLANKS).strip():
            try:
                yield Value(number, line, _DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield Value(number, line, None, _cause(error))


def _spread_values(text: str, stream: IO[str], name: str) -> Iterator[Value]:
    start, line, in_array = 0, 1, False
    while True:
        end = _GAP.match(text, start).end()  # type: ignore[union-attr]
        start, line, failure = end, line + text.count("\n", start, end), None
        if text.startswith("]" if in_array else "[", start):
            start, in_array = start + 1, not in_array
            continue
        try:
            parsed, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            failure = Value(line + text.count("\n", start, error.pos), "", None, error.msg)
            may_go_on = error.msg.startswith("Unterminated") or error.pos + _LONGEST_LITERAL > len(text)
        except (ValueError, RecursionError) as error:
            failure, may_go_on = Value(line, "", None, _cause(error)), False
        if failure is None:
            yield Value(line, text[start:end], parsed)
            start, line = end, line + text.count("\n", start, end)
        elif len(text) - start > MAX_RECORD_CHARS:
            raise _too_long(name, line)
        elif may_go_on and (more := stream.read(max(CHUNK_CHARS, len(text) - start))):
            text, start = text[start:] + more, 0
        elif start < len(text) or in_array:
            cause = "it ends too early" if may_go_on else failure.problem
            raise UserError(
                f"{name}, line {failure.line} is not JSON ({cause}). Check that the file is whole."
            )
        else:
            return


def _cause(error: Exception) -> str:
    return getattr(error, "msg", "it nests too deep or holds a huge number")


def _too_long(name: str, line: int) -> UserError:
    return UserError(f"{name}, line {line}: a record exceeds {MAX_RECORD_CHARS} characters. Split it.")
