"""Yandex's release, as it should be and as it may arrive."""

import json
import os
import pickle
import shutil
import zipfile

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import yalm_jax
from tests.helpers import ROOT, fingerprint, flip_byte
from tests.model.helpers import REFERENCE, load_case
from yalm_jax.convert.torch_file import Tensor, TorchFile
from yalm_jax.convert.yandex.release import FILE_NAME
from yalm_jax.errors import UserError
from yalm_jax.run import model_folder

pytestmark = pytest.mark.xdist_group("infer")


@pytest.fixture
def release(tmp_path):
    return shutil.copytree(REFERENCE / "case_a/weights", tmp_path / "download/weights")


def assert_golden(model, case):
    _, _, expected = load_case(case)
    np.testing.assert_allclose(model(expected["tokens"]), expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("case", "heads", "mesh"),
    [("case_a", 4, {"fsdp": 2, "tensor": 2, "context": 2}), ("case_b", 6, {"data": 4, "tensor": 2})],
)
def test_an_import_gives_yandexs_logits_on_a_mesh(yalm, tmp_path, case, heads, mesh):
    yalm("import-yalm", REFERENCE / case / "weights", "--heads", heads, "--out", tmp_path / "model")
    model = yalm_jax.load(tmp_path / "model", precision="fp32", mesh=mesh)
    assert_golden(model, case)
    matrices = [leaf for leaf in jax.tree.leaves(model._sharded.params["blocks"]) if leaf.ndim == 2]
    assert all(2 * leaf.addressable_data(0).size <= leaf.size for leaf in matrices)


def test_the_downloads_vocabulary_is_found_and_follows_yandexs_wrapper(tmp_path):
    shutil.copytree(REFERENCE / "case_b/weights", tmp_path / "weights")
    (tmp_path / "vocab").mkdir()
    shutil.copy(REFERENCE / "tiny.sp", tmp_path / "vocab/voc_100b.sp")
    yalm_jax.import_yalm(tmp_path, tmp_path / "model", heads=6)
    model, expected = (
        yalm_jax.load(tmp_path / "model"),
        json.loads((REFERENCE / "expected.json").read_bytes()),
    )
    assert [model.encode(case["text"]) for case in expected["encode"]] == [
        c["ids"] for c in expected["encode"]
    ]
    assert [model.decode(case["ids"]) for case in expected["decode"]] == [
        c["decoded"] for c in expected["decode"]
    ]


def test_an_import_resumes_and_is_no_model_until_it_is_whole(yalm, release, tmp_path, monkeypatch):
    command, written = ("import-yalm", release, "--heads=4", "--out", tmp_path / "model"), []

    def write(folder, name, spec, layer, *rest, real=model_folder.write_weights):
        if (name, layer) == ("blocks/ffn_gate/kernel", 1) and None not in written:
            written[:] = [None]
            raise OSError("No space left on device")
        written.append(layer if name.startswith("blocks") else -1)
        real(folder, name, spec, layer, *rest)

    monkeypatch.setattr(model_folder, "write_weights", write)
    yalm(*command, code=1)
    with pytest.raises(UserError, match="was not finished"):
        yalm_jax.load(tmp_path / "model")
    assert "other sizes or --heads" in yalm(*command, "--heads=2", code=1).err
    assert yalm(*command).err.count("was done before") == 3
    assert set(written) == {None, -1, 1, 2}
    assert_golden(yalm_jax.load(tmp_path / "model", precision="fp32"), "case_a")

    whole = fingerprint(tmp_path / "model")
    yalm(*command)
    os.utime(release / FILE_NAME.format(3), (1, 1))
    assert "already holds a model" in yalm(*command, code=1).err
    assert fingerprint(tmp_path / "model") == whole


def cut(file):
    file.write_bytes(file.read_bytes()[:-200])


def swap(file):
    shutil.copy(REFERENCE / "case_b/weights" / file.name, file)


@pytest.mark.parametrize(
    ("number", "harm", "message"),
    [
        *[(number, os.remove, "lacks") for number in (0, 1, 4, 5, 7)],
        (4, cut, "cut short"),
        (1, lambda file: file.write_bytes(b""), "cut short"),
        (0, lambda file: file.write_text("<html>Forbidden</html>"), "not a PyTorch file"),
        (3, swap, "has the shape [72], not [64]"),
        (0, swap, "word_embeddings.weight has the shape"),
        (4, lambda file: shutil.copy(file.with_name(FILE_NAME.format(3)), file), "input_layernorm.weight"),
    ],
)
def test_a_faulty_file_is_named_before_anything_is_written(yalm, release, tmp_path, number, harm, message):
    harm(release / FILE_NAME.format(number))
    error = yalm("import-yalm", release, "--heads=4", "--out", tmp_path / "model", code=1).err
    assert FILE_NAME.format(number) in error
    assert message in error
    assert not (tmp_path / "model").exists()


