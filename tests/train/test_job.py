"""Jobs of several real processes on loopback, and runs in a bucket."""

import contextlib
import os
import re
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.helpers import assert_same_bits, events, free_ports, json_lines, programs_of
from tests.hosts import make_hosts
from yalm_jax import storage
from yalm_jax.config.parse import load_config
from yalm_jax.data.stream import Rows
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.tools.inventory import take_inventory
from yalm_jax.train.launch import open_run

SETTINGS = (
    *("precision=fp32", "curriculum=[]", "batch_size=8", "seq_len=32", "micro_batch=1", "model.layers=1"),
    *("steps=3000", "data.stdlib_chars=100000", "eval.every=3000", "checkpoint={every: 10, probe_tokens: 0}"),
)
DEADLINE = 240
NOT_RELAUNCHED = 0, 1, 2, 3, 6, 130


STALLS_AT_STEP_15 = """
import sys, threading
from yalm_jax.cli import main
from yalm_jax.train.loop import Trainer

def stall_for_ever(trainer, *arguments, real=Trainer.run_step):
    if trainer.state.progress.step == 15 and "--process-id=1" in sys.argv:
        threading.Event().wait()
    return real(trainer, *arguments)

Trainer.run_step = stall_for_ever
main()
"""


CLOCK_RUNS_IN_PROCESS_1_ALONE = """
import sys
from yalm_jax.cli import main

main(sys.argv[1:] + ["checkpoint.minutes=1e-9" if "--process-id=1" in sys.argv else "checkpoint.minutes=99"])
"""


def wait_until(condition, processes, log):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, log()
        assert all(process.poll() is None for process in processes), log()
        time.sleep(0.02)


