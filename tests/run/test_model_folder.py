"""The versions of model.json, which no later field of the program's own classes may change."""

import dataclasses
import json
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from yalm_jax.errors import UserError
from yalm_jax.model.config import ModelConfig
from yalm_jax.run import model_folder
from yalm_jax.run.model_folder import ModelFolder

FROZEN = ROOT / "tests/data/frozen"
SMALL = ModelConfig(layers=2, hidden=8, embed=8, heads=2, ffn=8, vocab_size=16)
OWN = dataclasses.replace(
    SMALL,
    **{"norm_place": "both", "norm_offset": True, "attention_out_bias": False, "qk_norm_span": "projection"},
    **{"attention_scalar": 5, "windows": (3, 0), "rotary_layers": (True, False), "window_rotary_base": 7.0},
    **{"rotary_scaling": "yarn", "yarn_low_turns": 2.0, "yarn_high_turns": 16.0, "yarn_gain": 1.5},
    mlp="squared",
    mlp_options={"power": [2, 2.5]},
    self_attention="local",
    self_attention_options={"window": 4, "kind": "causal", "sinks": True},
)


def opened(folder, description):
    model_folder.finish(str(folder), description)
    return ModelFolder(str(folder))


@pytest.mark.parametrize(
    ("config", "version"), [(SMALL, 2), (OWN, 3), (dataclasses.replace(SMALL, family="gemma3"), 3)]
)
def test_a_model_comes_back_whole_without_the_code_of_its_parts(tmp_path, config, version):
    description = model_folder.describe(config, 32)
    assert description["version"] == version
    assert opened(tmp_path, description).config.architecture == config.architecture


def test_the_frozen_version_3_opens(tmp_path):
    shutil.copy(FROZEN / "model_v3.json", tmp_path / "model.json")
    assert ModelFolder(str(tmp_path)).config.architecture == OWN.architecture


@pytest.mark.parametrize(
    "change",
    [{"layers": 10**9}, {"seq_len": 0}, {"heads": 3}, {"norm": "batch"}, {"qk_norm": 1}, {"version": 3}],
    ids=str,
)
def test_a_damaged_description_is_refused(tmp_path, change):
    with pytest.raises(UserError, match=r"model\.json is damaged: .+ Copy the model again"):
        opened(tmp_path, model_folder.describe(SMALL, 32) | change)


def test_a_field_with_a_default_leaves_stored_folders_readable(tmp_path):
    """It adds one to a copy of the source, as someone who extends it would."""
    source = shutil.copytree(ROOT / "yalm_jax", tmp_path / "yalm_jax")
    last = "\n    def __post_init__(self) -> None:"
    for file in ("model/architecture.py", "model/config.py", "optim/config.py"):
        text = (source / file).read_text()
        assert text.count(last) == 1
        (source / file).write_text(text.replace(last, f"    novelty: int = 0\n{last}"))
    for name in ("model_v2", "run_v2", "run_v3"):
        shutil.unpack_archive(FROZEN / f"{name}.zip", tmp_path / name)
    program = """
import dataclasses, json
from yalm_jax.run import folder, model_folder, record
model = model_folder.ModelFolder("model_v2/model").config
runs = [record.read_record(folder.RunFolder(f"run_v{n}/run")) for n in (2, 3)]
print(json.dumps([model.architecture.novelty, *(run.phases.at(1).config.optimizer.novelty for run in runs)]))
assert model_folder.describe(model, 8)["version"] == 2
model_folder.describe(dataclasses.replace(model, novelty=1), 8)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert json.loads(done.stdout or "null") == [0, 0, 0], done.stderr
    assert "No version of model.json holds model.novelty" in done.stderr  # rather than lose it
