"""Files at local, gs:// and s3:// addresses. Nothing is deleted except through this module.

An operation has three outcomes. It succeeds; or the storage answers that there is no such file, which is
`FileNotFoundError` or an empty listing; or it fails, which is `StorageError` and says nothing about what
is stored. Failures that may pass are tried again first. The program's own errors, such as a lack of memory
or whatever a stream raises, pass through as they are.

It and the modules that it imports load no JAX, so that commands can start without it.
"""

import contextlib
import errno
import functools
import importlib.util
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

from yalm_jax.errors import CheckpointError, StorageError, UserError
from yalm_jax.storage.buckets import CLIENTS, Bucket, connect
from yalm_jax.storage.disk import Disk
from yalm_jax.storage.failures import ABSENT, THROTTLING_STATUSES, http_status, is_transient, retry
from yalm_jax.storage.uploads import upload

RETRY_SECONDS = 30.0
THROTTLED_SECONDS = 600.0
"""For how long 429 and 503 are waited out. A bucket takes minutes to adapt to a large job's requests."""
PARALLEL_REQUESTS = 16
COPY_BYTES = 1 << 25
"""What is read at a time of a file that is copied."""
_WRITES = "write", "begin_upload", "send_part", "join_parts", "compose"
_CHANGES = *_WRITES, "copy", "link", "rename", "remove", "remove_tree"
_VERBS = {
    **dict.fromkeys(("children", "files", "sizes"), "list"),
    **dict.fromkeys(_WRITES, "write"),
    "size": "look up",
    "identity": "look up",
    "remove_tree": "remove",
}

T = TypeVar("T")


class Stream(NamedTuple):
    """A file's content, which is made as it is written."""

    chunks: Callable[[], Iterable[bytes]]
    """Yields it from its start, for each try."""
    expected_bytes: int
    """About the most that it can be. It sets the size of an upload's parts."""


class Fence(Protocol):
    def fence(self, address: str) -> None:
        """Lets a change to a file go ahead, or raises."""


fences: dict[str, Fence] = {}
"""By folder: what is asked before each try at a change in it."""
mounts: dict[str, Any] = {}
"""By the start of an address: a backend that stands in for the disk or the bucket, such as the Hub's."""
observers: list[Callable[[str, str], None]] = []
"""Each is called with every operation's name and address before it is tried. What it raises ends it."""


def is_local(address: str) -> bool:
    return "://" not in address


def can_open(address: str) -> bool:
    """Whether it is on a disk, or in a kind of bucket whose client is installed."""
    client = CLIENTS.get(address.partition("://")[0])
    return is_local(address) or bool(client and importlib.util.find_spec(client[0]))


def absolute(path: str | os.PathLike[str]) -> str:
    address = str(path)
    return os.path.abspath(os.path.expanduser(address)) if is_local(address) else address.rstrip("/")


def resolve(directory: str, location: str) -> str:
    """The address of a location, which is either absolute or relative to the directory."""
    if location.startswith("/") or not is_local(location):
        return location
    scheme, separator, path = directory.rpartition("://")
    return scheme + separator + posixpath.normpath(posixpath.join(path, location))


def read(address: str, part: slice = slice(None)) -> bytes:
    """A file's content, or that slice of it."""
    return _attempt("read", address, part)


def write(address: str, content: bytes | Stream) -> None:
    """Replaces a file at once and durably, making its directories."""
    stream = content if isinstance(content, Stream) else Stream(lambda: [content], len(content))
    if is_local(address):
        _write_to_disk(address, stream)
        return
    try:
        upload(_attempt, address, stream.chunks(), stream.expected_bytes)
    except StorageError as error:
        if not (isinstance(error.__cause__, FileNotFoundError) and is_file(address)):
            raise
        # The parts were joined and the answer was lost, or else this is an older file. Nothing tells which.
        upload(_attempt, address, stream.chunks(), stream.expected_bytes)


def size(address: str) -> int | None:
    """A file's bytes, or None if there is no such file."""
    with contextlib.suppress(FileNotFoundError):
        return _attempt("size", address)
    return None


def is_file(address: str) -> bool:
    return size(address) is not None


def is_partial(path: str) -> bool:
    """Whether this is what an interrupted `write` leaves on a disk."""
    return bool(re.fullmatch(r"\..+\.partial-[0-9a-f]{8}", posixpath.basename(path)))


def identity(address: str) -> object:
    """A value that is equal for hard links to one file."""
    return _attempt("identity", address) if is_local(address) else address


def children(directory: str) -> list[str]:
    """The names of the files and directories in a directory, in one request for each thousand."""
    with contextlib.suppress(FileNotFoundError):
        return sorted(_attempt("children", directory))
    return []


def files(directory: str, depth: int = 64) -> list[str]:
    """The paths below a directory that have at most `depth` parts, in one request for each thousand files."""
    return sorted(_attempt("files", directory, depth))


def sizes(directory: str) -> dict[str, int]:
    """The bytes of each of `files(directory)`."""
    return _attempt("sizes", directory)


def copy(source: str, target: str) -> None:
    """Copies a file, as `write` would make it. Between buckets of one kind, the server does the work."""
    if _backend(source) is _backend(target):
        _attempt("copy", source, target)
        return

    def parts() -> Iterator[bytes]:
        for start in range(0, length, COPY_BYTES):
            yield read(source, slice(start, start + COPY_BYTES))

    length = _attempt("size", source) or 0
    write(target, Stream(parts, length))


