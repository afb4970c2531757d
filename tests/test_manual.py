"""The manual's links lead somewhere, and the examples of docs/extending.md work."""

import re

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.helpers import ROOT, assert_same_bits
from yalm_jax import excp
from yalm_jax.excp.codecs.table import CODECS


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{page.name}: {name}#{anchor}"


@pytest.mark.quick
def test_every_link_and_anchor_resolves():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    assert not [link for page in pages for link in broken_links(page)]


def test_a_broken_link_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text("## It's `x`\n[1](#its-x) [2](a.md#its-x) [3](a.md#y) [4](b.md)")
    assert list(broken_links(page)) == ["a.md: a.md#y", "a.md: b.md#"]


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]


def run_example(heading):
    section = (ROOT / "docs/extending.md").read_text().partition(f"## {heading}\n")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names := {})
    return names


def test_the_flax_example_learns():
    losses = run_example("The model as a Flax module")["losses"]
    assert losses[0] == pytest.approx(np.log(384), rel=0.05)
    assert losses[-1] < 2


def test_the_optimizer_example_splits_its_momentum_like_the_weights():
    state = run_example("An optimizer")["state"]
    assert state["opt_state"]["custom"][0].mu == state["params"]


def test_the_codec_example_restores_each_step_and_its_errors_do_not_add_up(tmp_path, monkeypatch):
    monkeypatch.setitem(CODECS, "half", run_example("A codec")["HalfCodec"]())
    weights = np.random.default_rng(0).uniform(-1, 1, (6, 64, 64)).astype("f4").cumsum(0)
    states = [{"params": {"w": jax.numpy.asarray(w)}, "opt_state": {"nu": {"w": w**2}}} for w in weights]
    with ocp.CheckpointManager(tmp_path) as manager:
        chain = excp.Chain("half", exact=0)
        for step, state in enumerate(states):
            manager.save(step, args=excp.Save(state, chain=chain))
        manager.wait_until_finished()
        restored = manager.restore(5, args=excp.Restore(states[5]))
    assert 0 < np.abs(restored["params"]["w"] - weights[5]).max() < 1.01 * 2.0**-12  # one rounding to fp16
    assert_same_bits(restored["opt_state"], states[5]["opt_state"])
