"""What makes `yalm ckpt compress` safe to rely on: exact steps, reading back, its summary, and going on."""

import json
import re
import shutil

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from tests.cli.other_trainer import (
    FILES,
    OTHER_RUN,
    RUN,
    assert_holds,
    contents,
    delete,
    exact_steps,
    exported,
    save,
    steps_of,
)
from tests.excp.helpers import kinds, restore
from tests.helpers import ROOT, assert_same_bits, fingerprint, flip_byte
from yalm_jax import storage
from yalm_jax.cli.display.compression import print_losses
from yalm_jax.convert.history import series
from yalm_jax.excp.codecs import table
from yalm_jax.excp.format import entropy
from yalm_jax.excp.tools import compress as tools
from yalm_jax.excp.tools.inventory import take_inventory
from yalm_jax.excp.tools.origin import Taken


@pytest.fixture
def output(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path / "output", step)
    return tmp_path / "output"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "history"


@pytest.fixture
def compress(yalm, output, out):
    return lambda *options, code=0: yalm("ckpt", "compress", output, "--out", out, *options, code=code)


def of_run(*steps):
    return dict.fromkeys(steps, RUN)


def test_the_newest_step_is_exact_and_hands_that_on(yalm, compress, output, out, tmp_path):
    compress()
    assert_holds(out, of_run(1, 2, 3), tmp_path)
    listing = json.loads(yalm("ckpt", "ls", out, "--json").out)
    assert [(one["step"], one["kind"]) for one in listing["exact_copies"]] == [(3, "exact")]
    assert [one["step"] for one in listing["checkpoints"]] == [1, 2, 3]
    assert "default/exact" in yalm("ckpt", "ls", out).out

    save(output, 4)
    compress("--exact=3")
    assert_holds(out, of_run(1, 2, 3, 4), tmp_path, exact=[2, 3, 4])
    compress("--exact=0")
    assert exact_steps(out) == [2, 3, 4]
    compress()
    assert_holds(out, of_run(1, 2, 3, 4), tmp_path)


def test_an_orbax_step_is_exact_too_even_if_that_is_asked_for_later(yalm, out, tmp_path):
    with ocp.CheckpointManager(source := tmp_path / "stock") as manager:
        for step in (1, 2, 3):
            manager.save(step, args=ocp.args.StandardSave(RUN[step]))
    for options, exact in (([], [3]), (["--exact=2"], [2, 3])):
        yalm("ckpt", "compress", source, "--out", out, *options)
        assert exact_steps(out) == exact
        assert_same_bits(restore(out, exact[0], RUN[exact[0]]), RUN[exact[0]])


def test_an_exact_copy_stays_until_a_later_one_is_sound(compress, output, out):
    compress("--exact=2")
    flip_byte(out / "3/default/exact/state.0")
    compress()
    assert exact_steps(out) == [2, 3]


def test_an_exact_copy_is_not_given_up_for_a_step_without_its_optimizer(compress, output, out, monkeypatch):
    compress()
    monkeypatch.setattr(series, "FRESH_SECONDS", 0)
    save(output, 4, files=FILES[:1])
    compress()
    assert exact_steps(out) == [3, 4]


def test_the_summary_says_what_was_lost_and_by_how_much(compress, output, out, tmp_path):
    said = compress().out
    assert "bit for bit: step 3, in" in said
    assert "Lossy: steps 1, 2." in said
    assert "effect on predictions was not measured for step 2." in said
    assert re.search("first moments .* come back as zeros.\n  The second moments are approximate", said)
    back, true = safetensors.numpy.load(exported(out, 2, tmp_path)[FILES[0]]), RUN[2]["params"]
    worst = max(np.linalg.norm(back[name] - true[name]) / np.linalg.norm(true[name]) for name in true)
    assert float(re.search(r"off by at most ([\d.]+)%", said)[1]) == pytest.approx(100 * worst, abs=0.01)

    for option, sentence in (("--exact=0", "No step is exact"), ("--codec=lossless", "Nothing is lossy")):
        shutil.rmtree(out)
        assert sentence in compress(option).out


def test_a_first_step_that_lost_nothing_is_not_called_lossy(compress, output, out, tmp_path):
    shutil.rmtree(output)
    for step in (1, 2, 3):
        save(output, step, files=FILES[:1])
    said = compress().out
    assert "bit for bit: steps 1, 3, in" in said
    assert "Lossy: step 2." in said
    assert_same_bits(safetensors.numpy.load(exported(out, 1, tmp_path)[FILES[0]]), RUN[1]["params"])


