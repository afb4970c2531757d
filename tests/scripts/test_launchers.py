"""The launchers, with stand-ins for Slurm's commands, gcloud, pip and the trainer."""

import os
import shlex
import shutil
import subprocess
import time
import tomllib

import pytest

from tests.helpers import ROOT
from yalm_jax.errors import DEVICE_FAULT_STATUS

AWKWARD = ["curriculum=[{until: 3}]", "run_dir=it's $(touch oops) `id`; *"]
FINAL, WORTH_A_RETRY = [0, 1, 2, 3, 6, 130], [4, 5, 7, DEVICE_FAULT_STATUS, 134, 137, 139]
GCLOUD = """
cd "$(dirname "$0")/host"
if [ "$4" = scp ]; then cp "$5" .; else exec env -u JAX_COMPILATION_CACHE_DIR bash -c "${8#--command=}"; fi
"""


def write_command(file, body):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/usr/bin/env bash\n{body}\n")
    file.chmod(0o755)


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name, value in {"SLURM_JOB_ID": "7", "MAX_FAILURES": "1", "RELAUNCH_SECONDS": "0"}.items():
        monkeypatch.setenv(name, value)
    for name in ("YALM_VENV", "PYTHON", "SLURM_CPUS_PER_TASK"):
        monkeypatch.delenv(name, raising=False)

    def run(script, *arguments, **commands):
        for name, body in commands.items():
            write_command(tmp_path / name, body)
        command = [ROOT / "scripts" / script, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    return run


@pytest.fixture
def pod(launch, tmp_path):
    """Runs tpu_pod.sh on a slice of one host, which is a folder."""
    shutil.copytree(ROOT / "scripts", tmp_path / "checkout/scripts")
    for name in ("requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path / "checkout")
    git = 'if [ "$3" = archive ]; then tar -czf "${4#--output=}" -C checkout .; fi'

    def run(*arguments, pip="exit 0", yalm="exit 0"):
        for name, body in {"pip": "", "python": pip, "yalm": yalm}.items():
            write_command(tmp_path / "host/yalm-jax/.venv/bin" / name, body)
        return launch("tpu_pod.sh", "pod", "zone-a", *arguments, gcloud=GCLOUD, git=git)

    return run


def test_slurms_dry_run_prints_the_command(launch):
    printed = launch("slurm.sh", "--dry-run", "tiny", *AWKWARD, srun="exit 9").stdout
    assert shlex.split(printed)[-5:] == ["yalm", "train", "tiny", *AWKWARD]


def test_each_slurm_task_gets_its_cores(launch, monkeypatch):
    assert "may get one core" in launch("slurm.sh", "tiny", srun='echo "$@"').stderr
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "12")
    outcome = launch("slurm.sh", "tiny")
    assert ("--cpus-per-task=12 yalm" in outcome.stdout, outcome.stderr) == (True, "")


@pytest.mark.parametrize("status", [*FINAL, *WORTH_A_RETRY, 143])
def test_slurm_requeues_only_what_another_try_can_mend(launch, status):
    requeues = 2 if status == 143 else int(status in WORTH_A_RETRY)
    outcomes = [launch("slurm.sh", "tiny", srun=f"exit {status}", scontrol='echo "$@"') for _ in range(2)]
    assert sum(outcome.stdout == "requeue 7\n" for outcome in outcomes) == requeues
    assert outcomes[1].returncode == (0 if requeues == 2 else status)


@pytest.mark.parametrize("status", [*FINAL, *WORTH_A_RETRY, 143])
def test_a_host_relaunches_only_what_another_try_can_mend(launch, status):
    outcome = launch("relaunch.sh", "yalm", yalm=f"echo launched; exit {status}")
    assert (outcome.returncode, outcome.stdout.count("launched")) == (status, 1 if status in FINAL else 2)


def test_a_stopped_host_waits_for_the_save_and_does_not_relaunch(launch, tmp_path):
    saving = "trap 'sleep 0.2; echo saved; exit 143' TERM; echo launched; while sleep 0.05; do :; done"
    write_command(tmp_path / "yalm", saving)
    with subprocess.Popen([ROOT / "scripts/relaunch.sh", "yalm"], stdout=subprocess.PIPE, text=True) as host:
        assert host.stdout.readline() == "launched\n"
        time.sleep(0.1)
        host.terminate()
        assert (host.communicate(timeout=60)[0], host.returncode) == ("saved\n", 143)


def test_the_pods_hosts_get_the_arguments_as_they_were_typed_at_each_launch(pod, tmp_path):
    fails_once = 'printf "%s\\n" "$@"; [ -e failed ] || { touch failed; exit 4; }'
    assert "Started" in pod("tiny", *AWKWARD, yalm=fails_once).stdout
    lines = (tmp_path / "host/yalm.log").read_text().splitlines()
    assert lines[:5] == lines[6:] == ["train", "--tpu-pod", "tiny", *AWKWARD]


@pytest.mark.parametrize("cache", ["gs://bucket/it's a cache", None])
def test_the_pods_hosts_get_the_compilation_cache(pod, tmp_path, monkeypatch, cache):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", cache or "")
    pod("tiny", yalm='echo "${JAX_COMPILATION_CACHE_DIR-None}"')
    assert (tmp_path / "host/yalm.log").read_text() == f"{cache}\n"


def test_a_failed_install_is_reported_and_tried_again(pod, tmp_path):
    failed = pod("tiny", pip="exit 1")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert not (tmp_path / "host/yalm.log").exists()
    assert "[tpu,gcs]" in pod("tiny", pip='echo "$@"').stdout


def test_a_mistake_in_the_pods_command_is_reported(pod):
    failed = pod("tinny", yalm="echo 'Error: no such config' >&2; exit 1")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "no such config" in failed.stderr


def test_the_pods_dry_run_runs_nothing(launch):
    outcome = launch("tpu_pod.sh", "--dry-run", "pod", "zone-a", "tiny", gcloud="exit 9", git="exit 9")
    assert outcome.returncode == 0
    assert outcome.stdout.count("gcloud compute tpus tpu-vm ssh pod --zone=zone-a --worker=all") == 2


def test_no_extra_mixes_two_versions_of_cuda():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert (extras["cuda13"], extras["cuda12"]) == (["jax[cuda13]"], ["jax[cuda12]"])
