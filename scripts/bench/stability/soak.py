"""Kills a job at random moments, makes its storage fail, and checks that nothing is lost.

After every kill, each step that was ever committed must still be there, and each new one must verify and
decode. At the end every step must decode as it did when it was first seen, and the metrics must equal an
unbroken run's, bit for bit. A launch is one process with two devices, or two with one each. Linux only.
"""

import argparse
import collections
import contextlib
import hashlib
import json
import os
import random
import resource
import secrets
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from scripts.bench.stability.soak_job import FAILED_SAVE, Job, check
from tests.proxy import Proxy
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.tokenizer import ByteTokenizer
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.excp.history import CHAIN, EXACT_COPY, saved_copies
from yalm_jax.excp.tools.export import replay
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.logs import Row
from yalm_jax.run.rewind import roll_back_by_hand

SETTINGS = [
    *("model.layers=1", "mesh.fsdp=2", "steps=100000", "optimizer.lr=1e-3", "thermometers.enabled=false"),
    *("precision=fp32", "curriculum=[]", "batch_size=2", "seq_len=16", "micro_batch=1", "eval.tokens=128"),
    "checkpoint={every: 2, keyframe_every: 8, probe_tokens: 128}",
]
FILE_LIMIT = 200_000
"""A process under this limit can write its deltas, but not its exact copy."""
LONG_FAULT_SECONDS = 20
GAVE_UP = {6, 7}
"""The exit statuses of a job whose storage has failed for too long."""


