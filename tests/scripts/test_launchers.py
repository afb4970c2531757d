"""The launchers, with stand-ins for SLURM's commands and for gcloud."""

import os
import shlex
import subprocess

import pytest

from tests.helpers import ROOT

AWKWARD = ["curriculum=[{until: 3}]", "run_dir=it's $(touch oops) `id`; *"]


@pytest.fixture
def launch(tmp_path):
    def run(script, *arguments, **commands):
        for name, body in commands.items():
            (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
            (tmp_path / name).chmod(0o755)
        environment = os.environ | {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "SLURM_JOB_ID": "7",
            "MAX_FAILURES": "1",
        }
        command = [ROOT / "scripts" / script, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60
        )

    return run


def test_slurms_dry_run_prints_the_command(launch):
    printed = launch("slurm.sh", "--dry-run", "tiny", *AWKWARD, srun="exit 9").stdout
    assert shlex.split(printed)[-5:] == ["yalm", "train", "tiny", *AWKWARD]


@pytest.mark.parametrize(("status", "requeues"), [(0, 0), (1, 0), (3, 0), (143, 2), (4, 1), (134, 1)])
def test_slurm_requeues_only_what_another_try_can_mend(launch, status, requeues):
    outcomes = [launch("slurm.sh", "tiny", srun=f"exit {status}", scontrol='echo "$@"') for _ in range(2)]
    assert sum(outcome.stdout == "requeue 7\n" for outcome in outcomes) == requeues
    assert outcomes[1].returncode == (0 if requeues == 2 else status)


def test_the_pods_hosts_get_the_arguments_as_they_were_typed(launch, tmp_path):
    *_, install, start = launch(
        "tpu_pod.sh", "--dry-run", "pod", "zone-a", "tiny", *AWKWARD, gcloud="exit 9"
    ).stdout.splitlines()
    assert "install.sh tpu,gcs" in install
    *words, remote = shlex.split(start)
    assert words == ["gcloud", "compute", "tpus", "tpu-vm", "ssh", "pod", "--zone=zone-a", "--worker=all"]

    (yalm := tmp_path / "yalm-jax/.venv/bin/yalm").parent.mkdir(parents=True)
    yalm.write_text('#!/usr/bin/env bash\nprintf "%s\\n" "$@"\n')
    yalm.chmod(0o755)
    subprocess.run(["bash", "-c", remote.removeprefix("--command=") + "; wait"], cwd=tmp_path, check=True)
    assert (tmp_path / "yalm.log").read_text().splitlines() == ["train", "--tpu-pod", "tiny", *AWKWARD]
