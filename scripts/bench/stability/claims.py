"""The recipe's claims about stability: each part switched off in turn, over a sweep of learning rates.

Nothing is guarded. A run has diverged if its rate is above the variant's best, and it ends 20% worse.
"""

import argparse
import dataclasses
import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from scripts.bench import recipe
from scripts.bench.stability.rescue import CONFIG, corpus_store
from scripts.bench.tables import print_table
from yalm_jax.config.parse import load_config
from yalm_jax.data.corpus import Corpus, Source, open_store
from yalm_jax.parallel.mesh import build_mesh
from yalm_jax.run.corpus import with_vocabulary
from yalm_jax.run.rollback_log import RollbackLog
from yalm_jax.train.programs import TrainingPrograms
from yalm_jax.train.step import Controls

SETTINGS = "steps=300", "guard.enabled=false", "thermometers.enabled=false", "optimizer.lr=1"
RATES = 0.003, 0.01, 0.03, 0.05, 0.1
VARIANTS = {
    "The recipe, in fp32": ([], None),
    "AdamW for LAMB": (["optimizer.name=adamw"], None),
    "Post-LayerNorm": ([], "pre-norm"),
    "No norm after the embedding": ([], "embedding-norm"),
    "No curriculum": (["curriculum=[]"], None),
    "With QK-norm": (["model.qk_norm=true"], None),
    "With a z-loss of 1e-4": (["model.z_loss=1e-4"], None),
    "AdamW with both": (["optimizer.name=adamw", "model={qk_norm: true, z_loss: 1e-4}"], None),
    "The recipe, in bf16": (["precision=bf16"], None),
    "bf16 with no fp32 operations": (["precision=bf16"], "fp32"),
}
DIVERGED = 1.2


def final_loss(programs: TrainingPrograms, corpus: Corpus, seed: int, rate: float) -> float:
    config = dataclasses.replace(programs.config, seed=seed)
    state = TrainingPrograms(config, programs.layout.mesh).initial_state()
    plan = RollbackLog().place(0, map(config.stages().shape_at, range(1, config.steps + 1)), config.seq_len)
    controls = programs.place_controls(Controls(lr_factor=rate))
    for _, shape, batch in programs.batcher.prefetch(corpus.stream(config.seq_len, seed), plan):
        state, metrics = programs.compile_step(shape)(state, batch, controls)
        if not math.isfinite(metrics["loss"]):
            return math.inf
    rows = corpus.rows("validation", config.seq_len, config.eval.tokens)
    loss = float(programs.evaluate(state["params"], programs.batcher.place(*rows)))
    return loss if math.isfinite(loss) else math.inf


def unigram_loss(corpus: Corpus) -> float:
    split = corpus.sources[0].store.split("train")
    counts = np.bincount(split.read([(0, split.size)]))
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def cells(by_rate: dict[float, list[float]]) -> Iterator[str]:
    best_loss, best_rate = min((statistics.mean(runs), rate) for rate, runs in by_rate.items())
    for rate, runs in by_rate.items():
        diverged = sum(rate > best_rate and not loss < DIVERGED * best_loss for loss in runs)
        yield f"{statistics.mean(runs):.2f}" + (f" ({diverged} diverged)" if diverged else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of text")
    parser.add_argument("--work", type=Path, default=Path("runs/stability"))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    corpus = Corpus([Source("text", 1, open_store(str(corpus_store(arguments.corpus, arguments.work))))])
    kept, unigram = arguments.work / "claims.json", unigram_loss(corpus)
    losses, rows = json.loads(kept.read_text()) if kept.exists() else {}, []
    for name, (overrides, part) in VARIANTS.items():
        config = with_vocabulary(load_config(CONFIG, [*SETTINGS, *overrides]), corpus)
        programs, by_rate = TrainingPrograms(config, build_mesh(config.mesh)), {}
        for rate in RATES:
            runs = by_rate[rate] = losses.setdefault(f"{name} {rate}", [])
            with recipe.without(part):
                runs += [
                    final_loss(programs, corpus, seed, rate) for seed in range(len(runs), arguments.seeds)
                ]
            kept.write_text(json.dumps(losses))
        rows.append([name, *cells(by_rate)])
    print(f"Mean validation loss. Token frequencies alone give {unigram:.2f}.\n")
    print_table(["Learning rate", *map(str, RATES)], rows)


if __name__ == "__main__":
    main()
