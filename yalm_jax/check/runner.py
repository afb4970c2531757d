"""Runs the checks in order, so that no failure hides another and no process waits without a bound."""

import contextlib
import dataclasses
import enum
import faulthandler
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn, TypedDict

import jax

from yalm_jax import storage
from yalm_jax.check import attention, devices, machines, trial
from yalm_jax.check.processes import some, this_process
from yalm_jax.config.schema import Config, InitConfig
from yalm_jax.data.config import DataConfig
from yalm_jax.errors import PeerError, UserError, require
from yalm_jax.excp import CheckpointError
from yalm_jax.parallel import peers
from yalm_jax.parallel.mesh import build_mesh, target_of
from yalm_jax.plan.roofline import axis_speeds
from yalm_jax.plan.storage import host_bytes
from yalm_jax.run.corpus import with_vocabulary
from yalm_jax.train.launch import open_run
from yalm_jax.train.loop import Trainer
from yalm_jax.train.monitor.dashboards import require_wandb
from yalm_jax.train.programs import TrainingPrograms

DEADLINES = {"steps": 3600, "checkpoint": 1800}
"""Seconds, for the checks that compile a step or read a whole state."""
DEADLINE, GRACE = 300, 120
"""For the other checks, and for a process that has failed to wait for its peers."""
STAND_IN_CHARS = 200_000

_verdicts = peers.Line("verdicts")
"""A line of their own, since a process that has failed alone is out of step on the others."""
log = logging.getLogger(__name__)


class Result(TypedDict):
    name: str
    ok: bool
    detail: str


class _Outcome(enum.IntEnum):
    """How a check ended on one process. The report quotes a process with the highest."""

    PASSED = 0
    PEER_FAILED = 1
    FAILED = 2


