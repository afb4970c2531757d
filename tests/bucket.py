"""A real S3 server and an emulator of Google Cloud Storage, both on loopback."""

import contextlib
import functools
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH: conda-forge has it as `seaweedfs`")
    with serving_s3(tmp_path_factory.mktemp("seaweed")) as address:
        yield address


@contextlib.contextmanager
def serving_s3(home):
    """Runs SeaweedFS in a folder, points the environment at it, and gives a bucket's address."""
    import s3fs

    from tests.helpers import free_ports  # it imports JAX, which conftest.py must set up first

    identity = {
        "name": "test",
        "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}],
        "actions": ["Admin"],
    }
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [
        f"-{server}.port{kind}" for server in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
    ]
    ports = free_ports(len(flags))
    command = [
        "weed",
        "server",
        "-s3",
        f"-dir={home}",
        f"-s3.config={home}/s3.json",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
    ]
    command += [
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=32",
    ]
    command += [f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)]

    with serving(command, ports[0], home), pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports[0]}")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_REGION", "us-east-1")
        s3fs.S3FileSystem().mkdir("checkpoints")
        yield "s3://checkpoints"


@pytest.fixture(scope="session")
def gcs_bucket(tmp_path_factory):
    """The emulator ignores a request for a file's last bytes, so TensorStore cannot read our arrays there."""
    if not importlib.util.find_spec("gcp_storage_emulator"):
        pytest.skip("needs gcp-storage-emulator, of the extra `dev`")
    from tests.helpers import free_ports

    (port,) = free_ports(1)
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host=127.0.0.1", f"--port={port}"]
    command += ["--no-store-on-disk", "--default-bucket=checkpoints", "--quiet"]
    with serving(command, port, tmp_path_factory.mktemp("gcs")), pytest.MonkeyPatch.context() as patch:
        point_clients(patch, "gs", f"http://127.0.0.1:{port}")
        yield "gs://checkpoints"


@contextlib.contextmanager
def serving(command, port, home):
    """Runs a server in a folder, and waits until it accepts connections."""
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(command, cwd=home, stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(300):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield
        finally:
            server.kill()


def point_clients(patch, scheme, url):
    """Sends this process's requests for a scheme to a loopback server, through a new client."""
    import fsspec

    from yalm_jax import storage

    patch.setattr(storage, "_bucket", functools.cache(storage._bucket.__wrapped__))
    if scheme == "s3":
        patch.setenv("AWS_ENDPOINT_URL", url)
        return
    patch.setenv("STORAGE_EMULATOR_HOST", url)
    patch.setenv("TENSORSTORE_GCS_HTTP_URL", url)
    patch.setenv("TENSORSTORE_GCS_HTTP_VERSION", "1.1")
    patch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "dummy")
    for protocol in ("gs", "gcs"):
        patch.setitem(fsspec.config.conf, protocol, {"token": "anon", "endpoint_url": url})
