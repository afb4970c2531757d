"""Files at local, gs:// and s3:// addresses. No other module deletes anything.

An operation has three outcomes. It succeeds; or the storage answers that there is no such file, which is
`FileNotFoundError` or an empty listing; or it fails, which is `StorageError` and says nothing about what
is stored. Failures that may pass are tried again first.

It imports only the standard library and `errors`, so that commands can use it without loading JAX.
"""

import contextlib
import errno
import functools
import importlib.util
import io
import itertools
import os
import posixpath
import re
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar

from yalm_jax.excp.errors import CheckpointError, StorageError

RETRY_SECONDS = 30.0
REQUEST_SECONDS, SLOWEST_BYTES_A_SECOND = 60, 1 << 20
"""Together they bound one request to a bucket, since a dropped packet gets no answer."""
PARALLEL_REQUESTS = 16
PART_BYTES = 1 << 26
"""What is held in memory of a file that is uploaded or copied."""
CLIENTS = {"gs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3")}
"""Each scheme's package, and the extra that installs it."""
_LASTING = frozenset(
    getattr(errno, name)
    for name in [
        "EACCES",
        "EDQUOT",
        "EEXIST",
        "EFBIG",
        "EINVAL",
        "EISDIR",
        "ELOOP",
        "EMFILE",
        "EMLINK",
        "ENAMETOOLONG",
        "ENOSPC",
        "ENOSYS",
        "ENOTEMPTY",
        "ENOTSUP",
        "EPERM",
        "EROFS",
        "EXDEV",
    ]
)
_ABSENT = FileNotFoundError, NotADirectoryError
_VERBS = dict.fromkeys(("children", "files", "sizes"), "list") | {
    "size": "look up",
    "identity": "look up",
    "remove_tree": "remove",
}

T = TypeVar("T")
Stream = Callable[[], Iterable[bytes]]
"""Yields a file's content from its start, for each try at writing it."""


def is_local(address: str) -> bool:
    return "://" not in address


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
    _attempt("write", address, content if callable(content) else lambda: [content])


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
        for start in range(0, length, PART_BYTES):
            yield read(source, slice(start, start + PART_BYTES))

    length = _attempt("size", source) or 0
    write(target, parts)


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
    run, deadline, pause = getattr(_backend(address), operation), None, 0.05
    while True:
        try:
            return run(address, *arguments)
        except (CheckpointError, StorageError):  # from what a stream reads
            raise
        except Exception as error:  # each client has errors of its own, and not all are an OSError
            if isinstance(error, _ABSENT) and operation != "write":
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), address) from None
            transient, deadline = _is_transient(error), deadline or time.monotonic() + RETRY_SECONDS
            if not transient or time.monotonic() + pause > deadline:
                cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
                message = f"Cannot {_VERBS.get(operation, operation)} {address}: {cause.splitlines()[0]}"
                raise StorageError(message, transient) from error
        time.sleep(pause)
        pause = min(2 * pause, 5)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, (PermissionError, *_ABSENT)) or type(error) is ValueError:  # a malformed address
        return False
    refused = _http_status(error) in (401, 403) or str(error).startswith("Forbidden")  # gcsfs's 403
    return not refused and getattr(error, "errno", None) not in _LASTING


def _http_status(error: Exception) -> int | None:
    """gcsfs keeps it on its error, and s3fs on botocore's error behind its own."""
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "code", None)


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


class _Disk:
    """A file system. Nothing here locks a file, which Lustre and some NFS mounts refuse."""

    def read(self, address: str, part: slice) -> bytes:
        with open(address, "rb") as file:
            start, stop, _ = part.indices(os.fstat(file.fileno()).st_size)
            file.seek(start)
            return file.read(max(0, stop - start))

    def write(self, address: str, content: Stream) -> None:
        with self._replacing(address) as file:
            file.writelines(content())

    def copy(self, source: str, target: str) -> None:
        with open(source, "rb") as original, self._replacing(target) as file:
            shutil.copyfileobj(original, file)

    def size(self, address: str) -> int | None:
        status = os.stat(address)
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def identity(self, address: str) -> object:
        status = os.stat(address)
        return status.st_dev, status.st_ino

    def children(self, directory: str) -> list[str]:
        return os.listdir(directory)

    def files(self, directory: str, depth: int) -> list[str]:
        found = []
        # A live run renames and deletes while a reader looks.
        with contextlib.suppress(*_ABSENT), os.scandir(directory) as entries:
            for entry in entries:
                if not entry.is_dir():
                    found.append(entry.name)
                elif depth > 1:
                    found += [f"{entry.name}/{path}" for path in self.files(entry.path, depth - 1)]
        return found

    def sizes(self, directory: str) -> dict[str, int]:
        found = {}
        for path in self.files(directory, 64):
            with contextlib.suppress(FileNotFoundError):
                found[path] = os.stat(f"{directory}/{path}").st_size
        return found

    def link(self, source: str, target: str) -> None:
        self._make_directory(os.path.dirname(target))
        try:
            os.link(source, target)
        except FileExistsError:  # an earlier try may have worked, although it reported a failure
            if not os.path.samefile(source, target):
                raise

    def rename(self, source: str, target: str) -> None:
        self._make_directory(os.path.dirname(target))
        try:
            os.rename(source, target)
        except FileNotFoundError:  # likewise
            os.stat(target)
        self.sync(os.path.dirname(target))

    def sync(self, directory: str) -> None:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # as network mounts answer
                raise
        finally:
            os.close(descriptor)

    def remove(self, address: str) -> None:
        os.unlink(address)

    def remove_tree(self, directory: str) -> None:
        def unless_gone(_function: object, _path: str, failure: Any) -> None:
            if not isinstance(failure[1], FileNotFoundError):
                raise failure[1]

        if os.path.islink(directory):
            os.unlink(directory)  # of a step that the user keeps elsewhere, only the link is ours
        else:
            shutil.rmtree(directory, onerror=unless_gone)

    def _make_directory(self, directory: str) -> None:
        # `exist_ok` would report a failed `stat` as "File exists". The next call names the real cause.
        with contextlib.suppress(FileExistsError):
            os.makedirs(directory)

    @contextlib.contextmanager
    def _replacing(self, address: str) -> Iterator[BinaryIO]:
        directory, name = os.path.split(os.path.abspath(address))
        self._make_directory(directory)
        partial = f"{directory}/.{name}.partial-{secrets.token_hex(4)}"
        try:
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, address)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            raise
        self.sync(directory)


