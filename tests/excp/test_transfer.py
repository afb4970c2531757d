"""The copy from the devices to the host."""

import weakref

import jax
import numpy as np
import pytest

from tests.excp.helpers import history, sharded
from yalm_jax.excp.arrays import boxes, transfer, trees
from yalm_jax.excp.arrays.snapshot import take_snapshot

STATE = history(1)[1]


@pytest.fixture
def transfers(monkeypatch):
    """The memory kind of each transfer, and the bytes that were held for all when it had started."""
    seen, started = [], []

    def start(shard, real=transfer._start):
        arriving = real(shard)
        started.append((weakref.ref(arriving), arriving.nbytes))
        seen.append(
            (arriving.sharding.memory_kind, sum(size for alive, size in started if alive() is not None))
        )
        return arriving

    monkeypatch.setattr(transfer, "_start", start)
    monkeypatch.setattr(transfer, "HOST_PLATFORMS", ())  # so that CPU devices take an accelerator's path
    yield seen
    assert not any(alive() is not None for alive, _ in started), "a snapshot holds on to pinned memory"


def assert_outlasts_donation(state, keep):
    keep.append(snapshot := take_snapshot(state))
    arrays = [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
    jax.block_until_ready(jax.jit(lambda old: [each + 1 for each in old], donate_argnums=0)(arrays))
    expected = trees.flatten(STATE).leaves
    for path, array in snapshot.arrays().items():
        assert sum(map(boxes.size, array.tiles)) == array.size
        for tile in array.tiles:
            wanted = expected[path][boxes.within(tile, boxes.whole(array.shape))]
            assert array.read(tile).tobytes() == wanted.tobytes()


@pytest.fixture
def snapshots():
    """It keeps them until `transfers` has looked."""
    return []


@pytest.mark.quick
@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_transfers_overlap_in_a_window_of_pinned_memory(snapshots, transfers, monkeypatch, platform):
    if platform != jax.default_backend():
        pytest.skip(f"the default backend is not the {platform}")
    monkeypatch.setattr(transfer, "WINDOW_BYTES", window := 150_000)
    assert_outlasts_donation(sharded(STATE, 1, min(2, jax.device_count())), snapshots)
    assert {kind for kind, _ in transfers} == {"pinned_host"}
    assert STATE["params"]["stack"].nbytes < max(held for _, held in transfers) <= window


@pytest.mark.quick
def test_a_shard_that_is_too_large_to_pin_goes_straight_to_the_host(snapshots, transfers, monkeypatch):
    monkeypatch.setattr(transfer, "WINDOW_BYTES", 1000)
    monkeypatch.setattr(transfer, "MAX_PINNED_BYTES", 20_000)
    assert_outlasts_donation(sharded(STATE, 1, 1), snapshots)
    assert {kind for kind, held in transfers if held > 20_000} == {"device"}
    assert np.max([held for kind, held in transfers if kind == "pinned_host"]) <= 20_000


@pytest.mark.quick
def test_a_cpus_arrays_are_not_pinned(snapshots, transfers, monkeypatch):
    monkeypatch.setattr(transfer, "HOST_PLATFORMS", (jax.default_backend(),))
    assert_outlasts_donation(sharded(STATE, 1, 1), snapshots)
    assert {kind for kind, _ in transfers} == {"device"}
