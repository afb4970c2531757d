"""A bucket that counts requests as S3 would get them, and holds blobs of any size without their bytes."""

import collections
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from unittest import mock

from yalm_jax import storage
from yalm_jax.excp.format import writer
from yalm_jax.storage import buckets

ROOT = "s3://stand-in"
PAGE = 1000
"""The names in one answer to a listing."""

File = tuple[int, bytes]
"""So many zeros, and then these bytes."""


class StandInBucket:
    """Takes the place of s3fs's client, below all of our own code."""

    def __init__(self) -> None:
        self.files: dict[str, Callable[[], File]] = {}
        self.counts: collections.Counter[str] = collections.Counter()
        """Of each kind of request, and of the `bytes` that were read."""
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[collections.Counter[str]]:
        """Gives the counts of the requests that are made meanwhile."""
        self.counts = collections.Counter()
        with mock.patch.object(storage, "_bucket", return_value=buckets.S3Bucket(self)):
            yield self.counts

    def add_blob(self, address: str, header: dict[str, str], sizes: list[int]) -> None:
        """Adds a file whose records are zeros."""

        def make() -> File:
            (ending,) = collections.deque(
                writer.pack_blob(header, [functools.partial(bytes, n) for n in sizes]), 1
            )
            return sum(sizes), ending

        self.files[address] = functools.cache(make)

    def cat_file(self, address: str, start: int, end: int | None, **_: object) -> bytes:
        self._count("reads")
        zeros, ending = self._file(address)
        start, stop, _ = slice(start, end).indices(zeros + len(ending))
        self._count("bytes", stop - start)
        return bytes(max(0, min(stop, zeros) - start)) + ending[max(0, start - zeros) : max(0, stop - zeros)]

    def info(self, address: str, **_: object) -> dict[str, object]:
        self._count("reads", 1 if address in self.files else 2)  # s3fs goes on to look for a directory
        zeros, ending = self._file(address)
        return {"type": "file", "size": zeros + len(ending)}

    def find(self, directory: str, **_: object) -> dict[str, dict[str, int]]:
        return {name: {"size": 0} for name in self._list(directory, depth=None)}

    def ls(self, directory: str, **_: object) -> set[str]:
        return self._list(directory, depth=directory.count("/"))

    def pipe_file(self, address: str, content: bytes, **_: object) -> None:
        self._count("writes")
        self.files[address] = lambda: (0, content)

    def rm_file(self, address: str, **_: object) -> None:
        self._count("writes")
        del self.files[address]

    def call_s3(self, *_: object, **__: object) -> dict[str, str]:
        """Takes the requests of an upload in parts, and keeps nothing."""
        self._count("writes")
        return {"UploadId": "", "ETag": ""}

    def _file(self, address: str) -> File:
        if address not in self.files:
            raise FileNotFoundError(address)
        return self.files[address]()

    def _list(self, directory: str, depth: int | None) -> set[str]:
        below = [name.removeprefix("s3://") for name in self.files if name.startswith(f"{directory}/")]
        names = {"/".join(name.split("/")[:depth]) for name in below}
        self._count("listings", max(1, math.ceil(len(names) / PAGE)))
        return names

    def _count(self, kind: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[kind] += amount
