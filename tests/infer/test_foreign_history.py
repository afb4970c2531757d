"""Another trainer's compressed history opens as a model. transformers says what it should predict."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import yalm_jax
from scripts.bench.compression.stand_in_hub import StandInHub
from tests.excp.helpers import history, save_all
from tests.helpers import ROOT
from tests.infer.native import TEXT, random_model, save_tokenizer, torch, transformers
from yalm_jax.cli import main
from yalm_jax.errors import UserError

IDS, STEPS = np.array([[3, 50, 60, 70, 9]]), (10, 20, 30)


def save_series(folder, model, save):
    for step in STEPS:
        for parameter in model.parameters():
            parameter.data += 0.03 * torch.randn(parameter.shape)
        (folder / f"checkpoint-{step}").mkdir(parents=True)
        save(model, folder / f"checkpoint-{step}")
    return folder


def as_the_trainer(model, folder):
    model.save_pretrained(folder)
    save_tokenizer(folder, begins=False)
    state = {n: {"exp_avg": one.data, "exp_avg_sq": one.data**2} for n, one in enumerate(model.parameters())}
    torch.save({"state": state}, folder / "optimizer.pt")


def as_a_pickle(model, folder):
    weights = {f"module._orig_mod.{name}": one for name, one in model.state_dict().items()}
    torch.save(weights, folder / "model.pt")


def in_shards(model, folder):
    from torch.distributed import checkpoint

    with pytest.warns(UserWarning, match="single process"):
        checkpoint.save({"model": model.state_dict()}, checkpoint_id=folder / "pytorch_model_fsdp_0")


@torch.no_grad()
def their_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor(IDS)).logits.numpy()


def our_logits(address, step=None):
    return yalm_jax.load(address, step=step, precision="fp32")(IDS)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A lossy `history`, and in `back` its steps as files again. Their configs come only with those."""
    folder = tmp_path_factory.mktemp("foreign")
    model = random_model("llama", num_key_value_heads=2, tie_word_embeddings=True)
    source = save_series(folder / "source", model, as_the_trainer)
    for command in (
        ["compress", source, "--out", folder / "history", "--bits=3"],
        ["export", folder / "history", "--out", folder / "back", "--format=original", "--steps=all"],
    ):
        with pytest.raises(SystemExit, match="0"):
            main(["ckpt", *map(str, command)])
    return folder


def test_each_step_predicts_as_its_export_does_in_transformers(made):
    for step in STEPS:
        expected = their_logits(made / f"back/checkpoint-{step}")
        np.testing.assert_allclose(our_logits(made / "history", step), expected, atol=2e-5)


