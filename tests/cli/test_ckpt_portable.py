"""`yalm ckpt copy --portable`, and what a stranger's portable history may not do."""

import collections
import contextlib
import itertools
import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cli.test_ckpt_copy import STATES, assert_restores_alike, size
from tests.excp.helpers import commit_all, save_all
from tests.helpers import ROOT, fingerprint, flip_byte
from yalm_jax import excp, storage
from yalm_jax.errors import StorageError, UserError
from yalm_jax.excp.format import container
from yalm_jax.run.publishing import publish_history
from yalm_jax.storage.portable import INDEX, open_folder, read_index


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("portable")
    commit_all(folder / "source", STATES, excp.Chain())
    list(publish_history(f"{folder}/source", f"{folder}/public"))
    return folder


@pytest.fixture
def source(made, tmp_path):
    return shutil.copytree(made / "source", tmp_path / "source")


@pytest.fixture
def public(made, tmp_path):
    return shutil.copytree(made / "public", tmp_path / "public")


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def edit_manifest(file, change):
    """Changes a manifest and leaves its checksum right, as its author could."""
    stored = container.Container(str(file))
    change(stored.header)
    file.write_bytes(b"".join(container.pack(stored.header, [stored.record(0)], stored.version)))


def said(outcome):
    return " ".join((outcome.out + outcome.err).split())


@pytest.mark.parametrize("thinned", [(), (1, 2, 5)])
def test_a_plain_copy_of_it_is_whole_and_has_each_byte_once(yalm, made, source, tmp_path, thinned):
    for step in thinned:
        shutil.rmtree(source / str(step))
    yalm("ckpt", "copy", source, tmp_path / "portable", "--portable")
    assert all(file.stat().st_nlink == 1 and not file.is_symlink() for file in files(tmp_path / "portable"))
    copy = shutil.copytree(tmp_path / "portable", tmp_path / "plain")
    shutil.rmtree(tmp_path / "portable")
    assert_restores_alike(copy, source)
    blobs = collections.Counter(file.read_bytes() for file in files(copy) if "weights" in file.name)
    assert set(blobs.values()) == {1}
    assert size(copy) < 1.03 * size(made / "source")
    listed = {str(file.relative_to(copy)): file.stat().st_size for file in files(copy) if file.name != INDEX}
    assert read_index(str(copy)).files == listed
    yalm("ckpt", "verify", copy)


def test_it_takes_in_a_base_from_elsewhere_and_keeps_the_exact_copy(yalm, tmp_path):
    save_all(tmp_path / "base", {1: STATES[1]})
    chain = excp.Chain(base=f"{tmp_path}/base/1/default")
    save_all(tmp_path / "tuned", {2: STATES[2], 3: STATES[3]}, chain)
    yalm("ckpt", "copy", tmp_path / "tuned", tmp_path / "public", "--portable")
    shutil.rmtree(tmp_path / "base")
    assert_restores_alike(tmp_path / "public", tmp_path / "tuned")
    assert "Step 3 (exact)" in yalm("ckpt", "export", tmp_path / "public", "--out", tmp_path / "out").out


@pytest.mark.parametrize("name", ["tiled_v1", "chain_v2"])
def test_earlier_versions_are_published(yalm, tmp_path, name):
    yalm("ckpt", "copy", ROOT / "tests/data/frozen" / name, tmp_path, "--portable")
    assert_restores_alike(tmp_path, ROOT / "tests/data/frozen" / name)


def test_a_copy_of_it_is_the_same_files(yalm, public, tmp_path):
    yalm("ckpt", "copy", public, tmp_path / "again")
    assert list(fingerprint(tmp_path / "again").values()) == list(fingerprint(public).values())


def test_it_has_no_index_until_it_is_whole_and_goes_on_after_any_failure(tmp_path, monkeypatch):
    commit_all(source := tmp_path / "source", {n: STATES[n] for n in (1, 2)}, excp.Chain())
    for k in itertools.count():
        target, turns = f"{tmp_path}/{k}", itertools.count()

        def attempt(operation, *_, k=k, turns=turns):
            if operation in ("write", "copy", "rename", "remove") and next(turns) >= k:
                raise StorageError("outage")

        with monkeypatch.context() as patch, contextlib.suppress(StorageError):
            patch.setattr(storage, "observers", [attempt])
            list(publish_history(str(source), target))
            break
        if storage.is_file(f"{target}/{INDEX}"):
            assert_restores_alike(target, source)
        list(publish_history(str(source), target))
        assert_restores_alike(open_folder(target), source)
    assert k > 10


