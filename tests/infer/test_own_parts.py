"""A run of a model that has a user's feed-forward, attention and loss."""

import json
import subprocess
import sys
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import yalm_jax
from tests.helpers import ROOT, fingerprint, values
from tests.model import parts
from tests.train.small_runs import fit_in, store_tokens
from yalm_jax import extend
from yalm_jax.convert.average import average_steps
from yalm_jax.errors import UserError
from yalm_jax.infer import decoder
from yalm_jax.run import rounding
from yalm_jax.run.model_folder import ModelFolder

pytestmark = pytest.mark.xdist_group("own_parts")

OWN = (
    "model={layers: 2, heads: 2, mlp: test_experts, self_attention: test_window, loss: test_smoothed}",
    *("model.self_attention_options.window=[2, 0]", "model.mlp_options.penalty=0.1"),
    *("steps=6", "checkpoint.every=2", "eval.every=6", "thermometers.enabled=true", "optimizer.lr=0.05"),
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    fit_in(store_tokens(folder / "tokens"), folder / "run", *OWN)
    return folder / "run"


def test_a_resume_is_exact_and_logs_what_the_parts_report(run, tmp_path):
    fit_in(run.parent / "tokens", tmp_path, *OWN, "stop_at=3")
    with pytest.raises(UserError, match=r"model\.mlp_options"):
        fit_in(run.parent / "tokens", tmp_path, *OWN, "model.mlp_options.penalty=0.2")
    fit_in(run.parent / "tokens", tmp_path, *OWN)
    ours, unbroken = ([row for row in values(one) if "loss" in row] for one in (tmp_path, run))
    assert ours == unbroken
    assert [row["metric/position"] for row in ours] == pytest.approx([3.5 + 0.5] * 6)
    assert ours[0]["loss/share"] == pytest.approx(2 * 0.1 * 0.5, rel=0.1)


@extend.register_mlp("test_shifted")
class Shifted(extend.MLP):
    """It reads the token before without `ctx.remember`, so a cache would give it zeros."""

    def __call__(self, x):
        return 100 * super().__call__(jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1])


@pytest.mark.parametrize("is_shifted", [False, True])
def test_generation_gives_what_recomputing_does(run, tmp_path, is_shifted):
    if is_shifted:
        fit_in(run.parent / "tokens", run := tmp_path, "steps=1", "model.mlp=test_shifted")
    model, options = yalm_jax.load(run, precision="fp32"), {"out_seq_length": 5, "seq_length": 16, "seed": 1}
    with mock.patch.object(decoder.log, "warning") as warn:
        default = model.generate(["1 and", "7"], **options)
    assert default == model.generate(["1 and", "7"], recompute=True, **options)
    assert warn.called == is_shifted


def test_an_average_keeps_the_parts_and_their_options(run, tmp_path):
    average_steps(str(run), "4,6", str(tmp_path / "mean"))
    mean, *steps = (
        yalm_jax.load(*where, precision="fp32").module for where in ((tmp_path / "mean",), (run, 4), (run, 6))
    )
    assert mean.architecture == steps[0].architecture
    np.testing.assert_allclose(
        mean.blocks.mlp.up[...], sum(one.blocks.mlp.up[...] for one in steps) / 2, atol=1e-6
    )
    folder = ModelFolder(str(tmp_path / "mean"))
    assert 0 < rounding.bf16_divergence(folder.config, folder.read) < 1e-3


def test_a_command_needs_the_plugin_and_imports_nothing_by_itself(run):
    def evaluate(*more):
        command = [sys.executable, "-m", "yalm_jax", "eval", str(run), "--json", "--max-tokens", "16", *more]
        return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)

    refused, done = evaluate(), evaluate("--plugin", parts.__name__)
    assert "name its module with --plugin" in refused.stderr
    assert "Traceback" not in refused.stderr
    assert 0 < json.loads(done.stdout)["loss"] < np.log(384)


def test_an_export_refuses_a_part_by_name_but_not_a_loss(run, tmp_path):
    with pytest.raises(UserError, match=r"model\.mlp=test_experts and model\.self_attention=test_window"):
        yalm_jax.export(run, tmp_path / "refused")
    assert not fingerprint(tmp_path)
    fit_in(run.parent / "tokens", tmp_path / "run", "steps=1", "model.loss=test_smoothed")
    yalm_jax.export(tmp_path / "run", tmp_path / "hf")
    assert "test_smoothed" not in (tmp_path / "hf/config.json").read_text()
