"""The storage layer's contract, on a disk, an S3 server and an emulator of Google Cloud Storage."""

import ast
import errno
import os
import secrets
import subprocess
import sys
from unittest import mock

import pytest

from tests.bucket import point_clients
from tests.helpers import ROOT, values
from tests.infer.conftest import RUN_SETTINGS
from tests.proxy import Proxy
from yalm_jax import storage
from yalm_jax.errors import CheckpointError, StorageError
from yalm_jax.excp.format.steps import list_steps
from yalm_jax.storage import zarr

pytestmark = pytest.mark.xdist_group("s3")

DISK = pytest.param("disk", marks=pytest.mark.quick)
OPERATIONS = {
    "read": lambda root: storage.read(f"{root}/a/file"),
    "read_part": lambda root: storage.read(f"{root}/a/file", slice(1, 4)),
    "size": lambda root: storage.size(f"{root}/a/file"),
    "children": lambda root: storage.children(f"{root}/a"),
    "files": storage.files,
    "sizes": storage.sizes,
    "write": lambda root: storage.write(f"{root}/a/file", b"content"),
    "copy": lambda root: storage.copy(f"{root}/a/file", f"{root}/a/file.copy"),
    "remove": lambda root: storage.remove(f"{root}/a/file"),
    "remove_tree": lambda root: storage.remove_tree(f"{root}/a"),
}
ANSWERS = {
    "read": b"content",
    "read_part": b"ont",
    "size": 7,
    "children": ["file"],
    "files": ["a/file"],
    "sizes": {"a/file": 7},
}
LEFT = {"copy": ["a/file", "a/file.copy"], "remove": [], "remove_tree": []}


@pytest.fixture(params=[DISK, "s3", "gs"])
def root(request, tmp_path):
    """A new folder that holds a/file."""
    fixture = {"s3": "bucket", "gs": "gcs_bucket"}.get(request.param)
    folder = f"{request.getfixturevalue(fixture)}/{secrets.token_hex(4)}" if fixture else str(tmp_path)
    storage.write(f"{folder}/a/file", b"content")
    return folder


@pytest.fixture
def proxy(root, monkeypatch):
    scheme = root.partition("://")[0]
    with Proxy(os.environ["AWS_ENDPOINT_URL" if scheme == "s3" else "STORAGE_EMULATOR_HOST"]) as proxy:
        point_clients(monkeypatch, scheme, proxy.url)
        yield proxy


on_a_disk = pytest.mark.parametrize("root", [DISK], indirect=True)
on_s3 = pytest.mark.parametrize("root", ["s3"], indirect=True)
in_buckets = pytest.mark.parametrize("root", ["s3", "gs"], indirect=True)
each_operation = pytest.mark.parametrize("operation", OPERATIONS)


def test_what_is_written_is_read_listed_and_removed(root):
    odd = "a/b/Война и мир #1?.txt"
    for name, content in {odd: bytes(range(256)), "a/file": b"new", "a/empty": b"", "ab/file": b"1"}.items():
        storage.write(f"{root}/{name}", content)
    assert storage.read(f"{root}/{odd}") == bytes(range(256))
    assert storage.children(f"{root}/a") == ["b", "empty", "file"]
    assert storage.sizes(f"{root}/a") == {odd[2:]: 256, "empty": 0, "file": 3}
    assert storage.files(root, depth=2) == ["a/empty", "a/file", "ab/file"]
    storage.remove_tree(f"{root}/a")
    assert storage.files(root) == ["ab/file"]


@pytest.mark.parametrize("content", [b"", b"content"])
def test_a_part_is_a_slice_even_past_the_end(root, content):
    """A file that was cut short must read as short, and so as damaged, and not as failing storage."""
    storage.write(file := f"{root}/a/file", content)
    for part in [
        slice(None),
        slice(99),
        slice(2, 4),
        slice(5, 99),
        slice(7, 9),
        slice(50, 60),
        slice(-3, None),
        slice(-99, None),
    ]:
        assert storage.read(file, part) == content[part]


def test_absent_is_an_answer(root):
    for absent in (f"{root}/none", f"{root}/a/fi", f"{root}/a/file/below"):
        assert (storage.size(absent), storage.children(absent), storage.files(absent)) == (None, [], [])
        for part in (slice(None), slice(3), slice(-3, None)):
            with pytest.raises(FileNotFoundError):
                storage.read(absent, part)
        with pytest.raises(FileNotFoundError):
            storage.copy(absent, f"{root}/copy")
        storage.remove(absent)
        storage.remove_tree(absent)
    assert not storage.is_file(f"{root}/a")
    assert storage.children(f"{root}/a/file") == storage.files(f"{root}/a/file") == []
    assert storage.files(root) == ["a/file"]


