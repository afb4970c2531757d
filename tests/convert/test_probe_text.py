"""How a probe's samples begin, and what it takes from `--probe-text`. None of it needs PyTorch."""

import gzip
import json
import re

import numpy as np
import pytest
import sentencepiece

from tests.data.helpers import BYTE_LEVEL
from tests.data.llama_2 import FLAGS
from tests.model.helpers import REFERENCE
from yalm_jax.convert.hf.config import read_config
from yalm_jax.convert.hf.tensors import native_shapes
from yalm_jax.convert.probe import TextSize, open_model
from yalm_jax.convert.probe import text as probe_text
from yalm_jax.errors import UserError

pytestmark = pytest.mark.xdist_group("probe")

BEGIN, END, TURN = 256, 257, 258
NAMES = {BEGIN: "<s>", END: "</s>", TURN: "<|im_start|>"}
SIZE = TextSize(8, 4, 32)
CONFIG = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
CONFIG |= {"intermediate_size": 8, "vocab_size": 320, "bos_token_id": BEGIN, "eos_token_id": END}


def byte_tokenizer(begins=False, lacks=range(0)):
    """A tokenizer.json in which each byte is its own id."""
    pieces = BYTE_LEVEL["model"]["vocab"].items()
    vocabulary = {f"<{byte}>" if byte in lacks else piece: byte for piece, byte in pieces if byte < 256}
    first = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    texts = [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"]
    template = {"type": "TemplateProcessing", "single": [first, texts[0]], "pair": [first, *texts]}
    template["special_tokens"] = {"<s>": {"id": "<s>", "ids": [BEGIN], "tokens": ["<s>"]}}
    changes = {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "added_tokens": [{"id": token, "content": name, **FLAGS} for token, name in NAMES.items()],
        "post_processor": template if begins else None,
    }
    return json.dumps(BYTE_LEVEL | changes)


def make_model(folder, tokenizer=None, **fields):
    """A model, and weights with which every id is as likely as any other."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | fields))
    if tokenizer:
        (folder / "tokenizer.json").write_text(tokenizer)
    shapes = native_shapes(read_config(CONFIG | fields, "it")[0].architecture)
    return open_model(folder, shapes), lambda name: np.zeros(shapes[name], np.float32)


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path / "model", byte_tokenizer())[0]


def decoded(rows):
    pieces = [bytes([byte]) for byte in range(256)] + [name.encode() for name in NAMES.values()]
    return [b"".join(pieces[one] for one in row if one <= TURN).decode(errors="replace") for row in rows]


def numbers(count, first=0):
    return " ".join(map(str, range(first, first + count)))


def written(model, tensors, *folders):
    return model.write_text(tensors, folders, TextSize(32, 32, 32))


def test_both_parts_open_with_other_scripts_and_code_and_chat_and_special_tokens(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "{{ \'<|im_start|>\' + role }}"}')
    for rows in written(*make_model(tmp_path, byte_tokenizer())):
        for start in "[а-яА-Я ]{8}", "[一-鿿]{4}", "[ء-ي ]{8}", "import ", r"<\|im_start\|>user\n", "</s>":
            assert any(re.match(start, text) for text in decoded(rows)), start
        assert BEGIN in rows[:, 0]
        assert rows[:, 0].max() <= TURN  # beyond the tokenizer's ids, the table is only padding


@pytest.mark.parametrize(
    ("template", "start"),
    [
        ("<|start_header_id|>{{ role }}<|end_header_id|>", r"<\|start_header_id\|>user(?!\n)"),
        ("{{ '<|user|>\n' + content }}", r"<\|user\|>(?!user)"),
        ("{{ '[INST] ' + content }}", r"\[INST\]"),
    ],
)
def test_a_turn_begins_as_in_the_chat_template(tmp_path, template, start):
    (tmp_path / "chat_template.jinja").write_text(template)
    text = written(*make_model(tmp_path, byte_tokenizer()))
    assert any(re.match(start, one) for one in decoded(text.judge))


def test_each_row_has_one_begin_token_if_the_tokenizer_of_another_folder_adds_it(tmp_path):
    (tmp_path / "tokenizer.json").write_text(byte_tokenizer(begins=True))
    rows = np.concatenate(written(*make_model(tmp_path / "step"), tmp_path))
    assert (rows[:, 0] == BEGIN).all()
    assert (rows[:, 1] == BEGIN).mean() < 0.05


def test_a_language_that_the_tokenizer_cannot_spell_is_left_out(tmp_path):
    rows = written(*make_model(tmp_path, byte_tokenizer(lacks=range(128, 256)))).guide
    assert any(text.startswith("import os") for text in decoded(rows))
    assert not any(text.startswith("Durante los") for text in decoded(rows))


@pytest.mark.parametrize("content", [None, "{"])
def test_a_model_writes_without_a_sound_tokenizer(tmp_path, caplog, content):
    if content:
        (tmp_path / "tokenizer.json").write_text(content)
    firsts = written(*make_model(tmp_path, eos_token_id=[END, TURN, 1000, None])).judge[:, 0]
    assert {BEGIN, END, TURN} <= set(firsts)
    assert len(set(firsts)) > 24
    assert ("does without the model's tokenizer" in caplog.text) == bool(content)


@pytest.mark.parametrize("count", [1000, 50_000])
def test_rows_are_spread_over_a_text_and_do_not_overlap(model, tmp_path, caplog, count):
    (file := tmp_path / "text.txt").write_text(source := numbers(count))
    text = model.read_text(file, size=SIZE)

    assert (text.guide.shape, text.judge.shape) == ((8, 33), (4, 33))
    guide, judge = ([source.index(row) for row in decoded(rows)] for rows in text)
    assert np.diff(sorted(guide + judge)).min() >= 33
    for places in guide, judge:
        assert min(places) < 0.25 * len(source) < 0.75 * len(source) < max(places)
    assert not caplog.text


def test_records_are_parted_by_the_end_token_and_begin_as_the_tokenizer_has_them(tmp_path):
    model, _ = make_model(tmp_path / "model", byte_tokenizer(begins=True))
    records = [f"вопрос {number}" for number in range(100)]
    with gzip.open(file := tmp_path / "chat.jsonl.gz", "wt") as stream:
        stream.writelines(json.dumps({"id": 1, "text": NAMES[TURN] + record}) + "\n" for record in records)
    rows = np.concatenate(model.read_text(file, size=SIZE))

    expected = [token for record in records for token in (BEGIN, TURN, *record.encode(), END)]
    assert rows.shape == (12, 33)
    assert (rows[:, 0] == BEGIN).all()
    assert all(f" {str(row[1:])[1:-1]}," in str(expected) for row in rows.tolist())
    assert {END, TURN} <= set(rows.ravel())


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_each_file_of_a_folder_has_its_share_however_long_the_others(model, tmp_path, monkeypatch):
    monkeypatch.setattr(probe_text, "MAX_CHARS", 20_000)
    (folder := tmp_path / "texts").mkdir()
    (folder / "train.txt").write_text(numbers(50_000))
    (folder / "validation.txt").write_text(numbers(3000).replace(" ", "x"))
    for rows in model.read_text(folder, size=SIZE):
        assert sum("x" in row for row in decoded(rows)) == len(rows) // 2


def test_a_sentencepiece_model_reads_text(tmp_path):
    theirs = sentencepiece.SentencePieceProcessor(str(REFERENCE / "tiny.sp"))
    model, _ = make_model(tmp_path, vocab_size=theirs.vocab_size())
    (tmp_path / "tokenizer.model").write_bytes((REFERENCE / "tiny.sp").read_bytes())
    (file := tmp_path / "text.txt").write_text(source := numbers(500))
    for row in model.read_text(file, size=SIZE).judge.tolist():
        assert row[0] == theirs.bos_id()
        assert str(row[1:])[1:-1] in str(theirs.encode(source))


def test_a_short_text_gives_shorter_rows_and_a_warning(model, tmp_path, caplog):
    (file := tmp_path / "short.txt").write_text(numbers(100))
    text = model.read_text(file)
    assert (text.guide.shape, text.judge.shape) == ((4, 48), (2, 48))
    assert "288 tokens of the 12,384" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.txt", None, "absent.txt"),
        ("empty.txt", b"", "empty.txt"),
        ("short.txt", b"Too short.", "has only 12 tokens. A probe needs 256"),
        ("same.txt", b"a" * 5000, "only a few tokens that repeat"),
        (
            "koi.txt",
            "Привет, мир. ".encode("koi8-r") * 99,
            "line 1 is not (UTF|utf)-8 text. --probe-text takes",
        ),
        ("broken.jsonl", b'{"text": "a"}\n{"text": \n', "line 2 is not JSON"),
        ("other.jsonl", b'{"body": "a"}\n', "its fields are: body. --probe-text takes .* field called text"),
        ("number.jsonl", b'{"text": 1}\n', "is not a string"),
    ],
)
def test_a_bad_file_is_refused_without_advice_that_cannot_be_followed(
    model, tmp_path, name, content, message
):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as refusal:
        model.read_text(tmp_path / name)
    assert set(re.findall(r" --[a-z-]+", str(refusal.value))) == {" --probe-text"}


def test_a_text_needs_the_models_own_tokenizer(tmp_path):
    (file := tmp_path / "text.txt").write_text(numbers(1000))
    model, _ = make_model(tmp_path / "step", vocab_size=40)
    with pytest.raises(UserError, match=r"--probe-text needs the model's tokenizer, .* in .*step"):
        model.read_text(file)
    (tmp_path / "tokenizer.json").write_text(byte_tokenizer())
    with pytest.raises(UserError, match=r"gives the id \d+, but the model has only 40"):
        model.read_text(file, [tmp_path])