class Soak:
    def __init__(self, home: Path, root: str, proxy: Proxy | None, seed: int, long_faults: bool) -> None:
        self.home, self.root, self.proxy, self.long_faults = home, root, proxy, long_faults
        self.run, self.rng = RunFolder(f"{root}/run"), random.Random(seed)
        self.decoded: dict[int, str] = {}
        self.counts: collections.Counter[str] = collections.Counter()
        self.startup_seconds = 5.0
        store_texts(
            [f"{n} times {n} is {n * n}." for n in range(5000)], ByteTokenizer(), home / "tokens", 0.1
        )

    def launch(self, name: str, processes: int, *overrides: str) -> Job:
        settings = [*SETTINGS, f"run_dir={self.root}/{name}", f"data.path={self.home}/tokens", *overrides]
        return Job(settings, processes, self.home, self.proxy.url if self.proxy else None)

    def finish(self, name: str, *overrides: str) -> None:
        with contextlib.closing(self.launch(name, 1, *overrides)) as job:
            check(set(job.wait()) == {0}, f"an undisturbed launch failed:\n{job.log()}")

    def kill_once(self) -> None:
        during_startup, with_fault = self.rng.random() < 0.15, self.rng.random() < 0.5
        with_fault |= self.long_faults
        processes = 2 - self.counts["kills"] % 2
        with contextlib.closing(self.launch("run", processes)) as job:
            if during_startup:
                time.sleep(self.rng.random() * self.startup_seconds)
            else:
                self.startup_seconds = job.wait_for_a_step()
            if with_fault:
                with self.fault(job, self.rng.randrange(processes)):
                    time.sleep(self.rng.uniform(0.3, 3))
                    if self.long_faults:
                        job.wait_for_a_failed_save(LONG_FAULT_SECONDS)
            time.sleep(self.rng.uniform(0, 2))
            statuses = job.kill(self.rng.randrange(processes), self.rng.uniform(0, 0.3))
        is_killed = -signal.SIGKILL in statuses and not GAVE_UP.intersection(statuses)
        check(is_killed or (with_fault and GAVE_UP.intersection(statuses)), f"a launch failed:\n{job.log()}")
        self.counts["kills" if is_killed else "launches that gave up"] += 1
        self.counts["launches with a failed save"] += FAILED_SAVE in job.log()
        self.counts["kills during start-up"] += is_killed and during_startup
        self.audit()

    @contextlib.contextmanager
    def fault(self, job: Job, rank: int) -> Iterator[None]:
        if not self.proxy:
            self.counts["full disks"] += 1
            with job.limited(rank, resource.RLIMIT_FSIZE, FILE_LIMIT):
                yield
        elif self.rng.random() < 0.4:
            self.counts["outages"] += 1
            with self.proxy.refusing():
                yield
        else:
            self.counts["spells of 5xx replies"] += 1
            requests = self.rng.choice(["", "^PUT", "^PUT .*/exact/", "^(GET|HEAD)", "^(DELETE|POST)"])
            with self.proxy.answering(self.rng.choice([500, 503]), requests):
                yield

    def audit(self) -> None:
        steps, verifier = self.run.steps(), Verifier()
        chain = [number for number, step in steps.items() if step.has(CHAIN)]
        check(self.decoded.keys() <= set(chain), f"steps {self.decoded.keys() - set(chain)} were lost")
        for number in steps.keys() - self.decoded.keys():
            check(saved_copies(steps[number]), f"step {number} is listed, and has no copy")
            for item in saved_copies(steps[number]):
                verifier.check(f"{steps[number].directory}/{item}")
        self.decoded |= self.decode([number for number in chain if number not in self.decoded])

        exact = max((number for number, step in steps.items() if step.has(EXACT_COPY)), default=None)
        check(exact, "no exact state is left")
        if exact != max(steps):  # a resume would take the newer, lossy step, and so change the bits
            self.counts["rollbacks to the newest exact step"] += 1
            roll_back_by_hand(self.run.address, exact, [], None, None)
            self.decoded = {number: digest for number, digest in self.decoded.items() if number <= exact}

    def decode(self, steps: list[int]) -> dict[int, str]:
        states = replay(f"{self.run.checkpoints}/{step}/{CHAIN}" for step in steps)
        contents = (
            b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state)) for state, _ in states
        )
        return {
            step: hashlib.sha256(content).hexdigest() for step, content in zip(steps, contents, strict=True)
        }

    def conclude(self) -> dict[str, int]:
        last = f"stop_at={max(self.run.steps()) + 3}"
        self.finish("run", last)
        self.audit()
        check(self.decode(list(self.decoded)) == self.decoded, "a step no longer decodes as it did")
        self.finish("unbroken", last, "checkpoint.every=100000")
        rows = metrics_of(self.run)
        check(
            rows == metrics_of(RunFolder(f"{self.root}/unbroken")),
            "the metrics differ from an unbroken run's",
        )
        events = list(self.run.events.rows())
        check(all(event.get("kind", "exact") == "exact" for event in events), "a resume was not exact")
        return {
            **self.counts,
            "committed steps": len(self.decoded),
            "steps": len(rows),
        }


def metrics_of(folder: RunFolder) -> list[Row]:
    folder.fetch()
    return [row | {"tokens_per_second": 0} for row in folder.metrics.rows()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--bucket", help="s3://NAME on the plain HTTP server that AWS_ENDPOINT_URL names")
    parser.add_argument("--long-faults", action="store_true", help="one in each launch, until a save fails")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.bucket and not os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://"):
        parser.error("--bucket needs AWS_ENDPOINT_URL=http://HOST:PORT, for the proxy to forward to")
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="yalm-soak-"))
        os.environ.pop("JAX_NUM_CPU_DEVICES", None)
        os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        os.environ |= {"JAX_COMPILATION_CACHE_DIR": f"{home}/cache"}
        os.environ |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        proxy = stack.enter_context(Proxy(os.environ["AWS_ENDPOINT_URL"])) if arguments.bucket else None
        root = f"{arguments.bucket}/soak-{secrets.token_hex(4)}" if proxy else home
        soak = Soak(Path(home), root, proxy, arguments.seed, arguments.long_faults)
        soak.finish("run", "stop_at=2")
        while soak.counts["kills"] < arguments.kills:
            soak.kill_once()
            print(f"kill {soak.counts['kills']}: {len(soak.decoded)} committed steps", file=sys.stderr)
        print(json.dumps(soak.conclude()))


if __name__ == "__main__":
    main()