def test_a_write_that_has_no_place_fails(root):
    scheme, separator, _ = root.partition("://")
    with pytest.raises(StorageError, match="Cannot write") as raised:
        storage.write(f"{scheme}://no-such-bucket.X/a" if separator else f"{root}/a/file/below/it", b"")
    assert not raised.value.transient


def test_a_large_file_is_streamed_and_half_of_one_never_appears(root, tmp_path):
    chunks = [bytes([number]) * (3 << 20) for number in range(4)]

    def failing():
        yield from chunks
        raise StorageError("The source is gone")

    with pytest.raises(StorageError, match="The source is gone"):
        storage.write(f"{root}/a/file", storage.Stream(failing, 12 << 20))
    assert storage.sizes(root) == {"a/file": 7}
    storage.write(f"{root}/a/file", storage.Stream(lambda: chunks, 12 << 20))
    storage.copy(f"{root}/a/file", f"{tmp_path}/back")
    assert (tmp_path / "back").read_bytes() == b"".join(chunks)


@pytest.mark.parametrize("kind", [MemoryError, KeyError, ValueError, FileNotFoundError, ConnectionError])
def test_what_a_stream_raises_is_its_own_error_and_no_outage(root, kind):
    tries = []

    def failing():
        tries.append(kind("of the program"))
        yield b"half"
        raise tries[-1]

    with pytest.raises(kind) as raised:
        storage.write(f"{root}/a/file", storage.Stream(failing, 8))
    assert tries == [raised.value]
    assert storage.sizes(root) == {"a/file": 7}


@pytest.mark.quick
@pytest.mark.parametrize(("root", "kind"), [("/a", MemoryError), ("/a", TypeError), ("s3://a", MemoryError)])
def test_a_program_error_in_a_backend_is_no_outage(monkeypatch, root, kind):
    backend = mock.Mock(**{"read.side_effect": kind})
    monkeypatch.setitem(storage.mounts, root, backend)
    with pytest.raises(kind):
        storage.read(f"{root}/file")
    assert backend.read.call_count == 1


@pytest.mark.quick
@pytest.mark.parametrize("kind", [MemoryError, ValueError])
def test_a_program_error_beside_tensorstore_is_no_outage(kind):
    operation = mock.Mock(side_effect=kind("could not broadcast"))
    with pytest.raises(kind):
        zarr.attempt("write", "folder", operation)
    assert operation.call_count == 1


@on_a_disk
def test_a_fences_refusal_is_no_outage(root, monkeypatch):
    fence = mock.Mock(**{"fence.side_effect": CheckpointError("Another job took over")})
    monkeypatch.setitem(storage.fences, root, fence)
    with pytest.raises(CheckpointError, match="took over"):
        storage.write(f"{root}/a/file", b"new")
    assert (fence.fence.call_count, storage.read(f"{root}/a/file")) == (1, b"content")


