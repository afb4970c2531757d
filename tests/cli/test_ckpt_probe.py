"""`yalm ckpt compress` on series whose model it can run. PyTorch says how true the restores are."""

import copy
import json
import shutil

import numpy as np
import pytest

from tests.excp.helpers import manifest_of
from tests.infer.native import TEXT, random_model, save_tokenizer, torch, transformers
from yalm_jax.convert import probe

pytestmark = pytest.mark.xdist_group("probe")

TABLE = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """Three steps far apart. Half of the embedding's rows never change, and one matrix is pruned."""
    folder = tmp_path_factory.mktemp("series") / "run"
    model = random_model("llama", hidden_size=64, intermediate_size=96)
    for step in (1, 2, 3):
        for name, parameter in model.named_parameters():
            moved = parameter.data[48:] if name == TABLE else parameter.data
            moved += 0.03 * torch.randn(moved.shape)
        model.model.layers[0].mlp.up_proj.weight.data[:, ::3] *= torch.arange(96)[:, None] % 2
        model.save_pretrained(folder / f"checkpoint-{step}")
    save_tokenizer(folder, begins=False)
    return folder


@pytest.fixture
def source(series, tmp_path):
    return shutil.copytree(series, tmp_path / "run")


def compress(yalm, source, *options):
    out = source.with_name("history")
    outcome = yalm("ckpt", "compress", source, "--out", out, "--exact=0", *options)
    return json.loads(yalm("ckpt", "ls", out, "--json").out)["checkpoints"], outcome.err


def pairs(yalm, source, series):
    """Each step's true model and its restored one."""
    back = source.with_name("back")
    yalm("ckpt", "export", source.with_name("history"), "--out", back, "--format=original", "--steps=all")
    for step in sorted(series.glob("checkpoint-*")):
        shutil.copy(step / "config.json", back / step.name)
        yield [transformers.AutoModelForCausalLM.from_pretrained(one) for one in (step, back / step.name)]


@torch.no_grad()
def kl(true, other):
    ids = torch.randint(96, (256, 32), generator=torch.Generator().manual_seed(0))
    true, other = (model(ids).logits.log_softmax(-1) for model in (true, other))
    return float((true.exp() * (true - other)).sum(-1).mean())


def test_every_step_is_probed_unasked_and_keeps_its_structure(yalm, source, series):
    steps, _ = compress(yalm, source)
    assert [step["kind"] for step in steps] == ["key", "delta", "delta"]
    for step, (true, restored) in zip(steps, pairs(yalm, source, series), strict=True):
        assert 0.005 < step["divergence"] * (4 if step["kind"] == "key" else 1) <= 0.017
        assert step["divergence"] == pytest.approx(kl(true, restored), rel=0.3)
        true, restored = true.state_dict(), restored.state_dict()
        errors = {name: float((restored[name] - true[name]).norm() / true[name].norm()) for name in true}
        assert step["error"] == pytest.approx(max(errors.values()), rel=0.01)
        assert torch.equal(restored[TABLE][:48], true[TABLE][:48])
        assert all(torch.equal(restored[name] == 0, true[name] == 0) for name in true)


def test_a_shard_codes_its_first_step_by_the_next_shards(yalm, source):
    out = source.with_name("history")
    yalm("ckpt", "compress", source, "--out", out, "--exact=0", "--shard=0/2")
    steps, _ = compress(yalm, source, "--shard=1/2")
    assert [step["kind"] for step in steps] == ["key", "key", "delta"]
    assert all(0 < step["divergence"] <= 0.017 for step in steps)


def test_without_a_config_it_says_so_and_keeps_the_safe_bound(yalm, source):
    for config in source.glob("*/config.json"):
        config.unlink()
    (first, *later), said = compress(yalm, source)
    assert said.count("is not probed, because it has no config.json") == 1
    assert not first["error"]
    assert all(step["divergence"] is None and 0.01 < step["error"] <= 0.015 for step in later)


def test_a_transposed_tensor_is_not_taken_for_another_model(yalm, source):
    name = "model.layers.1.self_attn.q_proj.weight"
    for step in source.glob("checkpoint-*"):
        weights = transformers.AutoModelForCausalLM.from_pretrained(step).state_dict()
        weights[name] = weights[name].T.contiguous().T
        torch.save(weights, step / "pytorch_model.bin")
        (step / "model.safetensors").unlink()
    steps, said = compress(yalm, source)
    assert f"holds {name} transposed" in " ".join(said.split())
    assert not any(step["divergence"] for step in steps)


def test_one_config_beside_the_steps_serves_them_all_and_max_error_tightens_the_bound(yalm, source):
    for config in source.glob("*/config.json"):
        config.replace(source / "config.json")
    steps, _ = compress(yalm, source, "--max-error", 0.002)
    assert all(step["divergence"] > 0 and 0.001 < step["error"] <= 0.002 for step in steps)


def test_a_lone_step_and_the_first_under_a_budget_stay_exact(yalm, source):
    (first, *later), _ = compress(yalm, source, "--bits", 2)
    assert not first["error"]
    assert all(step["divergence"] > 0 for step in later)
    for folder in (source.with_name("history"), source / "checkpoint-2", source / "checkpoint-3"):
        shutil.rmtree(folder)
    assert not compress(yalm, source)[0][0]["error"]


def test_a_step_that_has_diverged_is_not_probed_and_spoils_no_other(yalm, source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source / "checkpoint-2")
    broken = copy.deepcopy(model)
    broken.model.norm.weight.data[3] = np.nan
    broken.save_pretrained(source / "checkpoint-2")
    steps, said = compress(yalm, source)
    assert "step 2 is not probed" in said
    assert all((step["error"] or 0) <= 0.015 for step in steps)
    assert manifest_of(source.with_name("history"), 2).leaves["params", "model.norm.weight"].coding == "exact"


def test_the_text_is_written_anew_only_once_the_model_has_moved(yalm, source, monkeypatch):
    written, write = [], probe.Model.write_text
    monkeypatch.setattr(probe.Model, "write_text", lambda *given: written.append(1) or write(*given))
    model = transformers.AutoModelForCausalLM.from_pretrained(source / "checkpoint-3")
    for step in (4, 5):
        model.lm_head.weight.data *= 1.01
        model.save_pretrained(source / f"checkpoint-{step}")
    compress(yalm, source)
    assert len(written) == 3


def test_a_users_text_takes_the_place_of_the_models_own(yalm, source, monkeypatch):
    monkeypatch.delattr(probe.Model, "write_text")
    words = np.random.default_rng(0).choice(TEXT.split(), 4000)
    (text := source.with_name("text.txt")).write_text(" ".join(words))
    steps, _ = compress(yalm, source, "--probe-text", text)
    assert all(0.01 < step["divergence"] <= 0.017 for step in steps[1:])


@pytest.mark.parametrize(
    ("removed", "options", "said"),
    [
        ("*/config.json", [], "of no use for step 1, because it has no config.json"),
        ("tokenizer*", [], "needs the model's tokenizer"),
        ("nothing", ["--codec=paper"], "paper uses no probe"),
        ("../text.txt", [], "text.txt"),
    ],
)
def test_a_text_that_cannot_be_used_is_refused_before_anything_is_written(
    yalm, source, removed, options, said
):
    (text := source.with_name("text.txt")).write_text(TEXT * 100)
    for file in source.glob(removed):
        file.unlink()
    out = source.with_name("history")
    outcome = yalm("ckpt", "compress", source, "--out", out, "--probe-text", text, *options, code=1)
    assert said in " ".join(outcome.err.split())
    assert not out.exists()