def link(source: str, target: str) -> bool:
    """Makes a hard link, or returns False where this storage has none."""
    return _if_supported("link", source, target)


def rename(source: str, target: str) -> bool:
    """Renames a directory at once and durably, or returns False where this storage cannot."""
    return _if_supported("rename", source, target)


def sync_directory(directory: str) -> None:
    """Makes a directory's entries survive a power cut."""
    if is_local(directory):
        _attempt("sync", directory)


def remove(address: str) -> None:
    """Deletes a file, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        _attempt("remove", address)


def remove_tree(directory: str) -> None:
    """Deletes a directory, if it is there, in no certain order."""
    if not is_local(directory):
        for_each(remove, [f"{directory}/{path}" for path in sizes(directory)])
        return
    with contextlib.suppress(FileNotFoundError):
        _attempt("remove_tree", directory)


def for_each(operation: Callable[[T], object], arguments: Iterable[T]) -> None:
    """Runs operations side by side, since each mostly waits. All have ended when one's error is raised."""
    with ThreadPoolExecutor(PARALLEL_REQUESTS, "storage") as pool:
        list(pool.map(operation, arguments))


def tensorstore_spec(directory: str) -> dict[str, Any]:
    """The `kvstore` and `context` with which TensorStore reaches a directory."""
    if is_local(directory):
        kvstore = {"driver": "file", "path": f"{os.path.realpath(directory)}/"}
        # Lustre and some NFS mounts refuse locks, and no file has two writers.
        return {"kvstore": kvstore, "context": {"file_io_locking": {"mode": "none"}}}
    _backend(directory)  # it refuses a bad address
    scheme, _, path = directory.partition("://")
    bucket, _, key = path.partition("/")
    driver = {"gs": "gcs", "s3": "s3"}[scheme]
    kvstore = {"driver": driver, "bucket": bucket, "path": f"{key}/" if key else ""}
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if scheme == "s3" and endpoint:  # s3fs honours these, and both clients must reach the same server
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        kvstore |= {"endpoint": endpoint.rstrip("/"), "aws_region": region}
    # TensorStore's own retries would go on for a quarter of an hour, without a word.
    retries = {"max_retries": 1, "initial_delay": "0.1s", "max_delay": "0.1s"}
    return {"kvstore": kvstore, "context": {f"{driver}_request_retries": retries}}


def _attempt(operation: str, address: str, *arguments: Any) -> Any:
    """Runs one of a backend's operations until it succeeds, finds no file, or has failed for good."""
    for observe in observers:
        observe(operation, address)
    run = getattr(_backend(address), operation)

    def once() -> Any:
        if operation in _CHANGES:
            _pass_fences(arguments[0] if operation in ("copy", "link") else address)
        return run(address, *arguments)

    return retry(once, functools.partial(_diagnose, operation, address), RETRY_SECONDS, THROTTLED_SECONDS)


def _diagnose(operation: str, address: str, error: Exception) -> Exception:
    """What a backend's error means: that there is no such file, a `StorageError`, or nothing of storage."""
    # A bucket's client has errors of many types. A disk has OSError, and ValueError for a malformed path.
    is_of_backend = isinstance(error, OSError | ValueError) or not is_local(address)
    if not is_of_backend or isinstance(error, MemoryError):
        return error
    if isinstance(error, CheckpointError | StorageError):  # from a fence
        return error
    if isinstance(error, ABSENT) and operation not in _WRITES:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), address)
    cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    message = f"Cannot {_VERBS.get(operation, operation)} {address}: {cause.splitlines()[0]}"
    return StorageError(message, is_transient(error), http_status(error) in THROTTLING_STATUSES)


class _StreamFailed(Exception):
    """Carries a stream's own error through a disk's `write`, where it would pass for the disk's."""


def _write_to_disk(address: str, stream: Stream) -> None:
    def chunks() -> Iterator[bytes]:
        try:
            yield from stream.chunks()
        except Exception as error:
            raise _StreamFailed(error) from None

    try:
        _attempt("write", address, chunks)
    except _StreamFailed as failed:
        (error,) = failed.args
        raise error from error.__cause__


def _pass_fences(address: str) -> None:
    for folder, fence in fences.copy().items():
        if address.startswith(f"{folder}/"):
            fence.fence(address)


def _if_supported(operation: str, source: str, target: str) -> bool:
    if not (is_local(source) and is_local(target)):
        return False
    try:
        _attempt(operation, source, target)
    except StorageError as error:
        # gcsfuse refuses to rename a directory with EMFILE.
        unsupported = errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV, errno.EMLINK, errno.EMFILE
        if getattr(error.__cause__, "errno", None) not in unsupported:
            raise
        return False
    return True


_DISK = Disk()


def _backend(address: str) -> Disk | Bucket:
    for start, backend in mounts.copy().items():
        if address.startswith(start):
            return backend
    scheme, separator, path = address.partition("://")
    if not separator:
        return _DISK
    if scheme not in CLIENTS or not path.strip("/"):
        raise UserError(f"Cannot open {address}. Use a local path, gs://BUCKET/PATH or s3://BUCKET/PATH.")
    return _bucket(scheme)


@functools.cache
def _bucket(scheme: str) -> Bucket:
    return connect(scheme)
