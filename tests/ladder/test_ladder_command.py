import json
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, events, json_lines

SMALL = (
    *("precision=fp32", "curriculum=[]", "model={family: llama, layers: 1, hidden: 8, heads: 1, ffn: 16}"),
    *("batch_size=4", "seq_len=16", "optimizer={name: adamw, lr: 0.03}", "thermometers.enabled=false"),
    *("checkpoint={every: 1000, codec: lossless, probe_tokens: 0}", "eval.every=1000"),
)


def start(*arguments, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-m", "yalm_jax", *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def printed(process):
    out, _ = process.communicate()
    assert process.returncode == 0
    return out


def test_two_shards_train_each_run_once_and_forecast_a_model_that_trains(yalm, tmp_path):
    yalm("prepare", ROOT / "yalm_jax/**/*.py", "--tokenizer=bytes", "--out", tmp_path / "tokens")
    command = (
        "ladder",
        "tiny",
        *SMALL,
        "data.path=tokens",
        "--widths=8,12,16",
        "--forecast=20",
        "--out=ladder",
    )
    command += "--tokens-per-parameter=4", "--json"
    shards = [start(*command, f"--shard={index}/2", folder=tmp_path) for index in range(2)]
    records = [json.loads(printed(shard)) for shard in shards]
    record = json.loads((tmp_path / "ladder/ladder.json").read_text())
    assert record in records
    runs = [folder for folder in (tmp_path / "ladder").iterdir() if folder.is_dir()]
    assert len(runs) == len(record["sweep"]) + 5
    assert all(len(events(run, "start")) == 1 and not events(run, "resume") for run in runs)

    forecast = record["forecast"]
    printed(start("train", forecast["config"], folder=tmp_path))
    last = json_lines(f"{forecast['run_dir']}/metrics.jsonl")[-1]
    assert last["tokens"] == forecast["tokens"]
    assert last["val_loss"] == pytest.approx(forecast["loss"], rel=0.05)
