"""The time for one more token, beside the least that the memory's speed allows, after short and long prompts.

The bound is the bytes of the matrices and of the cache's slots, over the best speed at which this device was
seen to read a large array. Of a mixture's experts it counts as many as the rows can choose.
The weights are random. The prompt's own time is left out.
"""

import argparse
import math
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from scripts.bench.tables import print_table
from yalm_jax.config.parse import load_config
from yalm_jax.excp.arrays import boxes
from yalm_jax.infer.decoder import Decoder, Request
from yalm_jax.infer.sampling import Sampling
from yalm_jax.infer.sharded_model import ShardedModel
from yalm_jax.model.specs import tensor_name
from yalm_jax.run import model_folder
from yalm_jax.run.model_source import ModelSource
from yalm_jax.run.weights import Weights

PROBE_BYTES = 1 << 30


def least_seconds(work: Callable[[], object], clock: Callable[[], float], times: int = 3) -> float:
    def once() -> float:
        start = clock()
        jax.block_until_ready(work())
        return clock() - start

    return min(once() for _ in range(times + 1))


def reading_speed(clock: Callable[[], float]) -> float:
    array = jnp.ones(PROBE_BYTES // 4)
    seconds = [least_seconds(lambda: jax.jit(jnp.sum)(array), clock)]
    if jax.default_backend() == "cpu":  # XLA's sum is not the quickest there
        parts = np.array_split(np.asarray(array), cores := len(os.sched_getaffinity(0)))
        with ThreadPoolExecutor(cores) as pool:
            seconds.append(least_seconds(lambda: list(pool.map(np.max, parts)), clock))
    return PROBE_BYTES / min(seconds)


def seconds_a_token(
    decoder: Decoder,
    rows: int,
    prompt: int,
    new: int,
    slots: int,
    recompute: bool,
    clock: Callable[[], float],
) -> float:
    """From one compiled loop's time for all the tokens, less its time for one."""
    loop, seconds = decoder._loop, {}

    def timed(*arguments):
        start = (jax.block_until_ready(arguments[2]), clock())[1]
        result = jax.block_until_ready(loop(*arguments))
        seconds[count] = min(seconds.get(count, math.inf), clock() - start)
        return result

    decoder._loop = timed
    for count in (1, 1 + new) * 2:
        requests = [Request(row, [5 + row] * prompt, prompt + count) for row in range(rows)]
        (ended,) = decoder.run(requests, (rows, slots), Sampling(top_p=0.9), 0, recompute)
        assert ended.lengths.max() == prompt + count
    decoder._loop = loop
    return (seconds[1 + new] - seconds[1]) / new


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="yalm-125m")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--slots", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--cpu-time", action="store_true", help="for one core that others share")
    arguments = parser.parse_intermixed_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    config, slots, new = (
        load_config(arguments.config, arguments.overrides).model,
        arguments.slots,
        arguments.tokens,
    )
    with tempfile.TemporaryDirectory() as folder:
        model_folder.finish(folder, model_folder.describe(config, slots))
        sharded = ShardedModel(ModelSource(folder), arguments.precision, None, None)
    noise = np.random.default_rng(0).normal(0, 0.02, 100_003).astype(np.float32)
    sharded.fill(Weights(0, "exact", lambda _, box: np.resize(noise, boxes.shape(box))))
    decoder, speed, size = (
        Decoder(sharded),
        reading_speed(clock),
        np.dtype(sharded.model.compute.dtype).itemsize,
    )
    decoder.end = -1
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(sharded.params))
    pairs = jax.tree.leaves_with_path(sharded.params)
    experts = sum(leaf.nbytes for path, leaf in pairs if "/expert_" in tensor_name(path))
    print(
        f"{jax.devices()[0].device_kind}: {weights / 1e9:.2f} GB of weights, read at {speed / 1e9:.1f} GB/s\n"
    )
    table, long = [], slots - new - 1
    cases = [(rows, prompt, False) for rows in arguments.rows for prompt in (8, long)] + [(1, long, True)]
    for rows, prompt, recompute in cases:
        seconds = seconds_a_token(decoder, rows, prompt, 2 if recompute else new, slots, recompute, clock)
        channels = config.architecture.kv_heads * config.architecture.head_size
        unread = experts * max(0, 1 - rows * config.architecture.active_experts / (config.experts or 1))
        bound = (weights - unread + 2 * rows * config.layers * slots * channels * size) / speed
        cells = f"{1e3 * seconds:.1f}", f"{1e3 * bound:.1f}", f"{bound / seconds:.0%}"
        table.append([f"{rows}{', no cache' * recompute}", str(prompt), *cells])
    print_table(["Rows", "Prompt", "ms a token", "Bound, ms", "Share of the bound's speed"], table)


if __name__ == "__main__":
    main()
