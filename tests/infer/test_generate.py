import io
import json
import shutil
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import yalm_jax
from tests.data.helpers import byte_fallback
from tests.helpers import json_lines
from tests.model.helpers import REFERENCE, load_case
from yalm_jax.errors import UserError
from yalm_jax.infer.decoder import Rows
from yalm_jax.infer.sampling import Sampling

pytestmark = pytest.mark.xdist_group("infer")

PROMPTS = ["Return the number of", "", "Привет, мир!\nОдин, два, ", "№ 1…", "a"]
SAMPLED = {"top_p": 0.9, "top_k": 100, "temperature": 0.8, "out_seq_length": 9}
GREEDY = "--greedy", "--seq-length=128", "--out-seq-length=16"


def test_greedy_tokens_are_yandexs_without_a_tokenizer(tmp_path):
    yalm_jax.import_yalm(REFERENCE / "case_a/weights", tmp_path, heads=4)
    model, (_, _, expected) = yalm_jax.load(tmp_path, precision="fp32"), load_case("case_a")
    (completion,) = model.generate([expected["prompt"]], greedy=True, out_seq_length=16)
    assert (completion.tokens, completion.text, completion.finished) == (
        expected["greedy"].tolist(),
        None,
        False,
    )
    with pytest.raises(UserError, match="--vocab-file"):
        model.generate(["text"])


def test_greedy_tokens_are_yandexs_under_tensor_parallelism(case_b):
    model, (_, _, expected) = (
        yalm_jax.load(case_b, precision="fp32", mesh={"data": 2, "tensor": 2}),
        load_case("case_b"),
    )
    _, completion, _ = model.generate([[5], expected["prompt"], [7] * 15], greedy=True, out_seq_length=16)
    assert completion.tokens == expected["greedy"].tolist()


@pytest.mark.quick
def test_a_file_gives_yandexs_rows_and_one_for_the_prompt_that_is_too_long(yalm, case_b, tmp_path):
    source, out = REFERENCE / "case_b/generate_input.jsonl", tmp_path / "new/out.jsonl"
    flags = "--load", case_b, "--vocab-file", REFERENCE / "tiny.sp", "--top_k=0", "--top_p=0.9", *GREEDY
    assert (
        "1 row(s) have an `error`"
        in yalm("generate", *flags, "--sample-input-file", source, "--sample-output-file", out).err
    )
    rows = json_lines(out)
    failed = rows.pop(2)
    assert rows == json_lines(REFERENCE / "case_b/generate_output.jsonl")
    assert (failed["id"], failed["suffix"]) == (2, None)
    assert "202 tokens" in failed["error"]
    assert "Привет" in out.read_text()


def test_a_file_from_windows_with_other_fields_and_the_default_output(yalm, case_b, tmp_path):
    rows = [{"Q": row["prefix"]} for row in json_lines(REFERENCE / "case_b/generate_input.jsonl")]
    (source := tmp_path / "in.TXT").write_bytes("\r\n\r\n".join(map(json.dumps, rows)).encode("utf-16"))
    (out := tmp_path / "in.TXT.out").write_text("earlier\n" * 999)
    command = "generate", case_b, *GREEDY, "--sample-input-file", source
    assert "line 1 has no field 'prefix'" in yalm(*command, code=1).err
    assert "is the input" in yalm(*command, "--sample-output-file", source, code=1).err
    assert out.read_text().startswith("earlier")
    yalm(*command, "--sample-context-field=q", "--sample-generated-field=a")
    expected = [row["suffix"] for row in json_lines(REFERENCE / "case_b/generate_output.jsonl")]
    assert [row["a"] for row in json_lines(out) if "error" not in row] == expected


def test_samples_depend_on_the_seed_and_not_on_the_cache_the_batch_or_streaming(model_b):
    cached = model_b.generate(PROMPTS, **SAMPLED)
    assert cached == model_b.generate(PROMPTS, recompute=True, **SAMPLED)
    assert cached == model_b.generate(PROMPTS, batch_size=1, **SAMPLED)
    assert cached != model_b.generate(PROMPTS, seed=1, **SAMPLED)
    pieces = list(model_b.stream(PROMPTS[0], **SAMPLED))
    assert len(pieces) > 1
    assert "".join(pieces) == cached[0].text
    assert len({tuple(one.tokens) for one in model_b.generate(["a"] * 5, **SAMPLED)}) == 5
    # The prompt's normal form is longer than the prompt.
    assert "No 1..." + cached[3].text == model_b.decode(model_b.encode(PROMPTS[3]) + cached[3].tokens)


@pytest.mark.parametrize("prompt_tokens", [1, 3, 5])
@pytest.mark.parametrize("kind", ["byte fallback", "yalm"])
def test_a_stream_takes_nothing_back(model_b, monkeypatch, kind, prompt_tokens):
    if kind == "yalm":  # a model may spell [NL] in several tokens
        tokenizer, text = model_b._sharded.tokenizer, "a a a a a\n a"
        ids = [*tokenizer.encode(["a a a a a"])[0], *map(tokenizer._model.piece_to_id, [*"[NL]", "▁a"])]
        expected = text.removeprefix(tokenizer.decode(ids[:prompt_tokens]))
    else:
        tokenizer = byte_fallback()
        ids = tokenizer.encode(["a🙂世界a🙂🙂"])[0].tolist()[:-1]
        expected = "🙂" * (prompt_tokens < 5) + "世界a🙂\ufffd"

    def run(requests, shape, sampling, seed, recompute, streaming=False):
        for length in range(prompt_tokens + 1 if streaming else len(ids), len(ids) + 1):
            yield Rows(np.array([ids]), [length], [len(ids)], [0], [False])

    monkeypatch.setattr(model_b._sharded, "tokenizer", tokenizer)
    monkeypatch.setattr(model_b._generator._decoder, "run", run)
    prompt = ids[:prompt_tokens]
    assert "".join(model_b.stream(prompt)) == model_b.generate([prompt])[0].text == expected


