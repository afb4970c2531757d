"""What the manual tells users to type works. Its pages, and no frozen list, are the public surface.

The snippets on the handler, on models and on exports run beside the tests of what they show.
"""

import json
import re
import shlex
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import typer.main
import yaml

import yalm_jax
from tests.helpers import ROOT, assert_same_bits
from yalm_jax.cli import app
from yalm_jax.config.parse import load_config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SMALLER = {
    "--vocab-size 32000": "--vocab-size 400",
    "--step 8000 --steps 800": "--step 30 --steps 4",
    "6000:8000": "20:40",
    "train yalm-125m": "train tiny run_dir=runs/yalm-125m curriculum=[]",
    "check yalm-125m": "check tiny",
    "a time'": "a time' --out-seq-length 4",
}
"""The README's sizes, and those that a test can wait for."""


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())


def run_python(block, **names):
    exec(block, names)
    return names


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readmes_commands_lead_from_text_to_an_export(yalm):
    Path("corpus").mkdir()
    for file in Path(sysconfig.get_path("stdlib"), "email").glob("*.py"):
        Path("corpus", f"{file.stem}.txt").write_bytes(file.read_bytes())
    (script,) = (block for block in blocks("README.md", "sh") if "yalm check" in block)
    for large, small in SMALLER.items():
        assert large in script
        script = script.replace(large, small)
    for command in re.split(r"\n|&&", script.strip()):
        yalm(*shlex.split(command, comments=True)[1:])
    assert yalm_jax.load("runs/cooled").step == 34
    assert yalm_jax.load("averaged").step == 0
    assert json.loads(Path("for-transformers/config.json").read_text())["vocab_size"] >= 400


def test_the_readmes_snippet_saves_and_restores():
    (in_your_trainer,) = blocks("README.md", "python")
    state = {"w": np.arange(6, dtype="f4")}
    given = {"step": 1, "state": state, "abstract_state": state, "token_losses": lambda state: state["w"]}
    names = run_python(in_your_trainer, path=Path("ours").absolute(), **given)
    names["manager"].close()
    assert names["state"] is not state
    assert_same_bits(names["state"], state)


def test_the_snippet_of_fit_hears_of_every_step():
    assert len(run_python(blocks("docs/reference/python.md", "python")[0])["losses"]) == 20


def test_the_parts_of_extend_md_train_and_its_flax_module_learns():
    own_parts = [block for block in blocks("docs/how-to/extend.md", "python") if "Grouped" not in block]
    names = run_python("\n".join(own_parts))
    assert names["logits"].shape == (1, 3, 384)
    assert all(yalm_jax.load(f"runs/{name}").step == 5 for name in ("lion", "by-name", "counting"))
    losses = names["losses"]
    assert losses[0] == pytest.approx(np.log(384), rel=0.05)
    assert losses[-1] < 2


def test_the_router_of_extend_md_keeps_a_token_in_one_group():
    names = run_python(*(one for one in blocks("docs/how-to/extend.md", "python") if "Grouped" in one))
    _, readings = names["model"].features(np.array([[1], [2], [3]]))
    choices = np.asarray(readings["expert_choices_sum"]).reshape(-1, 4, 4)
    assert (choices.sum(1).max(1) == 2).all()


@pytest.mark.parametrize(
    "block", [block for page in PAGES if page.parent.name != "tutorials" for block in blocks(page, "yaml")]
)
def test_the_configs_load_and_each_of_their_sections_acts(block):
    def loaded(text):
        Path("shown.yaml").write_text(text)
        return load_config("tiny", ["shown.yaml"])

    config, sections = loaded(block), yaml.safe_load(block)
    for left_out in sections:
        others = {key: value for key, value in sections.items() if key != left_out}
        assert loaded(yaml.safe_dump({"seed": 0} | others)) != config


def unknown_words(text):
    """The subcommands and the flags, in a page's `yalm` commands, that the program does not have."""
    fenced = re.findall(r"(?s)```sh\n(.*?)```", text)
    inline = re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", text))
    for line in inline + [line for block in fenced for line in re.split(r"\n|&&", block)]:
        if not (match := re.search(r"(?s)(?:^|\s)yalm ([a-z][^#]*)", line)):
            continue
        command, words = typer.main.get_command(app), match[1].split()
        while words and hasattr(command, "commands") and not words[0].startswith("-"):
            command = command.commands.get(word := words.pop(0))
            if command is None:
                yield word
        flags = {"--help"}.union(*(one.opts + one.secondary_opts for one in getattr(command, "params", [])))
        given = re.findall(r"(?<![\w-])--[\w-]+", " ".join(words)) if command else []
        yield from (flag for flag in given if flag not in flags)


@pytest.mark.quick
def test_every_command_and_flag_that_the_manual_shows_exists():
    wrong = "`yalm ckpt thin RUN --dry --drop-exact`, `yalm ckpt rm`\n```sh\nsrun yalm train tiny --fast\n```"
    assert list(unknown_words(wrong)) == ["--dry", "rm", "--fast"]
    assert not {page.name: found for page in PAGES if (found := list(unknown_words(page.read_text())))}


@pytest.mark.quick
def test_the_manual_imports_only_public_names():
    code = [block for page in PAGES for block in blocks(page, "py(?:thon)?")]
    code += [file.read_text() for file in ROOT.glob("examples/*.py")]
    imports = {line for text in code for line in re.findall(r"(?m)^\s*((?:from|import) yalm_jax.*)", text)}
    assert imports <= {"import yalm_jax", "from yalm_jax import excp", "from yalm_jax import extend"}
