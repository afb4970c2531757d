"""Checksummed Zarr 3 arrays in TensorStore, on a disk or in a bucket."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorstore as ts

from yalm_jax import storage
from yalm_jax.errors import StorageError
from yalm_jax.storage.failures import THROTTLING_STATUSES, retry
from yalm_jax.storage.paths import Address

OUTAGE_SECONDS = 300.0
"""For how long an operation is tried again, if its failure may pass and is not throttling."""
_DAMAGE = ("NOT_FOUND", "DATA_LOSS", "FAILED_PRECONDITION", "INVALID_ARGUMENT", "OUT_OF_RANGE")
_LASTING = ("PERMISSION_DENIED", "UNAUTHENTICATED", "RESOURCE_EXHAUSTED", "UNIMPLEMENTED", *_DAMAGE)
_STATUS = re.compile(r"[A-Z_]+: ")
_CLIENT_ERROR = re.compile(r"\[(os_error_code|curl_code|http_response_code)=")
_HTTP_STATUS = re.compile(r"\[http_response_code='(\d+)")

T = TypeVar("T")
log = logging.getLogger(__name__)


class DamagedArrayError(Exception):
    """The storage answered, and a file of the array is missing or is not what was written."""


def open_array(folder: Address, cache_bytes: int = 0) -> ts.TensorStore:
    """Opens an array that never changes, so that what it caches need not be checked again."""
    spec = _spec(folder)
    spec["recheck_cached_data"] = False
    spec["context"]["cache_pool"] = {"total_bytes_limit": cache_bytes}
    return attempt("read", folder, lambda: ts.open(spec, read=True).result())


def create_array(
    folder: Address,
    dtype: str,
    shape: Sequence[int],
    file: Sequence[int],
    chunk: Sequence[int],
    compress: bool,
) -> ts.TensorStore:
    """Makes an array, or opens it. One file holds the shape `file`, and the least to read is `chunk`."""
    compression = [{"name": "zstd"}] if compress else []
    codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, *compression, {"name": "crc32c"}]
    metadata = {
        "shape": list(shape),
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(file)}},
        "codecs": [
            {"name": "sharding_indexed", "configuration": {"chunk_shape": list(chunk), "codecs": codecs}}
        ],
    }
    spec = _spec(folder) | {"metadata": metadata}
    return attempt("write", folder, lambda: ts.open(spec, create=True, open=True).result())


def attempt(verb: str, folder: Address, operation: Callable[[], T]) -> T:
    """Runs a TensorStore operation that will "read" or "write" an array, and waits out an outage.

    Raises:
        DamagedArrayError: A read found the array damaged.
        StorageError: The storage refused or stayed away, which says nothing about the array.
    """
    has_warned = False

    def diagnose(error: Exception) -> Exception:
        nonlocal has_warned
        text = str(error)
        if not (isinstance(error, ValueError | NotImplementedError) and _STATUS.match(text)):
            return error  # the program's, and not TensorStore's
        if verb == "read" and text.startswith(_DAMAGE) and not _CLIENT_ERROR.search(text):
            return DamagedArrayError(text)
        message, is_outage = f"Cannot {verb} {folder}: {text.split(' [')[0]}", not text.startswith(_LASTING)
        status = _HTTP_STATUS.search(text)
        is_throttled = status is not None and int(status[1]) in THROTTLING_STATUSES
        if is_outage and not (is_throttled or has_warned):
            log.warning("%s. Trying again for up to %.0f s.", message, OUTAGE_SECONDS)
            has_warned = True
        return StorageError(message, is_outage or is_throttled, is_throttled)

    return retry(operation, diagnose, OUTAGE_SECONDS, storage.THROTTLED_SECONDS)


def _spec(folder: Address) -> dict[str, Any]:
    return {
        "driver": "zarr3",
        **storage.tensorstore_spec(str(folder)),
        # Zarr would otherwise read a lost file as a run of zeros.
        "fill_missing_data_reads": False,
        "store_data_equal_to_fill_value": True,
    }
