"""The adapter in the real lm-evaluation-harness, and the manual's examples."""

import doctest
import json
import re

import numpy as np
import pytest
from scipy.special import log_softmax

import yalm_jax
from tests.helpers import ROOT
from tests.infer.exports import library
from tests.model.helpers import REFERENCE

pytestmark = pytest.mark.xdist_group("infer")

QUESTIONS = [
    {"question": "Return the number", "choices": ["of lines", "из строк", "x"], "answer": answer}
    for answer in (0, 1)
] + [{"question": "Привет, " * 9, "choices": ["мир", "world"], "answer": 0}]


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


def test_the_manuals_examples_run(yalm, run, tasks, monkeypatch):
    library()
    monkeypatch.chdir(tasks)
    for name, target in {"runs/tiny": run, "download/weights": REFERENCE / "case_b/weights"}.items():
        (tasks / name).parent.mkdir()
        (tasks / name).symlink_to(target)
    (tasks / "download/vocab").mkdir()
    (tasks / "download/vocab/voc.sp").symlink_to(REFERENCE / "tiny.sp")
    (tasks / "prompts.jsonl").write_text('{"prefix": "def "}\n')
    (tasks / "book.txt").write_text("Once upon a time.\n")
    on_models = (ROOT / "docs/reference/python.md").read_text().partition("## Models")[2]
    manual, names = on_models + (ROOT / "docs/how-to/export.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(block, names)
    assert names["completion"].tokens
    assert (tasks / "tiny-hf/model.safetensors").exists()
    for name in ("load", "evaluate", "export", "import_yalm", "HarnessModel"):
        example = doctest.DocTestParser().get_doctest(getattr(yalm_jax, name).__doc__, names, name, None, 0)
        failed, attempted = doctest.DocTestRunner().run(example)
        assert attempted > failed == 0
