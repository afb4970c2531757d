"""How few requests restores and saves make, and how little they hold meanwhile."""

import os
import secrets

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripts.bench.compression import scale
from scripts.bench.compression.stand_in_bucket import ROOT, StandInBucket
from tests.bucket import point_clients
from tests.excp.distributed_worker import REPLICATED
from tests.excp.helpers import commit_all, history
from tests.excp.test_elsewhere import run_job
from tests.helpers import assert_same_bits
from tests.proxy import Proxy
from yalm_jax import excp, storage
from yalm_jax.errors import DamagedError
from yalm_jax.excp.arrays import boxes, tiles
from yalm_jax.excp.chain.leaves import own_share
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.format import container, read_ahead
from yalm_jax.excp.format.read_ahead import ReadAhead

on_s3 = pytest.mark.xdist_group("s3")


@pytest.fixture
def proxy(bucket, monkeypatch):
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        point_clients(monkeypatch, "s3", proxy.url)
        yield proxy


def stored(records, tail_bytes=28):
    storage.write(f"{ROOT}/file", b"".join(container.pack({}, records)))
    return container.Container(f"{ROOT}/file", tail_bytes)


@pytest.mark.quick
@given(st.lists(st.binary(max_size=40), min_size=1, max_size=30), st.integers(28, 900), st.data())
def test_any_plan_gives_the_right_records_in_any_order(records, tail_bytes, data):
    numbers = st.lists(st.integers(0, len(records) - 1), max_size=60)
    with StandInBucket().in_use(), pytest.MonkeyPatch.context() as patch:
        for name in ("BUCKET_READ_BYTES", "MAX_GAP_BYTES", "MAX_HELD"):
            patch.setattr(read_ahead, name, data.draw(st.integers(1, 60)))
        file, planned = stored(records, tail_bytes), data.draw(numbers)
        ahead = ReadAhead([(file, number) for number in planned], is_urgent=False)
        for number in data.draw(st.permutations(planned + data.draw(numbers))):
            assert ahead.record(file, number) == records[number]
        ahead._pool.shutdown()
        assert file.verify() == sum(map(len, records))


@pytest.mark.quick
@pytest.mark.parametrize("passes", [1, 5])
def test_what_is_held_is_bounded_and_so_is_what_is_read_again(monkeypatch, passes):
    monkeypatch.setattr(read_ahead, "BUCKET_READ_BYTES", 100)
    with StandInBucket().in_use() as counts:
        file = stored([bytes([number % 256]) * 10 for number in range(1000)])
        order, held = [*range(1000)] * passes, []
        ahead = ReadAhead([(file, number) for number in order], is_urgent=False)
        counts.clear()
        for number in order:
            ahead.record(file, number)
            held.append(len(ahead._held))
        ahead._pool.shutdown()
    assert counts["bytes"] <= 10_000 * passes
    if passes == 1:
        assert (max(held), held[-1], counts["reads"]) == (read_ahead.CONNECTIONS, 0, 100)
    else:
        assert max(held) == read_ahead.MAX_HELD


@pytest.mark.quick
@pytest.mark.parametrize("change", [lambda content: content[1:], lambda content: b"x" + content])
def test_a_file_whose_records_have_moved_is_damaged_although_its_tail_holds_them(change):
    with StandInBucket().in_use():
        storage.write(f"{ROOT}/file", change(b"".join(container.pack({}, [b"first", b"second"]))))
        with pytest.raises(DamagedError):
            container.Container(f"{ROOT}/file")


