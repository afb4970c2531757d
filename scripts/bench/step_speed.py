"""Tokens/s, MFU and peak memory of a config's training step at its final shape, on random tokens."""

import argparse
import statistics
import time

import jax
import numpy as np

from yalm_jax.parallel.mesh import build_mesh
from yalm_jax.train.config_file import load_config
from yalm_jax.train.sources import with_vocabulary
from yalm_jax.train.step import Programs
from yalm_jax.train.throughput import peak_flops

WARM_UP, TIMED = 2, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    config = with_vocabulary(load_config(arguments.config, ["curriculum=[]", *arguments.overrides]), None)
    programs, shape = Programs(config, build_mesh(config.mesh)), config.stages().final
    mesh = programs.layout.mesh
    device = mesh.devices.flat[0]

    start = time.perf_counter()
    step = programs.compile_step(shape)
    compile_seconds = time.perf_counter() - start
    state, rng, seconds = programs.initial_state(), np.random.default_rng(0), []
    for _ in range(WARM_UP + TIMED):
        tokens = rng.integers(0, config.model.vocab_size, (shape.batch_size, shape.seq_len + 1), np.int32)
        batch = jax.block_until_ready(programs.batcher.place(tokens[:, :-1], tokens[:, 1:]))
        start = time.perf_counter()
        state, metrics = jax.block_until_ready(step(state, batch))
        seconds.append(time.perf_counter() - start)

    speed = shape.tokens / statistics.median(seconds[WARM_UP:])
    peak, memory = peak_flops(device.device_kind), (device.memory_stats() or {}).get("peak_bytes_in_use")
    print(f"{arguments.config} on {mesh.size} x {device.device_kind}, {shape.tokens:,} tokens a step")
    print(f"attention    {programs.kernels[shape.seq_len]}")
    print(f"compile      {compile_seconds:.0f} s")
    print(f"last loss    {metrics['loss']:.3f}")
    print(f"tokens/s     {speed:,.0f}")
    flops = speed * config.model.flops_per_token(shape.seq_len)
    print("MFU         ", f"{flops / (peak * mesh.size):.1%}" if peak else "unknown for this device")
    print("peak memory ", f"{memory / 2**30:.1f} GiB" if memory else "unknown for this device")


if __name__ == "__main__":
    main()
