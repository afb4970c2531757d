"""`yalm ckpt compress --shard`, which spreads a series over the jobs of an array."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cli.other_trainer import RUN, assert_holds, delete, save, steps_of
from tests.excp.helpers import kinds
from yalm_jax import storage
from yalm_jax.convert.history.compress import Options, compress_folder
from yalm_jax.excp.tools import shards


@pytest.fixture
def output(tmp_path):
    for step in range(1, 7):
        save(tmp_path / "output", step)
    return tmp_path / "output"


@pytest.fixture
def compress(yalm, output, tmp_path):
    return lambda *more, code=0: yalm(
        "ckpt", "compress", output, "--out", tmp_path / "history", *more, code=code
    )


@pytest.mark.parametrize("has_links", [True, False])
def test_shards_in_any_order_make_one_history(yalm, compress, output, tmp_path, monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(storage, "_if_supported", lambda *_: False)
    out = tmp_path / "history"
    first = compress("--shard=2/3", "--exact=3")
    assert first.out.splitlines() == ["Compressed step 5.", "Compressed step 6."]
    assert "2 of 3 are not" in first.err
    save(output, 7)  # which must not move the cuts
    assert not compress("--shard=2/3", "--exact=3").out
    compress("--shard=3/3", "--exact=3")
    assert "Lossy: steps 1, 2, 3." in compress("--shard=1/3", "--exact=3").out
    assert_holds(out, dict.fromkeys(range(1, 7), RUN), tmp_path, exact=[4, 5, 6])
    assert list(kinds(out).values()) == ["key", "delta"] * 3
    assert sorted(os.listdir(out)) == list("123456")

    yalm("ckpt", "thin", out, "--keep-every=2")
    assert compress().out.count("Compressed step") == 1
    assert kinds(out)[7] == "delta"


def test_more_shards_than_new_steps(compress, output, tmp_path):
    compress()
    save(output, 7), save(output, 8)
    for index in range(4):
        assert steps_of(tmp_path / "history")[-1] == 6
        compress(f"--shard={index}/4")
    assert_holds(tmp_path / "history", dict.fromkeys(range(1, 9), RUN), tmp_path)
    assert "Compressed step" not in compress("--shard=0/4").out


def test_a_step_that_leaves_the_source_meanwhile_is_named(compress, output, tmp_path):
    compress("--shard=1/2")
    delete(output, 1)
    assert "since the shards began: 1." in compress("--shard=0/2").err
    assert steps_of(tmp_path / "history") == [2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--shard=1/3"], "2 shards have begun"),
        (["--shard=1/2", "--codec=archive"], "2 shards have begun"),
        ([], "Repeat those that have not finished"),
        (["--shard=3/2"], "--shard takes I/N"),
        (["--shard=1/2", "--follow"], "Leave out --shard"),
    ],
)
def test_what_does_not_fit_the_shards_that_have_begun_is_refused(compress, options, message):
    compress("--shard=0/2")
    assert message in compress(*options, code=1).err


def test_shards_that_start_together_take_turns(output, tmp_path, monkeypatch):
    def job(index):
        return list(compress_folder(str(output), str(tmp_path / "history"), Options(), (index, 3)))

    monkeypatch.setattr(shards, "TURN_SECONDS", 0.01)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(job, range(3))) == [[1, 2], [3, 4], [5, 6]]
    assert_holds(tmp_path / "history", dict.fromkeys(range(1, 7), RUN), tmp_path)