def test_a_copy_crosses_to_a_disk_and_back(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    storage.copy(f"{root}/a/file", "relative")
    storage.copy("relative", f"{root}/back")
    assert storage.read(f"{root}/back") == b"content"


@pytest.fixture
def failing_disk(monkeypatch):
    """Makes the next system calls fail, and returns those that did."""

    def install(number, times):
        failed = []

        def wrap(real):
            def call(*arguments, **options):
                if len(failed) < times:
                    failed.append(real)
                    raise OSError(number, os.strerror(number))
                return real(*arguments, **options)

            return call

        for name in ("stat", "fstat", "listdir", "scandir", "unlink", "replace"):
            monkeypatch.setattr(os, name, wrap(getattr(os, name)))
        return failed

    return install


@on_a_disk
@each_operation
@pytest.mark.parametrize(("number", "transient"), [(errno.ESTALE, True), (errno.EACCES, False)])
def test_a_failing_disk_is_never_absent(root, failing_disk, monkeypatch, operation, number, transient):
    monkeypatch.setattr(storage, "RETRY_SECONDS", 0)
    failing_disk(number, times=sys.maxsize)
    try:
        with pytest.raises(StorageError, match=os.strerror(number)) as raised:
            OPERATIONS[operation](root)
    finally:
        monkeypatch.undo()
    assert raised.value.transient == transient
    assert storage.read(f"{root}/a/file") == b"content"


@on_a_disk
@each_operation
def test_a_disk_that_recovers_is_tried_again(root, failing_disk, operation):
    failed = failing_disk(errno.ESTALE, times=2)
    assert OPERATIONS[operation](root) == ANSWERS.get(operation)
    assert len(failed) == 2
    assert storage.files(root) == LEFT.get(operation, ["a/file"])


@on_a_disk
def test_a_tree_is_removed_although_another_process_takes_a_file_first(root, monkeypatch):
    def unlink(*arguments, real=os.unlink, **options):
        real(*arguments, **options)
        raise FileNotFoundError

    monkeypatch.setattr(os, "unlink", unlink)
    storage.remove_tree(f"{root}/a")
    assert storage.children(root) == []


@on_s3
@each_operation
def test_a_bucket_that_is_down_is_never_absent(root, proxy, monkeypatch, operation):
    monkeypatch.setattr(storage, "RETRY_SECONDS", 0)
    for outage in (proxy.answering(500), proxy.refusing()):
        with outage, pytest.raises(StorageError, match=root) as raised:
            OPERATIONS[operation](root)
        assert raised.value.transient
    assert storage.sizes(root) == {"a/file": 7}


@in_buckets
@each_operation
@pytest.mark.parametrize("status", [401, 403])
def test_a_bucket_that_refuses_is_not_absent_and_not_asked_again(root, proxy, operation, status):
    with proxy.answering(status), pytest.raises(StorageError, match=root) as raised:
        OPERATIONS[operation](root)
    assert not raised.value.transient
    assert len(proxy.failed) <= 3  # gcsfs looks a file up in three ways


@on_s3
@each_operation
def test_a_bucket_that_recovers_is_tried_again(root, proxy, operation):
    with proxy.answering(500, times=2):
        assert OPERATIONS[operation](root) == ANSWERS.get(operation)
    assert len(proxy.failed) == 2
    assert storage.files(root) == LEFT.get(operation, ["a/file"])


@in_buckets
def test_listing_steps_takes_one_request_however_many_there_are(root, proxy):
    for count in (2, 30):
        names = ("commit_success.txt", "default/manifest")
        files = [f"{root}/{step}/{name}" for step in range(count) for name in names]
        storage.for_each(lambda file: storage.write(file, b"1"), files)
        proxy.requests.clear()
        steps = list_steps(root)
        assert [n for n, step in steps.items() if step.is_committed() and step.has("default")] == [
            *range(count)
        ]
        assert len(proxy.requests) == 1


def deletions(source):
    """The names in a source through which it could delete a file."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            names = [f"{getattr(node.value, 'id', '')}.{node.attr}"]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        endings = ".unlink", ".rmdir", ".rmtree", ".removedirs", ".rm", ".rm_file", ".delete_range"
        yield from (name for name in names if name.endswith(endings) or name in ("os.remove", "shutil.move"))


@pytest.mark.quick
def test_only_the_storage_layer_deletes():
    assert (
        len([*deletions("from os import remove\nshutil.rmtree(a)\n(a / 'b').unlink()\nitems.remove(1)")]) == 3
    )
    deleting = [file for file in ROOT.glob("yalm_jax/**/*.py") if any(deletions(file.read_text()))]
    assert sorted(deleting) == [ROOT / f"yalm_jax/storage/{name}.py" for name in ("buckets", "disk")]


def test_the_layer_and_its_users_load_no_jax():
    script = "import sys, yalm_jax.data.prepare.job; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("root", ["gs"], indirect=True)
def test_a_run_on_gcs_resumes_and_equals_a_local_one(root, yalm, tmp_path):
    train = "train", "tiny", *RUN_SETTINGS
    yalm(*train, f"run_dir={root}/run", "stop_at=4")
    assert "Resuming from step 4 (exact)" in yalm(*train, f"run_dir={root}/run", "stop_at=8").err
    yalm(*train, f"run_dir={tmp_path / 'local'}", "stop_at=8")
    storage.copy(f"{root}/run/metrics.jsonl", f"{tmp_path}/metrics.jsonl")
    assert values(tmp_path) == values(tmp_path / "local")
    yalm("ckpt", "verify", f"{root}/run")
    assert yalm("eval", f"{root}/run", "--json").out == yalm("eval", tmp_path / "local", "--json").out
    yalm("export", f"{root}/run", "--step=4", f"--out={root}/exported")
    yalm("export", tmp_path / "local", "--step=4", "--out", tmp_path / "exported")
    assert storage.files(f"{root}/exported") == storage.files(f"{tmp_path}/exported")
    weights = [storage.read(f"{folder}/exported/model.safetensors") for folder in (root, tmp_path)]
    assert weights[0] == weights[1]
