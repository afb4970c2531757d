"""Generation stops where that of `transformers` does, and `--chat` answers as it does."""

import io
import json
import sys
from itertools import pairwise

import numpy as np
import pytest

import yalm_jax
from tests.helpers import json_lines
from tests.infer.exports import load_model, load_tokenizer
from tests.infer.sources import ADDED, END, chat_model, write
from yalm_jax.console import printable
from yalm_jax.convert.hf.importing import import_model
from yalm_jax.data.carried import Carried
from yalm_jax.data.tokenizer import ByteTokenizer
from yalm_jax.infer.generate import Settings
from yalm_jax.infer.sampling import Sampling, stated_sampling
from yalm_jax.infer.stopping import Stops

pytestmark = pytest.mark.xdist_group("infer")

NEW = 6
STOPS = [ADDED[END], *range(260, 400, 4)]
"""A random model reaches one of so many. Most are ordinary words."""
QUESTIONS = ["You may", "Copy it", "Is this the Work?", "No", "Why", "Ёж"]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    files = chat_model(STOPS, suppress_tokens=list(range(max(ADDED.values()) + 1, 416)))
    import_model(write(folder / "source", files), folder / "model")
    return folder / "model"


@pytest.fixture(scope="module")
def their_answer(chat):
    """The ids and the text with which transformers answers a conversation."""
    model, tokenizer = load_model(chat.parent / "source"), load_tokenizer(chat.parent / "source")

    def answer(messages):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=NEW)[0, prompt["input_ids"].shape[1] :].tolist()
        return ids, tokenizer.decode(ids[:-1] if ids[-1] in STOPS else ids, skip_special_tokens=True)

    return answer


def user(text):
    return {"role": "user", "content": text}


def test_answers_end_at_any_stop_id_as_in_transformers(chat, their_answer):
    model = yalm_jax.load(chat, precision="fp32")
    answers = model.generate([*QUESTIONS, [user("a"), user("b")]], chat=True, out_seq_length=NEW)
    expected = [*(their_answer([user(text)]) for text in QUESTIONS), their_answer([user("a"), user("b")])]
    assert [(one.tokens, one.text) for one in answers] == expected
    assert [one.finished for one in answers] == [ids[-1] in STOPS for ids, _ in expected]
    assert any(one.tokens[-1] in STOPS[1:] for one in answers)


def test_a_typed_chat_remembers_its_turns_and_drops_the_oldest_when_full(
    yalm, chat, their_answer, monkeypatch
):
    lines, system = ["You may", "Copy it", "Why " * 12], {"role": "system", "content": "Be"}
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
    outcome = yalm("generate", chat, "--chat", "--system=Be", f"--out-seq-length={NEW}", "--seq-length=88")
    first = their_answer([system, user(lines[0])])[1]
    second = their_answer([system, user(lines[0]), {"role": "assistant", "content": first}, user(lines[1])])[
        1
    ]
    third = their_answer([system, user(lines[2])])[1]
    assert outcome.out == "".join(f"{printable(text)}\n" for text in (first, second, third))
    assert second != their_answer([system, user(lines[1])])[1]
    assert outcome.err.count("no longer sees") == 1


def test_a_prompt_and_a_file_get_answers_alone(yalm, chat, their_answer, tmp_path):
    command, expected = ("generate", chat, "--chat", f"--out-seq-length={NEW}"), their_answer([user("No")])[1]
    assert yalm(*command, "--prompt=No").out == f"{printable(expected)}\n"
    (tmp_path / "in").write_text(json.dumps({"prefix": "No"}))
    yalm(*command, "--sample-input-file", tmp_path / "in")
    assert json_lines(tmp_path / "in.out") == [{"prefix": "No", "suffix": expected}]


@pytest.mark.parametrize(
    ("stated", "given", "expected"),
    [
        ({}, {}, Sampling(greedy=True)),
        ({"temperature": 0.6}, {"top_p": 0.9}, Sampling(top_p=0.9)),
        ({"do_sample": True, "temperature": 0.6}, {}, Sampling(False, 0.6, 50)),
        ({"do_sample": True, "top_k": 20, "top_p": 0.8}, {"top_k": 0}, Sampling(False, 1, 0, 0.8)),
        ({"do_sample": True, "top_k": 0}, {"greedy": True}, Sampling(greedy=True)),
    ],
)
def test_a_chat_samples_as_the_model_says_unless_told_otherwise(stated, given, expected):
    assert Settings(chat=True, **given).sampling(stated_sampling(stated)) == expected


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--chat", "has no chat template"),
        ("--system=a", "Add --chat"),
        ("--chat --num-samples=1", "only one"),
    ],
)
def test_refusals(yalm, case_b, arguments, said):
    assert said in " ".join(yalm("generate", case_b, *arguments.split(), code=1).err.split())


def test_stop_strings_end_a_text_where_they_do_in_transformers(tmp_path):
    """One lies across two tokens, one across the end of a prompt, and one within a prompt."""
    files = chat_model(suppress_tokens=list(range(max(ADDED.values()) + 1, 416)))
    del files["generation_config.json"]["eos_token_id"]
    theirs, tokenizer = load_model(source := write(tmp_path / "source", files)), load_tokenizer(source)

    def continuation(prompt, **options):
        given = tokenizer(prompt, return_tensors="pt")
        ids = theirs.generate(**given, max_new_tokens=NEW, tokenizer=tokenizer, **options)
        return ids[0, given.input_ids.shape[1] :].tolist()

    free = [continuation(prompt) for prompt in QUESTIONS]
    pieces = [[tokenizer.decode(token) for token in ids] for ids in free]
    across = next(a[-1] + b[0] for row in pieces for a, b in pairwise(row[:-1]) if (a + b).isascii())
    with_prompt = next(
        a[-1] + row[0][0] for a, row in zip(QUESTIONS, pieces, strict=True) if row[0].isascii()
    )
    files["generation_config.json"]["stop_strings"] = strings = [across, with_prompt, "You"]
    import_model(write(source, files), tmp_path / "model")
    model = yalm_jax.load(tmp_path / "model", precision="fp32")
    ours = model.generate(QUESTIONS, greedy=True, out_seq_length=NEW)
    assert [one.tokens for one in ours] == [continuation(one, stop_strings=strings) for one in QUESTIONS]
    stopped = [(prompt, one) for prompt, one in zip(QUESTIONS, ours, strict=True) if len(one.tokens) < NEW]
    assert 1 < len(stopped) < len(ours)
    for prompt, one in stopped:
        assert one.finished
        assert one.text == tokenizer.decode(one.tokens, skip_special_tokens=True)
        assert one.text == "".join(model.stream(prompt, greedy=True, out_seq_length=NEW))


@pytest.mark.parametrize(
    ("text", "stops"),
    [("a\n</s>", True), ("a</s>", False), ("Ёж", True), ("Ёж.", False), ("Ёз", False)],
)
def test_a_stop_string_may_name_a_special_token_or_end_in_a_characters_last_byte(text, stops):
    tokenizer = ByteTokenizer(Carried(generation={"stop_strings": ["\n</s>", "Ёж", ""]}))
    ids = [*text.removesuffix("</s>").encode(), *[tokenizer.eos] * text.endswith("</s>")]
    assert Stops(tokenizer, Carried()).completes_string(np.array(ids)) is stops


def test_an_import_that_states_no_stop_id_has_none():
    assert Stops(ByteTokenizer(Carried(config={"eos_token_id": 5}, generation={})), Carried()).ids == ()
    assert Stops(ByteTokenizer(), Carried()).ids == (ByteTokenizer.eos,)