@pytest.mark.parametrize("fault", ["rot", "rot in the exact copy", "wrong decoding", "wrong bits"])
def test_a_step_that_does_not_read_back_is_not_reported(compress, output, out, tmp_path, monkeypatch, fault):
    compress()
    save(output, 4)
    before, read_back, pack, apply = fingerprint(out), tools.read_back, entropy.pack_exact, table.apply_record

    def drift(leaf, piece, record, values, restoring):
        apply(leaf, piece, record, values, restoring)
        values *= 1.01 if restoring else 1

    def spoil(directory, *rest):
        if fault == "wrong decoding":
            patch.setattr(table, "apply_record", drift)
        elif fault.startswith("rot") and directory.endswith("/exact") == ("exact" in fault):
            flip_byte(f"{directory}/weights.0")
        read_back(directory, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(tools, "read_back", spoil)
        if fault == "wrong bits":
            patch.setattr(entropy, "pack_exact", lambda x, level: pack(-x if x.dtype == "f4" else x, level))
        outcome = compress(code=1)
    assert ("checksum" if fault.startswith("rot") else "does not read back") in outcome.err
    assert "Compressed" not in outcome.out
    assert fingerprint(out) == before
    compress()
    assert_holds(out, of_run(1, 2, 3, 4), tmp_path)


@pytest.mark.parametrize(
    ("dtype", "option"),
    [
        ("float32", "--codec=resume"),
        ("bfloat16", "--codec=resume"),
        ("float16", "--bits=0.5"),
        ("bfloat16", "--codec=paper"),
    ],
)
def test_reading_back_refuses_no_sound_step(yalm, out, tmp_path, dtype, option):
    """Past a long link and a keyframe, with rows that rest, zeros that turn, and values at the extremes."""
    rng, source = np.random.default_rng(0), tmp_path / "odd"
    weights = {name: rng.normal(0, 0.02, (64, 64)).astype("f4") for name in "abcde"}
    weights["d"][:, ::2] = 0
    weights["e"] *= 5e5 if dtype == "float16" else 1e22
    source.mkdir()
    for step in range(1, 36):
        weights["a"][: 1 + step % 2 * 63] += rng.normal(0, 1e-3, 64)
        weights["b"] *= 1 + rng.normal(0, 1e-5 if step > 2 else 0.1, (64, 64))
        weights["c"][0, 0] = np.nan if step % 7 == 0 else step // 3
        weights["d"][:, ::2] *= -1
        weights["e"] *= 1 + rng.normal(0, 0.01, (64, 64))
        narrow = {name: weight.astype(jnp.dtype(dtype)) for name, weight in weights.items()}
        safetensors.numpy.save_file(narrow, source / f"{step}.safetensors")
    assert yalm("ckpt", "compress", source, "--out", out, option).out.count("Compressed step") == 35


def test_a_step_that_changes_while_it_is_read_is_left_out(compress, output, out, tmp_path, monkeypatch):
    def read_back(directory, *rest, real=tools.read_back):
        if "/3." in directory:
            save(output, 3, OTHER_RUN)
        real(directory, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(tools, "read_back", read_back)
        assert "Step 3 changed in the source" in compress(code=1).err
    assert sorted(path.name for path in out.iterdir()) == ["1", "2"]
    compress()
    assert_holds(out, {1: RUN, 2: RUN, 3: OTHER_RUN}, tmp_path)


@pytest.mark.parametrize("empty", [None, "trainer_state.json", "optimizer.pt"])
def test_a_step_that_was_caught_half_written_is_done_again(compress, output, out, tmp_path, empty):
    delete(output, 1, 2, 3)
    folder = save(output, 1, files=FILES[:1])
    if empty:
        (folder / empty).touch()
    compress()
    if empty == "optimizer.pt":
        (folder / empty).unlink()
    save(output, 1), save(output, 2)
    assert "Step 1 was caught half-written" in compress().err
    assert_holds(out, of_run(1, 2), tmp_path)
    assert sorted(path.name for path in out.iterdir()) == ["1", "2"]


def test_it_goes_on_after_thin_and_when_the_previous_step_has_left(yalm, compress, output, out, tmp_path):
    compress()
    yalm("ckpt", "thin", out, "--keep-last=1")
    save(output, 4)
    assert compress().out.count("Compressed step") == 1
    delete(output, 1, 2, 3, 4)
    save(output, 5)
    compress()
    assert_holds(out, of_run(3, 4, 5), tmp_path)
    assert kinds(out)[5] == "delta"


def test_tidying_the_source_takes_nothing_from_the_history(compress, output, out):
    compress()
    before = fingerprint(out)
    for step in (1, 3):
        (output / f"checkpoint-{step}/optimizer.safetensors").unlink()
    (output / "checkpoint-2/trainer_state.json").write_text("{}")
    for name in ("scores.json", "notes.txt"):
        (output / "checkpoint-3" / name).write_text("{}")
    assert "Step 2 has gained files" in compress().err
    assert fingerprint(out) == before


def test_a_rollback_sets_the_old_steps_aside(compress, output, out, tmp_path):
    compress()
    delete(output, 3)
    save(output, 2, OTHER_RUN)
    assert "Step 2 was written anew" in compress().err
    assert_holds(out, {1: RUN, 2: OTHER_RUN}, tmp_path)
    assert_holds(out / "abandoned/1", of_run(2, 3), tmp_path)


def test_a_copy_has_each_byte_of_the_abandoned_steps_once(yalm, compress, output, out, tmp_path):
    def stored(folder):
        return sum({(one := file.stat()).st_ino: one.st_size for file in folder.rglob("*.0")}.values())

    save(output, 4), save(output, 5)
    compress()
    delete(output, 3, 4, 5)
    save(output, 2, OTHER_RUN)
    compress()
    yalm("ckpt", "copy", out, copy := tmp_path / "copy")
    assert_holds(copy / "abandoned/1", of_run(2, 3, 4, 5), tmp_path)
    sizes = [stored(folder / "abandoned") for folder in (copy, out)]
    assert sizes[0] == sizes[1] > 0


@pytest.mark.parametrize("options", [[], ["--portable"]])
def test_a_copy_is_refused_if_a_rollback_comes_meanwhile(yalm, compress, out, tmp_path, options, monkeypatch):
    def roll_back(operation, address):
        if operation == "write" and address.startswith(f"{tmp_path}/copy/3"):
            (out / "abandoned/1").mkdir(parents=True, exist_ok=True)

    compress()
    monkeypatch.setattr(storage, "observers", [roll_back])
    assert "was rolled back" in yalm("ckpt", "copy", out, tmp_path / "copy", *options, code=1).err


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("another run in its place", "step 1 from elsewhere"),
        ("an old step is replaced", "step 2 from elsewhere"),
        ("an older step appears", "lacks step 1"),
        ("another folder", "Nothing shows that"),
    ],
)
def test_what_may_be_another_run_is_refused(yalm, compress, output, out, tmp_path, case, message):
    if case == "an older step appears":
        delete(output, 1)
    compress()
    before, source = fingerprint(out), tmp_path / "other" if case == "another folder" else output
    for step in {"another run in its place": [1, 2, 3], "an old step is replaced": [2]}.get(case, []):
        save(source, step, OTHER_RUN)
    if case in ("an older step appears", "another folder"):
        save(source, 1 if source == output else 4)
    assert message in yalm("ckpt", "compress", source, "--out", out, code=1).err
    assert fingerprint(out) == before


