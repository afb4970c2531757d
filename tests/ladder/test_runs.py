"""A ladder of real runs, as small as they can be."""

import functools
import logging

import jax
import pytest

from tests.helpers import events, fingerprint, json_lines
from tests.train.small_runs import arguments, fit_in, poison, store_tokens, tokens  # noqa: F401
from yalm_jax.config.parse import load_config, with_overrides
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.tokenizer import ByteTokenizer
from yalm_jax.errors import TakenError, UserError
from yalm_jax.ladder import runs
from yalm_jax.run.corpus import find_corpus, with_vocabulary


@pytest.fixture
def run(tokens, tmp_path, monkeypatch):  # noqa: F811
    """A config, its data, and what trains it."""
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    name, *overrides = arguments(tokens, tmp_path / "run")
    corpus = find_corpus((config := load_config(name, overrides)).data)
    return with_vocabulary(config, corpus), corpus, functools.partial(fit_in, tokens, tmp_path / "run")


def test_a_stopped_run_is_resumed_and_an_ended_one_is_left_alone(run, tmp_path):
    config, corpus, fit = run
    assert runs.final_loss(config, corpus) is None
    fit("stop_at=14")
    assert runs.final_loss(config, corpus) is None
    runs.finish([config], corpus, lambda _: fit())
    assert [event["step"] for event in events(tmp_path / "run", "resume")] == [14]
    assert runs.final_loss(config, corpus) == json_lines(tmp_path / "run/metrics.jsonl")[-1]["val_loss"]
    before = fingerprint(tmp_path)
    runs.finish([config], corpus, lambda _: fit())
    assert fingerprint(tmp_path) == before


@pytest.mark.parametrize("tries", [0, 8])
def test_a_run_in_which_the_guard_had_to_act_counts_as_diverged(run, monkeypatch, tries):
    config, corpus, fit = run
    config = with_overrides(config, [f"guard.tries={tries}"])
    poison(monkeypatch, 15)
    runs.finish([config], corpus, lambda _: fit(f"guard.tries={tries}"))
    assert runs.final_loss(config, corpus) == runs.DIVERGED


def test_a_run_that_another_job_holds_is_waited_for(run, monkeypatch, caplog):
    config, corpus, fit = run

    def taken(_):
        raise TakenError("Another job has it.")

    monkeypatch.setattr(runs, "time", type("Clock", (), {"sleep": lambda _: fit()}))
    with caplog.at_level(logging.INFO, "yalm_jax"):
        runs.finish([config], corpus, taken)
    assert f"Waiting for the job that trains {config.run_dir}" in caplog.text
    assert runs.final_loss(config, corpus) < 6


def test_a_run_of_another_recipe_or_on_other_data_is_refused(run, tmp_path):
    config, corpus, fit = run
    fit("optimizer.beta1=0.8")
    with pytest.raises(UserError, match=r"optimizer\.beta1=0\.8, not 0\.9"):
        runs.final_loss(config, corpus)

    config = load_config(tmp_path / "run/config.yaml", [f"data.path={store_tokens(tmp_path / 'moved')}"])
    assert runs.final_loss(config, find_corpus(config.data)) < 6
    store_texts([f"{n} is other text." for n in range(200)], ByteTokenizer(), tmp_path / "other", 0.1)
    config = load_config(tmp_path / "run/config.yaml", [f"data.path={tmp_path / 'other'}"])
    with pytest.raises(UserError, match="other data"):
        runs.final_loss(config, find_corpus(config.data))
