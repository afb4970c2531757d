"""A device that fails or runs out of memory, wherever its error comes up."""

import os
import subprocess
import sys
import threading
from unittest import mock

import jax
import pytest

from tests.helpers import events, free_ports
from tests.train.small_runs import arguments, saved, tokens  # noqa: F401
from yalm_jax.cli import failing
from yalm_jax.errors import UserError, exit_status
from yalm_jax.excp.chain.writer import ChainWriter
from yalm_jax.excp.history import History
from yalm_jax.train import loop
from yalm_jax.train.batches import Batcher
from yalm_jax.train.monitor.evaluation import Evaluator
from yalm_jax.train.monitor.metrics import MetricsWriter
from yalm_jax.train.saving import resume

# ruff: noqa: F811
pytestmark = pytest.mark.xdist_group("small_runs")

ECC = "INTERNAL: CUDA error: uncorrectable ECC error encountered\nand a long trace"
NO_MEMORY = "INTERNAL: Failed to launch CUDA kernel: CUDA_ERROR_OUT_OF_MEMORY: out of memory"
FAILS_IN_ONE_PROCESS = """
import sys, jax
from yalm_jax.cli import main
from yalm_jax.train.loop import Trainer

def launch(trainer, *arguments, real=Trainer.run_step):
    if trainer.state.progress.step == 3 and jax.process_index() == int(sys.argv[1]):
        raise jax.errors.JaxRuntimeError(sys.argv[2])
    return real(trainer, *arguments)

Trainer.run_step = launch
main(sys.argv[3:])
"""


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (jax.errors.JaxRuntimeError(ECC), 8),
        (
            jax.errors.JaxRuntimeError(
                "FAILED_PRECONDITION: The program continuator has halted unexpectedly"
            ),
            8,
        ),
        (ValueError(ECC), 8),
        (jax.errors.JaxRuntimeError(NO_MEMORY), 1),
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Attempting to reserve 9G"), 1),
        (jax.errors.JaxRuntimeError("INTERNAL: CUBLAS_STATUS_ALLOC_FAILED"), 1),
        (UserError(ECC), 1),
        (ValueError("a fault of ours"), 1),
    ],
)
def test_only_a_fault_that_may_pass_has_the_status_that_is_relaunched(error, status):
    assert exit_status(error) == status


@pytest.fixture
def train(yalm, tokens, tmp_path, monkeypatch):
    """The command in this process, which it is kept from ending."""
    ended = threading.Event()

    def end(status):
        if threading.current_thread() is threading.main_thread():
            sys.exit(status)
        ended.set()

    monkeypatch.setattr(failing, "_exit", end)
    monkeypatch.setattr(failing, "threading", mock.Mock(Event=threading.Event))
    monkeypatch.setattr(failing, "time", mock.Mock(sleep=lambda _: ended.wait(60)))
    return lambda *overrides, code: yalm("train", *arguments(tokens, tmp_path), *overrides, code=code).err


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (resume, "first_state"),
        (loop.Trainer, "run_step"),
        (MetricsWriter, "_fetch"),
        (Batcher, "prefetch"),
        (Evaluator, "validate"),
        (ChainWriter, "snapshot"),
        (History, "commit"),
    ],
)
def test_a_fault_ends_the_launch_in_a_line_and_is_no_failed_save(train, tmp_path, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, mock.Mock(side_effect=jax.errors.JaxRuntimeError(ECC)))
    log = train(code=8)
    assert log.endswith("again. (INTERNAL: CUDA error: uncorrectable ECC error encountered)\n")
    assert "Traceback" not in log
    assert "was not saved" not in log


def test_a_fault_in_a_probe_ends_the_launch_and_the_exact_state_stays(train, tmp_path, monkeypatch):
    monkeypatch.setattr(Evaluator, "probe", mock.Mock(side_effect=jax.errors.JaxRuntimeError(ECC)))
    assert "ECC" in train("checkpoint.probe_tokens=16", "stop_at=10", code=8)
    assert (saved(tmp_path), events(tmp_path, "save_failed")) == ("10!", [])


@pytest.mark.parametrize(("owner", "name"), [(MetricsWriter, "_fetch"), (ChainWriter, "snapshot")])
def test_running_out_of_memory_is_final_and_names_the_fix(train, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, mock.Mock(side_effect=jax.errors.JaxRuntimeError(NO_MEMORY)))
    assert "lower micro_batch" in train(code=1)


@pytest.mark.parametrize(
    ("rank", "error", "status", "advice"), [(1, ECC, 8, "ECC"), (0, NO_MEMORY, 1, "lower micro_batch")]
)
def test_every_process_ends_with_the_status_of_the_one_that_failed(
    tokens, tmp_path, rank, error, status, advice
):
    command = [sys.executable, "-c", FAILS_IN_ONE_PROCESS, str(rank), error, "train"]
    command += [*arguments(tokens, tmp_path), "mesh.fsdp=2", f"--coordinator=127.0.0.1:{free_ports(1)[0]}"]
    options = {"env": os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, "stderr": subprocess.PIPE, "text": True}
    both = [subprocess.Popen([*command, "--processes=2", f"--process-id={n}"], **options) for n in (0, 1)]
    try:
        logs = [process.communicate(timeout=240)[1] for process in both]
    finally:
        for process in both:
            process.kill()
    assert [process.returncode for process in both] == [status, status], logs
    for log in logs:
        (line,) = [line for line in log.splitlines() if line.startswith("Error")]
        assert line.startswith(f"Error in process {rank}: ")
        assert advice in line
