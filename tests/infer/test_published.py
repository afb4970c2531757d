"""A stranger reads a published run, through the Hub's own client and a server on loopback."""

import json
import os
import re
import shutil

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download

import yalm_jax
from scripts.bench.compression.stand_in_hub import StandInHub
from tests.helpers import ROOT, assert_same_bits, fingerprint, flip_byte
from tests.infer.conftest import RUN_SETTINGS
from yalm_jax.convert.history.model import open_model
from yalm_jax.errors import DamagedError, UserError
from yalm_jax.excp.arrays import boxes
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.model.specs import named_specs
from yalm_jax.run.publishing import publish_history

ADDRESS, IDS = "hf://org/run", np.array([[1, 50, 60, 70]])


@pytest.fixture(scope="module")
def public(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published") / "public"
    list(publish_history(str(run), str(folder)))
    return folder


@pytest.fixture
def hub():
    with StandInHub().serving() as hub, hub.new_reader() as hub.cache:
        yield hub


@pytest.fixture
def published(hub, public, tmp_path):
    """The repository's files, which a test may change."""
    hub.publish("org/run", folder := shutil.copytree(public, tmp_path / "repository"))
    return folder


def weights_of(address, step):
    source = open_model(address, step)
    weights = source.weights(step)
    return {
        name: weights.read(name, boxes.whole(spec.shape)) for name, spec in named_specs(source.config).items()
    }


def blobs(hub):
    return sorted(path for path, _ in hub.downloads if "weights" in path or "state" in path)


def test_a_step_downloads_only_its_own_weights_and_its_ancestors(hub, published, run):
    model = yalm_jax.load(ADDRESS, step=8, precision="fp32")
    assert blobs(hub) == ["4/default/weights.0", "8/default/weights.0"]
    assert not [path for path in hub.requests if "/12/" in path]
    own = yalm_jax.load(run, step=8, precision="fp32")
    assert (model.step, model.kind, model.encode("def")) == (8, "delta", own.encode("def"))
    assert_same_bits(model(IDS), own(IDS))


@pytest.mark.parametrize("step", [None, 12])
def test_the_newest_step_is_exact_and_comes_without_its_moments(hub, published, run, step):
    assert_same_bits(weights_of(ADDRESS, step), weights_of(run, 12))
    assert blobs(hub) == ["12/exact/weights.0"]


def test_downloads_show_progress_and_are_cached_even_for_use_offline(hub, published, monkeypatch, capsys):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # as on a terminal
    first = weights_of(ADDRESS, 8)
    assert "weights.0: " in capsys.readouterr().err
    hub.requests.clear()
    weights_of(ADDRESS, 4)
    assert {path for path in hub.requests if "/resolve/" in path} == {"/org/run/resolve/main/portable.json"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_bits(weights_of(ADDRESS, 8), first)
    with pytest.raises(OSError, match="Cannot read hf://org/run"):
        weights_of(ADDRESS, 12)


def test_a_reader_keeps_to_one_commit_and_may_name_it(hub, published, run, tmp_path):
    source, commit = open_model(ADDRESS), hub.commits["org/run", "main"][0]
    hub.publish("org/run", tmp_path / "emptied")
    assert source.weights(8).kind == "delta"
    assert_same_bits(weights_of(f"{ADDRESS}@{commit}", 8), weights_of(run, 8))
    with pytest.raises(UserError, match=r"has no portable\.json.*`yalm import hf://org/run"):
        open_model(ADDRESS)


def test_the_commands_take_the_address(yalm, hub, published, run, tmp_path):
    listed = json.loads(yalm("ckpt", "ls", ADDRESS, "--json").out)["checkpoints"]
    assert ([one["step"] for one in listed], blobs(hub)) == ([4, 8, 12, 12], [])
    (text := tmp_path / "text.txt").write_text("def f(x):\n    return x\n")
    for command in (
        ("eval", text, "--steps=all"),
        ("generate", "--prompt=def", "--out-seq-length=3", "--step=8"),
    ):
        assert yalm(command[0], ADDRESS, *command[1:]).out == yalm(command[0], run, *command[1:]).out
    for name, source in ("theirs", ADDRESS), ("ours", run):
        yalm("ckpt", "average", source, "--steps=4:8", "--out", tmp_path / name)
    assert_same_bits(weights_of(tmp_path / "theirs", 0), weights_of(tmp_path / "ours", 0))
    assert "never changed" in " ".join(yalm("ckpt", "thin", ADDRESS, "--keep-last=1", code=1).err.split())
    yalm("ckpt", "copy", ADDRESS, tmp_path / "local")
    assert (tmp_path / "local/portable.json").read_bytes() == (published / "portable.json").read_bytes()


def test_an_export_says_how_lossy_its_step_is(yalm, hub, published, run, tmp_path):
    warning = " ".join(yalm("export", ADDRESS, "--step=8", "--out", tmp_path / "theirs").err.split())
    assert blobs(hub) == ["4/default/weights.0", "8/default/weights.0"]
    name, share = re.search(
        r"step 8 is lossy: the worst tensor, params/(\S+), is off by (\S+)%", warning
    ).groups()
    # The run itself says what was true at step 8, if it is repeated that far.
    yalm("train", "tiny", *RUN_SETTINGS, f"run_dir={tmp_path}/again", "stop_at=8")
    true, restored = weights_of(tmp_path / "again", 8), weights_of(ADDRESS, 8)
    errors = {key: np.linalg.norm(restored[key] - one) / np.linalg.norm(one) for key, one in true.items()}
    assert [100 * errors[name], 100 * max(errors.values())] == pytest.approx([float(share)] * 2, rel=0.01)
    for options in ["--weights-only"], []:
        out = tmp_path / f"tensors{len(options)}"
        done = yalm("ckpt", "export", ADDRESS, "--steps=8", "--format=safetensors", "--out", out, *options)
        assert f"{name}, is off by {share}%" in " ".join(done.err.split())

    assert "is lossy" not in yalm("export", ADDRESS, "--out", tmp_path / "newest").err
    yalm_jax.export(run, tmp_path / "ours", step=8)
    assert list(fingerprint(tmp_path / "theirs").values()) == list(fingerprint(tmp_path / "ours").values())


def test_the_clients_own_cache_opens_as_a_folder(hub, published, run):
    for path in [*json.loads((published / "portable.json").read_text())["files"], "portable.json"]:
        file = hf_hub_download("org/run", path)
    assert os.path.islink(file)
    assert_same_bits(weights_of(os.path.dirname(file), 8), weights_of(run, 8))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (flip_byte, "fails its checksum"),
        (os.unlink, "the upload is not finished"),
        (lambda file: os.truncate(file, 100), "not the size that it was published with"),
    ],
)
def test_damage_is_named_without_downloading_other_steps(hub, published, harm, message):
    harm(published / "4/default/weights.0")
    with pytest.raises(DamagedError, match=f"{message}.*tell the history's owner"):
        weights_of(ADDRESS, 4)
    assert set(blobs(hub)) <= {"4/default/weights.0"}


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://org/other", "the hub gave no portable.json"),
        ("hf://org/run@v9", "the hub gave no portable.json"),
        ("hf://org/run/8", "as hf://ORG/NAME"),
        ("hf://org/run@../x", "as hf://ORG/NAME"),
        ("hf://", "as hf://ORG/NAME"),
    ],
)
def test_a_wrong_address_is_explained(published, address, message):
    with pytest.raises(UserError, match=message):
        yalm_jax.load(address)


