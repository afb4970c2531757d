"""Exported models in the real `transformers`."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import yalm_jax
from tests.helpers import json_lines
from tests.infer.exports import library, load_model, load_tokenizer, logits_of, random_model
from tests.model.helpers import REFERENCE, SMALL, load_case
from yalm_jax.data.tokenizer import ByteTokenizer
from yalm_jax.model.architecture import PART_KEYS, Architecture

torch = pytest.importorskip("torch", reason="needs the extra `hf`")
pytestmark = pytest.mark.xdist_group("infer")

SCALING = {"rotary_scale": 8, "rotary_original_length": 32, "rotary_low_turns": 0.5, "rotary_high_turns": 3}
EVERY_OPTION = {
    **{"family": "yalm", "kv_heads": 2, "head_size": 12, "norm": "rms", "norm_epsilon": 1e-2},
    **{"activation": "swiglu", "attention_bias": False, "ffn_bias": False, "tied_head": False},
    **{"parallel_residual": True, "qk_norm": True, "rotary_base": 50, "rotary_share": 0.5, **SCALING},
    **{"norm_place": "both", "norm_offset": True, "attention_out_bias": True, "qk_norm_span": "head"},
    **{"attention_scalar": 5, "windows": (3, 0), "rotary_layers": (True,), "window_rotary_base": 7},
    **{"rotary_scaling": "llama3", "yarn_low_turns": 0.5, "yarn_high_turns": 4, "yarn_gain": 1.5},
}
EVERY_EXPERT_OPTION = {
    **{"experts": 5, "active_experts": 3, "expert_ffn": 10, "shared_experts": 2, "router": "softmax"},
    **{"router_normalised": False, "router_scale": 2.5, "router_bias": True},
}
OTHER_CHOICES = {
    **{"activation": "geglu_tanh", "norm_place": "after", "qk_norm_span": "projection", "norm": "layer"},
    **{"windows": (5,), "rotary_layers": (False, True), "window_rotary_base": 0, "rotary_scaling": "yarn"},
}
IDS = np.random.default_rng(0).integers(3, 96, (2, 16))
PADDED_SIZE = 384


def assert_same_logits(exported, folder):
    ours = yalm_jax.load(folder, precision="fp32")(IDS)
    np.testing.assert_allclose(logits_of(exported, IDS), ours, atol=1e-5, rtol=0)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On tensors this small, PyTorch's threads spend their time waiting for one another."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    """An export of each kind, with 258 tokens and more ids."""
    root = tmp_path_factory.mktemp("padded")
    for family in ("yalm", "llama"):
        model = random_model(root / f"our-{family}", ByteTokenizer(), family=family, vocab_size=PADDED_SIZE)
        yalm_jax.export(model, root / family)
    return root


def test_an_export_has_yandexs_logits_tokens_and_greedy_text(yalm, case_b, tmp_path, monkeypatch):
    monkeypatch.setattr("yalm_jax.convert.export.folder.SHARD_BYTES", 300_000)
    yalm("export", case_b, "--out", out := tmp_path / "hf")
    assert len(list(out.glob("model-*.safetensors"))) > 2
    model, tokenizer, (_, _, expected) = load_model(out), load_tokenizer(out), load_case("case_b")
    np.testing.assert_allclose(logits_of(model, expected["tokens"]), expected["logits"], atol=1e-4, rtol=0)
    for case in json.loads((REFERENCE / "expected.json").read_bytes())["encode"]:
        assert tokenizer(case["text"], split_special_tokens="</s>" in case["text"]).input_ids == case["ids"]
        assert tokenizer.decode(case["ids"], skip_special_tokens=True) == case["decoded"]

    rows = json_lines(REFERENCE / "case_b/generate_output.jsonl")[:2]
    batch = tokenizer([row["prefix"] for row in rows], return_tensors="pt", padding=True)
    assert not batch.attention_mask.all()
    for attention in ("sdpa", "eager"):
        model = load_model(out, attn_implementation=attention)
        for options in {}, {"cache_implementation": "static"}, {"use_cache": False}:
            tokens = model.generate(**batch, max_new_tokens=16, **options)
            texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
            assert texts == [row["prefix"] + row["suffix"] for row in rows], (attention, options)
    assert "already exists" in yalm("export", case_b, "--out", out, code=1).err


def test_a_compressed_step_exports_in_any_precision(run, tmp_path):
    (tmp_path / "hf").mkdir()
    inode = (tmp_path / "hf").stat().st_ino
    yalm_jax.export(run / ".." / run.name, tmp_path / "hf", step=8)
    assert (tmp_path / "hf").stat().st_ino == inode  # it may be a mount point
    ours = yalm_jax.load(run, 8, "fp32")(IDS)
    np.testing.assert_allclose(logits_of(load_model(tmp_path / "hf"), IDS), ours, atol=1e-4, rtol=0)
    yalm_jax.export(run, tmp_path / "narrow", step=8, precision="bf16")
    narrow = load_model(tmp_path / "narrow")
    assert narrow.dtype == torch.bfloat16
    np.testing.assert_allclose(logits_of(narrow, IDS), ours, atol=0.05)


@pytest.mark.parametrize(
    "options",
    [EVERY_OPTION, EVERY_OPTION | OTHER_CHOICES, {"activation": "gelu"}, EVERY_OPTION | EVERY_EXPERT_OPTION],
    ids=["every", "others", "ungated", "experts"],
)
def test_a_yalm_exports_with_its_options(tmp_path, options):
    keys = {field.name for field in dataclasses.fields(Architecture)}
    assert {*EVERY_OPTION, *EVERY_EXPERT_OPTION, *SMALL} == {
        key for key in keys if not key.startswith(PART_KEYS)
    }
    yalm_jax.export(random_model(tmp_path / "ours", **options), tmp_path / "hf")
    assert_same_logits(model := load_model(tmp_path / "hf"), tmp_path / "ours")
    uncached, static = (
        model.generate(torch.tensor(IDS), max_new_tokens=4, **cache)
        for cache in ({"use_cache": False}, {"cache_implementation": "static"})
    )
    assert torch.equal(uncached, static)
    model.resize_token_embeddings(100)
    assert logits_of(model, IDS).shape[-1] == 100


@pytest.mark.parametrize(
    "options",
    [
        {"family": "mistral", "windows": (5,), "rotary_scaling": "linear", "rotary_scale": 2},
        {"family": "qwen2", "windows": (5, 0), **SCALING},
        {"family": "qwen3", "head_size": 12, "rotary_scaling": "yarn", **SCALING},
        {"family": "smollm3", "rotary_layers": (False, True), "attention_bias": True},
        {"family": "olmo2"},
        {"family": "olmo3", "windows": (5, 0), "rotary_base": 50, "window_rotary_base": 7, **SCALING},
        {"family": "gemma3", "windows": (0, 5), "attention_scalar": 3, "window_rotary_base": 7},
    ],
    ids=lambda options: options["family"],
)
def test_a_model_that_began_here_exports_as_the_class_of_its_family(tmp_path, options):
    yalm_jax.export(random_model(tmp_path / "ours", kv_heads=2, **options), tmp_path / "hf")
    model = load_model(tmp_path / "hf")
    assert model.config.model_type.startswith(options["family"])
    assert model.get_input_embeddings().padding_idx is None
    assert_same_logits(model, tmp_path / "ours")


def test_embeddings_go_in_and_states_and_attention_weights_come_out(padded):
    model, ids = load_model(padded / "yalm"), torch.tensor(IDS)
    embedded = model.get_input_embeddings()(ids)
    out = model(inputs_embeds=embedded, output_hidden_states=True, output_attentions=True)
    torch.testing.assert_close(out.logits, model(ids, return_dict=False)[0])
    torch.testing.assert_close(out.logits[:, -1:], model(ids, logits_to_keep=1).logits)
    assert [state.shape for state in out.hidden_states] == [(2, 16, 32)] * 3
    assert [weights.shape for weights in out.attentions] == [(2, 4, 16, 16)] * 2
    torch.testing.assert_close(out.attentions[1].tril().sum(-1), torch.ones(2, 4, 16))
    body = load_model(padded / "yalm", "AutoModel")
    torch.testing.assert_close(body(ids).last_hidden_state, out.hidden_states[-1])
    assert torch.equal(
        model.generate(inputs_embeds=embedded, max_new_tokens=4),
        model.generate(ids, max_new_tokens=4)[:, 16:],
    )


def test_gradient_checkpointing_runs_blocks_again_for_the_same_gradients(padded):
    model, ids, calls, gradients = load_model(padded / "yalm").train(), torch.tensor(IDS), [], []
    model.blocks[0].qkv.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(2):
        model.zero_grad()
        model(ids, labels=ids, use_cache=True).loss.backward()
        gradients.append([weight.grad for weight in model.parameters()])
        model.gradient_checkpointing_enable()
    assert len(calls) == 3
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("family", ["yalm", "llama"])
def test_ids_that_pad_the_vocabulary_are_never_sampled_but_added_tokens_are(padded, family):
    model, tokenizer = load_model(padded / family), load_tokenizer(padded / family)

    def possible_ids():
        options = {"do_sample": True, "top_k": 0, "output_scores": True, "return_dict_in_generate": True}
        (scores,) = model.generate(torch.tensor(IDS), max_new_tokens=1, **options).scores
        return scores[0].isfinite().nonzero().flatten().tolist()

    assert possible_ids() == list(range(258))
    model.resize_token_embeddings(pad_to_multiple_of=128)
    assert possible_ids() == list(range(258))
    tokenizer.add_tokens(["<one>", "<two>"])
    before = logits_of(model, IDS)
    model.resize_token_embeddings(len(tokenizer))
    assert possible_ids() == [*range(258), *tokenizer("<one><two>", add_special_tokens=False).input_ids]
    np.testing.assert_allclose(logits_of(model, IDS)[..., :258], before[..., :258], atol=1e-6)


def test_the_trainer_teaches_an_export_new_tokens_and_its_end(case_b, tmp_path):
    pytest.importorskip("accelerate", reason="needs the extra `bench`")
    yalm_jax.export(case_b, tmp_path / "hf")
    transformers, model, tokenizer = library(), load_model(tmp_path / "hf"), load_tokenizer(tmp_path / "hf")
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.add_tokens(["<answer>"])
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64)
    texts = [text + tokenizer.eos_token for text in ("one<answer>yes", "number two<answer>no")]
    steps = {"max_steps": 30, "learning_rate": 1e-2, "gradient_checkpointing": True, "use_cpu": True}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(tmp_path / "work", report_to=[], save_strategy="no", **steps),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=(rows := [tokenizer(text) for text in texts]),
        processing_class=tokenizer,
    )
    trainer.train()
    assert trainer.evaluate(rows)["eval_loss"] < 0.5
    trainer.save_model(tmp_path / "tuned")

    again = load_model(tmp_path / "tuned", device_map="auto", max_memory={"cpu": "1GB"})
    tokenizer = load_tokenizer(tmp_path / "tuned")
    np.testing.assert_array_equal(logits_of(again, IDS), logits_of(model, IDS))
    assert again.generation_config.suppress_tokens == list(range(len(tokenizer), again.config.vocab_size))
    (tokens,) = again.generate(**tokenizer("number two", return_tensors="pt"), max_new_tokens=20)
    assert tokenizer.decode(tokens) == f"<s>{texts[1]}"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "LlamaForCausalLM",
            {"family": "llama", "kv_heads": 2, "head_size": 12, "tied_head": True} | SCALING,
        ),
        ("GPTNeoXForCausalLM", {"family": "neox", "rotary_share": 0.5, "rotary_base": 50}),
    ],
)
def test_a_native_export_has_no_code_and_comes_back_bit_for_bit(yalm, tmp_path, name, options):
    ours = random_model(tmp_path / "ours", ByteTokenizer(), vocab_size=PADDED_SIZE, **options)
    yalm("export", ours, "--out", first := tmp_path / "first")
    assert not list(first.glob("*.py"))
    model = load_model(first)
    assert type(model) is getattr(library(), name)
    assert_same_logits(model, ours)
    assert model.get_input_embeddings().padding_idx is None  # or the end id's row would get no gradient

    yalm("import", first, "--out", tmp_path / "imported")
    yalm("export", tmp_path / "imported", "--out", second := tmp_path / "second")
    for file in ("model.safetensors", "config.json"):
        assert (first / file).read_bytes() == (second / file).read_bytes()
    assert load_tokenizer(first).get_vocab() == load_tokenizer(second).get_vocab()


def test_what_cannot_be_written_is_refused_and_leaves_nothing(yalm, tmp_path):
    ours = random_model(tmp_path / "ours", family="llama", qk_norm=True, rotary_share=0.5)
    said = yalm("export", ours, "--out", tmp_path / "hf", code=1).err
    assert "model.qk_norm" in said
    assert "model.rotary_share" in said
    assert list(tmp_path.iterdir()) == [ours]


def test_exporting_needs_neither_torch_nor_transformers(padded, tmp_path):
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None); import yalm_jax\n"
        "for kind in 'yalm', 'llama': yalm_jax.export(f'{sys.argv[1]}/our-{kind}', f'{sys.argv[2]}/{kind}')"
    )
    subprocess.run([sys.executable, "-c", program, padded, tmp_path], check=True, timeout=120)
    assert "vocab_bias" in safetensors.numpy.load_file(tmp_path / "yalm/model.safetensors")
