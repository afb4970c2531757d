import errno
import json
import os
import shutil
import subprocess
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

from tests.excp.helpers import INITIAL, history, kinds, restore, save_all, sharded
from tests.helpers import assert_same_bits, fingerprint, flip_byte
from yalm_jax import excp, storage
from yalm_jax.errors import StorageError
from yalm_jax.excp.codecs import table

STATES = history(6)


@pytest.fixture(scope="module")
def saved_chain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "chain"
    save_all(folder, STATES, excp.Chain(initial=INITIAL, keyframe_every=5, exact=0))
    return folder


@pytest.fixture
def chain(saved_chain, tmp_path):
    subprocess.run(["cp", "-a", saved_chain, tmp_path], check=True)  # which keeps the hard links
    return tmp_path / "chain"


@pytest.fixture
def stock(tmp_path):
    with ocp.CheckpointManager(tmp_path / "stock") as manager:
        for step in (1, 2, 3):
            manager.save(step, args=ocp.args.StandardSave(sharded(STATES[step], 2, 4)))
    return tmp_path / "stock"


@pytest.mark.quick
def test_ls_shows_what_each_step_needs(yalm, chain):
    entries = json.loads(yalm("ckpt", "ls", chain, "--json").out)["checkpoints"]
    assert [entry["needs"] for entry in entries] == [[], [1], [1, 2], [1, 2, 3], [1, 2, 3, 4], []]
    needed = [file for file in (chain / "3/default").rglob("*") if file.is_file() and file.suffix != ".txt"]
    assert entries[2]["restore_bytes"] == sum(file.stat().st_size for file in needed)
    assert "Step 6: a keyframe, because keyframe_every is 5." in yalm("ckpt", "ls", chain).out

    (chain / "2/default/manifest").unlink()
    assert "2/default/manifest is missing" in yalm("ckpt", "ls", chain).out


@pytest.mark.quick
def test_verify_names_every_step_that_damage_reaches(yalm, chain):
    flip_byte(chain / "4/default/weights.0")
    outcome = yalm("ckpt", "verify", chain, code=1)
    assert [line.endswith(": ok") for line in outcome.out.splitlines()] == [
        True,
        True,
        True,
        False,
        False,
        True,
    ]
    assert "2 of 6 steps are damaged. The newest step that restores whole is 6." in outcome.err


def test_exporting_a_range_does_not_walk_the_chain_again_for_each_step(yalm, chain, tmp_path, monkeypatch):
    decoded, apply_record = [], table.apply_record
    with monkeypatch.context() as patch:
        patch.setattr(
            table,
            "apply_record",
            lambda *args: (decoded.append((args[0].role, (args[2], args[4]))), apply_record(*args)),
        )
        yalm("ckpt", "export", chain, "--steps", "1:6", "--out", tmp_path / "out")
    # A link is decoded once as a step of its own, and once for the next to build on.
    residuals = [record for role, record in decoded if role == "weight"]
    assert len(residuals) == len(set(residuals)) > 0

    manager = ocp.CheckpointManager(tmp_path / "out")
    assert manager.all_steps() == [1, 2, 3, 4, 5, 6]
    for step in manager.all_steps():
        exported = manager.restore(step, args=ocp.args.StandardRestore(STATES[step]))
        assert_same_bits(exported, restore(chain, step, STATES[step]))
    assert "already holds step 6" in yalm("ckpt", "export", chain, "--out", tmp_path / "out", code=1).err


def test_export_to_safetensors(yalm, chain, tmp_path):
    yalm(
        "ckpt",
        "export",
        chain,
        "--steps=3",
        "--format=SafeTensors",
        "--weights-only",
        "--out",
        tmp_path / "out",
    )
    expected = {f"params/{name}": np.asarray(value) for name, value in restore(chain, 3)["params"].items()}
    assert_same_bits(safetensors.numpy.load_file(tmp_path / "out/3.safetensors"), expected)


@pytest.mark.parametrize("to", ["orbax", "safetensors"])
def test_export_keeps_keys_text_and_narrow_floats(yalm, tmp_path, to):
    state = {**history(1, dtype=jax.numpy.bfloat16)[1], "key": jax.random.key(3), "name": "run", "rate": 0.5}
    save_all(tmp_path / "chain", {1: state})
    yalm("ckpt", "export", tmp_path / "chain", "--format", to, "--out", tmp_path / "out")
    if to == "orbax":
        exported = ocp.CheckpointManager(tmp_path / "out").restore(1)
        names = ("key", "name", "rate", "params")
        assert_same_bits([exported[name] for name in names], [state[name] for name in names])
    else:
        with safetensors.safe_open(tmp_path / "out/1.safetensors", "flax") as file:
            assert file.metadata() == {"name": '"run"', "rate": "0.5", "step": "1"}
            assert_same_bits(file.get_tensor("params/odd"), state["params"]["odd"])


