"""What `yalm import` takes and what it refuses. None of it needs PyTorch."""

import json
import shutil
import types

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import yalm_jax
from tests.data.helpers import BYTE_LEVEL
from tests.data.llama_2 import PIPELINES, write_llama_2
from tests.helpers import ROOT, assert_same_bits
from tests.infer.exports import random_model
from tests.model.helpers import REFERENCE
from yalm_jax.convert.hf.config import native_config, read_config
from yalm_jax.convert.hf.tensors import links, native_tensors
from yalm_jax.data.tokenizer import ByteTokenizer, HuggingFaceTokenizer, train_tokenizer
from yalm_jax.errors import UserError
from yalm_jax.model.config import ModelConfig
from yalm_jax.run.model_source import ModelSource

pytestmark = pytest.mark.xdist_group("infer")

SIZES = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 8}
CONFIG = {"model_type": "llama", "vocab_size": 8} | SIZES
TABLE, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def tensors_of(config, dtype=np.float32):
    random = np.random.default_rng(0)
    return {
        name: random.normal(size=shape).astype(dtype)
        for link in links(read_config(config, "it")[0].architecture)
        for name, shape in zip(link.names(0), link.shapes(), strict=True)
    }


def save(folder, config=CONFIG, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors or tensors_of(CONFIG), folder / "model.safetensors")
    return folder


def save_words(folder, *words):
    model = {"type": "BPE", "vocab": {word: number for number, word in enumerate(words)}, "merges": []}
    tokenizers.Tokenizer.from_str(json.dumps({"model": model})).save(str(folder / "tokenizer.json"))


def stored(folder):
    source = ModelSource(folder)
    return dict(native_tensors(source.config.architecture, source.weights(0)))


@pytest.fixture
def imported(yalm, tmp_path):
    """Imports into `out`, and gives the messages on one line. A failure must leave nothing behind."""

    def run(source, code=0):
        before = set(tmp_path.iterdir())
        messages = yalm("import", source, "--out", tmp_path / "out", code=code).err
        assert set(tmp_path.iterdir()) - before == (set() if code else {tmp_path / "out"})
        return " ".join(messages.split())

    return run


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, 'model_type="mamba"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu_new"}, 'hidden_act="gelu_new"'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 'rope_scaling.type="dynamic"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, 'rope_parameters.rope_type="longrope"'),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "lacks low_freq_factor, high_freq_factor"),
        ({"rope_scaling": {"factor": 2.0}}, "rope_scaling.factor=2.0"),
        ({"rope_theta": 10, "rope_parameters": {"rope_theta": 20}}, "both rope_theta=10 and rope_param"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_theta": 1e20}, "rope_theta=1e+20, which must be a positive number up to"),
        ({"rope_interleaved": True}, "rope_interleaved=true"),
        ({"sliding_window": 4}, "sliding_window=4"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gpt_neox", "num_key_value_heads": 1}, "num_key_value_heads=1"),
        ({"hidden_size": "16"}, 'hidden_size="16"'),
        ({"num_attention_heads": 0}, "num_attention_heads=0"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps=NaN"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "kv_heads=3"),
        ({"vocab_size": 2**31 - 1}, f"{TABLE} of shape (8, 16)"),
        ({"mlp_bias": True}, "calls for: model.layers.0.mlp.up_proj.bias"),
        ({"tie_word_embeddings": True}, f"{HEAD} differs"),
    ],
)
def test_a_field_that_we_would_not_follow_is_refused_by_name(imported, tmp_path, change, named):
    assert named in imported(save(tmp_path / "in", CONFIG | change), code=1)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            {"model.layers.0.self_attn.q_norm.weight": np.ones(8, "f4")},
            "no place for: model.layers.0.self_attn.q_norm",
        ),
        ({"scale": np.ones((), "i1")}, "no place for: scale"),
        ({NORM: np.ones(16, "i1")}, f"{NORM} (I8)"),
        ({NORM: np.full(16, np.inf, "f2")}, "not finite"),
    ],
)
def test_so_is_a_tensor(imported, tmp_path, change, named):
    assert named in imported(save(tmp_path / "in", tensors=tensors_of(CONFIG) | change), code=1)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"config.json": None}, "has no config.json"),
        ({"config.json": "[" * 100_000}, "is not JSON"),
        ({"config.json": "[]"}, "not a JSON object"),
        ({"model.safetensors": "a few bytes"}, "cut short or damaged"),
        ({"model.safetensors": None, "pytorch_model.bin": ""}, "save_pretrained"),
        (
            {"model.safetensors": None, "model.safetensors.index.json": '{"weight_map": {"a": "b"}}'},
            "lacks b",
        ),
        (
            {"model.safetensors": None, "model.safetensors.index.json": '{"weight_map": {"a": "../b"}}'},
            "beside it",
        ),
        ({"tokenizer.model": (REFERENCE / "tiny.sp")}, "but the model only 8"),
    ],
)
def test_and_a_bad_file(imported, tmp_path, files, named):
    source = save(tmp_path / "in")
    for name, content in files.items():
        (source / name).unlink(missing_ok=True)
        if content is not None:
            (source / name).write_bytes(
                content.encode() if isinstance(content, str) else content.read_bytes()
            )
    assert named in imported(source, code=1)


