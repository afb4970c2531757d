"""The bound on each tensor's error in a run, and where the worst one is shown."""

import html
import re

import jax
import numpy as np
import pytest

from tests.train.small_runs import SETTINGS, store_tokens
from yalm_jax.excp.chain.restore import restore_item


def errors_of(run, step):
    """Each weight's in the compressed copy, against the exact one."""
    lossy, true = (
        restore_item(f"{run}/checkpoints/{step}/{item}")["params"] for item in ("default", "exact")
    )
    errors = jax.tree.map(lambda one, other: np.linalg.norm(one - other) / np.linalg.norm(other), lossy, true)
    return {
        f"params/{jax.tree_util.keystr(path, simple=True, separator='/')}": error
        for path, error in jax.tree.leaves_with_path(errors)
    }


def test_a_resume_may_tighten_the_bound_and_the_log_and_the_report_name_the_worst(yalm, tmp_path):
    run, tokens = tmp_path / "run", store_tokens(tmp_path / "tokens")
    train = "train", "tiny", *SETTINGS, f"data.path={tokens}", f"run_dir={run}", "model={hidden: 32, ffn: 64}"
    log = yalm(*train, "stop_at=10", "optimizer.lr=0.03").err
    errors = errors_of(run, 10)
    name = max(errors, key=errors.get)
    assert 0.004 < errors[name] <= 0.25
    (shown,) = re.findall(rf"Compressed step 10\. Its worst tensor, {name}, is off by (.*)%\.", log)
    assert float(shown) == pytest.approx(100 * errors[name], abs=0.06)

    yalm(*train, "stop_at=20", "optimizer.lr=0.03", "checkpoint.max_error=0.002")
    assert 0 < max(errors_of(run, 20).values()) <= 0.002
    sentence = f"The worst tensor of all is {name}, off by {shown}% at step 10."
    assert sentence in yalm("ckpt", "ls", run).out
    yalm("report", run, "--out", tmp_path / "report.html")
    assert html.escape(sentence) in (tmp_path / "report.html").read_text()
