"""Uploads in parts, and throttling, against an S3 server and an emulator of Google Cloud Storage."""

import logging
import math
import os
import random
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.excp.helpers import commit_all, history, kinds
from tests.excp.test_storage import ANSWERS, OPERATIONS, in_buckets, on_s3, proxy, root  # noqa: F401
from tests.helpers import ROOT
from yalm_jax import excp, storage
from yalm_jax.errors import StorageError
from yalm_jax.storage import failures, uploads, zarr

# ruff: noqa: F811
pytestmark = pytest.mark.xdist_group("s3")

CONTENT = random.Random(0).randbytes(16 << 20)
PART, JOIN = r"partNumber=|POST /upload/", r"POST [^ ]*uploadId|/compose"


@pytest.fixture
def clock(monkeypatch):
    """Has pauses take no time, and lists them. gcsfs's own are left out."""
    pauses = []

    async def skip(_):
        pass

    monkeypatch.setattr(failures, "time", SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append))
    monkeypatch.setattr(failures.throttling, "last_seen", -math.inf)
    monkeypatch.setattr("gcsfs.retry.asyncio", SimpleNamespace(sleep=skip))
    return pauses


@pytest.mark.quick
@given(st.lists(st.binary(max_size=20)), st.integers(1, 30))
def test_parts_hold_the_same_bytes_and_only_the_last_is_short(chunks, size):
    whole = b"".join(chunks)
    assert list(uploads.cut(chunks, size)) == [whole[n : n + size] for n in range(0, len(whole), size)]


@in_buckets
def test_parts_go_side_by_side_and_only_one_that_fails_goes_again(root, proxy, clock):
    with proxy.meeting(4, PART) as met, proxy.answering(500, PART, times=7):
        storage.write(f"{root}/a/file", CONTENT)
    assert met.is_set()
    assert sum("partNumber" in line or "POST /upload/" in line for line in proxy.requests) == 4 + 7
    assert storage.read(f"{root}/a/file") == CONTENT
    assert storage.files(root) == ["a/file"]


@pytest.mark.parametrize("root", ["gs"], indirect=True)
def test_more_parts_than_one_request_composes(root, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_PART_BYTES", 10)
    monkeypatch.setattr(uploads, "MAX_COMPOSED", 3)
    storage.write(f"{root}/a/file", CONTENT[:95])
    assert storage.read(f"{root}/a/file") == CONTENT[:95]
    assert storage.files(root) == ["a/file"]


@in_buckets
@pytest.mark.parametrize("request_kind", [PART, JOIN], ids=["part", "join"])
def test_a_failed_upload_leaves_the_old_file_and_no_parts(root, proxy, request_kind):
    with proxy.answering(403, request_kind, times=1), pytest.raises(StorageError, match="Cannot write"):
        storage.write(f"{root}/a/file", CONTENT[: 6 << 20])
    assert storage.sizes(root) == {"a/file": 7}
    assert any(line.startswith("DELETE") for line in proxy.requests)


@on_s3
def test_an_upload_that_the_server_has_forgotten_is_not_taken_for_done(root, monkeypatch):
    bucket, forgotten = storage._bucket("s3"), []

    def join_parts(address, upload, parts, real=bucket.join_parts):
        if not forgotten:
            forgotten.append(bucket.abort_upload(address, upload))
        real(address, upload, parts)

    monkeypatch.setattr(bucket, "join_parts", join_parts)
    storage.write(f"{root}/a/file", CONTENT[: 6 << 20])
    assert storage.sizes(root) == {"a/file": 6 << 20}


@pytest.mark.quick
def test_an_upload_makes_one_part_more_than_it_has_connections(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_PART_BYTES", 1)
    made, sent, ahead, is_full = [], [], [], threading.Event()

    def chunks():
        for number in range(100):
            made.append(number)
            ahead.append(len(made) - len(sent))
            if len(made) > uploads.CONNECTIONS:
                is_full.set()
            yield b"x"

    def attempt(operation, *_):
        if operation == "send_part":
            assert is_full.wait(10)
            sent.append(operation)

    uploads.upload(attempt, "s3://simulated/file", chunks(), 100)
    assert (len(sent), max(ahead)) == (100, uploads.CONNECTIONS + 1)


@in_buckets
@pytest.mark.parametrize("status", [429, 503])
def test_throttling_is_waited_out_and_reported_once(root, proxy, clock, caplog, monkeypatch, status):
    monkeypatch.setattr(storage, "RETRY_SECONDS", 0)  # so that an error of any other kind ends it
    for name in ("read", "read_part", "size", "children", "sizes", "write", "copy", "remove"):
        clock.append(0)
        with proxy.answering(status, times=1 if root.startswith("s3") else 12):  # gcsfs tries six times
            assert OPERATIONS[name](root) == ANSWERS.get(name)
    assert sum(map(bool, clock)) >= 7
    (warning,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "throttling requests, so waiting for up to 600 s" in warning.getMessage()


@on_s3
@pytest.mark.parametrize(("status", "limit"), [(503, 600), (500, 30)])
def test_only_throttling_is_tried_for_minutes(root, proxy, clock, status, limit):
    with proxy.answering(status), pytest.raises(StorageError) as raised:
        storage.read(f"{root}/a/file", slice(3))
    assert 0.8 * limit < sum(clock) <= limit
    assert (raised.value.exit_status, raised.value.is_throttled) == (7, status == 503)
    assert len(set(clock)) == len(clock) == len(proxy.failed) - 1  # random, and no client adds tries
    assert clock[0] < clock[2] < clock[4]


@in_buckets
@pytest.mark.parametrize(("status", "limit"), [(429, 600), (503, 600), (500, 300)])
def test_a_token_store_waits_out_throttling(root, proxy, clock, monkeypatch, status, limit):
    monkeypatch.setattr(failures, "FIRST_PAUSE", 20)
    monkeypatch.setattr(storage, "THROTTLED_SECONDS", limit / 10)
    monkeypatch.setattr(zarr, "OUTAGE_SECONDS", 30)
    with proxy.answering(status), pytest.raises(StorageError) as raised:
        zarr.open_array(f"{root}/array")
    assert raised.value.transient
    assert raised.value.is_throttled == (status != 500)
    assert (sum(clock) > 30) == (status != 500)


@on_s3
def test_throttling_never_makes_a_keyframe(root, proxy, clock, monkeypatch):
    states, chain = history(4, shapes={"w": (64, 64)}), excp.Chain()
    commit_all(root, {1: states[1]}, chain)
    monkeypatch.setattr(storage, "RETRY_SECONDS", 0)
    with proxy.answering(503, "GET .*weights", times=2):
        commit_all(root, {2: states[2]}, chain)
    monkeypatch.setattr(storage, "THROTTLED_SECONDS", 0)
    with proxy.answering(503, "GET .*weights"), pytest.raises(StorageError):
        commit_all(root, {3: states[3]}, chain)
    commit_all(root, {4: states[4]}, chain)
    assert kinds(root) == {1: "key", 2: "delta", 4: "delta"}


@pytest.mark.parametrize("root", ["gs"], indirect=True)
def test_users_get_the_client_of_google_cloud_storage_that_is_tested(root):
    script = """
from yalm_jax.storage.paths import storage
import gcsfs
assert type(storage._bucket("gs")._client) is gcsfs.core.GCSFileSystem
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GCSFS")}
    environment["FSSPEC_GS_TOKEN"] = environment["FSSPEC_GCS_TOKEN"] = "anon"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True)