def test_damage_is_left_out_and_the_owners_paths_with_it(yalm, source, tmp_path):
    flip_byte(source / "10/default/weights.0")
    edit_manifest(source / "8/default/manifest", lambda header: header.update(note=f"{source} is damaged"))
    yalm("ckpt", "copy", source, out := tmp_path / "out", "--portable", code=1)
    assert yalm("ckpt", "verify", out).out.count("ok") == 9
    assert not any(os.fsencode(source) in file.read_bytes() for file in files(out))
    assert str(source) not in json.dumps(container.Container(f"{out}/8/default/manifest").header)


def test_it_is_never_changed(yalm, public):
    before = fingerprint(public)
    assert "which is never changed" in said(yalm("ckpt", "thin", public, "--keep-last=1", code=1))
    with pytest.raises(excp.CheckpointError, match="which is never changed"):
        save_all(public, {11: STATES[1]})
    assert {path: key for path, key in fingerprint(public).items() if key} == {
        path: key for path, key in before.items() if key
    }


def test_part_of_it_does_not_pass_for_the_whole(yalm, public, tmp_path):
    shutil.rmtree(public / "10")
    assert "such as 10/" in said(yalm("ckpt", "export", public, "--out", tmp_path / "out", code=1))


def test_a_step_of_an_earlier_upload_does_not_pass_for_the_newest(yalm, public, tmp_path):
    (public / "10/.DS_Store").touch()
    yalm("ckpt", "ls", public)
    shutil.copytree(public / "10", public / "11")
    assert "such as 11/default" in said(yalm("ckpt", "export", public, "--out", tmp_path / "out", code=1))


def test_the_hub_is_no_target(yalm, source):
    assert "`hf upload`" in said(yalm("ckpt", "copy", source, "hf://org/name", "--portable", code=1))


@pytest.mark.parametrize(
    "location",
    ["{}/source/1/default/", "../../../source/1/default/", "ancestors/../../../../source/1/default/"],
)
def test_an_ancestor_may_not_lie_outside(yalm, source, public, tmp_path, monkeypatch, location):
    edit_manifest(
        public / "2/default/manifest",
        lambda header: header["ancestors"][0].update(location=location.format(tmp_path)),
    )
    touched = []
    monkeypatch.setattr(storage, "observers", [lambda _, address: touched.append(address)])
    for command in ("verify",), ("export", "--steps=2", "--out", tmp_path / "out"), ("copy", tmp_path / "to"):
        assert "an ancestor outside" in said(yalm("ckpt", command[0], public, *command[1:], code=1))
    assert not [address for address in touched if address.startswith(str(source))]


def test_an_id_may_not_lead_a_copy_outside(yalm, public, tmp_path):
    edit_manifest(
        public / "2/default/manifest", lambda header: header["ancestors"][0].update(id="../../../../x")
    )
    assert "an id holds a slash" in said(yalm("ckpt", "copy", public, tmp_path / "copy", code=1))
    assert {path.name for path in tmp_path.iterdir()} == {"public", "copy"}


@pytest.mark.parametrize("path", ["3/default/weights.0", "3/default", "3/notes.txt", INDEX])
def test_a_symbolic_link_may_not_lead_outside(yalm, made, public, tmp_path, path):
    (public / "3/notes.txt").write_text("mine")
    (public / path).rename(tmp_path / "private")
    (public / path).symlink_to(tmp_path / "private")
    assert "may lead nowhere else" in said(yalm("ckpt", "copy", public, tmp_path / "copy", code=1))
    assert not (tmp_path / "copy").exists()


def test_a_pipe_is_refused_and_not_waited_for(yalm, public):
    (public / INDEX).unlink()
    os.mkfifo(public / INDEX)
    assert "is not a file inside" in said(yalm("ckpt", "ls", public, code=1))


@pytest.mark.quick
@given(
    st.lists(st.sampled_from(["..", ".", "", "a", "/", "\\", "C:", "\0", "s3:"]), max_size=5).map("/".join)
)
def test_an_index_lists_only_paths_inside(tmp_path_factory, path):
    (folder := tmp_path_factory.getbasetemp() / "index").mkdir(exist_ok=True)
    (folder / INDEX).write_text(json.dumps({"version": 1, "seed": None, "files": {path: 1}}))
    if set(path.split("/")) == {"a"}:
        assert read_index(str(folder)).files == {path: 1}
    else:
        with pytest.raises(UserError, match="no path inside the history"):
            read_index(str(folder))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 2}', "Upgrade yalm-jax"),
        ('{"version": 1, "seed": null, "files": {"a": -1}}', "is damaged"),
        ("[" * 100_000, "is damaged"),
        ("", "is damaged"),
    ],
    ids=["later", "negative", "nested", "empty"],
)
def test_a_bad_index_is_named(yalm, public, content, message):
    (public / INDEX).write_text(content)
    assert message in said(yalm("ckpt", "ls", public, code=1))