def test_both_limits_are_exact(model_b):
    prompts = [[9] * length for length in (3, 6, 7, 8, 15, 16)]
    completions = model_b.generate(prompts, greedy=True, seq_length=16, out_seq_length=9)
    assert [len(one.tokens) for one in completions] == [9, 9, 9, 8, 1, 0]
    assert [one.error is None for one in completions] == [True] * 5 + [False]


def test_unconditional_rows_say_truly_whether_they_finished(yalm, case_b, model_b, tmp_path):
    yalm(
        "generate",
        case_b,
        "--num-samples=40",
        "--seq-length=16",
        "--temperature=5",
        "--genfile",
        tmp_path / "rows",
    )
    completions = model_b.generate([""] * 40, seq_length=16, temperature=5)
    assert json_lines(tmp_path / "rows") == [
        {"text": model_b.decode(one.tokens), "length": len(one.tokens), "finished": one.tokens[-1] == 2}
        for one in completions
    ]
    assert {one.finished for one in completions} == {True, False}
    assert all(2 not in one.tokens[:-1] and (one.finished or len(one.tokens) == 15) for one in completions)


def test_a_conversation_goes_on_until_stop_stands_alone(yalm, case_b, monkeypatch):
    typed = "\nnonstop\r\n" + "too long " * 50 + "\nReturn the number of\n stop \nnever\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xff" + typed.encode())))
    outcome = yalm("generate", case_b, *GREEDY)
    suffix = json_lines(REFERENCE / "case_b/generate_output.jsonl")[0]["suffix"].replace("\x12", "\ufffd")
    assert outcome.out.startswith("nonstop")
    assert outcome.out.endswith(f"\nReturn the number of{suffix}\n")
    assert "leaves no room" in outcome.err


def test_a_compressed_step_generates_in_bf16_and_only_ids_that_the_tokenizer_has(run):
    model = yalm_jax.load(run, step=4)
    completions = model.generate(["def "] * 8, temperature=100)
    assert (model.step, model.kind) == (4, "delta")
    assert 200 < max(max(one.tokens) for one in completions) < 258


def test_weights_that_are_not_finite_give_an_error_and_no_text(case_b):
    model = yalm_jax.load(case_b, precision="fp32")
    model._sharded.params["vocab_bias"] *= np.nan
    (completion,) = model.generate(["a"], greedy=True, out_seq_length=4)
    assert completion.text is None
    assert "not finite" in completion.error


@settings(max_examples=30)
@given(
    st.lists(st.integers(-12, 12), min_size=12, max_size=12),
    st.sampled_from([0.5, 1.0, 3.0]),
    st.sampled_from([0, 1, 4, 99]),
    st.sampled_from([0, 0.011, 0.53, 0.91]),
)
def test_the_filters_keep_what_the_specification_says(values, temperature, top_k, top_p):
    logits = np.array(values) / 2 / temperature
    kept = (logits[None] > logits[:, None]).sum(-1) < (top_k or 12)
    shares = np.exp(logits) * kept / (np.exp(logits) * kept).sum()
    kept &= ((logits[None] > logits[:, None]) * shares).sum(-1) <= (top_p or 2)
    filtered = jax.jit(Sampling(False, temperature, top_k, top_p).filter)(np.array(values, np.float32) / 2)
    np.testing.assert_allclose(jax.nn.softmax(filtered), shares * kept / (shares * kept).sum(), rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--top_p=1.5", "top_p must be"),
        ("--temperature=nan", "temperature must be"),
        ("--step=3", "has no step 3"),
        ("--mesh=tensor=4", "model.heads=6 does not divide"),
        ("--mesh=tensor=16", "does not divide the 8 available"),
        ("--mesh=8", "--mesh takes"),
        ("--mesh=model=2", "no axis model"),
        ("--precision=int8", "precision must be"),
        ("--vocab-file=bytes", "is not the tokenizer"),
        ("--genfile=x", "needs --num-samples"),
        ("--prompt=a --num-samples=2", "only one of"),
    ],
)
def test_refusals(yalm, case_b, arguments, message):
    assert message in yalm("generate", case_b, *arguments.split(), code=1).err


def test_the_release_itself_and_a_missing_folder_are_explained(yalm, tmp_path):
    assert (
        "yalm import-yalm"
        in yalm("generate", shutil.copytree(REFERENCE / "case_a/weights", tmp_path / "w"), code=1).err
    )
    assert "is not a folder" in yalm("generate", tmp_path / "nothing", code=1).err


def test_a_row_that_is_tried_again_loses_its_error(yalm, case_b, tmp_path):
    (tmp_path / "in").write_text('{"prefix": "Return the number of", "suffix": null, "error": "too long"}')
    yalm("generate", case_b, *GREEDY, "--sample-input-file", tmp_path / "in")
    assert [set(row) for row in json_lines(tmp_path / "in.out")] == [{"prefix", "suffix"}]


def test_only_control_characters_are_kept_from_the_terminal(yalm, case_b):
    printed = yalm("generate", case_b, *GREEDY, "--prompt=10\u00a0000 \u200d\x1b[2J").out
    assert printed.startswith("10\u00a0000 \u200d\ufffd[2J")
