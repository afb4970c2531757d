"""Trains with the trainer's compiled step alone, so that one compilation serves a whole sweep."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

from yalm_jax.config.parse import dump_config, load_config
from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.stream import Rows
from yalm_jax.ladder import sweep
from yalm_jax.parallel.mesh import build_mesh
from yalm_jax.run.corpus import find_corpus
from yalm_jax.train.programs import TrainingPrograms
from yalm_jax.train.step import Controls

BASE = Path(__file__).with_name("base.yaml")
WORK = Path("runs/ladder-bench")
RECIPES = {
    "lamb": "name: lamb, lr: 0.03, weight_decay: 0.03",
    "adamw": "name: adamw, lr: 0.02, weight_decay: 0.03, embedding_lr_factor: 3",
    "muon": "name: muon, lr: 0.04, weight_decay: 0.01, vector_lr_factor: 0.1",
}


def base_config(store: Path, recipe: str, *overrides: str) -> Config:
    return load_config(
        BASE, [f"data.path={store.absolute()}", f"optimizer={{{RECIPES[recipe]}}}", *overrides]
    )


def corpus_of(config: Config) -> Corpus:
    corpus = find_corpus(config.data)
    assert corpus
    return corpus


def batches(config: Config) -> Iterator[Rows]:
    stream, shape = corpus_of(config).stream(config.seq_len, config.seed), config.stages().final
    return (stream.rows(step * shape.tokens, *shape) for step in range(config.steps))


class Training:
    """A config's final validation loss at any multiple of its rate. Results are kept in `work`."""

    def __init__(self, config: Config, work: Path) -> None:
        self.config, self._work = config, work
        self._programs = TrainingPrograms(config, build_mesh(config.mesh))
        work.mkdir(parents=True, exist_ok=True)

    def loss(self, factor: float = 1.0) -> float:
        name = hashlib.sha256(f"{dump_config(self.config)} {factor:.4g}".encode()).hexdigest()[:16]
        if not (file := self._work / f"{name}.json").exists():
            file.write_text(json.dumps(self._train(factor)))
        return json.loads(file.read_text())

    def _train(self, factor: float) -> float:
        config, programs = self.config, self._programs
        step, state = programs.compile_step(config.stages().final), programs.initial_state()
        controls = programs.place_controls(Controls(lr_factor=factor))
        for rows in batches(config):
            state, _ = step(state, programs.batcher.place(*rows), controls)
        held_out = corpus_of(config).rows("validation", config.seq_len, config.eval.tokens)
        loss = float(programs.evaluate(state["params"], programs.batcher.place(*held_out)))
        return loss if math.isfinite(loss) else math.inf


def tune(loss: Callable[[float], float], spacing: float = 2.0) -> tuple[float, dict[float, float]]:
    """The best factor, and the loss at each one tried, on a grid of this spacing around 1."""
    losses = {step: loss(spacing**step) for step in (0, -1, 1)}
    while steps := sweep.next_steps(losses):
        losses |= {step: loss(spacing**step) for step in steps}
    best = sweep.best_factor(losses)
    assert best
    return spacing ** math.log2(best), {spacing**step: losses[step] for step in sorted(losses)}
