import pytest
from hypothesis import given
from hypothesis import strategies as st

from yalm_jax.errors import UserError
from yalm_jax.run.histories import select_steps

pytestmark = pytest.mark.quick

NUMBERS = st.integers(0, 30)
# Each part as it is typed, with the numbers that it means.
PARTS = st.one_of(
    NUMBERS.map(lambda n: (f"{n}", {n})),
    st.tuples(NUMBERS, NUMBERS).map(lambda ends: ("{}:{}".format(*ends), set(range(ends[0], ends[1] + 1)))),
    NUMBERS.map(lambda n: (f"{n}:", set(range(n, 31)))),
    NUMBERS.map(lambda n: (f" :{n}", set(range(n + 1)))),
    st.sampled_from(["all", "ALL ", ":"]).map(lambda text: (text, set(range(31)))),
)


@given(st.lists(PARTS, min_size=1, max_size=4), st.sets(NUMBERS, min_size=10))
def test_a_mixture_selects_the_union_of_its_parts_or_names_one_that_is_empty(parts, present):
    text = ",".join(typed for typed, _ in parts)
    if empty := [typed.strip() for typed, meant in parts if not meant & present]:
        with pytest.raises(UserError, match=rf"run has no step {empty[0]}\. "):
            select_steps(text, present, "run")
    else:
        meant = set().union(*(meant for _, meant in parts))
        assert select_steps(text, present, "run") == sorted(meant & present)


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [(None, [900]), ([], [900]), ([200, 100, 200], [100, 200]), (range(100, 300, 100), [100, 200])],
)
def test_numbers_and_the_default(wanted, expected):
    assert select_steps(wanted, [900, 100, 200], "run") == expected


@pytest.mark.parametrize("wanted", ["", "1,", "1-3", "1:2:3", "-1", "1e3", "1 2", "٣", "9" * 5000, [1.5]])
def test_anything_else_is_refused(wanted):
    with pytest.raises(UserError, match="--steps takes"):
        select_steps(wanted, [1, 2, 3], "run")
