import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import stats

from tests.excp.spec_decoder import Bits, read_sizes, signs_of
from yalm_jax.excp.codecs.tiled import ans, golomb, trellis
from yalm_jax.excp.codecs.tiled.low_rank import MAX_VALUE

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


@settings(max_examples=400)
@given(st.binary(max_size=24), st.integers(0, 40))
def test_any_bytes_read_as_the_manual_says_or_are_refused(record, size):
    try:
        values = golomb.BitReader(record).integers(size)
    except ValueError:
        return
    assert values.tolist() == Bits(record).integers(size)


@pytest.mark.parametrize("spread", [0.2, 0.3, 0.45, 0.7, 1.5, 4, 100])
def test_integers_are_coded_near_their_entropy(spread):
    values = np.rint(np.random.default_rng(0).normal(0, spread, 100_000)).astype(np.int16)
    entropy = stats.entropy(np.unique(values, return_counts=True)[1], base=2)
    assert 8 * len(packed(golomb.BitWriter.integers, values)) < 1.04 * entropy * values.size


def points(sizes):
    return np.array(signs_of([int(size) for size in sizes])) * (np.asarray(sizes) + 0.5)


@settings(max_examples=15)
@given(st.lists(st.floats(-2.5, 2.5, width=32), min_size=1, max_size=4))
def test_the_search_finds_what_trying_every_lane_finds(lane):
    def spread(values):
        return np.repeat(values, trellis.LANES)

    def cost(sizes):
        return np.sum((points(sizes)[:: trellis.LANES] - lane) ** 2)

    least = min(cost(spread(sizes)) for sizes in itertools.product(range(5), repeat=len(lane)))
    assert cost(trellis.search(spread(lane).astype("f4"))) == pytest.approx(least, abs=1e-4)


@given(st.integers(1, 500), st.sampled_from([0, 0.5, 2, 1000]), st.integers(0, 99))
def test_the_signs_follow_from_the_sizes(length, spread, seed):
    targets = np.random.default_rng(seed).normal(0, spread, length).astype("f4")
    sizes = trellis.search(targets)
    np.testing.assert_array_equal(trellis.signs(sizes) * (sizes + 0.5), points(sizes))
    assert abs(points(sizes) - targets).max() <= 2.001


def stream(numbers, classes, total):
    writer = golomb.BitWriter()
    words = ans.write(writer, numbers.astype(np.uint16), classes, total)
    return writer.finish() + words


@given(st.integers(1, 500), st.integers(1, 9), st.sampled_from([0, 0.3, 5, 5000]), st.integers(0, 99))
def test_a_stream_of_numbers_round_trips(length, total, spread, seed):
    rng = np.random.default_rng(seed)
    classes = rng.integers(total, size=length, dtype=np.uint8)
    numbers = np.minimum(rng.exponential(spread, length) * (1 + classes), ans.MAX_NUMBER).astype(int)
    record = stream(numbers, classes, total)
    assert ans.read(golomb.BitReader(record), classes, total).tolist() == numbers.tolist()
    assert read_sizes(Bits(record), classes, total) == numbers.tolist()
    with pytest.raises(ValueError, match="does not end"):
        ans.read(golomb.BitReader(record + bytes(4)), classes, total)


@pytest.mark.parametrize("spread", [0.4, 1, 4, 300])
def test_a_stream_is_near_the_entropy_of_its_classes(spread):
    classes = (np.arange(400_000) % 2).astype(np.uint8)
    numbers = abs(np.random.default_rng(0).normal(0, spread * (1 + 2.0 * classes))).astype(int)
    entropy = np.mean([stats.entropy(np.bincount(numbers[classes == n]), base=2) for n in (0, 1)])
    assert entropy < 8 * len(stream(numbers, classes, 2)) / numbers.size < 1.005 * entropy + 0.003


@pytest.mark.parametrize("length", [ans.MIN_FOR_STATES - 1, ans.MIN_FOR_STATES + 3])
def test_a_long_stream_has_more_states(length):
    numbers, classes = np.random.default_rng(0).geometric(0.2, length), np.zeros(length, np.uint8)
    record = stream(numbers, classes, 1)
    assert ans.read(golomb.BitReader(record), classes, 1).tolist() == numbers.tolist()
    assert read_sizes(Bits(record), [0] * length, 1) == numbers.tolist()
