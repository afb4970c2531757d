"""Runs with experts: their resumes, their histories and their logs."""

import shutil

import numpy as np
import optax
import pytest

import yalm_jax
from tests.helpers import assert_same_bits, events, json_lines, programs_of, values
from tests.train.small_runs import SETTINGS, poison, store_tokens
from yalm_jax.config.parse import load_config
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.format.steps import list_steps
from yalm_jax.train import setup
from yalm_jax.train.launch import open_run
from yalm_jax.train.programs import TrainingPrograms

pytestmark = pytest.mark.xdist_group("expert_runs")

MIXTURE = (
    *SETTINGS,
    "model={layers: 2, hidden: 32, embed: 32, experts: 16, expert_ffn: 12, balance_loss: 0.01}",
    *("steps=12", "optimizer.lr=0.03", "thermometers.enabled=true"),
    "checkpoint={every: 4, probe_tokens: 1024, keyframe_every: 2}",
)
STEPS = 4, 8, 12


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """While they are in use, launches of one model on one mesh share their programs."""
    built = {}

    def shared_programs(config, **options):
        key = repr((config.model, config.mesh, config.optimizer, config.steps))
        return built.get(key) or built.setdefault(key, TrainingPrograms(config, **options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(setup, "TrainingPrograms", shared_programs)
        yield "tiny", *MIXTURE, f"data.path={store_tokens(tmp_path_factory.mktemp('experts') / 'tokens')}"


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    """The run's folder, and its exact state at each saved step."""
    run = tmp_path_factory.mktemp("experts") / "run"
    yalm_jax.fit(*settings, f"run_dir={run}", "checkpoint.exact=3")
    return run, {step: restore_item(f"{run}/checkpoints/{step}/exact") for step in STEPS}


@pytest.fixture(scope="module")
def stopped_once(settings, tmp_path_factory):
    yalm_jax.fit(*settings, f"run_dir={(run := tmp_path_factory.mktemp('experts') / 'run')}", "stop_at=8")
    return run


@pytest.fixture
def resume(settings, stopped_once, tmp_path, yalm):
    """Launches a copy of a run that has stopped at step 8."""
    shutil.copytree(stopped_once, tmp_path, dirs_exist_ok=True)
    return lambda *overrides, code=0: yalm("train", *settings, f"run_dir={tmp_path}", *overrides, code=code)


def mlp(state):
    return state["params"]["blocks"]["mlp"]


def losses(run):
    return [row["loss"] for row in values(run)]


def test_a_resume_is_bit_for_bit_and_the_launch_gives_the_active_parameters(resume, unbroken, tmp_path):
    log = " ".join(resume().err.split())
    assert_same_bits(restore_item(f"{tmp_path}/checkpoints/12/exact"), unbroken[1][12])
    total = programs_of(*MIXTURE, "model.vocab_size=384").model.count_parameters()
    idle = 2 * 14 * 3 * 32 * 12
    assert f"{total:,} parameters in fp32, of which {total - idle:,} are active" in log


def test_it_resumes_on_a_mesh_with_an_expert_axis_and_comes_back(resume, unbroken, tmp_path):
    resume("mesh={fsdp: 1, expert: 2, tensor: 1}", "stop_at=10")
    resume()
    np.testing.assert_allclose(losses(tmp_path), losses(unbroken[0]), rtol=1e-4)
    np.testing.assert_allclose(
        *(
            mlp(one)["router_bias"]
            for one in (restore_item(f"{tmp_path}/checkpoints/12/exact"), unbroken[1][12])
        ),
        atol=1e-7,
    )


def test_a_lossy_resume_refills_the_momentum_and_leaves_the_bias_as_it_was(
    settings, resume, unbroken, tmp_path
):
    shutil.rmtree(tmp_path / "checkpoints/8/exact")
    resume("stop_at=9")
    assert events(tmp_path, "resume")[-1]["kind"] in ("key", "delta")
    np.testing.assert_allclose(losses(tmp_path)[8], losses(unbroken[0])[8], rtol=0.02)
    after = mlp(restore_item(f"{tmp_path}/checkpoints/9/exact"))["router_bias"]
    assert 0 < abs(after - mlp(unbroken[1][8])["router_bias"]).max() <= 2e-3  # it has taken one step


def test_other_experts_are_refused_and_other_balancing_is_not(resume, tmp_path):
    for key, old, new in (("experts", 16, 8), ("active_experts", 2, 3), ("router_bias", True, "false")):
        assert f"trained with model.{key}={old}, not" in " ".join(
            resume(f"model.{key}={new}", code=1).err.split()
        )
    before = restore_item(f"{tmp_path}/checkpoints/8/exact")
    resume("model={balance_loss: 0.5, balance_rate: 0}", "stop_at=9")
    assert {"model.balance_loss", "model.balance_rate"} <= events(tmp_path, "resume")[-1]["changed"].keys()
    after = restore_item(f"{tmp_path}/checkpoints/9/exact")
    assert_same_bits(mlp(after)["router_bias"], mlp(before)["router_bias"])
    assert after["guard"]["settling"] > before["guard"]["settling"]  # the loss may now move


def test_a_rollback_and_a_cooldown_go_on_from_the_steps_own_bias(
    resume, unbroken, yalm, tmp_path, monkeypatch
):
    poison(monkeypatch, step=10)
    resume()
    assert len(events(tmp_path, "rollback")) == 1
    assert np.isfinite(losses(tmp_path)).all()
    assert np.isfinite(mlp(restore_item(f"{tmp_path}/checkpoints/12/exact"))["router_bias"]).all()
    monkeypatch.undo()
    yalm("cooldown", unbroken[0], "--step=8", "--steps=2", f"--out={tmp_path}/cool")
    yalm("train", tmp_path / "cool/config.yaml")
    assert losses(tmp_path / "cool")[:9] == losses(unbroken[0])[:9]


def test_every_way_of_storing_a_step_keeps_the_bias_exact(unbroken, yalm, tmp_path):
    run, true = unbroken
    yalm("ckpt", "copy", run, tmp_path / "copy")
    yalm("ckpt", "copy", run, tmp_path / "portable", "--portable")
    yalm("ckpt", "thin", tmp_path / "copy", "--keep-every=8", "--drop-exact")
    yalm("ckpt", "export", run, "--steps=all", f"--out={tmp_path}/stock")
    yalm("ckpt", "compress", tmp_path / "stock", f"--out={tmp_path}/archive", "--codec=archive", "--exact=0")
    for folder in (run / "checkpoints", tmp_path / "copy/checkpoints", tmp_path / "archive"):
        for number, step in list_steps(str(folder)).items():
            restored = mlp(restore_item(f"{step.directory}/default"))
            assert_same_bits(restored["router_bias"], mlp(true[number])["router_bias"])
        assert not np.array_equal(restored["expert_out"], mlp(true[12])["expert_out"])
    loaded = yalm_jax.load(tmp_path / "portable", step=8)
    assert_same_bits(loaded.module.blocks.mlp.router_bias[...], mlp(true[8])["router_bias"])
    assert mlp(true[8])["router_bias"].any()


def test_the_roles_mark_the_bias_and_the_experts_under_any_optimizer():
    for optimizer in (None, optax.lion(1e-3)):
        weights = programs_of("model.experts=4", optimizer=optimizer).roles.weights
        assert [one.weight[-1] for one in weights if one.is_exact] == ["router_bias"]
        assert [one.weight[-1] for one in weights if one.has_experts] == [
            "expert_gate",
            "expert_hidden",
            "expert_out",
        ]


def test_an_expert_that_the_trainers_probe_never_reaches_keeps_the_safe_bound(settings, resume, tmp_path):
    """It has trained for eight steps, and has been stored as coarsely as the others."""
    with open_run(load_config(settings[0], [*settings[1:], f"run_dir={tmp_path}"])) as run:
        weights, tokens = mlp(run.state.arrays), run.evaluator.probe(run.state.arrays).expert_tokens
        assert tokens.sum(1).tolist() == [2 * 1024] * 2
        dead = tokens[1].argmax()
        weights["router_bias"] = weights["router_bias"].at[1, dead].set(-9)
        run.train()

    def errors(step):
        true, lossy = (
            mlp(restore_item(f"{tmp_path}/checkpoints/{step}/{item}")) for item in ("exact", "default")
        )
        norms = (
            np.linalg.norm(x, axis=(2, 3))
            for x in (lossy["expert_out"] - true["expert_out"], true["expert_out"])
        )
        return np.divide(*norms)

    assert errors(12)[1, dead] <= 0.015 < errors(12).max()
    assert json_lines(tmp_path / "thermometers.jsonl")[-1]["expert_load"][1][dead] == 0


def test_the_log_has_the_loads_less_often_than_the_layers_figures(unbroken):
    rows = json_lines(unbroken[0] / "thermometers.jsonl")
    assert [row["step"] for row in rows if "expert_load" in row] == [1, 2, 4, 6, 8, 10, 12]
    loads = np.array(rows[-1]["expert_load"])
    assert rows[-1]["dead_experts"] == (loads == 0).sum(1).tolist()
    np.testing.assert_allclose(rows[-1]["expert_load_max"], loads.max(1), rtol=0.05)
    board = b"".join(file.read_bytes() for file in (unbroken[0] / "tensorboard").iterdir())
    assert all(f"{name}/layer_01".encode() in board for name in ("dead_experts", "router_entropy"))
    assert b"expert_load/" not in board