def test_compress_equals_saving_directly_and_leaves_its_source_alone(yalm, stock, tmp_path):
    before = fingerprint(stock)
    command = "ckpt", "compress", stock, "--out", tmp_path / "out", "--exact=0"
    yalm(*command)
    shutil.rmtree(tmp_path / "out/3")  # as if it had been interrupted
    assert yalm(*command).out.count("Compressed step") == 1
    assert "must lie outside" in yalm("ckpt", "compress", stock, "--out", stock / "small", code=1).err
    assert fingerprint(stock) == before

    save_all(tmp_path / "direct", {step: STATES[step] for step in (1, 2, 3)})
    assert kinds(tmp_path / "out") == {1: "key", 2: "delta", 3: "delta"}
    assert_same_bits(restore(tmp_path / "out", 3, STATES[3]), restore(tmp_path / "direct", 3, STATES[3]))


def test_compress_and_export_where_directories_cannot_be_renamed(yalm, stock, tmp_path, monkeypatch):
    def rename(source, target, real=os.rename):
        if os.path.isdir(source):
            raise OSError(errno.EMFILE, "Too many open files")  # as gcsfuse answers
        real(source, target)

    monkeypatch.setattr(os, "rename", rename)
    out = tmp_path / "out"
    yalm("ckpt", "compress", stock, "--out", out)
    for name in ("commit_success.txt", "default/manifest"):  # as if it had been interrupted
        (out / "3" / name).unlink()
    assert yalm("ckpt", "compress", stock, "--out", out).out.count("Compressed step") == 1
    assert sorted(os.listdir(out)) == ["1", "2", "3"]
    yalm("ckpt", "export", out, "--steps=1,3", "--out", tmp_path / "back")
    manager = ocp.CheckpointManager(tmp_path / "back")
    assert manager.all_steps() == [1, 3]
    assert_same_bits(manager.restore(3)["params"], restore(out, 3)["params"])


def test_compress_replaces_no_step_but_its_own_unfinished_last_one(yalm, stock, chain, tmp_path, monkeypatch):
    def assert_refused(out, message, code=1):
        before = fingerprint(out)
        assert message in yalm("ckpt", "compress", stock, "--out", out, code=code).err
        assert fingerprint(out) == before

    shutil.copytree(chain / "1", tmp_path / "foreign/1", ignore=shutil.ignore_patterns("commit_success.txt"))
    assert_refused(tmp_path / "foreign", "step 1 from elsewhere")
    yalm("ckpt", "compress", stock, "--out", out := tmp_path / "out")
    (out / "3/commit_success.txt").unlink()
    for operation in ("files", "read"):
        with monkeypatch.context() as patch:
            patch.setattr(storage, operation, fails_under(str(out), getattr(storage, operation)))
            assert_refused(out, "outage", code=7)
    (out / "2/commit_success.txt").unlink()
    assert_refused(out, "2 has lost its commit_success.txt")


def fails_under(folder, operation):
    def failing(address, *arguments, **options):
        if address.startswith(folder):
            raise StorageError("outage", transient=True)
        return operation(address, *arguments, **options)

    return failing


def test_an_error_of_a_buckets_client_is_said_in_words(yalm, chain, tmp_path, monkeypatch):
    monkeypatch.setattr(ocp.CheckpointManager, "save", mock.Mock(side_effect=Exception("HTTP 503")))
    assert "out: HTTP 503" in yalm("ckpt", "export", chain, "--out", tmp_path / "out", code=1).err


def test_lossless_is_not_promised_for_steps_that_are_already_lossy(yalm, stock, tmp_path):
    yalm("ckpt", "compress", stock, "--out", tmp_path)
    again = yalm("ckpt", "compress", stock, "--out", tmp_path, "--codec=lossless", code=1)
    assert "already holds lossy steps" in again.err