@pytest.mark.quick
@given(st.sampled_from([1, 2, 4]), st.integers(1, 5), st.sampled_from([1, 2, 4]), st.integers(1, 5))
def test_replicas_read_every_entry_once_between_them_whatever_saved_it(
    ways, replicas, new_ways, new_replicas
):
    shape, sharding = (6, 64, 128), scale.StandInSharding((1, new_ways, 1), new_replicas, 1)
    layout = {"w": (shape, scale.StandInSharding((1, 1, ways), replicas, 1))}
    leaf, counts = scale.manifest_of(layout, ways * replicas, True).leaves["params", "w"], np.zeros(shape)
    for process in range(new_ways * new_replicas):
        ((region, _),) = tiles.regions(sharding, shape, process)
        for box in own_share(leaf, sharding, process):
            assert boxes.overlap(box, region) == box
            counts[boxes.within(box, boxes.whole(shape))] += 1
    assert (counts == 1).all()


@pytest.mark.quick
def test_a_process_of_a_large_job_reads_its_own_blobs_and_the_guard():
    shapes = {"a": (40, 64, 256), "b": (40, 256, 64), "bias": (40, 256)}
    layout = {
        name: (shape, scale.StandInSharding((1,) * (len(shape) - 1) + (2,), 5, 1))
        for name, shape in shapes.items()
    }
    bucket = StandInBucket()
    with bucket.in_use():
        link = scale.add_history(bucket, scale.manifest_of(layout, 10, False), 8)
        exact = scale.add_exact(bucket, scale.manifest_of(layout, 10, True), 8)
    # The manifest and three blobs in two parts. Each link's manifest and blob, and one file more.
    for action, directory, expected in (
        (scale.restore, exact, 7),
        (scale.restore, link, 17),
        (scale.read_for_save, link, 17),
    ):
        with bucket.in_use() as counts:
            action(directory, layout, 7)
        assert counts["reads"] == expected


@on_s3
def test_replicas_restore_the_same_bits_with_as_many_requests_as_the_benchmark_counts(bucket, proxy):
    run_job(2, 2, f"{bucket}/{secrets.token_hex(4)}", "share", "lossless")
    layout = {
        name: (shape, scale.StandInSharding((1,) * len(shape), 4, 2)) for name, shape in REPLICATED.items()
    }
    stand_in = StandInBucket()
    with stand_in.in_use():
        directory = scale.add_exact(stand_in, scale.manifest_of(layout, 2, True), 1)
    with stand_in.in_use() as counts:
        for process in range(2):
            scale.restore(directory, layout, process)
    real = [line for line in proxy.requests if "/counted/" in line and line.startswith(("GET", "HEAD"))]
    assert len(real) - 5 == counts["reads"] == 12  # the worker looks up the size of each file that it writes


@on_s3
def test_a_chain_of_many_tiles_takes_few_requests_and_several_connections(bucket, proxy, tmp_path):
    folder, states = f"{bucket}/{secrets.token_hex(4)}", history(4, shapes={"w": (24, 64, 64), "v": (64,)})
    commit_all(folder, {step: states[step] for step in (1, 2, 3)}, excp.Chain())
    proxy.requests.clear()
    commit_all(folder, {4: states[4]}, excp.Chain())
    assert sum("weights" in line and not line.startswith("PUT") for line in proxy.requests) == 3
    proxy.requests.clear()
    with proxy.meeting(4, "weights") as met:
        restored = restore_item(f"{folder}/4/default")
    assert met.is_set()
    assert len(proxy.requests) == 4 * 2 + 1  # and the last link's own state
    commit_all(tmp_path, states, excp.Chain())
    assert_same_bits(restored, restore_item(f"{tmp_path}/4/default"))


@on_s3
def test_one_large_blob_is_read_over_several_connections(bucket, proxy, monkeypatch):
    monkeypatch.setattr(read_ahead, "READ_BYTES", 1 << 16)
    folder, state = f"{bucket}/{secrets.token_hex(4)}", history(1, shapes={"w": (64, 64, 64)})[1]["params"]
    commit_all(folder, {1: state}, excp.Chain("lossless"))
    checkpoint = Checkpoint(f"{folder}/1/default")
    checkpoint.own.blob("state.0")
    with proxy.meeting(8, "state") as met:
        assert_same_bits(checkpoint.read(("w",)), state["w"])
    assert met.is_set()