def test_eval_generate_and_average_open_it(yalm, made, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    yalm("import", made / "back/checkpoint-20", "--out", imported := tmp_path / "imported")
    rows = list(
        map(json.loads, yalm("eval", made / "history", text, "--steps=all", "--json").out.splitlines())
    )
    assert [row["step"] for row in rows] == list(STEPS)
    assert (
        rows[1]["loss"] == json.loads(yalm("eval", imported, text, "--json").out)["loss"] != rows[0]["loss"]
    )
    options = "--prompt=Return the", "--greedy", "--out-seq-length=4"
    assert (
        yalm("generate", made / "history", "--step=20", *options).out
        == yalm("generate", imported, *options).out
    )

    yalm("ckpt", "average", made / "history", "--steps=all", "--out", tmp_path / "mean")
    models = [transformers.AutoModelForCausalLM.from_pretrained(one) for one in (made / "back").iterdir()]
    for first, *others in zip(*(model.parameters() for model in models), strict=True):
        first.data = (first.data + sum(others).data) / len(models)
    models[0].save_pretrained(tmp_path / "theirs")
    np.testing.assert_allclose(our_logits(tmp_path / "mean"), their_logits(tmp_path / "theirs"), atol=2e-5)
    assert yalm_jax.load(tmp_path / "mean").encode(TEXT) == yalm_jax.load(imported).encode(TEXT)


def test_it_is_published_and_read_without_its_later_steps(yalm, made, tmp_path):
    yalm("ckpt", "copy", made / "history", tmp_path / "public", "--portable")
    with StandInHub().serving() as hub, hub.new_reader():
        hub.publish("org/name", tmp_path / "public")
        np.testing.assert_array_equal(our_logits("hf://org/name", 20), our_logits(made / "history", 20))
        assert not [path for path in hub.requests if "/30/" in path]
        yalm("ckpt", "export", "hf://org/name", "--steps=20", "--format=original", "--out", tmp_path / "back")
        assert (
            "step 20 is lossy" in yalm("export", "hf://org/name", "--step=20", "--out", tmp_path / "hf").err
        )
        our_logits("hf://org/name")
        assert not [path for path, _ in hub.downloads if "exact/state" in path]
    np.testing.assert_array_equal(their_logits(tmp_path / "hf"), their_logits(made / "back/checkpoint-20"))
    for file in (made / "back/checkpoint-20").iterdir():
        assert (tmp_path / "back/checkpoint-20" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize(("model_type", "save"), [("llama", as_a_pickle), ("olmo2", in_shards)])
def test_bare_bf16_weights_open_once_the_history_has_a_config(yalm, tmp_path, model_type, save):
    model = random_model(model_type).to(torch.bfloat16)
    source = save_series(tmp_path / "source", model, save)
    yalm("ckpt", "compress", source, "--out", out := tmp_path / "history", "--codec=lossless")
    with pytest.raises(UserError, match=r"no config\.json in step 30 .* Copy the model's"):
        our_logits(out)
    model.save_pretrained(tmp_path / "last")
    shutil.copy(tmp_path / "last/config.json", out)
    yalm("ckpt", "copy", out, tmp_path / "public", "--portable")
    np.testing.assert_allclose(our_logits(tmp_path / "public"), their_logits(tmp_path / "last"), atol=2e-5)
    (out / "config.json").write_text(json.dumps(model.config.to_dict() | {"model_type": "mamba"}))
    with pytest.raises(UserError, match="mamba"):
        our_logits(out)


def test_a_square_weight_that_was_saved_transposed_is_not_run_as_it_lies(yalm, tmp_path):
    model = random_model("llama")
    query = model.model.layers[0].self_attn.q_proj.weight
    query.data = query.data.T
    source = save_series(tmp_path / "source", model, as_a_pickle)
    yalm("ckpt", "compress", source, "--out", out := tmp_path / "history", "--codec=lossless")
    model.config.save_pretrained(out)
    with pytest.raises(UserError, match=r"q_proj\.weight transposed"):
        our_logits(out)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_config_that_ties_two_stored_tables_must_be_right(yalm, tmp_path, is_tied):
    def save(model, folder):
        torch.save({name: one.clone() for name, one in model.state_dict().items()}, folder / "model.pt")

    model = random_model("llama", tie_word_embeddings=is_tied)
    source = save_series(tmp_path / "source", model, save)
    yalm("ckpt", "compress", source, "--out", out := tmp_path / "history")
    (out / "config.json").write_text(json.dumps(model.config.to_dict() | {"tie_word_embeddings": True}))
    if is_tied:
        assert yalm_jax.load(out, step=20, precision="fp32").kind == "delta"
    else:
        with pytest.raises(UserError, match=r"lm_head\.weight differs"):
            our_logits(out, 20)


def test_each_step_goes_by_its_own_config(yalm, tmp_path):
    source = save_series(
        tmp_path / "source", random_model("gpt_neox"), lambda model, to: model.save_pretrained(to)
    )
    config = json.loads((file := source / "checkpoint-30/config.json").read_text())
    file.write_text(json.dumps(config | {"use_parallel_residual": False}))
    yalm("ckpt", "compress", source, "--out", out := tmp_path / "history", "--codec=lossless")
    for step in (20, 30):
        expected = their_logits(source / f"checkpoint-{step}")
        np.testing.assert_allclose(our_logits(out, step), expected, atol=2e-5)
    refusal = yalm("ckpt", "average", out, "--steps=all", "--out", tmp_path / "mean", code=1)
    assert "describes another model than that of step 30" in " ".join(refusal.err.split())


def test_a_history_that_names_no_model_says_what_does_open_it(tmp_path):
    save_all(tmp_path, history(1))
    with pytest.raises(UserError, match=r"does not say what model it holds.*`yalm ckpt export`"):
        yalm_jax.load(tmp_path)


@pytest.mark.parametrize("layout", ["fsdp", "zero2", "zero3"])
def test_what_fsdp_and_deepspeed_wrote_is_exported_with_their_own_master_weights(yalm, tmp_path, layout):
    shutil.unpack_archive(ROOT / "tests/data/frozen/sharded_samples.tar.xz", tmp_path, filter="data")
    yalm("ckpt", "compress", tmp_path / layout, "--out", out := tmp_path / "history")
    sizes = {"vocab_size": 37, "hidden_size": 10, "intermediate_size": 17, "num_attention_heads": 1}
    transformers.LlamaConfig(tie_word_embeddings=True, num_hidden_layers=1, **sizes).save_pretrained(out)
    yalm("export", out, "--out", tmp_path / "hf")
    exported = safetensors.numpy.load_file(tmp_path / "hf/model.safetensors")
    for name, (expected, *_) in json.loads((tmp_path / f"{layout}-8.json").read_text()).items():
        assert hashlib.sha256(exported[name].tobytes()).hexdigest()[:8] == expected
