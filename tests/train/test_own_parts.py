"""What a run's record makes of a user's own optimizer, feed-forward and loss."""

import shutil

import optax
import pytest

from tests.helpers import events, fingerprint, values
from tests.train.small_runs import arguments, fit_in, store_tokens
from yalm_jax import excp, extend
from yalm_jax.errors import UserError
from yalm_jax.run.folder import RunFolder

pytestmark = pytest.mark.xdist_group("own_parts")

PARTS = "model.mlp=recorded", "checkpoint.codec=lossless"


@extend.register_mlp("recorded")
class Recorded(extend.MLP):
    pass


@extend.register_loss("doubled")
def doubled(logits, targets):
    return 2 * extend.cross_entropy(logits, targets)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return store_tokens(tmp_path_factory.mktemp("own") / "tokens")


def test_a_given_optimizer_resumes_exactly_and_no_other_takes_its_place(yalm, tokens, tmp_path):
    run, whole, adam = tmp_path / "run", tmp_path / "whole", optax.adam(1e-2)
    assert fit_in(tokens, run, "stop_at=2", optimizer=adam).lr is None
    before = fingerprint(run)
    for other in (optax.sgd(1e-2), optax.lion(1e-2), optax.chain(adam, optax.ema(0.9))):
        with pytest.raises(UserError, match=r"given to fit\(\.\.\., optimizer=\) keeps another state"):
            fit_in(tokens, run, optimizer=other)
    for command in (
        ("train", *arguments(tokens, run)),
        ("train", run / "config.yaml"),
        ("cooldown", run, "--steps=2", "--out", tmp_path / "cool"),
    ):
        assert "fit(..., optimizer=)" in yalm(*command, code=1).err
    assert fingerprint(run) == before

    # No key of the config acts on it, so a higher rate there brings no warm-up.
    fit_in(tokens, run, "stop_at=4", "optimizer.lr=1", optimizer=adam)
    fit_in(tokens, whole, "stop_at=4", optimizer=adam)
    assert values(run) == values(whole)
    assert "lr" not in events(run, "resume")[0]
    yalm("report", run)
    assert "1 x its own" in (run / "report.html").read_text()


@pytest.fixture(scope="module")
def with_parts(tokens):
    """By step 22, its guard has learnt the loss's level."""
    fit_in(tokens, run := tokens.parent / "parts", *PARTS, "stop_at=22")
    return run


def test_a_resume_keeps_the_parts_and_may_change_the_loss(tokens, with_parts, tmp_path):
    def settling(step):
        return excp.Handler().restore(run / f"checkpoints/{step}/default")["guard"]["settling"]

    run = shutil.copytree(with_parts, tmp_path / "run")
    with pytest.raises(UserError, match=r"trained with model\.mlp=recorded, not dense"):
        fit_in(tokens, run)
    with pytest.raises(UserError, match=r"trained with model\.self_attention_options=\{\}, not"):
        fit_in(tokens, run, *PARTS, "model.self_attention_options.window=4")
    with pytest.raises(UserError, match=r"trained with optimizer\.name=lamb, not custom"):
        fit_in(tokens, run, *PARTS, optimizer=optax.sgd(1))
    assert settling(22) == 0
    fit_in(tokens, run, *PARTS, "model.loss=doubled", "stop_at=23")
    assert settling(23) > 0


def test_a_run_opens_without_the_code_of_its_parts(yalm, with_parts, tmp_path):
    run = shutil.copytree(with_parts, tmp_path / "run")
    for file in (*run.glob("*.yaml"), run / "phases.json"):
        text = file.read_text().replace("mlp: recorded", "mlp: absent").replace("lamb", "absent")
        file.write_text(text.replace("cross_entropy", "absent"))
    yalm("report", run)
    yalm("ckpt", "ls", run)
    yalm("data", "batch", run, 3)
    yalm("cooldown", run, "--steps=2", "--out", tmp_path / "cool")
    yalm("rollback", run, "--to=20", "--skip=21")
    assert RunFolder(tmp_path / "cool").read_config().model.mlp == "absent"
    assert "--plugin" in yalm("train", run / "config.yaml", code=1).err
