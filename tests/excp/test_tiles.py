"""How arrays are cut, and shared out among processes."""

import collections
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripts.bench.compression.scale import StandInSharding
from yalm_jax.excp.arrays import boxes, tiles

pytestmark = pytest.mark.quick


@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(1, 3)), min_size=1, max_size=4),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 3000),
)
def test_the_processes_tiles_cover_an_array_once_and_keep_to_their_limit(axes, replicas, devices_each, limit):
    shape, ways = tuple(length * ways for length, ways in axes), tuple(ways for _, ways in axes)
    sharding, covered = StandInSharding(ways, replicas, devices_each), np.zeros(shape, int)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "MAX_TILE", limit + covered.size // 200)
        for process in range(math.ceil(math.prod(ways) * replicas / devices_each)):
            for box in tiles.own_tiles(sharding, shape, process, turn=limit):
                covered[boxes.within(box, boxes.whole(shape))] += 1
                assert boxes.size(box) == math.prod(tiles.matrix_shape(box)) <= tiles.MAX_TILE
    assert (covered == 1).all()


def test_replicas_take_equal_shares():
    sharding, shape = StandInSharding((1, 4, 1), replicas=5, devices_each=1), (80, 1024, 4096)
    counts = collections.Counter(len(tiles.own_tiles(sharding, shape, process, 0)) for process in range(20))
    assert counts == {16: 20}


@pytest.mark.parametrize(
    ("shape", "matrix"),
    [
        ((4, 128, 344), (128, 344)),
        ((2, 8, 64, 64), (64, 64)),
        ((512, 12, 1024), (512, 1024)),
        ((4, 512, 8, 64), (512, 512)),
        ((3, 3, 64, 128), (64, 128)),
        ((4, 16, 16), (64, 16)),
        ((4, 344), (1, 1376)),
    ],
    ids=["layers", "experts", "layers inside", "heads", "convolution", "small layers", "biases"],
)
def test_each_matrix_of_a_stack_is_a_tile(shape, matrix):
    assert {tiles.matrix_shape(box) for box in tiles.own_tiles(None, shape, 0, 0)} == {matrix}
