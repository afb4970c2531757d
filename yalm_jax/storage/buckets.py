"""One try at each of the operations of `storage`, in an S3 or a Google Cloud Storage bucket."""

import importlib.util
import logging
from collections.abc import Iterable
from typing import Any

from yalm_jax.errors import install_command, require
from yalm_jax.storage.failures import http_status

REQUEST_SECONDS, SLOWEST_BYTES_A_SECOND = 60, 1 << 17
"""Together they bound one request, since a dropped packet gets no answer. Dozens may share a slow link."""
MAX_CONNECTIONS = 100
"""As many as gcsfs allows. s3fs would stop at ten."""
CLIENTS = {"gs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3")}
"""Each scheme's package, and the extra that installs it."""


class Bucket:
    """An object store, through fsspec. Its `exists` and `isdir` are avoided: they answer no on failure."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def read(self, address: str, part: slice) -> bytes:
        start, stop = part.start or 0, part.stop
        if start < 0 and stop is None:  # a server may ignore this kind of range, and send the whole file
            return self._get(address, start, None)[start:]
        if stop is None or stop < 0 or start < 0:
            if (length := self.size(address)) is None:
                raise FileNotFoundError(address)
            start, stop, _ = part.indices(length)
        return self._get(address, start, stop) if start < stop else b""

    def _get(self, address: str, start: int, stop: int | None) -> bytes:
        try:
            return self._client.cat_file(
                address, start=start, end=stop, timeout=_timeout((stop or 0) - start)
            )
        except Exception as error:
            if http_status(error) == 416:  # the file ends before the range starts
                return b""
            raise

    def write(self, address: str, content: bytes) -> None:
        self._client.pipe_file(address, content, timeout=_timeout(len(content)))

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


class S3Bucket(Bucket):
    """It takes a large file as a multipart upload, which is no object until its parts are joined."""

    def begin_upload(self, address: str) -> str:
        return self._call("create_multipart_upload", address, REQUEST_SECONDS)["UploadId"]

    def send_part(self, address: str, upload: str, number: int, content: bytes) -> dict[str, Any]:
        part = {"PartNumber": number + 1}
        sent = self._call(
            "upload_part", address, _timeout(len(content)), UploadId=upload, Body=content, **part
        )
        return part | {"ETag": sent["ETag"]}

    def join_parts(self, address: str, upload: str, parts: list[dict[str, Any]]) -> None:
        listed = {"UploadId": upload, "MultipartUpload": {"Parts": parts}}
        self._call("complete_multipart_upload", address, 10 * REQUEST_SECONDS, **listed)

    def abort_upload(self, address: str, upload: str) -> None:
        self._call("abort_multipart_upload", address, REQUEST_SECONDS, UploadId=upload)

    def _call(self, method: str, address: str, timeout: float, **arguments: Any) -> Any:
        bucket, _, key = address.removeprefix("s3://").partition("/")
        return self._client.call_s3(method, Bucket=bucket, Key=key, timeout=timeout, **arguments)


class GoogleBucket(Bucket):
    """It takes a large file as several objects, which the server then composes."""

    def compose(self, address: str, sources: list[str]) -> None:
        self._client.merge(address, sources, timeout=10 * REQUEST_SECONDS)


def connect(scheme: str) -> Bucket:
    package, extra = CLIENTS[scheme]
    require(
        importlib.util.find_spec(package), f"{scheme}:// needs the extra `{extra}`: {install_command(extra)}."
    )
    # Other processes write behind this client's back, so a cached listing would be wrong.
    options = {"use_listings_cache": False, "skip_instance_cache": True}
    return _connect_to_s3(options) if scheme == "s3" else _connect_to_google(options)


def _connect_to_s3(options: dict[str, Any]) -> Bucket:
    import fsspec

    # The client's own 25 tries would outlast a request's time limit, and so hide that it is being throttled.
    ours = {"max_pool_connections": MAX_CONNECTIONS, "retries": {"total_max_attempts": 1}}
    ours["read_timeout"] = REQUEST_SECONDS  # it starts while a part is still in the socket's buffer
    users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    client = fsspec.filesystem("s3", config_kwargs=ours | users, **options)
    client.retries = 1
    return S3Bucket(client)


def _connect_to_google(options: dict[str, Any]) -> Bucket:
    # `gcsfs.GCSFileSystem` is an experimental subclass, which fails where Storage Control is out of reach.
    from gcsfs.core import GCSFileSystem

    logging.getLogger("gcsfs").addFilter(_is_news)
    return GoogleBucket(GCSFileSystem(requests_timeout=10 * REQUEST_SECONDS, **options))


def _is_news(record: logging.LogRecord) -> bool:
    """Keeps out the traceback that gcsfs logs whenever it hands a throttled request back for us to repeat."""
    return "out of retries" not in str(record.msg)


def _below(directory: str, names: Iterable[str]) -> dict[str, str]:
    """Each of a listing's names that lies below the directory, by its path from there."""
    prefix = f"{directory.partition('://')[2]}/"
    return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}


def _timeout(length: int) -> float:
    return REQUEST_SECONDS + length / SLOWEST_BYTES_A_SECOND
