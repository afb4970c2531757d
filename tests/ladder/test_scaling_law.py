import numpy as np
import pytest

from yalm_jax.ladder.scaling_law import ScalingLaw

pytestmark = pytest.mark.quick

FLOPS = np.array([1, 1, 1, 3, 10, 30, 100]) * 1e18


def chinchilla(flops):
    """The lowest loss at this compute, by the fit of Hoffmann et al. (arXiv 2203.15556)."""
    parameters = np.geomspace(1e6, 1e13, 20_000)[:, None]
    return (1.69 + 406.4 / parameters**0.34 + 410.7 / (flops / 6 / parameters) ** 0.28).min(0)


def test_a_published_law_is_forecast_from_exact_rungs():
    law, flops = ScalingLaw(FLOPS, chinchilla(FLOPS)), 30 * FLOPS[-1]
    assert law.curve(flops) == pytest.approx(chinchilla(flops)[0], rel=1e-3)
    assert (law.curve.floor, law.curve.exponent) == pytest.approx((1.69, 0.34 * 0.28 / 0.62), rel=0.01)
    assert law.worst_error() < 1e-4


@pytest.mark.parametrize("noise", [0.002, 0.01])
def test_the_interval_holds_about_nine_of_ten_runs(noise, monkeypatch):
    monkeypatch.setattr("yalm_jax.ladder.scaling_law.SAMPLES", 2000)
    rng, flops, inside, widths = np.random.default_rng(0), np.append(FLOPS, 30 * FLOPS[-1]), [], []
    for _ in range(60):
        curve = 2 + (flops / flops[0]) ** -rng.uniform(0.08, 0.3)
        *losses, true = curve * rng.normal(1, noise, len(flops))
        low, high = ScalingLaw(FLOPS, losses).interval(flops[-1])
        inside.append(low <= true <= high)
        widths.append((high - low) / true)
    assert np.mean(inside) >= 0.8
    assert np.median(widths) < 0.05 + 8 * noise  # the drift alone gives 0.049


def test_the_interval_widens_with_noise_and_with_distance():
    def width(noise, distance):
        losses = chinchilla(FLOPS) * (1 + noise * np.array([1, -1, 0, 1, -1, 1, -1]))
        low, high = ScalingLaw(FLOPS, losses).interval(distance * FLOPS[-1])
        return high - low

    assert width(0, 10) < width(0, 1000) < width(0.01, 1000)


def test_three_rungs_on_one_curve_do_not_make_the_forecast_sure():
    flops = FLOPS[[2, 3, 4]]
    low, high = ScalingLaw(flops, chinchilla(flops)).interval(30 * flops[-1])
    assert high / low > 1.03


def test_a_rung_off_the_curve_shows_in_the_worst_error():
    losses = chinchilla(FLOPS)
    losses[4] *= 1.05
    assert 0.03 < ScalingLaw(FLOPS, losses).worst_error() < 0.05
