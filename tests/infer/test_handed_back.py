"""What a model came with, transformers finds again in its export, whatever happened to it in between."""

import json
import random

import pytest

import yalm_jax
from tests.infer.exports import load_tokenizer
from tests.infer.sources import (
    ADDED,
    END,
    LINES,
    PAD,
    START,
    TEMPLATE,
    TEXTS,
    TOOL,
    added,
    byte_level,
    chat_model,
    like_llama_2,
    model_files,
    seen,
    write,
)
from yalm_jax.convert.hf.classes import CLASSES
from yalm_jax.convert.hf.importing import import_model
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.tokenizer import open_tokenizer
from yalm_jax.errors import UserError
from yalm_jax.run.model_source import ModelSource

pytestmark = pytest.mark.xdist_group("infer")

MODEL_TYPES = list(CLASSES)
SETTINGS = (
    *("steps=2", "precision=fp32", "curriculum=[]", "batch_size=2", "seq_len=64", "mesh.fsdp=1"),
    *("optimizer.warmup=1", "eval.tokens=64", "checkpoint={every: 1, probe_tokens: 0, codec: lossless}"),
)
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.05}


@pytest.fixture(autouse=True)
def _unmeasured(monkeypatch):
    """To measure a model in bf16 would take most of these tests' time."""
    monkeypatch.setattr("yalm_jax.run.model_folder.has_room", lambda config: False)


def random_source(model_type, chance):
    """The files of a chat model, each thing in one of the places where it may be."""

    def some(values):
        return {key: value for key, value in values.items() if chance.random() < 0.5}

    def ids():
        stops = chance.choice([ADDED[END], [ADDED[END], 0], [0, ADDED[TOOL], ADDED[END]]])
        return {"eos_token_id": stops} | some({"bos_token_id": 1, "pad_token_id": ADDED[PAD]})

    files = model_files(model_type, **ids(), **some({"use_cache": False, "initializer_range": 0.04}))
    if chance.random() < 0.7:
        files["generation_config.json"] = ids() | chance.choice([{}, SAMPLING, {"suppress_tokens": [5]}])
    else:
        files["config.json"] |= chance.choice([{}, SAMPLING])
    kind = chance.choice(["json", "json", "begins", "sentencepiece", "merges", "none"])
    if kind == "none":
        return files

    options = some({"padding_side": "left", "truncation_side": "left", "model_max_length": 99})
    if kind == "sentencepiece" and model_type in ("llama", "gpt_neox", "gemma3_text", "mistral", "mixtral"):
        files["tokenizer.model"] = like_llama_2()
        options |= {"tokenizer_class": "LlamaTokenizer"} | some({"legacy": True, "add_bos_token": True})
    elif kind == "merges" and model_type in ("llama", "qwen2", "qwen3", "qwen3_moe"):
        model = byte_level()["model"]
        files |= {"vocab.json": model["vocab"], "merges.txt": "\n".join(map(" ".join, model["merges"]))}
        options["tokenizer_class"] = "Qwen2Tokenizer"
    else:
        files["tokenizer.json"] = byte_level("<|start|>" if kind == "begins" else None, chance.random() < 0.5)
        options["tokenizer_class"] = chance.choice(
            ["PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"]
        )

    named = {"eos_token": END} | some({"bos_token": chance.choice([START, None]), "pad_token": PAD})
    named |= some({"additional_special_tokens": [START]})
    if chance.random() < 0.5:
        options |= named | {"added_tokens_decoder": {number: added(name) for name, number in ADDED.items()}}
    else:
        files |= {"special_tokens_map.json": named, "added_tokens.json": ADDED}
    several = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "/tools"}]
    options |= chance.choice([{}, {"chat_template": TEMPLATE}, {"chat_template": several}])
    files |= some({"chat_template.jinja": TEMPLATE + "\r\n", "additional_chat_templates/rag.jinja": "Ёж"})
    return files | {"tokenizer_config.json": options}


def imported(folder, files):
    import_model(write(folder / "source", files), folder / "model")
    return folder / "model"


def exported(model):
    yalm_jax.export(model, out := model.with_name(f"{model.name}-hf"))
    return out


