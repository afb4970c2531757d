"""Sends a file to a bucket in parts, several at a time, while the later ones are still being made."""

import contextlib
import itertools
import logging
import posixpath
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from yalm_jax.errors import StorageError

CONNECTIONS = 16
MIN_PART_BYTES, MAX_PART_BYTES = 5 << 20, 32 << 20
"""S3 takes no smaller part. One part for each connection, and the one being made, are held in memory."""
MAX_PARTS = 9000
"""S3 takes 10,000, and a file's size is only an estimate."""
MAX_COMPOSED = 32
"""The objects that Google Cloud Storage joins in one request."""

Attempt = Callable[..., Any]
"""Runs the bucket's operation of some name on an address, and tries it again if it fails."""

log = logging.getLogger(__name__)


def upload(attempt: Attempt, address: str, chunks: Iterable[bytes], expected_bytes: int) -> None:
    """Writes a file, which appears whole or not at all. A part that fails is sent again by itself."""
    size = min(max(-(-expected_bytes // CONNECTIONS), MIN_PART_BYTES), MAX_PART_BYTES)
    parts = cut(chunks, max(size, expected_bytes // MAX_PARTS))
    first = list(itertools.islice(parts, 2))
    if len(first) < 2:
        attempt("write", address, b"".join(first))
        return
    send = _send_to_s3 if address.startswith("s3://") else _send_to_google
    send(attempt, address, itertools.chain(_draining(first), parts))


def cut(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """The same bytes in parts of one size, except for a shorter last one."""
    held: list[memoryview] = []
    room = size
    for content in chunks:
        chunk = memoryview(content)
        while len(chunk) >= room:
            part, chunk, held, room = b"".join([*held, chunk[:room]]), chunk[room:], [], size
            yield part
        held.append(chunk)
        room -= len(chunk)
    if room < size:
        yield b"".join(held)


def _send_to_s3(attempt: Attempt, address: str, parts: Iterable[bytes]) -> None:
    name = attempt("begin_upload", address)
    try:
        sent = _side_by_side(lambda number, part: attempt("send_part", address, name, number, part), parts)
        attempt("join_parts", address, name, sent)
    except BaseException:
        with contextlib.suppress(OSError):
            attempt("abort_upload", address, name)
        raise


def _send_to_google(attempt: Attempt, address: str, parts: Iterable[bytes]) -> None:
    (directory, name), made = posixpath.split(address), []

    def make(operation: str, content: object) -> str:
        made.append(partial := f"{directory}/.{name}.{secrets.token_hex(4)}.partial-{secrets.token_hex(4)}")
        attempt(operation, partial, content)
        return partial

    def remove(_: int, partial: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            attempt("remove", partial)

    try:
        sent = _side_by_side(lambda _, part: make("write", part), parts)
        while len(sent) > MAX_COMPOSED:
            groups = [sent[start : start + MAX_COMPOSED] for start in range(0, len(sent), MAX_COMPOSED)]
            sent = _side_by_side(lambda _, group: make("compose", group), groups)
        attempt("compose", address, sent)
    finally:
        try:
            _side_by_side(remove, made)
        except StorageError as error:  # they only take room, and go with their directory
            log.warning("Parts of an upload were left behind. %s", error)


def _side_by_side(work: Callable[[int, Any], Any], items: Iterable[Any]) -> list[Any]:
    """Works on numbered items. It takes only one ahead of the connections, and none after a failure."""
    jobs: list[Future[Any]] = []
    running: set[Future[Any]] = set()
    with ThreadPoolExecutor(CONNECTIONS, "upload") as pool:
        for number, item in enumerate(items):
            is_full = len(running) == CONNECTIONS
            ended, running = wait(running, None if is_full else 0, FIRST_COMPLETED)
            for job in ended:
                job.result()
            jobs.append(pool.submit(work, number, item))
            running.add(jobs[-1])
    return [job.result() for job in jobs]


def _draining(parts: list[bytes]) -> Iterator[bytes]:
    while parts:
        yield parts.pop(0)
