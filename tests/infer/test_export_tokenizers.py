"""Exported tokenizers in the real `transformers`, beside ours."""

import functools
import io
import json
import shutil

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st

import yalm_jax
from tests.data.chats import dialogue
from tests.data.helpers import BYTE_LEVEL
from tests.data.llama_2 import PIPELINES, write_llama_2
from tests.helpers import ROOT
from tests.infer.exports import library, load_tokenizer, random_model
from tests.model.helpers import REFERENCE
from yalm_jax.convert.export.pipelines import read_sentencepiece
from yalm_jax.convert.hf.importing import import_model
from yalm_jax.data.tokenizer import (
    ByteTokenizer,
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    find_tokenizer,
    open_tokenizer,
    train_tokenizer,
)

pytestmark = pytest.mark.xdist_group("infer")

CORPUS = [*(ROOT / "LICENSE").read_text().splitlines(), *["Привет, мир! Ёжик: if 0 < x[12] > 4 | y"] * 20]
FRAGMENTS = [
    *(" ", "  ", " " * 19, "\t", "\n", "\r\n", "\r", "\u00a0", "\x00", "\x01", "▁", "▁▁", "Ġ"),
    *("a", "ab", "the", "text", "License", "12", "...", "Привет", "ё", "🙂", "汉", "№", "ﬁ"),
    *("<s>", "</s>", "<unk>", "<0x41>", "<|endoftext|>", "[NL]", "[SEP]", "[", "<"),
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


def trained(**options):
    model = io.BytesIO()
    options = {"vocab_size": 600, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=model, **options)
    return SentencePieceTokenizer(model.getvalue(), "A test's vocabulary")


def like_llama_2():
    """A space starts each text, and runs of spaces are pieces that all have the lowest score."""
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "split_digits": True}
    proto = read_sentencepiece(trained(**options))
    for length in range(2, 17):
        proto.pieces.add(piece="▁" * length, score=-1e9)
    return SentencePieceTokenizer(proto.SerializeToString(), "A test's vocabulary")


KINDS = {
    "trained": lambda: train_tokenizer(CORPUS, 600),
    "bytes": ByteTokenizer,
    "json": lambda: HuggingFaceTokenizer(json.dumps(BYTE_LEVEL).encode(), "A test's vocabulary"),
    "yandex": lambda: open_tokenizer(str(REFERENCE / "tiny.sp")),
    "llama-2": like_llama_2,
    "unigram": lambda: trained(model_type="unigram", byte_fallback=False, vocab_size=300),
}
CASES = [*((kind, "llama") for kind in KINDS), ("trained", "neox"), ("trained", "yalm"), ("yandex", "yalm")]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(
        lambda family: random_model(tmp_path_factory.mktemp(family), family=family, layers=1, vocab_size=640)
    )


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def pair(request, model_of, tmp_path_factory):
    """Our tokenizer, and a folder with its export."""
    (kind, family), folder = request.param, tmp_path_factory.mktemp("tokenizer")
    ours = KINDS[kind]()
    (folder / ours.file_name).write_bytes(ours.content)
    yalm_jax.export(model_of(family), folder / "hf", vocab_file=folder)
    return ours, folder / "hf"


@pytest.fixture(scope="module")
def theirs(pair):
    return load_tokenizer(pair[1])


@given(TEXTS)
@example("")
@example("\n")
@example(" a" + " " * 37 + "▁b ")
@example("[SEP]a\r\n<s> b</s>")
def test_an_export_encodes_and_decodes_as_we_do(pair, theirs, text):
    ours = pair[0]
    ids = [ours.bos, *ours.encode([text])[0].tolist()]
    spells_a_token = theirs.bos_token in text or theirs.eos_token in text
    assert theirs(text, split_special_tokens=spells_a_token).input_ids == ids
    if 0 not in ids:  # SentencePiece has its own sign for an unknown piece
        assert theirs.decode(ids, skip_special_tokens=True) == ours.decode(ids)


def test_the_end_token_and_added_tokens_have_ids_of_their_own(pair, tmp_path):
    ours, tokenizer = pair[0], load_tokenizer(pair[1])
    size = len(tokenizer)
    tokenizer.add_special_tokens({"pad_token": "<filler>"})
    tokenizer.add_tokens(["<other>"])
    shutil.copytree(pair[1], tmp_path / "hf", ignore=shutil.ignore_patterns("token*", "sentencepiece*"))
    tokenizer.save_pretrained(tmp_path / "hf")
    for one in tokenizer, load_tokenizer(tmp_path / "hf"):
        assert one(" a b" + one.eos_token).input_ids == [ours.bos, *ours.encode([" a b"])[0], ours.eos]
        assert one("<filler><other>").input_ids == [ours.bos, size, size + 1]
        assert one.decode([size]) == "<filler>"
        assert len(one) == size + 2


def test_an_imported_model_whose_texts_have_no_begin_id_gets_none(tmp_path):
    model = random_model(tmp_path / "ours", KINDS["json"](), family="neox", layers=1, vocab_size=259)
    description = json.loads((model / "model.json").read_text()) | {"prepend_begin": False}
    (model / "model.json").write_text(json.dumps(description))
    yalm_jax.export(model, tmp_path / "hf")
    assert load_tokenizer(tmp_path / "hf")("ab ab").input_ids == [256, 257]


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "char"},
        {"model_type": "unigram", "vocab_size": 500},
        {"normalization_rule_name": "nmt_nfkc"},
        {"remove_extra_whitespaces": True},
        {"treat_whitespace_as_suffix": True},
        {"user_defined_symbols": ["[SEP]"]},
    ],
    ids=str,
)
def test_a_vocabulary_that_no_tokenizer_json_matches_runs_as_code_or_not_at_all(model_of, tmp_path, options):
    ours = trained(**{"normalization_rule_name": "identity", "remove_extra_whitespaces": False} | options)
    (file := tmp_path / "odd.model").write_bytes(ours.content)
    yalm_jax.export(model_of("neox"), out := tmp_path / "hf", vocab_file=file)
    texts = ["a text", "[SEP]", "№\u0301 \u1112\u1161\u11ab", *CORPUS]
    assert load_tokenizer(out)(texts).input_ids == [[ours.bos, *ids] for ids in ours.encode(texts)]
    assert not {"tokenizer.json", "tokenizer.model"} & {file.name for file in out.iterdir()}
    with pytest.raises(ValueError, match=r"instantiate|trust_remote_code"):
        library().AutoTokenizer.from_pretrained(out, trust_remote_code=False)

    import_model(out, tmp_path / "again")
    assert find_tokenizer(tmp_path / "again").content == ours.content


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(("legacy", "expected"), [(False, [6, 2, 5, 2]), (True, [6, 2, 7, 2])])
def test_a_new_model_is_prompted_with_the_spaces_of_its_conversations(
    model_of, tmp_path, family, legacy, expected
):
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    options = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "chat_template": template}
    source = write_llama_2(tmp_path, PIPELINES[0], options)
    assert open_tokenizer(str(source)).encode_as_transformers("a</s>b</s>") == expected

    yalm_jax.export(model_of(family), out := tmp_path / "hf", vocab_file=source)
    assert load_tokenizer(out).apply_chat_template(dialogue("a", "b"))["input_ids"] == expected
    import_model(out, tmp_path / "again")
    assert find_tokenizer(tmp_path / "again").encode_as_transformers("a</s>b</s>") == expected