class Checker:
    """Runs all checks on every process, and gives each process the same results.

    Args:
      config: the run to be tried.
      on_result: is called as each check ends.
      on_speed: is called with the speed of the steps, before the saves that take far longer.
      on_end: is called with all results, also just before a hang ends the process.
    """

    def __init__(
        self,
        config: Config,
        on_result: Callable[[Result], None],
        on_speed: Callable[[str], None],
        on_end: Callable[[list[Result]], None],
    ) -> None:
        self._config, self._on_result, self._on_speed, self._on_end = config, on_result, on_speed, on_end
        self._results: list[Result] = []
        self._programs: TrainingPrograms | None = None
        self._trainer: Trainer | None = None
        self._scratch: list[str] = []
        self._open = contextlib.ExitStack()
        self._checks: dict[str, Callable[[], str]] = {
            "versions": self._check_versions,
            "devices": machines.check_devices,
            "data": self._check_data,
            "mesh": self._check_mesh,
            "hosts": self._check_hosts,
            "attention": lambda: attention.check_attention(self._laid_out()),
            "arithmetic": devices.check_arithmetic,
            "matmul_speed": devices.check_matmul_speed,
            "bandwidth": self._check_bandwidth,
            "storage": self._check_storage,
            "steps": self._check_steps,
            "checkpoint": self._check_checkpoint,
        }

    def run(self) -> bool:
        """Returns whether every check passed."""
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            with self._open:
                for name in self._checks:
                    self._attempt(name)
            with _verdicts.in_use():
                peers.on_first(self._remove_scratch)  # the others then find only what is theirs alone
        finally:
            self._remove_scratch()
            signal.signal(signal.SIGTERM, previous)
        self._on_end(self._results)
        return all(result["ok"] for result in self._results)

    def _attempt(self, name: str) -> None:
        limit = DEADLINES.get(name, DEADLINE)
        hung = (
            f"It has not ended in {limit} s on {this_process()}, whose log has every thread's stack. "
            "Look for an error in the other processes' logs, and for a firewall between the hosts."
        )
        with self._deadline(limit, name, hung):
            try:
                outcome, detail = _Outcome.PASSED, self._checks[name]()
            except PeerError as error:
                outcome, detail = _Outcome.PEER_FAILED, str(error)
            except Exception as error:
                outcome, detail = _Outcome.FAILED, _explain(error)
        if outcome == _Outcome.FAILED:  # the others may be waiting for this process in a collective
            limit, hung = GRACE, f"On {this_process()}: {detail}"
        with self._deadline(limit, name, hung):
            try:
                with _verdicts.in_use():
                    verdicts = peers.all_gather((outcome, detail, this_process()))
            except jax.errors.JaxRuntimeError:
                self._abandon(name, "Another process has died. Look for the cause in its log.")
        worst, detail, _ = max(verdicts, key=lambda verdict: verdict[0])
        places = [place for outcome, _, place in verdicts if outcome == worst]
        if len(places) < len(verdicts):
            detail = f"On {some(places)}: {detail}"
        self._record(name, worst == _Outcome.PASSED, detail)

    @contextlib.contextmanager
    def _deadline(self, seconds: float, name: str, detail: str) -> Iterator[None]:
        timer = threading.Timer(seconds, self._abandon, (name, detail))
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _abandon(self, name: str, detail: str) -> NoReturn:
        """Reports what is known, and ends the process without waiting for its threads or its peers."""
        try:
            faulthandler.dump_traceback(2, all_threads=True)
            self._record(name, False, detail, is_agreed=False)
            for later in list(self._checks)[len(self._results) :]:
                self._record(later, False, _not_tried(name))
            self._on_end(self._results)
            self._remove_scratch()
        finally:
            os._exit(1)

    def _record(self, name: str, ok: bool, detail: str, is_agreed: bool = True) -> None:
        self._results.append(Result(name=name, ok=ok, detail=detail))
        if jax.process_index() == 0 or not is_agreed:
            self._on_result(self._results[-1])

    def _remove_scratch(self) -> None:
        for folder in self._scratch:
            try:
                storage.remove_tree(folder)
            except OSError as error:
                if self._passed("storage"):
                    log.warning("Remove the trial's folder by hand. %s", error)

    def _passed(self, name: str) -> bool:
        return any(result["name"] == name and result["ok"] for result in self._results)

    def _laid_out(self) -> TrainingPrograms:
        if self._programs is None or not self._passed("mesh"):
            raise UserError(_not_tried("mesh"))
        return self._programs

    def _check_versions(self) -> str:
        require_wandb(self._config)  # the trial does not log there
        return machines.check_versions()

    def _check_data(self) -> str:
        given = self._config
        # Should it fail, the later checks go on with a text that needs no files.
        stand_in = DataConfig(stdlib_chars=STAND_IN_CHARS, mask_documents=given.data.mask_documents)
        self._config = dataclasses.replace(given, data=stand_in, init=InitConfig())
        self._config, found = trial.check_data(given)
        return found

    def _check_mesh(self) -> str:
        config = self._config if self._config.model.vocab_size else with_vocabulary(self._config, None)
        self._programs = programs = TrainingPrograms(config, build_mesh(config.mesh))
        axes = ", ".join(f"{axis}={size}" for axis, size in programs.layout.mesh.shape.items())
        found = f"{programs.model.count_parameters():,} parameters and every batch divide over {axes}."
        return " ".join([found, *programs.layout.unused_axis_warnings()])

    def _check_hosts(self) -> str:
        needed = (
            host_bytes(self._laid_out().sharding_plan, jax.process_count()) if self._passed("mesh") else 0
        )
        return machines.check_hosts(needed)

    def _check_bandwidth(self) -> str:
        sharding_plan = self._laid_out().sharding_plan
        mesh = sharding_plan.layout.mesh
        target = target_of(mesh)
        return devices.check_bandwidth(mesh, axis_speeds(sharding_plan, target) if target else {})

    def _check_storage(self) -> str:
        self._scratch.append(trial.scratch_folder(self._config.run_dir))
        return trial.check_storage(self._config.run_dir, self._scratch[-1])

    def _check_steps(self) -> str:
        mesh = self._laid_out().layout.mesh
        if not self._passed("storage"):
            hosts = peers.all_gather(socket.gethostname())
            require(len(set(hosts)) == 1, _not_tried("storage"))
            self._scratch.append(peers.on_first(lambda: tempfile.mkdtemp(prefix="yalm-check-")))
        self._trainer = self._open.enter_context(
            open_run(trial.trial_config(self._config, self._scratch[-1]))
        )
        found = trial.check_steps(self._config, self._trainer, target_of(mesh), self._on_speed)
        return found if self._passed("data") else f"On stand-in text: {found}"

    def _check_checkpoint(self) -> str:
        for needed in ("storage", "steps"):
            require(self._passed(needed), _not_tried(needed))
        assert self._trainer
        return trial.check_checkpoint(self._trainer)


def _explain(error: Exception) -> str:
    """The cause of a failure, and what to do about it."""
    if isinstance(error, UserError | CheckpointError):
        return str(error)
    cause = f"{type(error).__name__}: {str(error).strip()[:500].rstrip('.')}."
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in cause:
        return f"{cause} Lower micro_batch, set model.remat=full, or use more devices."
    if isinstance(error, OSError):
        return f"{cause} Check the path, its permissions and its free space."
    return f"{cause} If that names no cause of yours, report it with the output of --json."


def _not_tried(failed: str) -> str:
    return f"Not tried. Mend what the check `{failed}` found, and check again."