class Job:
    def __init__(self, count, run, *overrides, logs, peer_timeout=60, program=("-m", "yalm_jax")):
        (port,) = free_ports(1)
        command = [sys.executable, *program, "train", "tiny", f"run_dir={run}", *SETTINGS, *overrides]
        command += [
            f"--coordinator=127.0.0.1:{port}",
            f"--processes={count}",
            f"--peer-timeout={peer_timeout}",
        ]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(4 // count)}
        self._logs, self.processes = [logs / f"{port}-{rank}.log" for rank in range(count)], []
        for rank, log in enumerate(self._logs):
            with log.open("w") as file:
                self.processes.append(
                    subprocess.Popen([*command, f"--process-id={rank}"], env=environment, stderr=file)
                )

    def log(self, rank):
        return self._logs[rank].read_text()

    def until(self, path):
        wait_until(path.exists, self.processes, lambda: self.log(0) + self.log(1))

    def statuses(self):
        return [process.wait(DEADLINE) for process in self.processes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture
def job(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        logs = tmp_path_factory.mktemp("logs")
        yield lambda *arguments, **options: stack.enter_context(
            contextlib.closing(Job(*arguments, logs=logs, **options))
        )


def assert_trained_as_one_process(run, tmp_path, *overrides):
    rows = json_lines(run / "metrics.jsonl")
    alone = [f"run_dir={tmp_path / 'alone'}", *SETTINGS, "mesh.fsdp=1", f"stop_at={rows[-1]['step']}"]
    with open_run(load_config("tiny", [*alone, *overrides])) as reference:
        reference.train()
    expected = json_lines(tmp_path / "alone/metrics.jsonl")
    assert [(row["step"], row["position"]) for row in rows] == [
        (row["step"], row["position"]) for row in expected
    ]
    np.testing.assert_allclose(*([row["loss"] for row in one] for one in (rows, expected)), rtol=1e-4)


def test_one_clock_makes_all_processes_save_and_old_steps_go(job, yalm, tmp_path):
    settings = "steps=12", "checkpoint.every=99", "guard.patience=2"
    two = job(2, tmp_path, "hybrid", *settings, program=("-c", CLOCK_RUNS_IN_PROCESS_1_ALONE))
    assert two.statuses() == [0, 0], two.log(0) + two.log(1)
    first, *_, last = events(tmp_path, "save")
    assert (first["step"], first["by_clock"], last["step"]) == (2, True, 12)
    assert [path.name for path in tmp_path.glob("checkpoints/[0-9]*")] == ["12"]
    yalm("ckpt", "verify", tmp_path)


def test_a_job_survives_a_signal_a_kill_and_changes_of_size_and_mesh(job, yalm, tmp_path):
    run = tmp_path / "run"
    two = job(2, run, "hybrid")
    two.until(run / "checkpoints/10")
    two.processes[1].terminate()
    assert two.statuses() == [128 + signal.SIGTERM] * 2
    (stop,) = events(run, "stop")
    assert (run / f"checkpoints/{stop['step']}/exact").exists()
    assert "data=2, fsdp=2" in two.log(0)
    assert "step" not in two.log(1)

    four = job(4, run, "mesh={fsdp: 2, tensor: 2}", peer_timeout=20)
    four.until(run / f"checkpoints/{stop['step'] // 10 * 10 + 10}")
    four.processes[2].kill()
    assert set(four.statuses()).isdisjoint(NOT_RELAUNCHED)
    assert f"Resuming from step {stop['step']} (exact)" in four.log(0)
    # A collective notices at once. In a save the peers only wait, until JAX misses the heartbeats.
    assert re.search("Another process has died|heartbeat", four.log(0) + four.log(1) + four.log(3))

    last = len(json_lines(run / "metrics.jsonl")) + 12
    assert job(2, run, "zero1", f"stop_at={last}", "checkpoint.probe_tokens=256").statuses() == [0, 0]
    assert [event["kind"] for event in events(run, "resume")] == ["exact", "exact"]
    assert_trained_as_one_process(run, tmp_path)
    chain = [entry for entry in take_inventory(f"{run}/checkpoints").checkpoints if entry.item == "default"]
    assert [entry.step for entry in chain] == sorted({*range(10, last, 10), stop["step"], last})
    assert 0 < 3 * chain[-1].divergence < chain[-1].previous_divergence
    yalm("ckpt", "verify", run)


def test_a_mixture_resumes_with_its_experts_on_two_processes(job, yalm, tmp_path):
    run, model = tmp_path / "run", ("model.experts=32", "checkpoint={every: 2, probe_tokens: 256}")
    yalm("train", "tiny", f"run_dir={run}", *SETTINGS, *model, "mesh.fsdp=1", "stop_at=2")
    two = job(2, run, *model, "mesh={fsdp: 1, expert: 4}", "stop_at=4")
    assert two.statuses() == [0, 0], two.log(0) + two.log(1)
    true, lossy = (restore_item(f"{run}/checkpoints/4/{item}")["params"] for item in ("exact", "default"))
    true, lossy = true["blocks"]["mlp"], lossy["blocks"]["mlp"]
    assert_same_bits(lossy["router_bias"], true["router_bias"])
    assert (
        0
        < np.linalg.norm(lossy["expert_out"] - true["expert_out"])
        < 0.1 * np.linalg.norm(true["expert_out"])
    )
    assert_trained_as_one_process(run, tmp_path, *model)


def test_processes_roll_back_and_give_up_together(job, tmp_path):
    assert job(2, tmp_path, "hybrid", "optimizer.lr=1000", "guard.tries=1").statuses() == [3, 3]
    assert len(events(tmp_path, "rollback")) == len(events(tmp_path, "diverged")) == 1


def test_a_frozen_peer_ends_the_job(job, tmp_path):
    two = job(2, tmp_path, "hybrid", peer_timeout=10)
    two.until(tmp_path / "checkpoints/10")
    two.processes[1].send_signal(signal.SIGSTOP)
    assert two.processes[0].wait(DEADLINE) != 0
    assert "heartbeat" in two.log(0)


def test_a_failed_write_on_process_1_is_reported_and_both_go_on(job, tmp_path):
    two = job(2, tmp_path, "zero3")
    two.until(tmp_path / "checkpoints/10/default")
    usual = resource.prlimit(two.processes[1].pid, resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    wait_until(lambda: "was not saved" in two.log(0), two.processes, lambda: two.log(0))
    resource.prlimit(two.processes[1].pid, resource.RLIMIT_FSIZE, usual)
    failed = events(tmp_path, "save_failed")[0]
    assert "Process 1 could not save" in failed["problem"]
    assert "too large" in failed["problem"]
    two.until(tmp_path / f"checkpoints/{failed['step'] + 30}/exact")


def test_the_watchdog_ends_a_job_whose_live_peer_never_enters_the_collective(job, tmp_path):
    two = job(2, tmp_path, "hybrid", "watchdog.seconds=5", program=("-c", STALLS_AT_STEP_15))
    assert two.processes[0].wait(DEADLINE) == 5
    assert "A step has taken over" in two.log(0)
    assert "in _train_until_alarm" in two.log(0)
    assert two.processes[1].wait(DEADLINE) not in NOT_RELAUNCHED


def test_a_network_partition_ends_both_sides(tmp_path):
    run = tmp_path / "run"
    with make_hosts(2, tmp_path) as hosts:
        processes = hosts.launch("train", "tiny", f"run_dir={run}", *SETTINGS, "watchdog.seconds=5")
        wait_until((run / "checkpoints/10/default").exists, processes, hosts[0].log)
        hosts[1].disconnect()
        statuses = [process.wait(DEADLINE) for process in processes]
        assert statuses == [5, 5], hosts[0].log() + hosts[1].log()
        assert all("Every thread's stack is above" in host.log() for host in hosts)


@pytest.mark.xdist_group("s3")
def test_a_run_and_its_tokens_in_a_bucket(job, yalm, bucket, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(3000)))
    yalm("prepare", tmp_path / "text.txt", "--tokenizer=bytes", f"--out={bucket}/tokens")
    run, data = f"{bucket}/run", f"data.path={bucket}/tokens"
    assert job(2, run, "hybrid", data, "stop_at=20").statuses() == [0, 0]

    storage.write(f"{run}/checkpoints/30/default/weights.0", b"cut short")
    train = "train", "tiny", *SETTINGS, data, "mesh.fsdp=1"
    assert "Resuming from step 20 (exact)" in yalm(*train, f"run_dir={run}", "stop_at=40").err
    assert "times" in yalm("data", "batch", run, 3).out
    yalm("rollback", run, "--to=30")
    yalm("report", run, "--out", tmp_path)
    yalm("ckpt", "verify", run)
    assert yalm("ckpt", "ls", run).out.count("delta") == 4  # three steps, and the line of totals

    yalm("ckpt", "verify", f"{run}/abandoned/1")

    for name in ("metrics.jsonl", "events.jsonl", "abandoned/1/metrics.jsonl"):
        storage.copy(f"{run}/{name}", str(tmp_path / "run" / name))
    yalm(*train, f"run_dir={tmp_path / 'alone'}", "stop_at=40")
    rows = json_lines(tmp_path / "run/metrics.jsonl") + json_lines(tmp_path / "run/abandoned/1/metrics.jsonl")
    expected = json_lines(tmp_path / "alone/metrics.jsonl")
    np.testing.assert_allclose(*([row["loss"] for row in one] for one in (rows, expected)), rtol=1e-4)
    assert [
        event["event"] for event in json_lines(tmp_path / "run/events.jsonl") if event["event"] != "save"
    ] == [
        "start",
        "stop",
        "resume",
        "stop",
        "rollback",
    ]


def test_a_process_reads_only_the_rows_of_its_devices(monkeypatch):
    programs, reads = programs_of(*SETTINGS, "batch_size=16", devices=8), []

    class Stream:
        def rows(self, position, rows, length):
            reads.append((position // length, rows))
            return Rows(*np.zeros((3, rows, length), np.int32))

    class SecondOfFour:
        def addressable_devices_indices_map(self, shape, whole=programs.batcher._sharding):
            return dict(list(whole.devices_indices_map(shape).items())[2:4])

    monkeypatch.setattr(programs.batcher, "_sharding", SecondOfFour())
    monkeypatch.setattr("jax.make_array_from_callback", lambda *_: None)
    list(programs.batcher.prefetch(Stream(), [(0, programs.config.stages().final)]))
    assert reads == [(2, 2), (10, 2)]
