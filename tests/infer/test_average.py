import jax
import numpy as np
import pytest
from flax import nnx

import yalm_jax
from tests.helpers import fingerprint
from yalm_jax.convert.average import DECAYS, shares_of
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.run.model_source import ModelSource


def test_an_average_is_the_mean_of_the_restored_steps_and_opens_as_a_model(yalm, run, tmp_path):
    before = fingerprint(run)
    assert "3 steps" in yalm("ckpt", "average", run, "--steps", "4:12", "--out", tmp_path / "mean").out
    items = ("4/default", "8/default", "12/exact")
    steps = [restore_item(f"{run}/checkpoints/{item}")["params"] for item in items]
    model = yalm_jax.load(tmp_path / "mean", precision="fp32")
    jax.tree.map(
        lambda mean, *each: np.testing.assert_allclose(mean, np.mean(each, 0), atol=2e-7),
        nnx.to_pure_dict(nnx.state(model.module)),
        *steps,
    )
    yalm("export", tmp_path / "mean", "--out", tmp_path / "exported")
    assert ModelSource(tmp_path / "mean").tokenizer.content == ModelSource(run).tokenizer.content
    assert fingerprint(run) == before
    assert (
        "already exists"
        in yalm("ckpt", "average", run, "--steps=all", "--out", tmp_path / "mean", code=1).err
    )
    assert (
        "two steps or more"
        in yalm("ckpt", "average", run, "--steps=4", "--out", tmp_path / "one", code=1).err
    )


@pytest.mark.quick
@pytest.mark.parametrize("decay", DECAYS)
def test_the_shares_of_a_decay_give_what_the_same_updates_would_at_the_decayed_rate(decay):
    steps = [1000, 1010, *range(1050, 2001, 50)]
    updates = np.cos(np.arange(1000) / 300)
    weights = np.concatenate([[5], 5 + np.cumsum(updates)])[np.array(steps) - 1000]
    left = {
        "linear": lambda x: 1 - x,
        "cosine": lambda x: np.cos(np.pi * x / 2) ** 2,
        "sqrt": lambda x: 1 - x**0.5,
    }
    decayed = 5 + updates @ left[decay]((np.arange(1000) + 0.5) / 1000)
    assert shares_of(steps, decay) @ weights == pytest.approx(decayed, rel=5e-3)