def test_a_flipped_bit_is_noticed_in_the_release_and_in_the_model(yalm, release, case_b, tmp_path):
    flip_byte(release / FILE_NAME.format(5))
    error = yalm("import-yalm", release, "--heads=4", "--out", tmp_path / "model", code=1).err
    assert f"{FILE_NAME.format(5)} is cut short or damaged" in error
    copy = shutil.copytree(case_b, tmp_path / "copy")
    for harm in (flip_byte, os.remove):
        harm(copy / "weights/blocks/qkv/kernel/c/2/0/0")
        with pytest.raises(UserError, match="weights/blocks/qkv/kernel is missing or fails its checksum"):
            yalm_jax.load(copy)


@pytest.mark.parametrize(
    ("options", "message"), [([], "Give --heads"), (["--heads=5"], "does not cut the width")]
)
def test_the_heads_are_never_guessed(yalm, release, tmp_path, options, message):
    assert message in yalm("import-yalm", release, *options, "--out", tmp_path / "model", code=1).err


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_refused_and_not_run(yalm, release, tmp_path, zipped):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (file := release / FILE_NAME.format(1)).write_bytes(content := pickle.dumps({"weight": Trap()}, 2))
    if zipped:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("archive/data.pkl", content)
    assert (
        "asks to run 'posix.mkdir'"
        in yalm("import-yalm", release, "--heads=4", "--out", tmp_path / "m", code=1).err
    )
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_views_other_types_and_extra_keys_as_pytorch_saves_them(yalm, release, tmp_path, zipped):
    torch = pytest.importorskip("torch")
    for file in release.iterdir():
        tensors = torch.load(file)
        flat = torch.cat([torch.ones(3), *(tensor.t().flatten() for tensor in tensors.values())])
        parts = flat[3:].split([tensor.numel() for tensor in tensors.values()])
        state = torch.nn.Identity().state_dict()
        for (key, tensor), part in zip(tensors.items(), parts, strict=True):
            state[key] = torch.nn.Parameter(part.view(tensor.t().shape).t())
        if file.name == FILE_NAME.format(4):
            state |= {"rotary.inv_freq": torch.ones(4, dtype=torch.bfloat16), "iteration": 7}
        torch.save(state, file, _use_new_zipfile_serialization=zipped)
    log = yalm("import-yalm", release, "--heads=4", "--out", tmp_path / "model").err
    assert f"{FILE_NAME.format(4)}: 'rotary.inv_freq'" in log
    assert "'iteration'" in log
    assert_golden(yalm_jax.load(tmp_path / "model", precision="fp32"), "case_a")
    file = release / FILE_NAME.format(4)
    torch.save(torch.load(file) | {"adapter.weight": torch.ones(4)}, file)
    assert (
        "'adapter.weight'" in yalm("import-yalm", release, "--heads=4", "--out", tmp_path / "x", code=1).err
    )
    cut(file)
    assert "cut short" in yalm("import-yalm", release, "--heads=4", "--out", tmp_path / "other", code=1).err


@given(st.lists(st.tuples(st.integers(0, 347), st.integers(0, 255)), min_size=1, max_size=3))
def test_any_damaged_pickle_reads_or_is_refused(tmp_path_factory, changes):
    file = tmp_path_factory.getbasetemp() / "damaged.pt"
    with (
        zipfile.ZipFile(REFERENCE / "case_a/weights" / FILE_NAME.format(1)) as old,
        zipfile.ZipFile(file, "w") as new,
    ):
        for name in old.namelist():
            content = bytearray(old.read(name))
            for position, byte in changes if name.endswith(".pkl") else ():
                content[position] = byte
            new.writestr(name, bytes(content))
    try:
        opened = TorchFile(file)
        tensors = [value for value in opened.values.values() if isinstance(value, Tensor)]
        shapes = [opened.read(tensor).shape for tensor in tensors]
    except UserError as error:
        assert "damaged.pt" in str(error)  # noqa: PT017
    else:
        assert shapes == [tensor.shape for tensor in tensors]


@pytest.mark.parametrize("checksums", [True, False])
def test_tensors_with_attributes_or_without_checksums(tmp_path, checksums):
    torch = pytest.importorskip("torch")
    state = {"plain": torch.arange(6.0), "parameter": torch.nn.Parameter(torch.arange(6.0))}
    for tensor in state.values():
        tensor.model_parallel = True
    with pytest.importorskip("torch.utils.serialization").config.patch("save.compute_crc32", checksums):
        torch.save(state, tmp_path / "a.pt")
    file = TorchFile(tmp_path / "a.pt")
    assert [file.read(file.values[key]).tolist() for key in state] == [[0, 1, 2, 3, 4, 5]] * 2


def test_the_frozen_version_1_model_opens(tmp_path):
    shutil.unpack_archive(ROOT / "tests/data/frozen/model_v1.zip", tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    model = yalm_jax.load(tmp_path / "model", precision="fp32")
    np.testing.assert_allclose(model(expected["tokens"]), expected["logits"], atol=1e-5)
    (tmp_path / "model/model.json").write_text('{"version": 99}')
    with pytest.raises(UserError, match="Upgrade yalm-jax"):
        yalm_jax.load(tmp_path / "model")
