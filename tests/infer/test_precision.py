"""A model that bf16 spoils gets fp32, unless the user chooses otherwise."""

import json
import shutil

import jax
import numpy as np
import pytest

import yalm_jax
from tests.helpers import ROOT
from tests.infer.conftest import RUN_SETTINGS
from yalm_jax.config.parse import LAST_LAUNCH, load_config
from yalm_jax.convert.average import average_steps
from yalm_jax.convert.hf.importing import import_model
from yalm_jax.errors import UserError
from yalm_jax.excp.arrays import boxes
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.specs import named_specs
from yalm_jax.run import model_folder, rounding
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.model_source import ModelSource
from yalm_jax.run.start import with_start_architecture

pytestmark = pytest.mark.xdist_group("infer")

SETTINGS = *(one for one in RUN_SETTINGS if "precision" not in one), "steps=2", "checkpoint.every=1"


def write_model(folder, family, offset, **options):
    """A model folder with no record. As in Pythia, its keys have an offset that hardly rotates."""
    sizes = {"layers": 2, "hidden": 16, "embed": 8, "heads": 2, "ffn": 16, "vocab_size": 384}
    config = ModelConfig(**sizes, family=family, attention_bias=True, rotary_base=1e12, **options)
    rng = np.random.default_rng(0)
    for name, spec in named_specs(config).items():
        mean = offset * (np.arange(48) % 24 == 15) if name == "blocks/qkv/bias" else spec.fill
        model_folder.write_weights(
            str(folder), name, spec, None, rng.normal(mean, 0.4, spec.shape), "float32"
        )
    model_folder.finish(str(folder), model_folder.describe(config, 512))
    return folder


@pytest.fixture(scope="module")
def delicate(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("delicate"), "llama", 3000)


@pytest.fixture(scope="module")
def imported(delicate):
    yalm_jax.export(delicate, exported := delicate.with_name("delicate-hf"))
    import_model(exported, folder := delicate.with_name("delicate-imported"))
    return folder


def starting(source, *settings):
    return with_start_architecture(load_config("continue", [f"init.path={source}", *settings]))


@pytest.mark.parametrize(("family", "offset"), [("yalm", 3000), ("neox", 0)])
def test_a_layer_at_a_time_gives_the_whole_models_divergence(tmp_path, monkeypatch, family, offset):
    source = ModelSource(write_model(tmp_path, family, offset))
    monkeypatch.setattr(rounding, "TABLE_ENTRIES", 128 * source.config.architecture.embed)
    tokens = rounding.trial_tokens(384)
    true, rounded = (
        np.float64(jax.nn.log_softmax(yalm_jax.load(tmp_path, precision=one)(tokens)))
        for one in ("fp32", "bf16")
    )
    expected = (np.exp(true) * (true - rounded)).sum(-1).mean()
    assert rounding.bf16_divergence(source.config, source.weights(0).read) == pytest.approx(expected, rel=0.1)
    assert (expected > model_folder.MAX_DIVERGENCE) == bool(offset)


def test_a_mixture_needs_fp32_if_its_tokens_are_spoiled_and_not_for_a_few_near_ties(tmp_path):
    spoiled = ModelSource(write_model(tmp_path / "spoiled", "llama", 3000, experts=8))
    assert spoiled.needs_fp32()

    sound, tokens = write_model(tmp_path / "sound", "mistral", 0, experts=8), rounding.trial_tokens(384)
    source = ModelSource(sound)
    name, spec = "output_embedding", named_specs(source.config)["output_embedding"]
    sharper = 4 * source.weights(0).read(name, boxes.whole(spec.shape))
    model_folder.write_weights(str(sound), name, spec, None, sharper, "float32")
    true, rounded = (
        np.float64(jax.nn.log_softmax(yalm_jax.load(sound, precision=one)(tokens)))
        for one in ("fp32", "bf16")
    )
    each = (np.exp(true) * (true - rounded)).sum(-1)
    assert each.mean() > model_folder.MAX_DIVERGENCE > np.quantile(each, 0.75)
    assert not source.needs_fp32()


def test_an_import_records_the_need_and_only_the_user_overrides_it(imported, case_b, monkeypatch):
    monkeypatch.delattr(model_folder, "bf16_divergence")
    assert [yalm_jax.load(one).precision for one in (imported, case_b)] == ["fp32", "bf16"]
    assert [starting(one).precision for one in (imported, case_b)] == ["fp32", "bf16"]
    assert yalm_jax.load(imported, precision="bf16").precision == "bf16"
    assert starting(imported, "precision=bf16").precision == "bf16"


def test_what_an_import_had_no_room_to_measure_is_measured_when_it_is_opened(delicate, monkeypatch):
    monkeypatch.setattr(rounding, "device_memory", lambda *_: 10_000)
    model_folder.record_precision(str(delicate), ModelSource(delicate).config)
    assert ModelSource(delicate).known_to_need_fp32 is None
    assert yalm_jax.load(delicate).precision == starting(delicate).precision == "fp32"


def test_the_need_passes_through_a_run_a_cooldown_and_an_average(yalm, imported, tmp_path, monkeypatch):
    monkeypatch.delattr(model_folder, "bf16_divergence")
    source, run = shutil.copytree(imported, tmp_path / "source"), tmp_path / "run"
    yalm_jax.fit("tiny", *SETTINGS, f"init.path={source}", f"run_dir={run}")
    shutil.rmtree(source)
    yalm("cooldown", run, "--steps=2", "--out", tmp_path / "cool")
    average_steps(str(run), "all", str(tmp_path / "mean"))
    assert starting(source, f"run_dir={run}").precision == "fp32"
    assert [RunFolder(tmp_path / name).read_config().precision for name in ("run", "cool")] == ["fp32"] * 2
    assert all(ModelSource(tmp_path / name).needs_fp32() for name in ("run", "cool", "mean"))

    # A run from before the measurement goes on in bf16, and says nothing of its model.
    launch = run / LAST_LAUNCH
    launch.write_text(launch.read_text().replace("fp32\n", "bf16\n"))
    (run / "phases.json").unlink()
    assert starting(source, f"run_dir={run}").precision == "bf16"
    assert ModelSource(run).known_to_need_fp32 is None


@pytest.mark.quick
def test_the_frozen_record_is_read_and_a_bad_one_is_named(tmp_path):
    file = shutil.copy(ROOT / "tests/data/frozen/precision_v1.json", tmp_path / model_folder.PRECISION_RECORD)
    assert model_folder.recorded_need(str(tmp_path)) is True
    for values, message in ({"version": 2}, "Upgrade"), ({"version": 1, "needs_fp32": "no"}, "damaged"):
        file.write_text(json.dumps(values))
        with pytest.raises(UserError, match=message):
            model_folder.recorded_need(str(tmp_path))
