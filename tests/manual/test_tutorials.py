"""The tutorials' commands run, and print what their pages show. Smaller runs stand in for theirs."""

import os
import re
import sys
from pathlib import Path

import pytest

from scripts.tutorials import BLOCK, follow
from tests.data.chats import CHATML, write_tokenizer
from tests.helpers import ROOT

STAND_IN = {"HuggingFaceTB/SmolLM2-135M": "../model"}
SMALLER = {
    "first-model": {
        "/*.py corpus/": "/c[ao]*.py corpus/",
        "--out tokens": "--out tokens --validation 0.3",
        "epochs: 2": "epochs: 0.5",
        "600": "10",
        ": 200": ": 10",
    },
    "open-model": STAND_IN | {"steps=30": "steps=5", "shuffle do?'": "shuffle do?' --out-seq-length 4"},
    "own-loop": {
        "train.py 400": "train.py 100",
        "train.py 1200": "train.py 200",
        "--steps 400": "--steps 100",
    },
    "shrink-history": STAND_IN,
    "sharding": {" --layout data-parallel": "", " tiny ": " tiny curriculum=[] model.layers=1 "},
}


def wording(line):
    """A line without its figures, units, paths and rules, which depend on the model and the machine."""
    return [word for word in line.split() if not re.search(r"[\d/─]|^(bytes|[kMG]i?B)\b", word)]


def write_models(folder):
    """A random Llama, and the tokenizer of its chat version."""
    transformers = pytest.importorskip("transformers")
    write_tokenizer(folder / "model", template=None, end="<|endoftext|>")
    write_tokenizer(folder / "model-Instruct", template=CHATML)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=384, **sizes))
    model.save_pretrained(folder / "model")


@pytest.mark.parametrize("name", [page.stem for page in sorted(ROOT.glob("docs/tutorials/*.md"))])
def test_a_tutorial_prints_what_it_shows(name, tmp_path):
    page = (ROOT / f"docs/tutorials/{name}.md").read_text()
    for large, small in SMALLER[name].items():
        assert large in page
        page = page.replace(large, small)
    if "../model" in page:
        write_models(tmp_path)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "COLUMNS": "110"}
    del environment["JAX_NUM_CPU_DEVICES"]
    (folder := tmp_path / "empty").mkdir()

    results, printed = follow(page, folder, environment), ""
    for language, text in BLOCK.findall(page):
        if language == "sh":
            _, printed = next(results)
        elif language == "text":
            lines = list(map(wording, printed.splitlines()))
            missing = [line for line in text.splitlines() if line != "..." and wording(line) not in lines]
            assert not missing, printed
