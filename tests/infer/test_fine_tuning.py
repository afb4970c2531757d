import re
import shutil

import numpy as np
import pytest
from optax import softmax_cross_entropy_with_integer_labels

import yalm_jax
from tests.helpers import events, json_lines
from tests.infer.conftest import RUN_SETTINGS
from tests.model.helpers import load_case
from yalm_jax.data.store import TokenStore
from yalm_jax.data.stream import TokenStream
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.specs import named_specs
from yalm_jax.run import model_folder

pytestmark = pytest.mark.xdist_group("infer")

SIZES = "model.layers=4 model.hidden=72 model.embed=72 model.heads=6 model.ffn=101"


def test_a_run_starts_from_an_import_on_a_mesh_and_outlives_it(yalm, case_b, tmp_path):
    source = shutil.copytree(case_b, tmp_path / "source")
    (tmp_path / "text.txt").write_text("Return the number of lines.\n" * 200)
    for name, tokenizer in {"tokens": source, "bytes": "bytes"}.items():
        yalm("prepare", tmp_path / "text.txt", "--tokenizer", tokenizer, "--out", tmp_path / name)
    train = "train", "tiny", *RUN_SETTINGS, f"run_dir={tmp_path / 'run'}", f"init.path={source}"
    train += f"data.path={tmp_path / 'tokens'}", "mesh={fsdp: 2, tensor: 2}", "optimizer.lr=1e-9"
    other_data = f"data.path={tmp_path / 'bytes'}", "model.vocab_size=512"
    assert "tokenizer is not that of" in yalm(*train, *other_data, code=1).err
    assert not (tmp_path / "run").exists()

    assert f"has {SIZES}, in place of the config's" in yalm(*train, "stop_at=1").err
    _, _, expected = load_case("case_b")
    logits = yalm_jax.load(tmp_path / "run", precision="fp32")(expected["tokens"])
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
    shutil.rmtree(source)
    yalm(*train, "stop_at=2")
    assert events(tmp_path / "run", "resume")[0]["changed"] == {"stop_at": [1, 2]}


def test_a_run_starts_from_a_compressed_step_and_goes_back_to_it(yalm, run, tmp_path):
    train = "train", "tiny", *RUN_SETTINGS, f"run_dir={tmp_path}", f"init.path={run}", "stop_at=2"
    assert "Starting from step 8" in yalm(*train, "init.step=8").err
    losses = [row["loss"] for row in json_lines(tmp_path / "metrics.jsonl")]
    inputs, targets = TokenStream([TokenStore(next(run.glob("stdlib-*"))).split("train")], 32, 0).read(
        0, 4, 32
    )
    logits = yalm_jax.load(run, 8, "fp32")(inputs)
    assert losses[0] == pytest.approx(
        float(softmax_cross_entropy_with_integer_labels(logits, targets).mean())
    )
    assert "init.step=8, not 4" in yalm(*train, "init.step=4", code=1).err
    yalm("rollback", tmp_path, "--to=0")
    yalm(*train)
    assert [row["loss"] for row in json_lines(tmp_path / "metrics.jsonl")] == losses


def test_a_run_cannot_hide_in_a_models_folder(yalm, tmp_path):
    (tmp_path / "model.json").touch()
    assert "holds model.json" in yalm("train", "tiny", f"run_dir={tmp_path}", code=1).err


def test_a_model_with_pythias_huge_logits_is_warned_of_and_not_rolled_back(yalm, tmp_path):
    config = ModelConfig(layers=1, hidden=16, heads=2, ffn=16, vocab_size=384, family="neox")
    rng, source = np.random.default_rng(0), str(tmp_path / "source")
    for name, spec in named_specs(config).items():
        offset = {"blocks/qkv/bias": np.tile([100, 100, 0], 2).repeat(8), "final_norm/bias": 30}.get(name, 0)
        values = rng.normal(spec.fill + offset, spec.std, spec.shape) + (
            2 if name == "output_embedding" else 0
        )
        model_folder.write_weights(source, name, spec, None, values, "float32")
    model_folder.finish(source, model_folder.describe(config, 32))

    settings = *RUN_SETTINGS, "precision=bf16", "steps=8", "optimizer.lr=1e-9", "checkpoint.codec=lossless"
    outcome = yalm("train", "tiny", *settings, f"init.path={source}", f"run_dir={tmp_path / 'run'}")
    assert re.search(r"attention logits reach 2\d{4}, which bf16 cannot resolve", outcome.err)
    assert not events(tmp_path / "run", "rollback")
    inputs, targets = TokenStream(
        [TokenStore(next(tmp_path.glob("run/stdlib-*"))).split("train")], 32, 0
    ).read(0, 4, 32)
    logits = yalm_jax.load(source, precision="fp32")(inputs)
    assert logits.mean() > 900
    expected = float(softmax_cross_entropy_with_integer_labels(logits, targets).mean())
    assert json_lines(tmp_path / "run/metrics.jsonl")[0]["loss"] == pytest.approx(expected, rel=2e-3)