def test_an_index_that_leads_outside_is_refused_before_any_other_download(hub, published):
    index = json.loads((published / "portable.json").read_text())
    index["files"]["8/../../../other/resolve/main/x"] = 1
    (published / "portable.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="no path inside the history"):
        yalm_jax.load(ADDRESS)
    assert [path for path, _ in hub.downloads] == ["portable.json"]


def test_nothing_of_the_run_is_published_but_its_steps_and_its_model(public, run):
    assert {path.name for path in public.iterdir()} == {"4", "8", "12", "model", "portable.json"}
    assert not [
        file for file in public.rglob("*") if file.is_file() and bytes(run.parent) in file.read_bytes()
    ]


def test_step_0_is_the_initial_weights_and_downloads_none(hub, published, run):
    expected = yalm_jax.init_model("tiny", *RUN_SETTINGS)(IDS)
    for address in (run, ADDRESS):
        model = yalm_jax.load(address, step=0, precision="fp32")
        assert (model.step, model.kind) == (0, "exact")
        np.testing.assert_allclose(model(IDS), expected, atol=1e-5)
    assert blobs(hub) == []
    source = open_model(run)
    assert (source.select("all"), source.select("0,8")) == ([4, 8, 12], [0, 8])
    assert [weights.step for weights in source.walk([0, 8])] == [0, 8]


@pytest.mark.parametrize(("name", "first"), [("run_v1", 2), ("run_v2", 4)])
def test_an_earlier_releases_run_is_published_with_the_start_that_its_chain_records(tmp_path, name, first):
    shutil.unpack_archive(ROOT / f"tests/data/frozen/{name}.zip", tmp_path)
    list(publish_history(f"{tmp_path}/run", f"{tmp_path}/public"))
    assert_same_bits(weights_of(tmp_path / "public", first), weights_of(tmp_path / "run", first))
    checkpoint, start = (
        Checkpoint(f"{tmp_path}/run/checkpoints/{first}/default"),
        weights_of(tmp_path / "public", 0),
    )
    recorded = {name: checkpoint.initial(("params", *name.split("/"))) for name in start}
    drawn = {name: one for name, one in recorded.items() if callable(one)}
    assert drawn
    for name, initial in drawn.items():
        assert_same_bits(start[name], initial(start[name].shape))


def test_step_0_of_a_continued_run_is_the_model_that_it_began_with(yalm, public, run, tmp_path):
    start = shutil.copytree(public, tmp_path / "start")
    settings = f"run_dir={tmp_path}/next", f"init.path={start}", "init.step=8", "stop_at=1", "seed=5"
    yalm("train", "tiny", *RUN_SETTINGS, *settings)
    assert_same_bits(weights_of(tmp_path / "next", 0), weights_of(run, 8))
    yalm("ckpt", "copy", tmp_path / "next", tmp_path / "public", "--portable")
    with pytest.raises(UserError, match="has no step 0"):
        weights_of(tmp_path / "public", 0)
    shutil.rmtree(start)
    with pytest.raises(UserError, match=r"is the model at init\.path=.*, which does not open"):
        weights_of(tmp_path / "next", 0)


def test_an_import_takes_a_revision(yalm, hub, tmp_path):
    from tests.infer.native import random_model  # only this test needs PyTorch

    models = {"main": random_model("llama"), "step-1": random_model("llama", num_hidden_layers=1)}
    for branch, model in models.items():
        model.save_pretrained(tmp_path / branch)
        hub.publish("org/model", tmp_path / branch, branch)
    yalm("import", "org/model", "--revision=step-1", "--out", tmp_path / "early")
    assert open_model(tmp_path / "early").config.layers == 1
    for source, message in ("org/model", "the hub gave no config.json"), (tmp_path / "main", "is here"):
        refusal = yalm("import", source, "--revision=v9", "--out", tmp_path / "none", code=1)
        assert message in " ".join(refusal.err.split())


def test_the_frozen_version_1_opens(tmp_path):
    """Its expected logits are those of the run from which it was copied."""
    shutil.unpack_archive(ROOT / "tests/data/frozen/portable_v1.zip", tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    for step, logits in expected["logits"].items():
        model = yalm_jax.load(tmp_path / "public", step=int(step), precision="fp32")
        np.testing.assert_allclose(model(expected["ids"])[0, -1, :8], logits, atol=1e-5)
