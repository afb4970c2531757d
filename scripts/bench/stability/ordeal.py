"""Takes a job of four processes through a preemption, a device's fault and throttling, under relaunch.sh.

    python -m scripts.bench.stability.ordeal CORPUS [key=value ...]

CORPUS is a folder of JSON lines. The run is in a bucket of SeaweedFS, whose `weed` must be on the PATH,
behind a proxy that throttles. Its metrics and its last exact state must equal an unbroken run's, bit for bit.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from scripts.bench.stability.ordeal_trainer import FAULT, PID, STEP
from scripts.bench.stability.soak import metrics_of
from scripts.bench.stability.soak_job import check
from tests.bucket import serving_s3
from tests.helpers import ROOT, free_ports
from tests.proxy import Proxy
from yalm_jax.cli.prepare import prepare
from yalm_jax.config.parse import load_config
from yalm_jax.errors import DEVICE_FAULT_STATUS
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.excp.history import CHAIN, EXACT_COPY, saved_copies
from yalm_jax.run.folder import RunFolder

PROCESSES, VOCABULARY = 4, 2048
SETTINGS = [
    *("steps=160", "precision=fp32", "mesh={data: 2, fsdp: 2}", "eval.every=40"),
    "checkpoint={every: 40, minutes: 0.05}",
]
THROTTLED_SECONDS = {503: 25, 429: 20}
PATIENCE_SECONDS = 1800


class Job:
    """A launcher for each process. The trainers leave their ids and their progress in `home`."""

    def __init__(self, home: Path, settings: list[str], endpoint: str) -> None:
        home.mkdir()
        self.home, self._launchers = home, []
        command = [
            ROOT / "scripts/relaunch.sh",
            sys.executable,
            "-m",
            "scripts.bench.stability.ordeal_trainer",
        ]
        command += [home, "train", "tiny", *settings, f"--coordinator=127.0.0.1:{free_ports(1)[0]}"]
        environment = os.environ | {"AWS_ENDPOINT_URL": endpoint, "RELAUNCH_SECONDS": "10"}
        for rank in range(PROCESSES):
            with (home / f"{rank}.log").open("w") as log:
                flags = f"--processes={PROCESSES}", f"--process-id={rank}"
                self._launchers.append(
                    subprocess.Popen(
                        [*command, *flags], cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0
                    )
                )

    def log(self, rank: int) -> str:
        return (self.home / f"{rank}.log").read_text()

    def step(self) -> int:
        """The newest that process 0 has reported."""
        return int(file.read_text()) if (file := self.home / STEP).exists() else 0

    def statuses(self) -> list[list[int]]:
        """For each process, those that its launcher has relaunched."""
        return [list(map(int, re.findall(r"ended with status (\d+)", self.log(n)))) for n in range(PROCESSES)]

    def until(self, condition: Callable[[], object]) -> float:
        """Returns the seconds that it waited."""
        start = time.monotonic()
        while not condition():
            has_ended = any(launcher.poll() is not None for launcher in self._launchers)
            if has_ended or time.monotonic() - start > PATIENCE_SECONDS:
                self._fail("the job ended early, or hangs")
            time.sleep(0.02)
        return round(time.monotonic() - start, 1)

    def finish(self) -> None:
        if any([launcher.wait(PATIENCE_SECONDS) for launcher in self._launchers]):  # noqa: C419
            self._fail("a launcher gave up")

    def close(self) -> None:
        for launcher in self._launchers:
            if launcher.poll() is None:
                os.killpg(launcher.pid, signal.SIGKILL)
            launcher.wait()

    def _fail(self, problem: str) -> None:
        check(False, "\n".join([problem, *map(self.log, range(PROCESSES))]))


def disturb(job: Job, proxy: Proxy, steps: int) -> dict[str, float]:
    """Strikes three times in the job's course, each time between two saves of the history."""
    found: dict[str, float] = {}
    job.until(lambda: job.step() >= 0.3 * steps)
    os.kill(int((job.home / f"{PID}.1").read_text()), signal.SIGTERM)
    found["last step reported at the SIGTERM"] = job.step()
    found["seconds from the SIGTERM to the last exit"] = job.until(lambda: all(job.statuses()))

    job.until(lambda: job.step() >= 0.7 * steps)
    (job.home / f"{FAULT}.2").touch()
    found["seconds from the fault to the last exit"] = job.until(lambda: min(map(len, job.statuses())) > 1)
    found["last step reported before the fault"] = job.step()

    (job.home / STEP).unlink()
    job.until(job.step)
    for status, seconds in THROTTLED_SECONDS.items():
        with proxy.answering(status):
            job.until(lambda: proxy.failed)
            time.sleep(seconds)
    return found | {"seconds of throttling": sum(THROTTLED_SECONDS.values()), "refusals": len(proxy.failed)}


def exact_bytes(run: RunFolder, step: int) -> list[bytes]:
    state = restore_item(f"{run.checkpoints}/{step}/{EXACT_COPY}")
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state)]


def compare(run: RunFolder, unbroken: RunFolder, last: int) -> dict[str, object]:
    check(metrics_of(run) == metrics_of(unbroken), "the metrics differ from an unbroken run's")
    check(
        exact_bytes(run, last) == exact_bytes(unbroken, last), "the last state differs from an unbroken run's"
    )
    events, steps = list(run.events.rows()), run.steps()
    resumes = {event["step"]: event["kind"] for event in events if event["event"] == "resume"}
    check(set(resumes.values()) == {"exact"}, f"a resume was not exact: {resumes}")
    check(not any(event["event"] == "save_failed" for event in events), "a save failed")
    (stop,) = (event["step"] for event in events if event["event"] == "stop")
    check(steps.keys() == {*unbroken.steps(), stop}, f"the history has the steps {list(steps)}")
    for step in steps.values():
        check(step.has(CHAIN), f"step {step.name} was not compressed")
        for item in saved_copies(step):
            Verifier().check(f"{step.directory}/{item}")
    return {
        "step saved at the SIGTERM": stop,
        "steps resumed from": list(resumes),
        "saves by the clock": sum("by_clock" in event for event in events),
        "history": list(steps),
        "equal to an unbroken run": True,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="yalm-ordeal-")))
        os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
        os.environ |= {"JAX_COMPILATION_CACHE_DIR": f"{home}/cache"}
        prepare([str(arguments.corpus / "*.jsonl*")], f"{home}/tokens", vocab_size=VOCABULARY)
        settings = [*SETTINGS, f"data.path={home}/tokens", *arguments.settings]
        steps = load_config("tiny", settings).steps
        (home / "server").mkdir()
        bucket = stack.enter_context(serving_s3(home / "server"))
        proxy = stack.enter_context(Proxy(os.environ["AWS_ENDPOINT_URL"]))
        run, unbroken = RunFolder(f"{bucket}/run"), RunFolder(home / "unbroken")

        with contextlib.closing(
            Job(home / "disturbed", [*settings, f"run_dir={run.address}"], proxy.url)
        ) as job:
            found: dict[str, object] = {**disturb(job, proxy, steps)}
            job.finish()
        expected = [[128 + signal.SIGTERM, DEVICE_FAULT_STATUS]] * PROCESSES
        check(job.statuses() == expected, f"the launches ended with {job.statuses()}")
        calm = [*settings, f"run_dir={unbroken.address}", "checkpoint.minutes=null"]
        with contextlib.closing(Job(home / "calm", calm, proxy.url)) as job:
            job.finish()
        print(json.dumps(found | compare(run, unbroken, steps), indent=1))


if __name__ == "__main__":
    main()