def trained(folder, tokenizer, *settings):
    """A run on plain text, whose store was made with the tokenizer in those files."""
    store_texts(LINES, open_tokenizer(str(write(folder / "tokenizer", tokenizer))), folder / "store", 0.2)
    yalm_jax.fit("tiny", *SETTINGS, f"run_dir={folder / 'run'}", f"data.path={folder / 'store'}", *settings)
    return folder / "run"


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_an_export_is_what_was_imported(tmp_path, model_type, seed):
    model = imported(tmp_path, random_source(model_type, random.Random(f"{model_type}{seed}")))
    assert seen(exported(model)) == seen(tmp_path / "source")


def test_so_is_that_of_a_run_its_cooldown_and_their_average(yalm, tmp_path):
    """The store knows only the bare tokenizer.json, and the model is gone before the cooldown."""
    model = imported(tmp_path, chat_model(**SAMPLING))
    run = trained(tmp_path, {"tokenizer.json": byte_level()}, f"init.path={model}")
    model.rename(tmp_path / "elsewhere")
    yalm("cooldown", run, "--steps=1", "--out", tmp_path / "cool")
    yalm("train", tmp_path / "cool/config.yaml")
    yalm("ckpt", "average", run, "--steps=all", "--out", tmp_path / "mean")
    for name in "run", "cool", "mean":
        assert seen(exported(tmp_path / name)) == seen(tmp_path / "source"), name


def test_a_gemma_needs_no_row_for_its_image_token(tmp_path):
    """As in the released models of 270M and 1B."""
    description, size = byte_level(), max(ADDED.values()) + 1
    description["added_tokens"].append(added("<image_soft_token>") | {"id": size})
    files = chat_model() | model_files("gemma3_text", vocab_size=size) | {"tokenizer.json": description}
    model = imported(tmp_path, files)
    assert max(ModelSource(model).tokenizer.encode(["a <image_soft_token>"])[0]) < size
    run = trained(tmp_path, {"tokenizer.json": description}, f"init.path={model}")
    assert seen(exported(run)) == seen(tmp_path / "source")
    with pytest.raises(UserError, match="A prompt"):
        yalm_jax.load(run, precision="fp32").generate([[size]])


def test_a_run_that_lengthens_the_context_changes_only_that(tmp_path):
    files = chat_model()
    files["config.json"] |= {"max_position_embeddings": 32}
    files["tokenizer_config.json"] |= {"model_max_length": 32}
    settings = f"init.path={imported(tmp_path, files)}", "model.rotary_base=5e5"
    after = seen(exported(trained(tmp_path, {"tokenizer.json": byte_level()}, *settings)))
    expected = seen(tmp_path / "source") | {"model_max_length": 64}
    expected["config"]["max_position_embeddings"] = 64
    expected["config"]["rope_parameters"]["rope_theta"] = 5e5
    assert after == expected


def test_a_new_model_with_a_chat_models_tokenizer_also_stops_where_its_documents_end(tmp_path):
    """transformers would take any tokenizer of this family for Qwen's own."""
    store_texts(LINES, open_tokenizer(str(imported(tmp_path, chat_model()))), tmp_path / "store", 0.2)
    model = "model={family: qwen2, layers: 1, hidden: 16, embed: 16, heads: 2, ffn: 8}"
    yalm_jax.fit("tiny", *SETTINGS, model, f"run_dir={tmp_path / 'run'}", f"data.path={tmp_path / 'store'}")
    view, source = seen(out := exported(tmp_path / "run")), seen(tmp_path / "source")
    assert (view["config"]["model_type"], view["generation"]["eos_token_id"]) == ("qwen2", [ADDED[END], 0])
    assert view["ids"] == [[0, *ids] for ids in source["ids"]]
    for key in "chat_template", "padding_side":
        assert view[key] == source[key]
    assert view["special_tokens_map"].items() >= source["special_tokens_map"].items()

    import_model(out, tmp_path / "again")
    assert seen(exported(tmp_path / "again")) == view


