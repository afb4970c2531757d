"""Exports in the real `transformers`, and the adapter in the real lm-evaluation-harness."""

import doctest
import json
import re
import shutil

import numpy as np
import pytest
from scipy.special import log_softmax

import yalm_jax
from tests.data.helpers import BYTE_LEVEL
from tests.helpers import ROOT, json_lines
from tests.model.helpers import REFERENCE, load_case
from yalm_jax.convert import export
from yalm_jax.data.prepare.vocabulary import train_tokenizer
from yalm_jax.data.tokenizer import open_tokenizer

pytestmark = pytest.mark.xdist_group("infer")

QUESTIONS = [
    {"question": "Return the number", "choices": ["of lines", "из строк", "x"], "answer": answer}
    for answer in (0, 1)
] + [{"question": "Привет, " * 9, "choices": ["мир", "world"], "answer": 0}]


@pytest.fixture
def load_export():
    pytest.importorskip("torch", reason="needs the extra `hf`")
    transformers = pytest.importorskip("transformers", reason="needs the extra `hf`")
    kinds = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    return lambda folder: [kind.from_pretrained(folder, trust_remote_code=True) for kind in kinds]


def logits_of(model, tokens):
    import torch

    return model(torch.tensor(tokens).long()).logits.detach().numpy()


def test_an_export_has_yandexs_logits_tokens_and_greedy_text(
    yalm, case_b, load_export, tmp_path, monkeypatch
):
    monkeypatch.setattr(export, "SHARD_BYTES", 300_000)
    yalm("export", case_b, "--out", tmp_path / "hf")
    assert len(list(tmp_path.glob("hf/model-*.safetensors"))) > 2
    (model, tokenizer), (_, _, expected) = load_export(tmp_path / "hf"), load_case("case_b")
    np.testing.assert_allclose(logits_of(model, expected["tokens"]), expected["logits"], atol=1e-4, rtol=0)
    cases = json.loads((REFERENCE / "expected.json").read_bytes())["encode"]
    assert [tokenizer(case["text"])["input_ids"] for case in cases] == [case["ids"] for case in cases]
    assert [tokenizer.decode(case["ids"], skip_special_tokens=True) for case in cases] == [
        c["decoded"] for c in cases
    ]

    rows = json_lines(REFERENCE / "case_b/generate_output.jsonl")[:2]
    batch = tokenizer([row["prefix"] for row in rows], return_tensors="pt", padding=True)
    texts = tokenizer.batch_decode(model.generate(**batch, max_new_tokens=16), skip_special_tokens=True)
    assert texts == [row["prefix"] + row["suffix"] for row in rows]
    assert "already exists" in yalm("export", case_b, "--out", tmp_path / "hf", code=1).err


def test_a_compressed_step_exports_and_survives_being_saved_again(run, load_export, tmp_path):
    (tmp_path / "hf").mkdir()
    inode = (tmp_path / "hf").stat().st_ino
    yalm_jax.export(run / ".." / run.name, tmp_path / "hf", step=8)
    assert (tmp_path / "hf").stat().st_ino == inode  # it may be a mount point
    for part in load_export(tmp_path / "hf"):
        part.save_pretrained(tmp_path / "again")
    (model, tokenizer), ours = load_export(tmp_path / "again"), yalm_jax.load(run, 8, "fp32")
    tokens = tokenizer(text := "def π(x):\n\t<s>")["input_ids"]
    assert tokens == [256, *text.encode()]
    assert tokenizer.decode([*tokens, 300], skip_special_tokens=True) == text
    np.testing.assert_allclose(logits_of(model, [tokens])[0], ours(tokens), atol=1e-4, rtol=0)
    yalm_jax.export(run, tmp_path / "narrow", step=8, precision="bf16")
    np.testing.assert_allclose(
        logits_of(load_export(tmp_path / "narrow")[0], [tokens])[0], ours(tokens), atol=0.05
    )


