"""The ladder's decisions, with a formula in place of training."""

import json
import math
import sys

import pytest

from tests.helpers import ROOT
from yalm_jax.config.parse import load_config
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.tokenizer import ByteTokenizer
from yalm_jax.ladder import runs
from yalm_jax.ladder.budget import training_flops
from yalm_jax.run.ladder_record import read_ladder

FROZEN = ROOT / "tests/data/frozen/ladder_v1.json"


class Formula:
    """Its best rate is 2.5 times the config's at the smallest width. `spoil` changes a width's loss."""

    def __init__(self):
        self.losses, self.trained, self.configs, self.spoil = {}, [], {}, {}

    def train(self, config):
        width, name = config.model.hidden, config.run_dir.rpartition("/")[2]
        self.trained.append(name)
        self.configs[name] = config
        if len(self.trained) == 1:
            self.first_rate = config.optimizer.lr
        off = math.log2(config.optimizer.lr / self.first_rate / 2.5) if name.startswith("sweep") else 0
        self.losses[config.run_dir] = (self.law(config) + 0.1 * off**2) * self.spoil.get(width, 1)

    @staticmethod
    def law(config):
        return 2 + (training_flops(config) / 1e9) ** -0.2


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    texts = [f"{n} and {n} make {2 * n}. " * 20 for n in range(1000)]
    store_texts(texts, ByteTokenizer(), folder := tmp_path_factory.mktemp("ladder") / "tokens", 0.01)
    return folder


@pytest.fixture
def formula(monkeypatch):
    formula = Formula()
    import yalm_jax.cli  # noqa: F401

    monkeypatch.setattr(sys.modules["yalm_jax.cli.ladder"], "train_with_progress", formula.train)
    monkeypatch.setattr(runs, "final_loss", lambda config, _: formula.losses.get(config.run_dir))
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    return formula


@pytest.fixture
def ladder(yalm, formula, store, tmp_path):
    def run(*arguments, code=0):
        return yalm(
            *("ladder", "tiny", f"data.path={store}", "seq_len=32", "curriculum=[]", f"--out={tmp_path}"),
            *("--widths=32,48,64,96", "--tokens-per-parameter=1", *arguments),
            code=code,
        )

    return run


def test_it_tunes_then_climbs_then_forecasts_the_run_that_it_writes(ladder, formula, tmp_path):
    printed = json.loads(ladder("--forecast=512", "--json").out)
    assert [name[:5] for name in formula.trained] == 5 * ["sweep"] + 6 * ["width"]
    assert [(rung["width"], len(rung["runs"])) for rung in printed["rungs"]] == [
        *((32, 3), (48, 1), (64, 1), (96, 1))
    ]
    assert printed["rungs"][0]["lr"] == pytest.approx(2.5 * formula.first_rate, rel=0.02)

    forecast = printed["forecast"]
    config = load_config(forecast["config"])
    assert (config.model.hidden, config.optimizer.lr, config.guard.tries) == (512, forecast["lr"], 8)
    assert forecast["low"] < formula.law(config) < forecast["high"]
    assert forecast["loss"] == pytest.approx(formula.law(config), rel=0.003)
    assert json.loads((tmp_path / "ladder.json").read_text()) == printed

    shown = ladder("--forecast=256")
    assert len(formula.trained) == 11
    assert f"yalm train {tmp_path}/forecast-256.yaml" in shown.out.replace("\n", "")
    assert "would read tokens" in shown.err


def test_shards_divide_the_rungs_and_the_last_one_forecasts(ladder, formula, tmp_path):
    first = json.loads(ladder("--forecast=128", "--shard=1/2", "--json").out)
    assert (first["forecast"], len(first["pending"])) == (None, 3)
    assert not (tmp_path / "ladder.json").exists()
    assert json.loads(ladder("--forecast=128", "--shard=0/2", "--json").out)["forecast"]
    assert len(formula.trained) == len(set(formula.trained)) == 11