@pytest.mark.parametrize("names", [[TABLE], [HEAD], [TABLE, HEAD]])
def test_what_changes_nothing_passes_and_the_types_are_kept(imported, tmp_path, names):
    config = CONFIG | {"tie_word_embeddings": True, "rope_scaling": None, "sliding_window": None}
    config |= {
        "rope_interleaved": False,
        "_name_or_path": "a",
        "torch_dtype": "bfloat16",
        "pretraining_tp": 2,
    }
    tensors = tensors_of(config, ml_dtypes.bfloat16) | {NORM: np.ones(16, "f4")}
    saved = {name: values for name, values in tensors.items() if name != TABLE} | dict.fromkeys(
        names, tensors[TABLE]
    )
    saved["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, "f4")
    assert "has no tokenizer.json" in imported(save(tmp_path / "in", config, saved))
    assert_same_bits(stored(tmp_path / "out"), tensors)


@pytest.mark.parametrize(
    ("words", "stops", "ends"),
    [
        (["a", "<s>", "</s>", "<turn>"], [3, 2], (1, 2)),
        (["a", "<s>", "</s>", "<turn>"], [3], (1, 2)),
        (["<|endoftext|>", "a", "</s>"], [2], (2, 2)),
        (["a", "b", "<done>"], [2], (2, 2)),
    ],
)
def test_documents_end_with_a_usual_token_or_else_where_the_model_stops(
    imported, tmp_path, words, stops, ends
):
    save_words(source := save(tmp_path / "in", CONFIG | {"eos_token_id": stops}), *words)
    assert "Warning" not in imported(source)
    tokenizer = ModelSource(tmp_path / "out").tokenizer
    assert ((tokenizer.bos, tokenizer.eos), list(tokenizer.stop_ids)) == (ends, stops)
    assert tokenizer.content == (source / "tokenizer.json").read_bytes()


def test_no_end_token_is_made_up_for_a_trained_model(imported, tmp_path):
    save_words(source := save(tmp_path / "in"), "a", "b")
    assert "is left out" in imported(source)
    assert ModelSource(tmp_path / "out").tokenizer is None


@pytest.mark.parametrize("adds", [True, False])
def test_a_sentencepiece_model_is_kept_with_its_option(imported, tmp_path, adds):
    config = CONFIG | {"vocab_size": 1024}
    shutil.copy(REFERENCE / "tiny.sp", save(tmp_path / "in", config, tensors_of(config)) / "tokenizer.model")
    (tmp_path / "in/tokenizer_config.json").write_text(json.dumps({"add_bos_token": adds}))
    imported(tmp_path / "in")
    assert ModelSource(tmp_path / "out").prepends_begin is adds
    model = yalm_jax.load(tmp_path / "out")
    (begin,) = model.encode("")
    assert (model.encode("a")[0] == begin) is adds


@pytest.mark.parametrize(
    "make_tokenizer",
    [
        lambda: train_tokenizer((ROOT / "LICENSE").read_text().splitlines(), 400),
        lambda: HuggingFaceTokenizer(json.dumps(BYTE_LEVEL).encode(), "A test's vocabulary"),
        ByteTokenizer,
    ],
    ids=["sentencepiece", "json", "bytes"],
)
def test_an_export_comes_back_with_its_own_tokenizer_unless_that_was_edited(yalm, tmp_path, make_tokenizer):
    """Stores and runs know a tokenizer by its bytes."""
    tokenizer, export = make_tokenizer(), tmp_path / "export"
    ours = random_model(tmp_path / "ours", tokenizer, family="llama", layers=1, vocab_size=1024)
    description = json.loads((ours / "model.json").read_text()) | {"prepend_begin": False}
    (ours / "model.json").write_text(json.dumps(description))
    yalm_jax.export(ours, export)
    yalm("import", export, "--out", tmp_path / "again")
    again = ModelSource(tmp_path / "again")
    assert (again.tokenizer.content, again.prepends_begin) == (tokenizer.content, False)

    edited = json.loads((export / "tokenizer.json").read_text()) | {"normalizer": {"type": "Lowercase"}}
    (export / "tokenizer.json").write_text(json.dumps(edited))
    yalm("import", export, "--out", tmp_path / "edited")
    assert json.loads(ModelSource(tmp_path / "edited").tokenizer.content) == edited


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer.model", "model.safetensors"])
@pytest.mark.parametrize(
    ("content", "said"),
    [("", "is empty"), ("version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer")],
    ids=["empty", "pointer"],
)
def test_a_file_that_was_not_downloaded_is_named_as_such(imported, tmp_path, name, content, said):
    (save(tmp_path / "in") / name).write_text(content)
    assert f"{name} {said}" in imported(tmp_path / "in", code=1)


def test_a_hub_name_is_read_at_one_commit_and_refused_before_its_weights(imported, tmp_path, monkeypatch):
    snapshot, asked = save(tmp_path / "commit", CONFIG | {"sliding_window": 4}), []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        if not (snapshot / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return snapshot / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    imported("org/model", code=1)
    assert asked == [("org/model", "config.json", None)]
    save(snapshot)
    imported("org/model")
    assert asked[-1] == ("org/model", "model.safetensors", "commit")


@pytest.mark.parametrize("status", [404, 503])
def test_a_mirror_gives_every_template_and_only_its_404_is_a_missing_file(
    imported, tmp_path, monkeypatch, status
):
    save_words(remote := save(tmp_path / "remote"), "a", "</s>")
    templates = {"chat_template.jinja": "a", "additional_chat_templates/rag.jinja": "b"}
    (remote / "additional_chat_templates").mkdir()
    (snapshot := tmp_path / "commit/additional_chat_templates").mkdir(parents=True)
    for name, text in templates.items():
        (remote / name).write_text(text)

    def download(repository, name, revision):
        if (remote / name).exists():
            return shutil.copy(remote / name, snapshot.parent / name)
        answer = OSError()
        answer.response = types.SimpleNamespace(status_code=status)
        raise huggingface_hub.errors.LocalEntryNotFoundError(name) from answer

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name, revision: [*templates, "README.md"])
    if status == 404:
        imported("org/model")
        assert ModelSource(tmp_path / "out").carried.templates == {"default": "a", "rag": "b"}
    else:
        assert "the hub gave no tokenizer_config.json" in imported("org/model", code=1)


def test_a_hub_that_is_out_of_reach_is_not_taken_for_a_missing_file(imported):
    assert "the hub gave no config.json" in imported("org/model", code=1)  # the tests run offline


def test_a_hugging_face_folder_is_pointed_to_the_import(yalm, tmp_path):
    assert "`yalm import " in " ".join(yalm("generate", save(tmp_path), "--prompt=a", code=1).err.split())


@pytest.mark.parametrize(
    "options",
    [
        {"family": "llama", "norm": "layer", "activation": "gelu", "qk_norm": True, "rotary_share": 0.5},
        {"family": "llama", "parallel_residual": True, "heads": 7, "head_size": 64},
        {"family": "neox", "kv_heads": 2, "head_size": 32, "ffn_bias": False, "activation": "swiglu"},
    ],
)
def test_each_option_that_a_class_lacks_is_named(options):
    with pytest.raises(UserError, match="cannot express") as refusal:
        native_config(ModelConfig(vocab_size=8, **options).architecture)
    has = {"family", "head_size"} if options["family"] == "llama" else {"family"}
    assert {key for key in options if f"model.{key}=" in str(refusal.value)} == options.keys() - has


def test_the_frozen_version_2_model_opens(tmp_path):
    """Its expected logits are those of transformers."""
    shutil.unpack_archive(ROOT / "tests/data/frozen/model_v2.zip", tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    model = yalm_jax.load(tmp_path / "model", precision="fp32")
    np.testing.assert_allclose(model(model.encode(expected["text"])), expected["logits"], atol=1e-5)
    assert ModelSource(tmp_path / "model").prepends_begin is True


def test_legacy_comes_with_the_tokenizer(imported, tmp_path):
    write_llama_2(save(tmp_path / "in"), PIPELINES[0], {"tokenizer_class": "LlamaTokenizer", "legacy": True})
    imported(tmp_path / "in")
    assert ModelSource(tmp_path / "out").tokenizer.encode_as_transformers("a</s>b") == [6, 2, 7]
