"""Whole files at local, gs:// and s3:// addresses, through TensorStore."""

import functools
import json
import os
import posixpath
from typing import Any

import tensorstore as ts

from yalm_jax.excp.errors import CheckpointError, DamagedError

DRIVERS = {"gs": "gcs", "s3": "s3"}


def is_local(address: str) -> bool:
    return "://" not in address


def absolute(path: str | os.PathLike[str]) -> str:
    address = str(path)
    return os.path.abspath(address) if is_local(address) else address.rstrip("/")


def resolve(directory: str, location: str) -> str:
    """The address of a location, which is either absolute or relative to the directory."""
    if location.startswith("/") or not is_local(location):
        return location
    scheme, separator, path = directory.rpartition("://")
    return scheme + separator + posixpath.normpath(posixpath.join(path, location))


def read(address: str, part: slice | None = None) -> bytes:
    store, key = _open(address)
    try:
        result = store.read(key, byte_range=part).result()
    except ValueError as error:
        if str(error).startswith("OUT_OF_RANGE"):
            raise DamagedError(address, "is cut short") from None
        # Not damage: a refused or failed read says nothing about what is stored.
        raise OSError(f"Cannot read {address}: {_cause(error)}") from None
    if result.state != "value":
        raise DamagedError(address, "is missing")
    return result.value


def write(address: str, content: bytes) -> None:
    """Atomic, and on a local disk synced before it returns."""
    store, key = _open(address)
    try:
        store.write(key, content).result()
    except ValueError as error:
        raise OSError(f"Cannot write {address}: {_cause(error)}") from None


def sync_directory(directory: str | os.PathLike[str]) -> None:
    """Makes a local directory's entries survive a power cut."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _cause(error: ValueError) -> str:
    return str(error).split(" [source locations")[0]


def kvstore(address: str) -> tuple[dict[str, Any], str]:
    """The TensorStore spec of the disk or the bucket, and the address's key in it."""
    if is_local(address):
        return {"driver": "file", "path": "/"}, address.lstrip("/")
    scheme, _, path = address.partition("://")
    if scheme not in DRIVERS:
        raise CheckpointError(f"Cannot open {address}. Use a local path, or a gs:// or s3:// address.")
    bucket, _, key = path.partition("/")
    spec = {"driver": DRIVERS[scheme], "bucket": bucket}
    if scheme == "s3":
        # Orbax's own S3 client honours these, and both clients must reach the same server.
        settings = {
            "endpoint": os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
            "aws_region": os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"),
        }
        spec |= {name: value.rstrip("/") for name, value in settings.items() if value}
    return spec, key


def _open(address: str) -> tuple[ts.KvStore, str]:
    spec, key = kvstore(address)
    return _store(json.dumps(spec)), key


@functools.cache
def _store(spec: str) -> ts.KvStore:
    return ts.KvStore.open(json.loads(spec)).result()
