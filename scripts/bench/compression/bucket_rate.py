"""How fast an exact state goes to an S3 server that limits each connection's rate, and comes back.

It starts SeaweedFS, which needs `weed` on the PATH, behind a proxy on loopback. It calls only what every
release has, so with another release first on PYTHONPATH it gives that one's rates.
"""

import argparse
import os
import runpy
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

from yalm_jax import excp, storage

TESTS = Path(__file__).parents[3] / "tests"


def make_state(megabytes: int) -> dict:
    rng, shape = np.random.default_rng(0), (max(1, round(megabytes / 3)), 500, 500)
    return {kind: {"w": rng.standard_normal(shape, np.float32)} for kind in ("params", "mu", "nu")}


def measure(state: dict, folder: str) -> tuple[float, float]:
    """The stored megabytes a second of a save, and of a restore."""
    options = ocp.CheckpointManagerOptions(temporary_path_class=ocp.path.atomicity.CommitFileTemporaryPath)
    with ocp.CheckpointManager(folder, options=options) as manager:
        start = time.perf_counter()
        manager.save(1, args=excp.Save(state, excp.Chain("lossless")))
        manager.wait_until_finished()
        saved = time.perf_counter()
        restored = manager.restore(1, args=excp.Restore(state))
        ended = time.perf_counter()
    if not all(np.array_equal(restored[kind]["w"], state[kind]["w"]) for kind in state):
        raise SystemExit("The state did not come back as it was.")
    megabytes = sum(storage.sizes(folder).values()) / 1e6
    return megabytes / (saved - start), megabytes / (ended - saved)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=192, help="of the state in memory")
    parser.add_argument("--limit", type=float, default=2, help="MB/s of one connection")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    # By their paths, since another release's `tests` may come first.
    proxy_class = runpy.run_path(f"{TESTS}/proxy.py")["Proxy"]
    serving_s3 = runpy.run_path(f"{TESTS}/bucket.py")["serving_s3"]
    state = make_state(arguments.megabytes)
    with (
        tempfile.TemporaryDirectory() as home,
        serving_s3(Path(home)) as bucket,
        proxy_class(os.environ["AWS_ENDPOINT_URL"], arguments.limit * 1e6) as proxy,
    ):
        import s3fs

        s3fs.S3FileSystem().pipe_file(f"{bucket}/first", bytes(1 << 20))  # it has the server make its volumes
        s3fs.S3FileSystem.clear_instance_cache()
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        rates = [measure(state, f"{bucket}/{number}") for number in range(arguments.repeats)]
    print(f"{Path(storage.__file__).parents[3]}, at {arguments.limit:g} MB/s a connection:")
    for name, values in zip(("Save", "Restore"), zip(*rates, strict=True), strict=True):
        print(f"{name}: {statistics.median(values):.1f} MB/s ({min(values):.1f} to {max(values):.1f})")


if __name__ == "__main__":
    main()
