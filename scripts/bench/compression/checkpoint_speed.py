"""Times the ExCP handler beside stock Orbax, on a synthetic Adam state of fp32 matrices.

Each method runs in a process of its own. `blocked` is the time until `save` returns, `commit` until the
step is on disk. Restores read from the page cache. Extra memory is the peak while saving, less what the
state alone takes. The host's figure needs Linux.
"""

import argparse
import functools
import json
import re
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
import orbax.checkpoint as ocp

from yalm_jax import excp
from yalm_jax.excp.chain import KEYFRAME_EVERY
from yalm_jax.excp.tools import take_inventory

METHODS = ("stock", "resume", "archive", "paper", "lossless")
COLUMNS = 2048
RANK = 48


@functools.partial(jax.jit, donate_argnums=(0, 1, 2))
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
        whole, rest = divmod(round(parameters / COLUMNS), max_rows)
        noise, left, right = (
            jax.random.normal(jax.random.key(seed), shape)
            for seed, shape in enumerate([(max_rows, COLUMNS), (max_rows, RANK), (RANK, COLUMNS)])
        )
        # As in training, part of each change is of low rank.
        self.noise, self.gradient = (noise + left @ right / RANK**0.5) / 2**0.5, gradient
        self.tensors = [
            (0.02 * self.noise[:rows], jnp.zeros((rows, COLUMNS)), jnp.zeros((rows, COLUMNS)))
            for rows in [max_rows] * whole + ([rest] if rest else [])
        ]
        self.parameters = sum(tensor[0].size for tensor in self.tensors)

    def state_at(self, step: int) -> dict[str, Any]:
        self.tensors = [advance(*tensor, self.noise, step, self.gradient) for tensor in self.tensors]
        weights, first, second = map(list, zip(*self.tensors, strict=True))
        return jax.block_until_ready({"params": weights, "opt_state": {"mu": first, "nu": second}})


def memory_bytes(peak: bool) -> tuple[int, int]:
    """On the host and on the device."""
    host = re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s+(\d+)", Path("/proc/self/status").read_text())
    device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use" if peak else "bytes_in_use", 0)
    return 1024 * int(host[1]) if host else 0, device


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - start


def measure(method: str, parameters: float, gradient: float, length: int, directory: str) -> dict[str, float]:
    workload, manager = Workload(parameters, gradient), ocp.CheckpointManager(directory)
    chain = None if method == "stock" else excp.Chain(method, keyframe_every=length)
    save = ocp.args.StandardSave if method == "stock" else functools.partial(excp.Save, chain=chain)
    restore = ocp.args.StandardRestore if method == "stock" else excp.Restore
    chained = method not in ("stock", "lossless")
    last = length if chained else 3

    workload.state_at(0)
    before, blocked, commit = memory_bytes(peak=False), [], []
    for step in range(1, last + 1):
        state = workload.state_at(step)
        blocked.append(seconds(functools.partial(manager.save, step, args=save(state))))
        commit.append(blocked[-1] + seconds(manager.wait_until_finished))
    host, device = (high - low for high, low in zip(memory_bytes(peak=True), before, strict=True))

    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state)
    del state
    workload.tensors.clear()

    def restore_seconds(step: int) -> float:
        return min(seconds(lambda: manager.restore(step, args=restore(target))) for _ in range(2))

    # The first save is a keyframe, and on a device the first two compile.
    result = {
        "blocked s": statistics.median(blocked[2:]),
        "commit s": statistics.median(commit[2:]),
        "encode M/s": workload.parameters / statistics.median(commit[2:]) / 1e6,
        "restore 1 s": restore_seconds(1),
        "host B/param": host / workload.parameters,
        "device B/param": device / workload.parameters,
    }
    if chained:
        result["restore last s"] = restore_seconds(last)
        link_seconds = (result["restore last s"] - result["restore 1 s"]) / (last - 1)
        result["link M/s"] = workload.parameters / link_seconds / 1e6
        result["delta ratio"] = take_inventory(directory).mean_delta_ratio or 0
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=float, nargs="+", default=[30e6, 300e6])
    parser.add_argument(
        "--length", type=int, default=KEYFRAME_EVERY, help="checkpoints in the chain, at least 3"
    )
    parser.add_argument(
        "--gradient", type=float, default=1e-4, help="with a larger one, paper prunes less and is slower"
    )
    parser.add_argument("--methods", choices=METHODS, nargs="+", default=METHODS)
    parser.add_argument("--method", choices=METHODS, help="measure only this one, and print JSON")
    parser.add_argument("--directory", help="where to make the temporary checkpoints")
    arguments = parser.parse_args()
    if arguments.method:
        with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
            options = arguments.parameters[0], arguments.gradient, arguments.length, directory
            print(json.dumps(measure(arguments.method, *options)))
        return
    for parameters in arguments.parameters:
        for method in arguments.methods:
            command = [sys.executable, *sys.argv, "--method", method, "--parameters", str(parameters)]
            figures = json.loads(subprocess.check_output(command))
            print(
                f"{parameters / 1e6:.0f}M {method}:",
                ", ".join(f"{k} {v:.2f}" for k, v in figures.items()),
                flush=True,
            )


if __name__ == "__main__":
    main()
