"""Kills the trainer at random moments, makes its writes fail, and checks that nothing is lost.

After every kill, each step that was ever committed must still be there with the same bytes, and each new
one must verify and decode. At the end every step must decode as it did when it was first seen, and the
metrics must equal an unbroken run's, bit for bit. Linux only.
"""

import argparse
import collections
import hashlib
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from yalm_jax.config.parse import load_config
from yalm_jax.excp.chain import Verifier
from yalm_jax.excp.format import list_steps
from yalm_jax.excp.tools import replay
from yalm_jax.run.folder import RunFolder
from yalm_jax.train.launch import open_run

SETTINGS = [
    "model.layers=1",
    "steps=100000",
    "curriculum=[{until: 30, batch_size: 2, seq_len: 16}]",
    "batch_size=4",
    "seq_len=16",
    "micro_batch=2",
    "optimizer.lr=1e-3",
    "data.stdlib_chars=50000",
    "checkpoint={every: 2, keyframe_every: 8, probe_tokens: 128}",
]
FILE_LIMIT = 400_000
"""A launch under this limit can write its logs and its deltas, but not its exact tier."""
PATIENCE_SECONDS = 300


def train(run: Path, log: Path, *overrides: str) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    with open_run(load_config("tiny", [f"run_dir={run}", *SETTINGS, *overrides])) as opened:
        opened.train(lambda row: log.with_suffix(".training").touch())


class Soak:
    def __init__(self, home: Path, seed: int) -> None:
        self.run, self.log, self.rng = RunFolder(home / "run"), home / "log", random.Random(seed)
        self.stored: dict[int, str] = {}
        self.decoded: dict[int, str] = {}
        self.counts: collections.Counter[str] = collections.Counter()
        self.startup_seconds = 5.0
        # The launches fork from a process that has only imported the trainer, which saves most of their time.
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload(["yalm_jax.train.launch", "yalm_jax.config.parse"])

    def launch(self, run: Path, *overrides: str) -> multiprocessing.process.BaseProcess:
        self.log.with_suffix(".training").unlink(missing_ok=True)
        process = self.processes.Process(target=train, args=(run, self.log, *overrides), daemon=True)
        process.start()
        return process

    def finish(self, run: Path, *overrides: str) -> None:
        process = self.launch(run, *overrides)
        process.join()
        check(process.exitcode == 0, f"an undisturbed launch failed:\n{self.log.read_text()}")

    def kill_once(self) -> None:
        during_startup, with_errors = self.rng.random() < 0.15, self.rng.random() < 0.4
        delays = [self.rng.random() for _ in range(3)]
        process, start = self.launch(self.run.path), time.time()
        if during_startup:
            time.sleep(delays[0] * self.startup_seconds)
        else:
            while process.is_alive() and not self.log.with_suffix(".training").exists():
                check(time.time() - start < PATIENCE_SECONDS, "a launch hangs")
                time.sleep(0.01)
            self.startup_seconds = time.time() - start
            if with_errors and process.is_alive():
                limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (FILE_LIMIT, limits[1]))
                time.sleep(0.3 + 0.5 * delays[1])
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)
            time.sleep(0.8 * delays[2])
        process.kill()
        process.join()
        check(process.exitcode == -signal.SIGKILL, f"a launch ended by itself:\n{self.log.read_text()}")
        self.counts["kills"] += 1
        self.counts["kills after a commit"] += bool(list_steps(str(self.run.checkpoints)))
        self.counts["kills during start-up"] += during_startup
        remains = self.run.checkpoints.glob("*-tmp")
        self.counts["kills during a save"] += any(path.stat().st_mtime > start for path in remains)
        self.audit()

    def audit(self) -> None:
        steps, verifier = list_steps(str(self.run.checkpoints)), Verifier()
        stored = {number: digest_files(Path(step.directory, "default")) for number, step in steps.items()}
        for number, digest in self.stored.items():
            check(stored.get(number) == digest, f"step {number} was lost or changed")
        new = [number for number in steps if number not in self.stored]
        for number in new:
            for item in steps[number].items():
                verifier.check(f"{steps[number].directory}/{item}")
        self.stored = stored
        self.decoded |= self.decode(new)

    def decode(self, steps: list[int]) -> dict[int, str]:
        states = replay(f"{self.run.checkpoints}/{step}/default" for step in steps)
        contents = (
            b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state)) for state, _ in states
        )
        return {
            step: hashlib.sha256(content).hexdigest() for step, content in zip(steps, contents, strict=True)
        }

    def conclude(self) -> dict[str, int]:
        last = f"stop_at={max(self.stored, default=0) + 3}"
        self.finish(self.run.path, last)
        self.audit()
        check(self.decode(list(self.decoded)) == self.decoded, "a step no longer decodes as it did")
        unbroken = RunFolder(self.run.path.with_name("unbroken"))
        self.finish(unbroken.path, last, "checkpoint.every=100000")
        ours, expected = (
            [row | {"tokens_per_second": 0} for row in run.metrics.rows()] for run in (self.run, unbroken)
        )
        check(ours == expected, "the metrics differ from the unbroken run's")

        events = [json.loads(line) for line in (self.run.path / "events.jsonl").read_text().splitlines()]
        check(all(event.get("kind", "exact") == "exact" for event in events), "a resume was not exact")
        failed = sum(event["event"] == "save_failed" for event in events)
        return {
            **self.counts,
            "failed saves": failed,
            "committed steps": len(self.stored),
            "steps": len(ours),
        }


def digest_files(directory: Path) -> str:
    """Of a step's own files and the names of its links. Linked content is some earlier step's own."""
    parts = [file.read_bytes() for file in sorted(directory.iterdir()) if file.is_file()]
    return hashlib.sha256(b"".join(parts) + str(sorted(directory.glob("*/*"))).encode()).hexdigest()


def check(condition: bool, problem: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {problem}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="yalm-soak-") as home:
        os.environ |= {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": "1",
            "JAX_COMPILATION_CACHE_DIR": f"{home}/cache",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        soak = Soak(Path(home), arguments.seed)
        soak.finish(Path(home, "warm-up"), "stop_at=31")  # fills the compilation cache
        for _ in range(arguments.kills):
            soak.kill_once()
            print(f"kill {soak.counts['kills']}: {len(soak.stored)} committed steps", file=sys.stderr)
        print(json.dumps(soak.conclude()))


if __name__ == "__main__":
    main()
