"""The manual's links lead somewhere."""

import re

import pytest

from tests.helpers import ROOT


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
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    assert not [link for page in pages for link in broken_links(page)]


def test_a_broken_link_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text("## It's `x`\n[1](#its-x) [2](a.md#its-x) [3](a.md#y) [4](b.md)")
    assert list(broken_links(page)) == ["a.md: a.md#y", "a.md: b.md#"]


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT)})" not in readme]