def test_an_output_that_is_a_file_is_refused(yalm, stock, tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write" in yalm("ckpt", "compress", stock, "--out", tmp_path / "file", code=1).err


@pytest.mark.quick
def test_thin_keeps_the_survivors_bit_for_bit(yalm, chain):
    expected, before = {step: restore(chain, step) for step in (4, 6)}, fingerprint(chain)
    assert "Would drop steps: 1, 2, 3, 5." in yalm("ckpt", "thin", chain, "--keep-every=4", "--dry-run").out
    assert fingerprint(chain) == before
    yalm("ckpt", "thin", chain, "--keep-every=4")
    assert sorted(path.name for path in chain.iterdir()) == ["4", "6"]
    assert_same_bits({step: restore(chain, step) for step in (4, 6)}, expected)


def test_thin_does_not_read_another_trainers_config(yalm, chain, tmp_path):
    shutil.copytree(chain, (run := tmp_path / "theirs") / "checkpoints")
    (run / "config.yaml").write_text("hydra: true")
    assert "Dropped steps: none" not in yalm("ckpt", "thin", run, "--keep-last=1").out


def test_thin_drops_nothing_if_a_survivor_is_damaged(yalm, chain):
    flip_byte(chain / "6/default/state.0")
    before = fingerprint(chain)
    assert "Nothing was dropped" in yalm("ckpt", "thin", chain, "--keep-last=1", code=1).err
    assert fingerprint(chain) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ls {0}/nowhere", "is not a folder"),
        ("verify {0}", "holds no ExCP checkpoints"),
        ("ls {0}/chain/3", "is a single step"),
        ("thin {0}/chain", "Say what to keep"),
        ("export {0}/chain --out {0}/out --steps 9", "has no step 9"),
        ("export {0}/chain --out {0}/out --steps 1-3", "--steps takes"),
        ("compress {0}/chain --out {0}/out", "holds no series of checkpoints"),
        ("compress {0}/chain --out {0}/out --codec zip", "Unknown codec"),
    ],
)
def test_mistakes_are_named(yalm, chain, arguments, message):
    assert message in yalm("ckpt", *arguments.format(chain.parent).split(), code=1).err
    assert not (chain.parent / "out").exists()


def test_thin_touches_neither_copies_nor_unfinished_steps(yalm, chain):
    shutil.copytree(chain / "1", chain / "best_2024")
    (chain / "6/commit_success.txt").unlink()
    yalm("ckpt", "thin", chain, "--keep-last=1")
    assert sorted(path.name for path in chain.iterdir()) == ["5", "6", "best_2024"]
    (chain / "5/commit_success.txt").unlink()
    assert "none is dropped" in yalm("ckpt", "thin", chain, "--keep-last=1", code=1).err


def test_prefixed_steps_are_found_unless_there_are_two_series(yalm, tmp_path):
    save_all(tmp_path, {1: STATES[1]}, step_prefix="ck")
    assert yalm("ckpt", "verify", tmp_path).out == "Step 1: ok\n"
    (tmp_path / "best_2").mkdir()
    (tmp_path / "best_2/notes").touch()
    assert "several numbered series" in yalm("ckpt", "thin", tmp_path, "--keep-last=1", code=1).err


def test_compress_keeps_the_items_name_and_mixes_no_two_sources(yalm, tmp_path):
    for name, count in (("a", 1), ("b", 2)):
        with ocp.CheckpointManager(tmp_path / name) as manager:
            for step in range(1, count + 1):
                items = {
                    "state": ocp.args.StandardSave(STATES[step]),
                    "more": ocp.args.StandardSave({"n": np.arange(3)}),
                    "data": ocp.args.JsonSave({"at": step}),
                }
                manager.save(step, args=ocp.args.Composite(**items))
    assert (
        "stay only in the source: more"
        in yalm("ckpt", "compress", tmp_path / "a", "--item=state", "--out", tmp_path / "out").err
    )
    restored = ocp.CheckpointManager(tmp_path / "out").restore(1)
    assert (restored["state"]["step"], restored["data"]) == (1, {"at": 1})
    assert (
        "from elsewhere"
        in yalm("ckpt", "compress", tmp_path / "b", "--item=state", "--out", tmp_path / "out", code=1).err
    )


@pytest.mark.parametrize(
    "state", [{"x": np.zeros(0)}, {"x": b"raw"}, {"x": 10**30}, jax.numpy.ones(3)], ids=range(4)
)
def test_what_stock_orbax_cannot_hold_is_said_in_words(yalm, tmp_path, state):
    save_all(tmp_path / "chain", {1: state})
    assert (
        "Stock Orbax cannot store"
        in yalm("ckpt", "export", tmp_path / "chain", "--out", tmp_path / "out", code=1).err
    )
    yalm("ckpt", "export", tmp_path / "chain", "--out", tmp_path / "out", "--format=safetensors")
