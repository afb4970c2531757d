"""Runs so small that a launch takes a fraction of a second, since all share their compiled programs."""

import functools
import math

import jax
import pytest

import yalm_jax
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.tokenizer import ByteTokenizer
from yalm_jax.excp.history.marks import is_clock_step
from yalm_jax.run.folder import RunFolder
from yalm_jax.train import setup
from yalm_jax.train.loop import Trainer
from yalm_jax.train.programs import TrainingPrograms

TOKENS_A_STEP = 16
SETTINGS = (
    "model={layers: 1, hidden: 8, embed: 8, heads: 1, ffn: 8}",
    *("precision=fp32", "curriculum=[]", "batch_size=2", "seq_len=8", "micro_batch=1", "mesh.fsdp=1"),
    *("steps=24", "optimizer.lr=1e-3", "eval={every: 7, tokens: 16}", "thermometers.enabled=false"),
    *("checkpoint={every: 10, probe_tokens: 0}", "guard.patience=2"),
)
_programs = {}


def shared_programs(config, **options):
    key = config.guard.enabled, config.steps
    return _programs.get(key) or _programs.setdefault(key, TrainingPrograms(config, **options))


def store_tokens(folder):
    store_texts([f"{n} and {n} make {2 * n}." for n in range(200)], ByteTokenizer(), folder, 0.1)
    return folder


def arguments(tokens, run):
    return "tiny", *SETTINGS, f"data.path={tokens}", f"run_dir={run}"


def fit_in(tokens, run, *overrides, **options):
    return yalm_jax.fit(*arguments(tokens, run), *overrides, **options)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(setup, "TrainingPrograms", shared_programs)
        patch.setattr("os.fsync", lambda _: None)
        yield store_tokens(tmp_path_factory.mktemp("small") / "tokens")


@pytest.fixture(scope="module")
def unbroken(tokens):
    fit_in(tokens, run := tokens.parent / "unbroken")
    return run


@pytest.fixture
def fit(tokens, tmp_path):
    """Launches the run in `tmp_path`."""
    return functools.partial(fit_in, tokens, tmp_path)


def poison(patch, step):
    """Spoils the weights before that step's batch, which a rollback then skips."""

    def launch(trainer, position, *rest, real=Trainer.run_step):
        if position == (step - 1) * TOKENS_A_STEP:
            arrays = trainer.state.arrays
            arrays["params"] = jax.tree.map(lambda leaf: leaf * math.nan, arrays["params"])
        return real(trainer, position, *rest)

    patch.setattr(Trainer, "run_step", launch)


def saved(run):
    """Each step, with * for an exact copy beside its link, ! for that copy alone, and c for the clock's."""

    def sign(step):
        return "c" if is_clock_step(step) else "" if not step.has("exact") else "!*"[step.has("default")]

    return " ".join(f"{number}{sign(step)}" for number, step in RunFolder(run).history.steps().items())
