"""A tokenizer of Llama 2's kind gives the harness the ids that transformers gives, whatever its options."""

import json

import pytest

from tests.data.llama_2 import PIECES, PIPELINES, write_llama_2
from yalm_jax.convert.hf.classes import CLASSES
from yalm_jax.convert.hf.folder import SourceFolder
from yalm_jax.convert.hf.vocabulary import read_tokenizer
from yalm_jax.data.carried import Carried
from yalm_jax.data.inheritance import adopted
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.tokenizer import open_tokenizer
from yalm_jax.errors import UserError


@pytest.mark.xdist_group("infer")
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("kind", ["LlamaTokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast"])
def test_the_ids_are_those_of_transformers(tmp_path, pipeline, kind):
    transformers = pytest.importorskip("transformers")
    for options in {}, {"legacy": True}, {"legacy": False}, {"legacy": True, "add_prefix_space": False}:
        write_llama_2(tmp_path, pipeline, options | {"tokenizer_class": kind})
        ours, theirs = open_tokenizer(str(tmp_path)), transformers.AutoTokenizer.from_pretrained(tmp_path)
        for text in "a b", " a", "a</s>b", "<s> a":
            assert ours.encode_as_transformers(text) == theirs.encode(text, add_special_tokens=False), options


@pytest.mark.xdist_group("infer")
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("model_type", [one for one in CLASSES if one != "qwen2"])
def test_some_families_run_the_file_as_it_stands(tmp_path, pipeline, model_type):
    """Mistral's names Llama's class, which transformers passes over. Qwen2's is never of this kind."""
    transformers, config = pytest.importorskip("transformers"), {"model_type": model_type}
    write_llama_2(tmp_path, pipeline, {"tokenizer_class": "LlamaTokenizer", "legacy": True})
    (tmp_path / "config.json").write_text(json.dumps(config))
    ours = read_tokenizer(SourceFolder(tmp_path), config, len(PIECES))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for one in ours, adopted(ours, Carried()), open_tokenizer(str(tmp_path)):
        for text in " a", "a</s>b", "<s> a":
            assert one.encode_as_transformers(text) == theirs.encode(text, add_special_tokens=False)


@pytest.mark.quick
def test_a_store_keeps_the_options_and_is_of_the_same_tokenizer_without_them(tmp_path):
    given = open_tokenizer(
        str(write_llama_2(tmp_path, PIPELINES[0], {"tokenizer_class": "LlamaTokenizer", "legacy": True}))
    )
    kept = store_texts(["a b a", "b a b"], given, tmp_path / "store", 0.5).tokenizer
    (tmp_path / "tokenizer_config.json").unlink()
    alone = open_tokenizer(str(tmp_path))
    assert [one.encode_as_transformers("a</s>b") for one in (kept, alone)] == [[6, 2, 7], [6, 2, 5]]
    assert kept.content == alone.content


@pytest.mark.quick
def test_damaged_options_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"tokenizer_config\.json is not a JSON object"):
        open_tokenizer(str(write_llama_2(tmp_path, PIPELINES[0], [])))
