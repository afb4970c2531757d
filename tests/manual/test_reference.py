import pytest

from scripts.reference import PAGES, regenerated

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_reference_says_what_the_code_does(page):
    assert regenerated(page.read_text()) == page.read_text(), "Run python -m scripts.reference."


def test_a_stale_table_is_written_anew():
    page = regenerated(
        "Before.\n<!-- generated: keys guard.rise:guard.patience -->\nold\n<!-- end -->\nAfter."
    )
    rows = [line.split(" | ")[:2] for line in page.splitlines() if line.startswith("| `")]
    assert rows == [["| `guard.rise`", "`0.1`"], ["| `guard.patience`", "`5`"]]
    assert (page[:7], page[-6:], "old" in page) == ("Before.", "After.", False)
