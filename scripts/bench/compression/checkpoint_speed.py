"""Times the ExCP handler beside stock Orbax, on a synthetic Adam state of fp32 matrices.

Each method runs in a job of its own. `blocked` is the time until `save` returns, `commit` until the step is
on disk, and `host copy` that of `np.array` on each local shard. Restores read from the page cache, and the
slowest of the history is given. Extra memory is the peak while saving, less what the state alone takes. The
host's figure needs Linux.
"""

import argparse
import functools
import json
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from yalm_jax import excp
from yalm_jax.excp.tools.inventory import take_inventory
from yalm_jax.parallel import peers

METHODS = ("stock", "resume", "archive", "paper", "lossless")
COLUMNS = 2048
RANK = 48


def advance(weight: Any, first: Any, second: Any, noise: Any, shift: Any, gradient: Any) -> tuple[Any, ...]:
    """In place, so that the state is all the memory there is between saves."""
    fresh = jnp.roll(noise[: len(weight)], shift, axis=1)
    return (
        weight + 1e-3 * fresh,
        0 * first + gradient / 3 * fresh[::-1],
        0 * second + gradient**2 * (0.3 + fresh**2),
    )


class Workload:
    def __init__(self, parameters: float, gradient: float) -> None:
        # On a CPU small matrices keep the update's own temporaries out of the memory figure.
        max_rows = 1024 if jax.default_backend() == "cpu" else 8192
        whole, rest = divmod(round(parameters / COLUMNS / 64) * 64, max_rows)
        noise, left, right = (
            jax.random.normal(jax.random.key(seed), shape)
            for seed, shape in enumerate([(max_rows, COLUMNS), (max_rows, RANK), (RANK, COLUMNS)])
        )
        # As in training, part of each change is of low rank.
        self.noise, self.gradient = np.asarray((noise + left @ right / RANK**0.5) / 2**0.5), gradient
        by_columns = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P(None, "all"))
        self._advance = jax.jit(advance, donate_argnums=(0, 1, 2), out_shardings=by_columns)

        def place(values: np.ndarray) -> jax.Array:
            return jax.make_array_from_callback(values.shape, by_columns, values.__getitem__)

        self.tensors = [
            tuple(place(scale * self.noise[:rows]) for scale in (0.02, 0, 0))
            for rows in [max_rows] * whole + ([rest] if rest else [])
        ]
        self.parameters = sum(tensor[0].size for tensor in self.tensors)

    def state_at(self, step: int) -> dict[str, Any]:
        self.tensors = [self._advance(*tensor, self.noise, step, self.gradient) for tensor in self.tensors]
        weights, first, second = map(list, zip(*self.tensors, strict=True))
        return jax.block_until_ready({"params": weights, "opt_state": {"mu": first, "nu": second}})


def memory_bytes(peak: bool) -> tuple[int, int]:
    """On the host and on the device."""
    host = re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s+(\d+)", Path("/proc/self/status").read_text())
    device = (jax.local_devices()[0].memory_stats() or {}).get(
        "peak_bytes_in_use" if peak else "bytes_in_use", 0
    )
    return 1024 * int(host[1]) if host else 0, device


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - start


def host_copy(state: Any) -> list[np.ndarray]:
    return [np.array(shard.data) for leaf in jax.tree.leaves(state) for shard in leaf.addressable_shards]


def measure(method: str, parameters: float, gradient: float, length: int, directory: str) -> dict[str, float]:
    workload, manager = Workload(parameters, gradient), ocp.CheckpointManager(directory)
    chain = None if method == "stock" else excp.Chain(method, exact=0)
    save = ocp.args.StandardSave if method == "stock" else functools.partial(excp.Save, chain=chain)
    restore = ocp.args.StandardRestore if method == "stock" else excp.Restore
    is_chained, own = method not in ("stock", "lossless"), workload.parameters / jax.process_count()

    workload.state_at(0)
    before, blocked, commit = memory_bytes(peak=False), [], []
    for step in range(1, (length if is_chained else 3) + 1):
        state = workload.state_at(step)
        peers.barrier()
        blocked.append(seconds(functools.partial(manager.save, step, args=save(state))))
        commit.append(blocked[-1] + seconds(manager.wait_until_finished))
    host, device = (high - low for high, low in zip(memory_bytes(peak=True), before, strict=True))
    copies = []
    for later in range(3):
        state = workload.state_at(step + 1 + later)  # a device's array keeps its host copy
        peers.barrier()
        copies.append(seconds(functools.partial(host_copy, state)))

    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state)
    del state
    workload.tensors.clear()

    def restore_seconds(step: int) -> float:
        return min(seconds(lambda: manager.restore(step, args=restore(target))) for _ in range(2))

    result = {
        "first blocked s": blocked[0],
        "blocked s": statistics.median(blocked[1:]),
        "host copy s": statistics.median(copies),
        "commit s": statistics.median(commit[1:]),
        "host B/param": host / own,
        "device B/param": device / own,
    }
    if not is_chained:
        return result | {"restore s": restore_seconds(step)}
    inventory = take_inventory(directory)
    deepest = max(len(entry.needs) for entry in inventory.checkpoints)
    return result | {
        "restore s": max(restore_seconds(e.step) for e in inventory.checkpoints if len(e.needs) == deepest),
        "delta ratio": inventory.mean_delta_ratio or 0,
        "most links": max(len(list(step.glob("default/ancestors/*"))) for step in Path(directory).iterdir()),
        "most blobs": max(len(list(step.glob("default/*.[0-9]*"))) for step in Path(directory).iterdir()),
    }


def run_job(arguments: argparse.Namespace, method: str, parameters: float) -> dict[str, float]:
    """The figures of process 0."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        command = [*sys.orig_argv, "--parameters", str(parameters), "--directory", directory, "--worker"]
        workers = [
            subprocess.Popen([*command, method, str(port), str(rank)], stdout=subprocess.PIPE)
            for rank in range(arguments.processes)
        ]
        outputs = [worker.communicate()[0] for worker in workers]
    return json.loads(outputs[0].splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=float, nargs="+", default=[30e6])
    parser.add_argument("--length", type=int, default=40, help="checkpoints in the history, at least 2")
    parser.add_argument(
        "--gradient", type=float, default=1e-4, help="with a larger one, paper prunes less and is slower"
    )
    parser.add_argument("--methods", choices=METHODS, nargs="+", default=METHODS)
    parser.add_argument("--processes", type=int, default=1, help="on this machine's CPU, if more than one")
    parser.add_argument("--directory", help="where to make the temporary checkpoints")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        method, port, rank = arguments.worker
        if arguments.processes > 1:
            address = f"127.0.0.1:{port}"
            jax.distributed.initialize(
                address,
                arguments.processes,
                int(rank),
                cluster_detection_method="deactivate",
                coordinator_bind_address=address,
            )
        print(
            json.dumps(
                measure(
                    method, arguments.parameters[0], arguments.gradient, arguments.length, arguments.directory
                )
            )
        )
        return
    for parameters in arguments.parameters:
        for method in arguments.methods:
            figures = ", ".join(f"{k} {v:.3g}" for k, v in run_job(arguments, method, parameters).items())
            print(f"{parameters / 1e6:.0f}M {method}: {figures}", flush=True)


if __name__ == "__main__":
    main()
