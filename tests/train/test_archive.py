"""Nothing trains on from a step that only the codec `archive` keeps."""

import shutil

import pytest

from tests.helpers import events, flip_byte, values
from tests.train.small_runs import fit, fit_in, poison, saved, tokens, unbroken  # noqa: F401
from yalm_jax.config.parse import load_config
from yalm_jax.errors import UserError
from yalm_jax.run.cooldown import fork_cooldown
from yalm_jax.run.rewind import roll_back_by_hand
from yalm_jax.run.start import with_planned_architecture

# ruff: noqa: F811
pytestmark = pytest.mark.xdist_group("small_runs")

ARCHIVING = "checkpoint.codec=archive", "checkpoint.exact=0"


@pytest.fixture(scope="module")
def archived(tokens):
    fit_in(tokens, run := tokens.parent / "archived", *ARCHIVING, "stop_at=23")
    assert saved(run) == "10 20* 23*"
    return run


@pytest.fixture
def copy(archived, tmp_path):
    return shutil.copytree(archived, tmp_path, dirs_exist_ok=True)


def test_an_archived_run_resumes_exactly(fit, copy, unbroken):
    fit(*ARCHIVING)
    assert values(copy) == values(unbroken)


def test_no_command_sets_out_from_an_archived_step(tokens, archived, tmp_path):
    run, new = str(archived), str(tmp_path / "new")
    for route in (
        lambda: roll_back_by_hand(run, 10, [], None, None),
        lambda: roll_back_by_hand(run, 10, [], None, new),
        lambda: fork_cooldown(run, 10, 5, new),
        lambda: fit_in(tokens, new, f"init.path={run}", "init.step=10"),
    ):
        with pytest.raises(UserError, match=r"Step 10 .* `archive`.* newest exact copy is of step 23"):
            route()
    assert (saved(archived), list(tmp_path.iterdir())) == ("10 20* 23*", [])


def test_a_plan_takes_the_model_of_an_archived_step(archived, tmp_path):
    config = load_config("tiny", [f"run_dir={tmp_path}", f"init.path={archived}", "init.step=10"])
    assert with_planned_architecture(config).model.hidden == 8


def test_without_its_exact_copy_a_run_is_refused_unless_it_is_finished(fit, copy):
    shutil.rmtree(copy / "checkpoints/23/exact")
    assert fit(*ARCHIVING, "stop_at=23").step == 23
    with pytest.raises(UserError, match=r"`archive`.* newest exact copy is of step 20.* `yalm rollback"):
        fit()
    assert saved(copy) == "10 20* 23"


def test_a_damaged_exact_copy_is_not_replaced_by_the_archived_one(fit, copy):
    flip_byte(copy / "checkpoints/23/exact/weights.0")
    with pytest.raises(UserError, match=r"checksum.* `archive`"):
        roll_back_by_hand(str(copy), 23, [], None, None)
    fit(*ARCHIVING, "stop_at=24", "checkpoint.exact=2")
    assert [(row["step"], row["kind"]) for row in events(copy, "resume")] == [(20, "exact")]
    flip_byte(copy / "checkpoints/20/exact/weights.0")
    shutil.rmtree(copy / "checkpoints/24")
    with pytest.raises(UserError, match=r"No checkpoint .* checksum.* `archive`"):
        fit(*ARCHIVING)
