"""What the loop adds to the bare step, what a change of stage costs, and how soon a restart trains.

Bare steps are run between the loop's own, on a second state, so that a machine's drift affects both alike.
"""

import argparse
import dataclasses
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from scripts.bench.throughput import benchmark_config
from yalm_jax.config.curriculum import Stage
from yalm_jax.config.schema import Config
from yalm_jax.parallel.compiler import use_compilation_cache
from yalm_jax.train.launch import open_run
from yalm_jax.train.loop import Trainer
from yalm_jax.train.saving.saver import Saver

STAGE_STEPS, BLOCK, BARE_STEPS = 10, 8, 4
# A config's own peak rate diverges if it never decays, and a rollback would count as overhead.
ENDLESS = "steps=1e6", "optimizer.lr=1e-4"


class BareStep:
    def __init__(self, run: Trainer, seed: int = 0) -> None:
        shape, programs = run.config.stages().final, run.programs
        tokens = np.random.default_rng(seed).integers(0, 256, (shape.batch_size, shape.seq_len + 1), np.int32)
        self._step, self._state = programs.compile_step(shape), programs.initial_state()
        self._inputs = programs.batcher.place(tokens[:, :-1], tokens[:, 1:]), programs.place_controls()
        self.seconds(2)

    def seconds(self, steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            self._state, _ = self._step(self._state, *self._inputs)
        jax.block_until_ready(self._state)
        return (time.perf_counter() - start) / steps


def measure_loop(config: Config) -> None:
    first = STAGE_STEPS + BLOCK
    bare_times, loop_seconds, blocked, row_seconds = [], [], [], {}
    with open_run(config) as run:
        bare, launch, save, resumed = BareStep(run), run.run_step, Saver.save, 0.0

        def launch_or_pause(*arguments):
            nonlocal resumed
            if run.state.progress.step >= first and run.state.progress.step % BLOCK == first % BLOCK:
                jax.block_until_ready(run.state.arrays)
                if resumed:
                    loop_seconds.append((time.perf_counter() - resumed) / BLOCK)
                bare_times.append(bare.seconds(BARE_STEPS))
                resumed = time.perf_counter()
            return launch(*arguments)

        def timed_save(saver, step, state):
            start = time.perf_counter()
            save(saver, step, state)
            blocked.append(time.perf_counter() - start)

        def note(row: dict) -> None:
            row_seconds[row["step"]] = row["batch_size"] * row["seq_len"] / row["tokens_per_second"]

        run.run_step = launch_or_pause
        with mock.patch.object(Saver, "save", timed_save):
            run.train(note)
    step = statistics.mean(bare_times)
    ratios = [
        2 * loop / (a + b) for loop, a, b in zip(loop_seconds, bare_times, bare_times[1:], strict=False)
    ]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"bare step        {1e3 * step:.1f} ms")
    print(f"whole loop       {statistics.mean(loop_seconds) / step - 1:+.1%} (standard error {error:.1%})")
    print(f"between saves    {statistics.median(ratios) - 1:+.1%}")
    print(f"a save blocks    {', '.join(f'{seconds:.2f}' for seconds in blocked)} s")
    print(f"a new stage's first step  {row_seconds[STAGE_STEPS + 1] - step:+.3f} s")


def seconds_to_restart(config: Config) -> float:
    command = [sys.executable, "-m", "yalm_jax", "train", f"{config.run_dir}/config.yaml", "stop_at=null"]
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if line.startswith("step "))
            return time.perf_counter() - start
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", required=True)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--tokens", type=int, default=65_536, help="the most tokens in a step")
    parser.add_argument("--minutes", type=int, default=2, help="of the loop's own steps, with a save in each")
    parser.add_argument("--run-dir", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory(prefix="yalm-loop-") as scratch:
        folder = Path(arguments.run_dir or scratch)
        config = benchmark_config(
            arguments.config, [*arguments.overrides, *ENDLESS], arguments.tokens, folder
        )
        if not arguments.run_dir:  # this process stays off the GPU, which the restart needs
            subprocess.run([sys.executable, *sys.orig_argv[1:], "--run-dir", scratch], check=True)
            times = ", ".join(f"{seconds_to_restart(config):.1f}" for _ in range(3))
            print(f"restart to first step     {times} s")
            return
        use_compilation_cache()
        with open_run(config) as run:
            every = max(3 * BLOCK, round(60 / BareStep(run).seconds(BLOCK)))
        del run
        measure_loop(
            dataclasses.replace(
                config,
                stop_at=arguments.minutes * every + STAGE_STEPS + BLOCK,
                curriculum=(Stage(STAGE_STEPS, config.batch_size, config.seq_len // 2),),
                checkpoint=dataclasses.replace(config.checkpoint, every=every),
                eval=dataclasses.replace(config.eval, every=config.steps),
            )
        )


if __name__ == "__main__":
    main()