def test_rungs_save_and_evaluate_seldom_and_only_the_forecast_needs_the_configs_layout(ladder, formula):
    settings = "mesh={fsdp: 1, tensor: 8}", "checkpoint.every=1", "eval.every=1"
    forecast = load_config(
        json.loads(ladder("--forecast=512", "--json", *settings).out)["forecast"]["config"]
    )
    narrow, wide = formula.configs["width-48"], formula.configs["width-64"]
    assert (narrow.mesh.tensor, narrow.mesh.data, wide.mesh.tensor, forecast.mesh.tensor) == (1, -1, 8, 8)
    assert (wide.steps // wide.checkpoint.every, wide.steps // wide.eval.every) == (10, 4)


def test_a_sweep_with_other_settings_meets_the_first_ones_folders(ladder, formula):
    ladder("--forecast=512")
    ladder("--forecast=512", "optimizer.lr=0.007")
    assert len(formula.trained) == 11


def test_a_rung_that_diverged_is_left_out_of_the_fit(ladder, formula):
    formula.spoil[48] = math.inf
    outcome = ladder("--forecast=512", "--json")
    printed = json.loads(outcome.out)
    assert [rung["diverged"] for rung in printed["rungs"]] == [False, True, False, False]
    true = formula.law(load_config(printed["forecast"]["config"]))
    assert printed["forecast"]["loss"] == pytest.approx(true, rel=0.01)
    assert "width-48" in outcome.err


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        ({96: math.inf}, "diverged at the tuned rate"),
        ({48: math.inf, 64: math.inf}, "diverged at the tuned rate"),
        ({32: math.inf}, "found no best rate"),
        ({96: 1.2}, "width 96 ends no lower than width 64"),
        ({96: 0.8}, "follow no power law"),
    ],
)
def test_no_forecast_comes_from_a_poor_fit(ladder, formula, tmp_path, spoil, message):
    formula.spoil = spoil
    assert message in " ".join(ladder("--forecast=512", code=1).err.split())
    assert not list(tmp_path.glob("*.yaml"))
    assert read_ladder(str(tmp_path)).forecast is None
    assert message in (tmp_path / "report.html").read_text()


def test_a_budget_gets_the_widest_run_that_the_planner_ends_in_time(ladder, yalm):
    forecasts = [
        json.loads(ladder("--target=h100:24", f"--days={days}", "--json").out)["forecast"]
        for days in (0.01, 0.1)
    ]
    assert forecasts[0]["width"] < forecasts[1]["width"]
    plan = json.loads(yalm("plan", forecasts[1]["config"], "--target=h100:24", "--json").out)
    assert 0.05 < plan["estimate"]["days"] <= 0.1
    assert (plan["fits"], plan["estimate"]["days"]) == (True, pytest.approx(forecasts[1]["days"]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--widths=32,48"], "from 3 to 64 different widths"),
        (["--widths=32,32,48"], "different widths"),
        (["--widths=32;48;64"], "commas between them"),
        (["--widths=32,47,64"], "even number"),
        (["--forecast=96"], "Set --forecast above 96"),
        (["--tokens-per-parameter=nan"], "above 0"),
        (["--tokens-per-parameter=0.01"], "too few to learn from"),
        (["--tokens-per-parameter=20"], "repeated data would bend the curve"),
        (["--days=3"], "Give both, or neither"),
        (["--days=3", "--target=h100:8"], "Leave out --forecast or --target"),
        (["--shard=3/2"], "--shard"),
        (["--shard=0/2", "data.path=null"], "one token store for all"),
        (["init.path=model"], "Leave out init.path"),
        (["optimizer.name=signum"], "No rule transfers"),
        (["optimizer.lr=0"], "must be above 0"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_trained(ladder, formula, tmp_path, arguments, message):
    assert message in " ".join(ladder("--forecast=512", *arguments, code=1).err.split())
    assert not formula.trained
    assert not list(tmp_path.iterdir())


def test_a_budget_that_buys_nothing_is_refused_before_anything_is_trained(ladder, formula):
    assert "no model that is wider" in ladder("--target=h100:1", "--days=1e-12", code=1).err
    assert not formula.trained


def test_the_report_draws_a_released_record_and_keeps_its_names_as_text(yalm, tmp_path):
    (tmp_path / "ladder.json").write_text(FROZEN.read_text().replace("width-48", "<b>"))
    assert json.loads(read_ladder(str(tmp_path)).dump()) == json.loads((tmp_path / "ladder.json").read_text())
    yalm("report", tmp_path)
    page, largest = (tmp_path / "report.html").read_text(), json.loads(FROZEN.read_text())["rungs"][-1]
    assert f"{largest['parameters']:,}" in page
    assert "<img" in page
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
