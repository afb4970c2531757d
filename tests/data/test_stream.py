import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from yalm_jax.data.order import shuffle
from yalm_jax.data.prepare.store_writer import SplitWriter
from yalm_jax.data.store import Split
from yalm_jax.data.stream import Boundary, TokenStream, validation_rows

pytestmark = pytest.mark.quick

SIZE, WINDOW, EPOCH = 1000, 16, 1008


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """Each token is its own position."""
    folder = tmp_path_factory.mktemp("split")
    writer = SplitWriter(folder, SIZE)
    writer.append(np.arange(SIZE))
    writer.flush()
    return Split(folder, SIZE, SIZE)


@given(st.integers(1, 300), st.text(max_size=5))
def test_shuffle_is_a_permutation(size, key):
    assert sorted(shuffle(index, size, key) for index in range(size)) == list(range(size))


def test_the_order_never_changes_between_releases():
    assert [shuffle(index, 10**12, "0/0") for index in range(3)] == [519148935242, 290129799544, 884332082620]


def test_each_epoch_reads_every_token_in_a_new_order(split):
    inputs, targets = TokenStream([split], WINDOW, seed=0).rows(0, 3 * EPOCH // WINDOW, WINDOW)[:2]
    np.testing.assert_array_equal(targets, (inputs + 1) % SIZE)
    epochs = inputs.reshape(3, -1, WINDOW)
    assert all(set(epoch.ravel()) == set(range(SIZE)) for epoch in epochs)
    orders = [
        epoch[:, 0] for epoch in (*epochs, TokenStream([split], WINDOW, seed=1).rows(0, 63, WINDOW).inputs)
    ]
    assert np.abs(np.corrcoef([*orders, np.arange(63)]) - np.eye(5)).max() < 0.4


@given(st.lists(st.tuples(st.integers(1, 40), st.sampled_from([2, 4, 16])), min_size=1, max_size=5))
def test_any_cutting_gives_the_same_stream(split, shapes):
    position, parts = 0, []
    for rows, length in shapes:
        parts.append(np.reshape(TokenStream([split], WINDOW, 7).rows(position, rows, length)[:2], (2, -1)))
        position += rows * length
    whole = TokenStream([split], WINDOW, 7).rows(0, 1, position)[:2]
    np.testing.assert_array_equal(np.concatenate(parts, axis=1), np.reshape(whole, (2, -1)))


def test_a_far_position_is_reached_at_once(split):
    inputs, targets = TokenStream([split], WINDOW, 0).rows(16 * 10**12, 2, WINDOW)[:2]
    np.testing.assert_array_equal(targets, (inputs + 1) % SIZE)


def test_validation_counts_each_target_once(split):
    _, targets, live, _ = validation_rows(split, WINDOW, max_tokens=10**6)
    assert targets[live].tolist() == list(range(1, SIZE))
    assert validation_rows(split, WINDOW, max_tokens=48)[0][:, 0].tolist() == [0, 336, 672]


class EvenTokensCount:
    size = SIZE

    def read(self, ranges):
        return np.concatenate([np.arange(*one) for one in ranges])

    def read_mask(self, ranges):
        return self.read(ranges) % 2 == 0


def test_a_splits_own_mask_goes_with_the_targets():
    rows = TokenStream([EvenTokensCount()], WINDOW, 0).rows(3, 2 * EPOCH // 4, 4)
    np.testing.assert_array_equal(rows.loss_mask, rows.targets % 2 == 0)
    rows = validation_rows(EvenTokensCount(), WINDOW, 10**6)
    assert rows.targets[rows.loss_mask].tolist() == list(range(2, SIZE, 2))


@pytest.mark.parametrize(
    ("begins_next", "segments", "counted"),
    [(False, [0, 0, 0, 1], [1, 2, 4]), (True, [0, 0, 1, 1], [1, 2, 3, 4])],
)
def test_rows_are_cut_at_the_end_id(split, begins_next, segments, counted):
    boundary = Boundary(2, begins_next)
    stream = TokenStream([split], SIZE, 0, boundary=boundary)
    for rows in stream.rows(0, 1, 4), validation_rows(split, 4, 4, boundary):
        assert (rows.segments.tolist(), rows.targets[rows.loss_mask].tolist()) == ([segments], counted)
