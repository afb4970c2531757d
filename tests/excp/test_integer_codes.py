import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import stats
from yalm_jax.excp.codecs.tiled.tile_code import MAX_VALUE

from tests.excp.spec_decoder import Bits
from yalm_jax.excp.codecs.tiled import golomb, trellis

pytestmark = pytest.mark.quick


def packed(write, *arguments):
    write(writer := golomb.BitWriter(), *arguments)
    writer.number(0b101, 3)
    return writer.finish()


@given(
    arrays.arrays(
        np.int16, st.integers(0, 300), elements=st.integers(-MAX_VALUE, MAX_VALUE) | st.integers(-3, 3)
    )
)
def test_integers_round_trip_and_take_only_their_own_bits(values):
    record = packed(golomb.BitWriter.integers, values)
    for reader in (golomb.BitReader(record), Bits(record)):
        assert list(reader.integers(values.size)) == list(values)
        assert reader.number(3) == 0b101


@pytest.mark.parametrize("spread", [0.2, 0.3, 0.45, 0.7, 1.5, 4, 100])
def test_integers_are_coded_near_their_entropy(spread):
    values = np.rint(np.random.default_rng(0).normal(0, spread, 100_000)).astype(np.int16)
    entropy = stats.entropy(np.unique(values, return_counts=True)[1], base=2)
    assert 8 * len(packed(golomb.BitWriter.integers, values)) < 1.04 * entropy * values.size


def is_allowed(lane):
    """The parity check of Ungerboeck's four-state code."""
    low, high = ([0, 0, *(q >> bit & 1 for q in lane)] for bit in (0, 1))
    return all(low[n] == low[n - 2] ^ high[n - 1] for n in range(2, len(low)))


@given(st.lists(st.floats(-2.5, 2.5, width=32), min_size=1, max_size=4), st.sampled_from([0, 0.3, -0.2]))
def test_the_search_finds_what_trying_every_lane_finds(targets, odd_cost):
    def cost(lane):
        return sum((q - target) ** 2 + odd_cost * (q & 1) for q, target in zip(lane, targets, strict=True))

    found = [int(q) for q in trellis.search(np.array(targets, "f4")[:, None], np.float32(odd_cost))[:, 0]]
    assert is_allowed(found)
    assert cost(found) < 1e-4 + min(
        map(cost, filter(is_allowed, itertools.product(range(-4, 5), repeat=len(targets))))
    )


@given(st.integers(1, 64), st.integers(1, 40), st.sampled_from([0, 0.5, 2, 1000]), st.integers(0, 99))
def test_lanes_round_trip(length, width, spread, seed):
    targets = np.random.default_rng(seed).normal(0, spread, (length, width)).astype("f4")
    lanes = trellis.search(targets, np.float32(0)).astype(np.int16)
    np.testing.assert_array_equal(
        trellis.read(golomb.BitReader(packed(trellis.write, lanes)), length, [width]), lanes
    )