class _Bucket:
    """An object store, through fsspec. Its `exists` and `isdir` are avoided: they answer no on failure."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def read(self, address: str, part: slice) -> bytes:
        start, stop = part.start, part.stop
        if stop is None or stop < 0 or (start or 0) < 0:
            if (length := self.size(address)) is None:
                raise FileNotFoundError(address)
            start, stop, _ = part.indices(length)
        if stop <= (start := start or 0):
            return b""
        try:
            return self._client.cat_file(address, start=start, end=stop, timeout=_timeout(stop - start))
        except Exception as error:
            if _http_status(error) == 416:  # the file ends before the range starts
                return b""
            raise

    def write(self, address: str, content: Stream) -> None:
        start, chunks = io.BytesIO(), iter(content())
        for chunk in chunks:
            start.write(chunk)
            if start.tell() > PART_BYTES:
                return self._upload_in_parts(address, itertools.chain([start.getvalue()], chunks))
        return self._client.pipe_file(address, start.getvalue(), timeout=_timeout(start.tell()))

    def _upload_in_parts(self, address: str, chunks: Iterable[bytes]) -> None:
        file = self._client.open(address, "wb", block_size=PART_BYTES)
        try:
            for chunk in chunks:
                file.write(chunk)
            file.close()
        except BaseException:
            file.closed = True  # closing it, as its destructor would, makes an object of what has been sent
            with contextlib.suppress(Exception):
                file.discard()
            raise

    def copy(self, source: str, target: str) -> None:
        self._client.cp_file(source, target, timeout=10 * REQUEST_SECONDS)

    def size(self, address: str) -> int | None:
        entry = self._client.info(address, timeout=REQUEST_SECONDS)
        return int(entry["size"]) if entry["type"] == "file" else None

    def children(self, directory: str) -> list[str]:
        names = self._client.ls(directory, detail=False, timeout=10 * REQUEST_SECONDS)
        return list(_below(directory, (name.rstrip("/") for name in names)))

    def files(self, directory: str, depth: int) -> list[str]:
        return [path for path in self.sizes(directory) if path.count("/") < depth]

    def sizes(self, directory: str) -> dict[str, int]:
        entries = self._client.find(directory, detail=True, timeout=10 * REQUEST_SECONDS)
        # A name that ends in a slash is a console's placeholder for a folder.
        names = _below(directory, (name for name in entries if not name.endswith("/")))
        return {path: int(entries[name]["size"]) for path, name in names.items()}

    def remove(self, address: str) -> None:
        self._client.rm_file(address, timeout=REQUEST_SECONDS)

    def remove_tree(self, directory: str) -> None:
        for_each(remove, [f"{directory}/{path}" for path in self.sizes(directory)])


def _below(directory: str, names: Iterable[str]) -> dict[str, str]:
    """Each of a listing's names that lies below the directory, by its path from there."""
    prefix = f"{directory.partition('://')[2]}/"
    return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}


def _timeout(length: int) -> float:
    return REQUEST_SECONDS + length / SLOWEST_BYTES_A_SECOND


_DISK = _Disk()


def _backend(address: str) -> _Disk | _Bucket:
    scheme, separator, path = address.partition("://")
    if not separator:
        return _DISK
    if scheme not in CLIENTS or not path.strip("/"):
        raise CheckpointError(
            f"Cannot open {address}. Use a local path, gs://BUCKET/PATH or s3://BUCKET/PATH."
        )
    return _bucket(scheme)


@functools.cache
def _bucket(scheme: str) -> _Bucket:
    package, extra = CLIENTS[scheme]
    if not importlib.util.find_spec(package):
        raise CheckpointError(f"{scheme}:// needs the extra `{extra}`: pip install 'yalm-jax[{extra}]'.")
    import fsspec

    # The parts of an upload take no timeout of ours, and only s3fs has one of its own.
    limits = {"requests_timeout": 10 * REQUEST_SECONDS} if scheme == "gs" else {}
    # Other processes write behind this client's back, so a cached listing would be wrong.
    return _Bucket(fsspec.filesystem(scheme, use_listings_cache=False, skip_instance_cache=True, **limits))
