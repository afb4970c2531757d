"""`yalm check` as a user runs it."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.helpers import fingerprint
from tests.hosts import make_hosts
from yalm_jax import excp, storage
from yalm_jax.train.saving import resume

SMALL = (
    *("tiny", "precision=fp32", "batch_size=8", "seq_len=32", "model.layers=1", "thermometers.enabled=false"),
    *("data.stdlib_chars=100000", "checkpoint.probe_tokens=0"),
)
ALONE = *SMALL, "mesh.fsdp=1"
CHECKS = (
    *("versions", "devices", "data", "mesh", "hosts", "attention", "arithmetic", "matmul_speed", "bandwidth"),
    *("storage", "steps", "checkpoint"),
)
QUICK_SAVES = "checkpoint.codec=lossless"
DEADLINE = 300


@pytest.fixture
def check(yalm, tmp_path):
    """Gives each check's detail, and asserts which fail and that nothing is left behind."""

    def run(*overrides, failing=()):
        before = fingerprint(tmp_path)
        arguments = *ALONE, f"run_dir={tmp_path}/runs/run", *overrides
        outcome = yalm("check", *arguments, "--json", code=1 if failing else 0)
        report = json.loads(outcome.out)
        assert (report["ok"], fingerprint(tmp_path)) == (not failing, before)
        assert [one["name"] for one in report["checks"]] == list(CHECKS)
        assert [one["name"] for one in report["checks"] if not one["ok"]] == list(failing)
        assert all(one["detail"] in outcome.err for one in report["checks"])
        return {one["name"]: one["detail"] for one in report["checks"]} | {"printed": outcome.err}

    return run


def test_a_sound_setup_passes_beside_a_live_run(check, tmp_path):
    (checkpoints := tmp_path / "runs/run/checkpoints").mkdir(parents=True)
    (checkpoints / "10.orbax-checkpoint-tmp").mkdir()  # a launch would clear it
    with excp.lock(checkpoints):
        details = check()
    assert "6 steps of 8 x 32 tokens" in details["steps"]
    assert re.search(r"A preemption needed [\d.]+ s of grace", details["steps"])
    assert "exact copy restores bit for bit" in details["checkpoint"]
    assert "compressed copy restores" in details["checkpoint"]


@pytest.mark.xdist_group("s3")
def test_nothing_is_left_in_a_bucket(check, bucket):
    storage.write(f"{bucket}/checked/config.yaml", b"steps: 3")
    assert "bit for bit" in check(QUICK_SAVES, f"run_dir={bucket}/checked")["checkpoint"]
    assert storage.files(f"{bucket}/checked") == ["config.yaml"]


def test_missing_data_and_unwritable_storage_do_not_hide_the_steps(check, tmp_path):
    (tmp_path / "runs").write_text("A file where a folder should be.")
    details = check(QUICK_SAVES, f"data.path={tmp_path}/tokens", failing=["data", "storage", "checkpoint"])
    assert "yalm prepare" in details["data"]
    assert "Set run_dir to" in details["storage"]
    assert details["steps"].startswith("On stand-in text: 6 steps")


def test_a_mesh_that_does_not_divide_fails_only_what_needs_it(check):
    details = check("mesh.fsdp=3", failing=["mesh", "attention", "bandwidth", "steps", "checkpoint"])
    assert "Choose sizes whose product is 8" in details["mesh"]


def test_a_loss_that_is_not_finite_fails_the_steps(check, monkeypatch):
    def poisoned(programs, first_state=resume.first_state):
        state = first_state(programs)
        state["params"]["vocab_bias"] *= float("nan")
        return state

    monkeypatch.setattr(resume, "first_state", poisoned)
    assert "The loss of step 1 is nan" in check(QUICK_SAVES, failing=["steps", "checkpoint"])["steps"]


def test_a_disk_that_fills_up_fails_the_checkpoint(check, monkeypatch):
    def write(address, content, write=storage.write):
        if "/default/" in address:
            raise OSError(28, "No space left on device")
        write(address, content)

    monkeypatch.setattr(storage, "write", write)
    details = check(QUICK_SAVES, failing=["checkpoint"])
    assert "No space left on device. Make room" in details["checkpoint"]
    assert details["printed"].index("tokens/s") < details["printed"].index("No space left")
    assert "grace" not in details["steps"]


def test_a_restore_with_one_wrong_number_fails_the_checkpoint(check, monkeypatch):
    def altered(config, tree, kind, real=resume.RunState.from_tree):
        tree["params"]["embedding"] = tree["params"]["embedding"].at[3, 5].multiply(1 + 2**-22)
        return real(config, tree, kind)

    monkeypatch.setattr(resume.RunState, "from_tree", altered)
    assert "restores to other values" in check(QUICK_SAVES, failing=["checkpoint"])["checkpoint"]


def test_a_check_that_hangs_is_reported_and_cleaned_up(tmp_path):
    program = (
        "import sys, time; from yalm_jax import cli; from yalm_jax.check import runner, trial;"
        "runner.DEADLINES['steps'] = 0.5; runner.open_run = lambda _: time.sleep(600); cli.main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", program, "check", *ALONE, f"run_dir={tmp_path}/run", "--json"]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    failed = {one["name"]: one["detail"] for one in json.loads(outcome.stdout)["checks"] if not one["ok"]}
    assert (outcome.returncode, os.listdir(tmp_path)) == (1, [])
    assert list(failed) == ["steps", "checkpoint"], failed
    assert "It has not ended in 0.5 s" in failed["steps"]


def test_sigterm_leaves_nothing_behind(tmp_path):
    command = [sys.executable, "-m", "yalm_jax", "check", *ALONE, f"run_dir={tmp_path}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("ok     storage") for line in process.stdout)
        while not list(tmp_path.glob("*/stdlib-*")) and process.poll() is None:
            time.sleep(0.01)
        process.terminate()
        assert (process.wait(DEADLINE), os.listdir(tmp_path)) == (128 + signal.SIGTERM, [])


def test_a_host_that_lacks_the_data_is_named_and_the_other_checks_go_on(yalm, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(3000)))
    with make_hosts(2, tmp_path) as hosts:
        yalm("prepare", tmp_path / "text.txt", "--tokenizer=bytes", f"--out={hosts[0].home}/tokens")
        (shared := tmp_path / "shared").mkdir()
        job = hosts.launch(
            "check", *SMALL, QUICK_SAVES, "data.path=~/tokens", f"run_dir={shared}/run", "--json"
        )
        assert [process.wait(DEADLINE) for process in job] == [1, 1], hosts[1].log()
    (printed,) = [line for host in hosts for line in host.log().splitlines() if line.startswith("{")]
    checks = json.loads(printed)["checks"]
    (failed,) = [one for one in checks if not one["ok"]]
    assert failed["detail"].startswith(
        f"On process 1 (host1): The token store {hosts[1].home}/tokens does not"
    )
    assert "mesh.fsdp:" in checks[CHECKS.index("bandwidth")]["detail"]
    assert os.listdir(shared) == []
