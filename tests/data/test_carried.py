"""What a tokenizer's source says beside it is read from whichever file holds it, and kept."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.helpers import BYTE_LEVEL
from tests.helpers import ROOT
from tests.model.helpers import REFERENCE
from yalm_jax.data.carried import Carried, checked
from yalm_jax.data.corpus import Corpus, Source
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.tokenizer import ByteTokenizer, find_tokenizer, open_tokenizer
from yalm_jax.data.tokenizer_json import added_token
from yalm_jax.errors import UserError

pytestmark = pytest.mark.quick

NAMES = {"<|endoftext|>": 258, "<|im_start|>": 259, "<|im_end|>": 260}
OPTIONS = "tokenizer_config.json"


def save(folder, files):
    added = [added_token(number, name) for name, number in NAMES.items()]
    for name, content in ({"tokenizer.json": BYTE_LEVEL | {"added_tokens": added}} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return str(folder)


def seen(tokenizer):
    return tokenizer.chat_template, tokenizer.special_tokens, tokenizer.stop_ids, tokenizer.added_tokens


@pytest.mark.parametrize(
    "files",
    [
        {OPTIONS: {"chat_template": "right"}},
        {OPTIONS: '\ufeff{\r\n"chat_template": "right"}\r\n'},
        {
            OPTIONS: {
                "chat_template": [
                    {"name": name, "template": text} for name, text in [("rag", "a"), ("default", "right")]
                ]
            }
        },
        {OPTIONS: {"chat_template": "older"}, "chat_template.jinja": "right"},
        {"chat_template.jinja": "right", "additional_chat_templates/rag.jinja": "a"},
    ],
)
def test_the_template_comes_from_whichever_file_holds_it(tmp_path, files):
    assert open_tokenizer(save(tmp_path, files)).chat_template == "right"


def test_a_store_keeps_it_all_and_ends_documents_as_the_file_alone_would(tmp_path):
    options = {"bos_token": None, "eos_token": {"content": "<|im_end|>"}, "chat_template": "a"}
    files = {OPTIONS: options, "generation_config.json": {"eos_token_id": [260, 258]}}
    files |= {
        "special_tokens_map.json": {"pad_token": "<pad>"},
        "added_tokens.json": {"<tool>": 262, "<pad>": 261},
    }
    given = open_tokenizer(save(tmp_path / "source", files))
    kept = store_texts(["a b a", "b a b"], given, tmp_path / "store", 0.5).tokenizer
    special, added = {"eos_token": "<|im_end|>", "pad_token": "<pad>"}, NAMES | {"<pad>": 261, "<tool>": 262}
    assert seen(given) == seen(kept) == ("a", special, (260, 258), added)
    assert (kept.bos, kept.eos, kept.vocab_size) == (258, 258, 263)
    assert kept.encode(["<tool><pad>"])[0].tolist() == [262, *b"<pad>"]
    assert kept.content == open_tokenizer(save(tmp_path / "alone", {})).content


def test_a_tokenizer_alone_has_its_own_ends(tmp_path):
    assert seen(open_tokenizer(save(tmp_path, {}))) == (None, {"eos_token": "<|endoftext|>"}, (258,), NAMES)
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    assert seen(ByteTokenizer()) == (None, special, (257,), {"<s>": 256, "</s>": 257})


def test_tokens_that_were_added_beside_a_sentencepiece_model(tmp_path):
    alone = open_tokenizer(str(shutil.copy(REFERENCE / "tiny.sp", tmp_path / "tokenizer.model")))
    size = alone.vocab_size
    decoder = {size: {"content": "<tool>"}, size + 1: {"content": "<turn>", "special": True}}
    (tmp_path / OPTIONS).write_text(json.dumps({"added_tokens_decoder": decoder, "eos_token": "<turn>"}))
    whole = find_tokenizer(tmp_path)
    assert (whole.vocab_size, whole.content, whole.stop_ids) == (
        size + 2,
        alone.content,
        (size + 1, alone.eos),
    )
    assert whole.added_tokens == alone.added_tokens | {"<tool>": size, "<turn>": size + 1}
    assert whole.decode(ids := whole.encode(["the<tool> sum"])[0]) == "the<tool> sum"
    assert size in ids
    assert whole.encode(["a <turn>"])[0].tolist() == alone.encode(["a <turn>"])[0].tolist()


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (
            {"added_tokens.json": {"<tool>": 300}},
            "gives '<tool>' the id 300, but in that vocabulary it has 261",
        ),
        ({"added_tokens.json": {"<tool>": "a"}}, "added_tokens"),
        ({OPTIONS: {"chat_template": 3}}, "chat_template in tokenizer_config.json is wrong"),
        ({OPTIONS: {"added_tokens_decoder": {"a": {}}}}, "added_tokens_decoder in tokenizer_config.json"),
        ({OPTIONS: '{"a":' * 40 + "1" + "}" * 40}, "nested more than 32 deep"),
        ({"generation_config.json": {"eos_token_id": "2"}}, "eos_token_id in generation_config.json"),
        ({"generation_config.json": "version https://git-lfs.github.com/spec/v1\n"}, "Git LFS pointer"),
        ({"carried.json": {"version": 1, "templates": {"../a": "b"}}}, "plain file name"),
        ({"carried.json": {"version": 1, "vocabularies": {"../a": ""}}}, "name must be one of"),
        ({"carried.json": {"version": 1, "ends": ["<a>", "<|im_end|>"]}}, "has no token '<a>'"),
        ({"carried.json": {"version": 2}}, "Upgrade yalm-jax"),
    ],
)
def test_a_bad_file_is_named(tmp_path, files, said):
    with pytest.raises(UserError, match=said):
        open_tokenizer(save(tmp_path, files))


def test_the_frozen_version_1_opens_whole(tmp_path):
    frozen = (ROOT / "tests/data/frozen/carried_v1.json").read_text()
    tokenizer = open_tokenizer(save(tmp_path, {"carried.json": frozen}))
    special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    assert seen(tokenizer) == ("{{ messages }}", special, (260, 258), NAMES | {"<tool>": 261})
    assert (tokenizer.bos, tokenizer.eos, tokenizer.carried.vocabularies) == (
        259,
        258,
        {"merges.txt": b"a b"},
    )
    assert json.loads(tokenizer.carried.stored_files()["carried.json"]) == json.loads(frozen)


def test_a_mixture_takes_the_added_tokens_of_any_store_and_refuses_two_for_one_id(tmp_path):
    def source(name, added):
        tokenizer = open_tokenizer(save(tmp_path / name, {"added_tokens.json": added}))
        return Source(name, 1, store_texts(["a b a", "b a b"], tokenizer, tmp_path / f"{name}-store", 0.5))

    plain, tool, note = source("plain", {}), source("tool", {"<tool>": 261}), source("note", {"<note>": 261})
    assert Corpus([plain, tool]).tokenizer.added_tokens["<tool>"] == 261
    with pytest.raises(UserError, match=r"Id 261 is '<note>' in .*note-store, but '<tool>' in .*tool-store"):
        Corpus([tool, note])


def test_code_and_paths_stay_behind():
    private = {"name_or_path": "a", "_commit_hash": "b", "vocab_file": "c", "note": "/home/d", "token": "e"}
    texts = {"eos_token": "/end", "chat_template": "/think", "additional_special_tokens": ["/a"]}
    carried = Carried(
        options=private | texts | {"auto_map": {"AutoTokenizer": ["own.Class"]}, "tokenizer_class": "Class"},
        generation=private | {"custom_generate": "org/code", "more": {"in": ["C:\\Users\\f", 1]}},
        config=private | {"attn_implementation": "org/kernel", "use_cache": False},
    )
    assert carried.options == texts | {"tokenizer_class": "PreTrainedTokenizerFast"}
    assert (carried.generation, carried.config) == ({"more": {"in": [1]}}, {"use_cache": False})


KEYS = st.sampled_from(
    [
        "chat_template",
        "eos_token",
        "eos_token_id",
        "added_tokens_decoder",
        "additional_special_tokens",
        "extra_special_tokens",
        "content",
        "name",
        "template",
        "special",
        "3",
        "default",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | KEYS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(
    st.sampled_from(["options", "special_tokens_map", "generation"]),
    st.dictionaries(KEYS, VALUES, max_size=3),
)
def test_any_settings_are_refused_or_stored_without_loss(field, values):
    try:
        carried = checked({field: values}, "a folder")
    except UserError:
        return
    assert checked(json.loads(carried.stored_files()["carried.json"]), "a folder") == carried
    assert all(isinstance(name, str) for name in ByteTokenizer(carried).special_tokens.values())