def test_a_source_may_move_and_its_address_is_not_stored(yalm, compress, output, out, tmp_path):
    compress()
    save(moved := output.rename(tmp_path / "moved"), 4)
    yalm("ckpt", "compress", moved, "--out", out)
    assert steps_of(out) == [1, 2, 3, 4]
    assert not any(tmp_path.name.encode() in content for content in contents(out).values())


def edit_custom_metadata(out, change):
    for file in out.glob("*/_CHECKPOINT_METADATA"):
        change((metadata := json.loads(file.read_text()))["custom_metadata"])
        file.write_text(json.dumps(metadata))


def test_a_history_of_an_earlier_release_goes_on(yalm, compress, output, out, tmp_path):
    compress("--exact=0")
    edit_custom_metadata(out, lambda custom: custom.pop("origin"))
    yalm("ckpt", "thin", out, "--keep-last=1")
    compress()
    assert_holds(out, of_run(3), tmp_path)
    save(output, 4)
    compress()
    assert_holds(out, of_run(3, 4), tmp_path)


def test_the_summary_names_weights_whose_errors_an_earlier_release_did_not_record(tmp_path, out, capsys):
    shutil.unpack_archive(ROOT / "tests/data/frozen/files_v1.zip", tmp_path)
    print_losses(take_inventory(str(out)), str(out))
    assert "The weights are approximate in step 2, and" in capsys.readouterr().out


def test_version_1_of_the_origin_is_frozen(compress, output, out):
    delete(output, 2, 3)
    (output / "checkpoint-1/trainer_state.json").write_text("{}")
    compress()
    origin = json.loads((out / "1/_CHECKPOINT_METADATA").read_text())["custom_metadata"]["origin"]
    assert list(origin["digests"].pop("tensors")) == [f"checkpoint-1/{name}" for name in FILES[:2]]
    assert re.fullmatch("[0-9a-f]{16}", origin.pop("folder"))
    others = {"checkpoint-1/trainer_state.json": "9bf1d685b6364cb9"}
    assert origin == {"version": 1, "digests": {"others": others}, "taken": [[1, 2, 1]]}


@pytest.mark.parametrize(
    ("fields", "message"), [({"version": 2}, "Upgrade yalm-jax"), ({"taken": [[0, 9, 0]]}, "is damaged")]
)
def test_an_origin_that_cannot_be_read_is_refused(compress, out, fields, message):
    compress()
    edit_custom_metadata(out, lambda custom: custom["origin"].update(fields))
    assert message in compress(code=1).err


@given(st.sets(st.integers(0, 40)), st.integers(0, 41), st.sets(st.integers(0, 20)))
def test_taken_steps_are_a_set_through_a_rollback(numbers, cut, later):
    taken = Taken([])
    for number in sorted(numbers):
        taken.add(number)
    taken = Taken(taken.before(cut).stored())
    for number in sorted(later):
        taken.add(cut + number)
    expected = {n for n in numbers if n < cut} | {cut + n for n in later}
    assert {number for number in range(70) if number in taken} == expected
