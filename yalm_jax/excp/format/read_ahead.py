"""Reads records that are known beforehand in a few large requests, side by side and in bounded memory."""

import collections
import dataclasses
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from yalm_jax import storage
from yalm_jax.excp.format.container import READ_BYTES, Container

CONNECTIONS = 16
BUCKET_READ_BYTES, DISK_READ_BYTES = 1 << 26, 1 << 18
"""A request takes no further record once it is this large. A disk's cost next to nothing."""
MAX_GAP_BYTES = 1 << 20
"""Reading this much for nothing takes about as long as another request."""
MAX_HELD = 2 * CONNECTIONS
"""In units of the largest request: half for what is ahead, and half for what is in use."""
MAX_LOADS = 2
"""Of one span. If it must make room even then, its records are read one by one."""

Place = tuple[Container, int]
"""A file, and the number of a record in it."""


def largest_read(address: str, files: int) -> int:
    """The most to ask for at once, so that a span of each of so many files can be in use."""
    largest = DISK_READ_BYTES if storage.is_local(address) else BUCKET_READ_BYTES
    return largest * CONNECTIONS // max(files, CONNECTIONS)


@dataclasses.dataclass(eq=False)
class _Span:
    """Records that lie together in a file."""

    file: Container
    start: int
    stop: int
    uses_left: int
    loads: int = 0


class _Load:
    """One request for a span, which the first thread to want its result makes."""

    def __init__(self, span: _Span) -> None:
        self._span, self._lock = span, threading.Lock()
        self._outcome: bytes | Exception | None = None

    def result(self) -> bytes:
        with self._lock:
            if self._outcome is None:
                try:
                    self._outcome = self._span.file.read(self._span.start, self._span.stop)
                except Exception as error:  # it has had its tries, so every later user gets it too
                    self._outcome = error
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


class ReadAhead:
    """Serves planned records to any thread. What was read is dropped after its last use.

    Args:
      places: each use of a record, in about the order in which they will come.
      is_urgent: whether to spend more requests on a small plan, so that all connections have work.
    """

    def __init__(self, places: Sequence[Place], is_urgent: bool) -> None:
        uses: dict[Container, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        for file, record in places:
            uses[file][record] += 1
        total = sum(file.record_size(record) for file in uses for record in uses[file])
        share = max(total // CONNECTIONS, READ_BYTES) if is_urgent else total
        self._span_of: dict[Place, _Span] = {}
        for file, counts in uses.items():
            for run in _runs(file, sorted(counts), min(share, largest_read(file.address, len(uses)))):
                bounds = file.bounds(run[0])[0], file.bounds(run[-1])[1]
                span = _Span(file, *bounds, sum(counts[record] for record in run))
                self._span_of.update({(file, record): span for record in run})
        self._spans = list(dict.fromkeys(self._span_of[place] for place in places))
        sizes = [max(span.stop - span.start, largest_read(span.file.address, 1)) for span in self._spans]
        self._room = MAX_HELD * max(sizes, default=0)
        self._position = {span: position for position, span in enumerate(self._spans)}
        self._held: collections.OrderedDict[_Span, _Load] = collections.OrderedDict()
        self._lock, self._pool = threading.Lock(), ThreadPoolExecutor(CONNECTIONS, "reading")

    def record(self, file: Container, record: int) -> bytes:
        """One record, checked. It may be one that was not planned."""
        span = self._span_of.get((file, record))
        if span is None or (load := self._use(span)) is None:
            return file.record(record)
        start, stop = file.bounds(record)
        return file.checked(record, load.result()[start - span.start : stop - span.start])

    def _use(self, span: _Span) -> _Load | None:
        with self._lock:
            if span not in self._held and (span.uses_left <= 0 or span.loads == MAX_LOADS):
                return None
            load, position = self._held.get(span) or self._hold(span), self._position[span]
            for later in self._spans[position + 1 : position + CONNECTIONS]:
                if not later.loads:
                    self._pool.submit(self._hold(later).result)
            span.uses_left -= 1
            self._held[span] = load
            self._held.move_to_end(span)
            if not span.uses_left:
                del self._held[span]
            return load

    def _hold(self, span: _Span) -> _Load:
        """Makes room for a span, at the cost of those that have gone unused for longest."""
        needed = span.stop - span.start + sum(other.stop - other.start for other in self._held)
        while self._held and needed > self._room:
            dropped, _ = self._held.popitem(last=False)
            needed -= dropped.stop - dropped.start
        span.loads += 1
        self._held[span] = load = _Load(span)
        return load


def _runs(file: Container, records: Iterable[int], limit: int) -> Iterator[list[int]]:
    """Groups rising records that lie close together, into runs that stop growing at `limit` bytes."""
    run: list[int] = []
    for record in records:
        if run:
            start, end = file.bounds(run[0])[0], file.bounds(run[-1])[1]
            if end - start >= limit or file.bounds(record)[0] - end > MAX_GAP_BYTES:
                yield run
                run = []
        run.append(record)
    yield run
