"""Launches of a run that has no step left to train."""

import shutil

import pytest

from tests.train.small_runs import fit, fit_in, tokens, unbroken  # noqa: F401
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.tokenizer import ByteTokenizer
from yalm_jax.errors import UserError

pytestmark = pytest.mark.xdist_group("small_runs")


def test_data_is_known_by_its_text_and_not_by_its_path(tokens, unbroken, tmp_path):  # noqa: F811
    assert fit_in(shutil.copytree(tokens, tmp_path / "moved"), unbroken).step == 24
    store_texts([f"{n} is a number." for n in range(200)], ByteTokenizer(), tmp_path / "other", 0.1)
    with pytest.raises(UserError, match=r"not trained with data\.path=.*another run_dir"):
        fit_in(tmp_path / "other", unbroken)


def test_other_text_at_the_same_path_is_refused(tokens, tmp_path):  # noqa: F811
    fit_in(own := shutil.copytree(tokens, tmp_path / "own"), tmp_path / "run", "stop_at=1")
    shutil.rmtree(own)
    store_texts([f"{n} is a number." for n in range(200)], ByteTokenizer(), own, 0.1)
    with pytest.raises(UserError, match=r"not trained with data\.fingerprint"):
        fit_in(own, tmp_path / "run", "stop_at=1")


def test_a_launch_that_never_saved_does_not_count(fit):  # noqa: F811
    def fail(row):
        raise KeyError

    fit("stop_at=1")
    with pytest.raises(KeyError):
        fit("optimizer.warmup=3", on_step=fail)
    assert fit("stop_at=1").step == 1
    with pytest.raises(UserError, match=r"optimizer\.warmup=3 \(it has 5\)"):
        fit("stop_at=1", "optimizer.warmup=3")
