"""The rows on which a run judges its checkpoints."""

import numpy as np
import pytest

from tests.train.small_runs import SETTINGS, arguments, store_tokens
from yalm_jax import extend, fit
from yalm_jax.config.parse import load_config
from yalm_jax.data.corpus import Corpus, Source, open_store
from yalm_jax.excp.tools.inventory import take_inventory
from yalm_jax.train.launch import open_run

LENGTH, SIZE = 8, 2001


@extend.register_source("repeated")
def repeated(token):
    ids = np.full(SIZE, int(token))
    return extend.TokenSource(ids, ids, "bytes")


@extend.register_source("late_answers")
def late_answers(token):
    ids = np.full(SIZE, int(token))
    return extend.TokenSource(extend.MaskedTokens(ids, np.arange(SIZE) > 0.9 * SIZE), ids, "bytes")


def rows_of(weights, count, kind="repeated"):
    """Source n holds only the token n."""
    stores = [open_store(f"source://{kind}:{number}") for number in range(len(weights))]
    corpus = Corpus([Source("", weight, store) for weight, store in zip(weights, stores, strict=True)])
    return corpus.rows("train", LENGTH, count * LENGTH)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("weights", "count", "expected"),
    [
        ([1], 5, [5]),
        ([9999, 1], 16, [12, 4]),
        ([3, 1], 16, [10, 6]),
        ([0, 1, 0], 8, [1, 6, 1]),
        ([50, 1, 1, 1, 1], 2, [1] * 5),
    ],
)
def test_every_source_has_rows_whatever_its_weight(weights, count, expected):
    assert np.bincount(rows_of(weights, count).inputs[:, 0]).tolist() == expected


@pytest.mark.quick
def test_a_source_that_is_mostly_masked_still_has_targets():
    rows = rows_of([1000, 1], 3, "late_answers")
    assert np.bincount(rows.targets[rows.loss_mask]).tolist() == [2 * LENGTH, LENGTH]


def test_the_probe_sees_damage_that_only_a_rare_source_shows(tmp_path):
    sources = "[{path: 'source://repeated:1', weight: 9999}, {path: 'source://repeated:2', name: rare}]"
    settings = *SETTINGS, f"data.sources={sources}", "checkpoint.probe_tokens=64", "model.family=neox"
    with open_run(load_config("tiny", [*settings, f"run_dir={tmp_path}"])) as run:
        params = run.state.arrays["params"]
        damaged = params | {"embedding": params["embedding"].at[2].multiply(-1)}
        true, seen = (run.evaluator.probe({"params": one}) for one in (params, damaged))
    assert (true.size, np.sum(true != seen)) == (64, 16)


def test_a_continued_model_keeps_the_safe_bound_whatever_its_probe_allows(tmp_path):
    tokens, settings = store_tokens(tmp_path / "tokens"), ["checkpoint.probe_tokens=64", "optimizer.lr=0.03"]
    settings += ["model={hidden: 32, embed: 32}", "checkpoint.max_divergence=1", "guard.enabled=false"]
    errors = {}
    for name, more in {"first": [], "continued": [f"init.path={tmp_path / 'first'}"]}.items():
        fit(*arguments(tokens, tmp_path / name), *settings, *more)
        (step,) = (e for e in take_inventory(f"{tmp_path}/{name}/checkpoints").checkpoints if e.step == 20)
        errors[name] = step.error
    assert 0 < errors["continued"] <= 0.015 < errors["first"]
