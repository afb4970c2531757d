"""The soak's jobs. They fork from a process that has imported the trainer, which saves most of their time."""

import contextlib
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tests.helpers import free_ports
from yalm_jax import cli, storage
from yalm_jax.train.loop import Trainer

PATIENCE_SECONDS = 300
FAILED_SAVE = "was not saved"
RETRY_SECONDS = 0.7
"""Far below the default, so that a fault of a few seconds outlasts the retries, as a long outage does."""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "yalm_jax.train.launch", "yalm_jax.cli.display.showcase", "s3fs"])


class Job:
    def __init__(self, settings: list[str], processes: int, home: Path, endpoint: str | None) -> None:
        self._logs, self._stepped = [home / f"{rank}.log" for rank in range(processes)], home / "stepped"
        self._stepped.unlink(missing_ok=True)
        flags = f"--coordinator=127.0.0.1:{free_ports(1)[0]}", f"--processes={processes}"
        self._started, self._processes = time.monotonic(), []
        for rank, log in enumerate(self._logs):
            command = [
                "train",
                "tiny",
                *settings,
                f"cpu_devices={2 // processes}",
                *flags,
                f"--process-id={rank}",
            ]
            log.write_text("")
            self._processes.append(
                _context.Process(target=_run, args=(command, log, self._stepped, endpoint))
            )
            self._processes[-1].start()

    def log(self) -> str:
        return "\n".join(log.read_text() for log in self._logs)

    def wait_for_a_step(self) -> float:
        """Returns the seconds since the launch."""
        while not self._stepped.exists() and all(process.is_alive() for process in self._processes):
            if time.monotonic() - self._started > PATIENCE_SECONDS:
                check(False, f"a launch hangs:\n{self.log()}")
            time.sleep(0.02)
        return time.monotonic() - self._started

    def wait_for_a_failed_save(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and FAILED_SAVE not in self.log() and self._processes[0].is_alive():
            time.sleep(0.1)

    def wait(self) -> list[int | None]:
        for process in self._processes:
            process.join(PATIENCE_SECONDS)
        return [process.exitcode for process in self._processes]

    @contextlib.contextmanager
    def limited(self, rank: int, kind: int, limit: int) -> Iterator[None]:
        pid, usual = self._processes[rank].pid, resource.getrlimit(kind)
        resource.prlimit(pid, kind, (limit, usual[1]))
        yield
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, kind, usual)

    def kill(self, first: int, delay: float) -> list[int | None]:
        """Kills one process, and the others after a delay. Returns their statuses."""
        self._processes[first].kill()
        time.sleep(delay)
        self.close()
        return self.wait()

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()


def check(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {problem}")


def _run(command: list[str], log: Path, stepped: Path, endpoint: str | None) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    if endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
    storage.RETRY_SECONDS = RETRY_SECONDS
    train = Trainer.train
    Trainer.train = lambda trainer, _: train(trainer, lambda _: stepped.touch())
    cli.main(command)