def test_an_export_keeps_a_trained_or_a_hugging_face_tokenizers_ids(case_b, load_export, tmp_path):
    model = shutil.copytree(case_b, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer.*"))
    (tmp_path / "ours.model").write_bytes(train_tokenizer(["a b ab ba"] * 9, 300).content)
    (tmp_path / "theirs.json").write_text(json.dumps(BYTE_LEVEL))
    for name in ("ours.model", "theirs.json"):
        yalm_jax.export(model, tmp_path / name[:3], vocab_file=tmp_path / name)
        ours, text = open_tokenizer(str(tmp_path / name)), " ab▁ba\n<|endoftext|>"
        _, theirs = load_export(tmp_path / name[:3])
        assert theirs(text)["input_ids"] == [ours.bos, *ours.encode([text])[0]]
        assert theirs.eos_token_id == ours.eos


@pytest.fixture
def tasks(tmp_path):
    pytest.importorskip("lm_eval", reason="needs the extra `harness`")
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    files = {"data_files": {"test": str(tmp_path / "questions.jsonl")}}
    common = {
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
        "doc_to_text": "{{question}}",
    }
    kinds = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}}"},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[0]}}",
            "generation_kwargs": {"until": ["a"], "max_gen_toks": 8, "do_sample": False},
        },
    }
    for name, kind in kinds.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **kind}))
    return tmp_path


def test_the_harness_gets_the_models_own_likelihoods_and_text(yalm, case_b, model_b, tasks):
    import lm_eval
    from lm_eval.tasks import TaskManager

    def likelihood(ids, count):
        """Of the last tokens, with as much context as fits."""
        ids = ids[-33:]
        logits = np.asarray(model_b(np.pad(ids[:-1], (0, 33 - len(ids)))))[: len(ids) - 1]
        return log_softmax(logits, -1)[np.arange(len(ids) - 1), ids[1:]][-count:].sum()

    samples = lm_eval.simple_evaluate(
        yalm_jax.HarnessModel(model_b, batch_size=3, seq_length=32),
        tasks=["choose", "read", "write"],
        task_manager=TaskManager(include_path=tasks, include_defaults=False),
        bootstrap_iters=0,
    )["samples"]
    right = 0
    for row, choose, read, write in zip(
        QUESTIONS, *map(samples.get, ("choose", "read", "write")), strict=True
    ):
        context = model_b.encode(row["question"].rstrip())
        wholes = [model_b.encode(f"{row['question']} {choice}") for choice in row["choices"]]
        expected = [likelihood(whole, len(whole) - len(context)) for whole in wholes]
        assert [score for score, _ in choose["filtered_resps"]] == pytest.approx(expected, rel=1e-4)
        right += np.argmax(expected) == row["answer"]
        ids = model_b.encode(row["question"])
        windows = [
            likelihood(ids[: start + 32], len(ids[start : start + 32])) for start in range(1, len(ids), 32)
        ]
        assert read["filtered_resps"] == pytest.approx([sum(windows)], rel=1e-4)
        (completion,) = model_b.generate([ids[-24:]], greedy=True, out_seq_length=8, seq_length=32)
        assert write["filtered_resps"] == [completion.text.partition("a")[0]]
    assert len(ids) > 33

    flags = "--include-path", tasks, "--seq-length=32", "--batch-size=3", "--json"
    assert (
        json.loads(yalm("eval", case_b, "--tasks=choose", *flags).out)["tasks"]["choose"]["acc"] == right / 3
    )


@pytest.mark.usefixtures("load_export")
def test_the_manuals_examples_run(yalm, run, tasks, monkeypatch):
    monkeypatch.chdir(tasks)
    for name, target in {"runs/tiny": run, "download/weights": REFERENCE / "case_b/weights"}.items():
        (tasks / name).parent.mkdir()
        (tasks / name).symlink_to(target)
    (tasks / "download/vocab").mkdir()
    (tasks / "download/vocab/voc.sp").symlink_to(REFERENCE / "tiny.sp")
    (tasks / "prompts.jsonl").write_text('{"prefix": "def "}\n')
    (tasks / "book.txt").write_text("Once upon a time.\n")
    manual, names = (ROOT / "docs/models.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(block, names)
    assert names["completion"].tokens
    assert (tasks / "tiny-hf/model.safetensors").exists()
    for name in ("load", "evaluate", "export", "import_yalm", "HarnessModel"):
        example = doctest.DocTestParser().get_doctest(getattr(yalm_jax, name).__doc__, names, name, None, 0)
        failed, attempted = doctest.DocTestRunner().run(example)
        assert attempted > failed == 0
