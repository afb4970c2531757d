import json
import shutil

import numpy as np
import pytest
from optax import softmax_cross_entropy_with_integer_labels

import yalm_jax
from tests.helpers import events, json_lines
from tests.infer.conftest import RUN_SETTINGS
from tests.model.helpers import load_case
from yalm_jax.config.parse import load_config
from yalm_jax.data.store import TokenStore
from yalm_jax.data.stream import TokenStream
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.specs import named_specs
from yalm_jax.run import model_folder
from yalm_jax.run.start import with_start_architecture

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
    inputs, targets = TokenStream([TokenStore(next(run.glob("stdlib-*"))).split("train")], 32, 0).rows(
        0, 4, 32
    )[:2]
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


def write_model(folder, layers=1, **more):
    """A GPT-NeoX whose attention and output logits are as large as Pythia's."""
    config = ModelConfig(layers=layers, hidden=16, heads=2, ffn=16, vocab_size=384, family="neox")
    offsets = {
        "blocks/qkv/bias": np.tile([100, 100, 0], 2).repeat(8),
        "final_norm/bias": 30,
        "output_embedding": 2,
    }
    rng = np.random.default_rng(0)
    for name, spec in named_specs(config).items():
        values = rng.normal(spec.fill + offsets.get(name, 0), spec.std, spec.shape)
        model_folder.write_weights(str(folder), name, spec, None, values, "float32")
    model_folder.finish(str(folder), model_folder.describe(config, 512) | more)
    return folder


@pytest.fixture(scope="module")
def continued(tmp_path_factory):
    root = tmp_path_factory.mktemp("continued")
    source = write_model(root / "source", prepend_begin=False)
    settings = *RUN_SETTINGS, "precision=bf16", "steps=8", "optimizer.lr=1e-9", "checkpoint.codec=lossless"
    yalm_jax.fit("tiny", *settings, f"init.path={source}", f"run_dir={root / 'run'}")
    return source, root / "run"


def test_a_continued_model_keeps_its_length_and_its_prompts(yalm, continued, tmp_path):
    yalm("ckpt", "average", continued[1], "--steps=all", "--out", tmp_path / "mean")
    for name, model in {"run": continued[1], "mean": tmp_path / "mean"}.items():
        assert yalm_jax.load(model, precision="fp32").encode("a") == [ord("a")]
        yalm_jax.export(model, out := tmp_path / f"{name}-hf")
        assert json.loads((out / "config.json").read_text())["max_position_embeddings"] == 512


def test_a_plan_is_for_the_model_that_is_named_whatever_the_run_folder_holds(yalm, continued, tmp_path):
    def layers(source):
        settings = f"init.path={source}", f"run_dir={continued[1]}", "--target=h100", "--json"
        return json.loads(yalm("plan", "tiny", *settings).out)["tensors"][0]["shape"][0]

    other = write_model(tmp_path, layers=3)
    assert [layers(continued[0]), layers(other)] == [1, 3]
    refusal = yalm("train", "tiny", f"init.path={other}", f"run_dir={continued[1]}", code=1)
    assert "Choose another run_dir" in refusal.err


def test_only_the_rotary_frequencies_may_differ_from_the_models(continued, caplog):
    settings = f"init.path={continued[0]}", "model={rotary_base: 5e5, norm: rms}", "run_dir=absent"
    shape = with_start_architecture(load_config("tiny", settings)).model.architecture
    assert (shape.rotary_base, shape.norm) == (5e5, "layer")
    assert "model.rotary_base=10000.0, but the run takes" in caplog.text


def test_huge_logits_are_neither_rolled_back_nor_rounded_away(continued):
    source, run = continued
    assert events(run, "rollback") == []
    store = TokenStore(next(run.glob("stdlib-*")))
    inputs, targets = TokenStream([store.split("train")], 32, 0).rows(0, 4, 32)[:2]
    logits = yalm_jax.load(source, precision="fp32")(inputs)
    assert logits.mean() > 900
    expected = float(softmax_cross_entropy_with_integer_labels(logits, targets).mean())
    assert json_lines(run / "metrics.jsonl")[0]["loss"] == pytest.approx(expected, rel=2e-3)
