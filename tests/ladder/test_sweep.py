import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from yalm_jax.ladder.sweep import MAX_STEP, best_factor, next_steps

pytestmark = pytest.mark.quick


def swept(loss):
    losses = {}
    while steps := next_steps(losses):
        losses |= {step: loss(step) for step in steps}
    return losses


@given(st.floats(-7, 7))
def test_the_lowest_point_of_a_parabola_is_found_with_few_runs(lowest):
    losses = swept(lambda step: 3 + (step - lowest) ** 2)
    assert best_factor(losses) == pytest.approx(2**lowest)
    assert len(losses) <= max(5, abs(lowest) + 4.5)


@pytest.mark.parametrize("edge", [-5, 0, 3])
def test_the_rate_keeps_away_from_one_that_diverges(edge):
    assert best_factor(swept(lambda step: 9 - step if step <= edge else math.inf)) == 2 ** (edge - 0.5)


@pytest.mark.parametrize("loss", [lambda step: math.inf, lambda step: 20 - step, lambda step: 3.0])
def test_a_sweep_with_no_best_rate_ends(loss):
    losses = swept(loss)
    assert best_factor(losses) is None
    assert max(map(abs, losses)) == MAX_STEP