def test_a_base_model_keeps_the_template_that_it_was_taught_and_stops_after_a_turn(yalm, tmp_path):
    base = model_files() | {
        "tokenizer.json": byte_level(),
        "tokenizer_config.json": {"eos_token": "<|endoftext|>"},
    }
    model, teacher = imported(tmp_path, base), write(tmp_path / "teacher", chat_model(**SAMPLING))
    rows = (json.dumps({"prompt": line.split()[0], "completion": line.split()[-1]}) for line in LINES)
    (tmp_path / "chats.jsonl").write_text("\n".join(rows))
    yalm("prepare", "--chat", tmp_path / "chats.jsonl", "--tokenizer", teacher, "--out", tmp_path / "chats")
    settings = f"init.path={model}", f"run_dir={tmp_path / 'run'}", f"data.path={tmp_path / 'chats'}"
    yalm_jax.fit("tiny", *SETTINGS, *settings)
    view = seen(exported(tmp_path / "run"))
    assert (view["chat_template"], view["special_tokens_map"]["eos_token"]) == (TEMPLATE, END)
    assert view["generation"]["eos_token_id"] == [0, ADDED[END]]
    assert not view["generation"]["do_sample"]


@pytest.mark.parametrize(
    ("model", "data", "said"),
    [
        (
            {"added_tokens.json": {TOOL: 400}},
            {"added_tokens.json": {PAD: 400}},
            "Id 400 is '<pad>' in the data",
        ),
        ({}, {}, "lie between the ids 0 and 0, but the model's between 1 and 0"),
    ],
)
def test_data_whose_ids_mean_other_things_is_refused(tmp_path, model, data, said):
    tokenizer = {"tokenizer.json": byte_level("<|start|>", with_added=False)}
    start = imported(tmp_path, model_files() | tokenizer | model)
    with pytest.raises(ValueError, match=f"{said}.*--tokenizer {start}"):
        trained(tmp_path, tokenizer | data, f"init.path={start}")


def test_a_begin_token_of_any_name_goes_before_a_prompt(tmp_path):
    model = imported(tmp_path, chat_model() | {"tokenizer.json": byte_level("<|start|>")})
    assert yalm_jax.load(model, precision="fp32").encode(TEXTS[1]) == seen(tmp_path / "source")["ids"][1]


@pytest.mark.parametrize("options", [{"add_prefix_space": False}, {"tokenizer_class": "T5Tokenizer"}])
def test_a_tokenizer_model_that_its_class_would_misread_is_exported_as_it_encodes(tmp_path, options):
    files = chat_model(**SAMPLING) | {"tokenizer.model": like_llama_2(), "added_tokens.json": ADDED}
    del files["tokenizer.json"]
    files["tokenizer_config.json"] |= {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False} | options
    model = imported(tmp_path, files)
    import_model(exported(model), tmp_path / "again")
    ours, text = ModelSource(model).tokenizer, f"You {TOOL} may  copy"
    for out in tmp_path / "model-hf", exported(tmp_path / "again"):
        theirs = load_tokenizer(out)
        assert theirs(text + END).input_ids == [*ours.encode([text])[0], ADDED[END]]
        assert (theirs.chat_template, theirs.eos_token, theirs.pad_token) == (TEMPLATE, END, PAD)
        assert json.loads((out / "generation_config.json").read_text()) == files["generation_config.json"]


def test_a_trained_model_keeps_a_step_that_gpt2s_class_would_drop(tmp_path):
    """As SmolLM2's, which cuts digits off before the blanks are split."""
    description = byte_level()
    vocabulary, merges = description["model"]["vocab"], description["model"]["merges"]
    vocabulary["Ġ1"] = vocabulary.pop("".join(merges.pop()))
    merges.append(["Ġ", "1"])
    steps = [{"type": "Digits", "individual_digits": True}, description["pre_tokenizer"]]
    description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    files = chat_model() | {"tokenizer.json": description}
    files["tokenizer_config.json"] |= {"tokenizer_class": "GPT2Tokenizer"}
    model = imported(tmp_path, files)
    ours = list(ModelSource(model).tokenizer.encode(["see 1"])[0])
    assert vocabulary["Ġ1"] not in ours
    out = exported(trained(tmp_path, files, f"init.path={model}"))
    assert load_tokenizer(out)("see 1").input_ids == ours
    before, after = seen(tmp_path / "source"), seen(out)
    assert {key for key in before if before[key] != after[key]} == {"class", "pipeline"}
    assert seen(exported(model)) == before
