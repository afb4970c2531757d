"""A real S3 server on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time

import pytest


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    weed = shutil.which("weed")
    if weed is None:
        pytest.skip("needs SeaweedFS's `weed` on the PATH: conda-forge has it as `seaweedfs`")
    import s3fs

    from tests.helpers import free_ports  # it imports JAX, which conftest.py must set up first

    home = tmp_path_factory.mktemp("seaweed")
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
        weed,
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

    with (
        (home / "log").open("w") as log,
        subprocess.Popen(command, cwd=home, stdout=log, stderr=log) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
                patch.delenv(name)
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports[0]}")
            patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
            patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
            patch.setenv("AWS_REGION", "us-east-1")
            for _ in range(300):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", ports[0])):
                    break
                time.sleep(0.2)
            s3fs.S3FileSystem().mkdir("checkpoints")
            yield "s3://checkpoints"
        finally:
            server.kill()
