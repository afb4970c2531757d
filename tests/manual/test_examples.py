"""The examples run as they are, and their parts work together in the commands, on several processes."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import ROOT, events, json_lines, values
from tests.train.test_job import SETTINGS, job  # noqa: F401

EXAMPLES = sorted(ROOT.glob("examples/*.py"))
PLUGINS = [f"--plugin={file}" for file in EXAMPLES]
OWN_PARTS = (
    *("model.mlp=soft_experts", "model.loss=focal", "optimizer.name=signum", "optimizer.lr=2e-3"),
    *("data.path=source://sums:2", "data.mask_documents=true", "steps=12", "checkpoint.every=4"),
)


def command(*arguments, folder, code=0):
    """Runs Python in a process of its own, where no part is registered yet."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done


@pytest.mark.parametrize("name", ["mlp", "optimizer", "loss", "data"])
def test_an_example_is_short_and_learns_from_any_folder(name, tmp_path):
    file = ROOT / f"examples/own_{name}.py"
    assert len(file.read_text().splitlines()) < 80
    first_line = command(file, folder=tmp_path).stdout.splitlines()[0]
    assert float(first_line.split()[-1].rstrip(".")) < np.log(384) - 0.1
    assert not list(tmp_path.iterdir())


def test_all_parts_together_train_on_two_processes_as_on_one_and_serve_the_commands(job, tmp_path):  # noqa: F811
    def yalm(*arguments, code=0):
        return command("-m", "yalm_jax", *arguments, folder=tmp_path, code=code)

    run, alone = tmp_path / "run", tmp_path / "alone"
    two = job(2, run, "mesh={fsdp: 2, tensor: 2}", *OWN_PARTS, *PLUGINS, "stop_at=8")
    assert two.statuses() == [0, 0], two.log(0) + two.log(1)
    train = "train", "tiny", *SETTINGS, *OWN_PARTS
    assert "--plugin" in yalm(*train, f"run_dir={run}", code=1).stderr
    yalm(*train, *PLUGINS, f"run_dir={run}")
    yalm(*train, *PLUGINS, f"run_dir={alone}")
    assert [event["kind"] for event in events(run, "resume")] == ["exact"]
    for key in ("loss", "loss/router_entropy", "lr"):
        np.testing.assert_allclose(*([row[key] for row in values(one)] for one in (run, alone)), rtol=2e-3)

    listed = json.loads(yalm("ckpt", "ls", run, "--json").stdout)["checkpoints"]
    assert {one["step"] for one in listed if one["kind"] == "delta"} == {4, 8, 12}
    evaluated = json.loads(yalm("eval", run, *PLUGINS, "--json").stdout)
    assert evaluated["loss"] == pytest.approx(json_lines(run / "metrics.jsonl")[-1]["val_loss"], rel=0.05)
    plan = json.loads(
        yalm("plan", run / "config.yaml", "--target=h100:1", *PLUGINS, "mesh={}", "--json").stdout
    )
    assert plan["memory"]["optimizer"] == 4 * plan["parameters"]  # Signum has one moment
    assert "soft_experts" in yalm("export", run, "--out=exported", *PLUGINS, code=1).stderr
    assert not (tmp_path / "exported").exists()
