"""Tunes LAMB, AdamW and Muon alike, and compares their final losses at equal and at fewer steps.

    python -m scripts.bench.optimizers CORPUS --plot docs/optimizers.png

Each rate moves by factors of √2 until the best lies between two worse ones. Results are kept in --work.
"""

import argparse
import dataclasses
import json
import logging
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from scripts.bench.compression.protocol import VOCABULARY, held_out_loss, train_unless_interrupted
from scripts.bench.tables import print_table, spread
from yalm_jax.cli.prepare import prepare
from yalm_jax.config.parse import load_config
from yalm_jax.config.schema import Config
from yalm_jax.data.config import DataConfig
from yalm_jax.parallel.mesh import build_mesh
from yalm_jax.run.corpus import stdlib_corpus
from yalm_jax.run.folder import RunFolder
from yalm_jax.train.launch import open_run
from yalm_jax.train.programs import TrainingPrograms

SMALL = Path(__file__).parent / "compression/small.yaml"
STEPS, TIMED_STEPS = 1000, 30
WIDTHS = {64: ["model.hidden=64", "model.embed=48", "model.heads=2", "model.ffn=172"], 128: []}
RATES = [float(f"{0.01 * 2 ** (k / 2):.2g}") for k in range(-12, 9)]
FIRST_RATES = {
    64: {"lamb": 0.02, "adamw": 0.01, "muon": 0.014},
    128: {"lamb": 0.014, "adamw": 0.005, "muon": 0.01},
}
CODE = DataConfig(stdlib_chars=10_000_000, stdlib_vocab=VOCABULARY)
SETTINGS = ["checkpoint.codec=lossless", "checkpoint.every=100000", "thermometers.enabled=false"]


@dataclasses.dataclass(frozen=True)
class Trial:
    text: str
    width: int
    optimizer: str
    steps: int
    rate: float = 0
    seed: int = 0

    def result(self, work: Path) -> dict[str, Any]:
        name = "-".join(map(str, dataclasses.astuple(self)))
        if not (file := work / f"{name}.json").exists():
            file.write_text(json.dumps(self._train(work, work / name)))
            shutil.rmtree(work / name)
        return json.loads(file.read_text())

    def results(self, work: Path, seeds: int) -> list[dict[str, Any]]:
        return [dataclasses.replace(self, seed=seed).result(work) for seed in range(seeds)]

    def tuned(self, work: Path, seeds: int) -> "Trial":
        """The trial at its best rate for one seed, or at a lower one if that fails with the others."""
        best = dataclasses.replace(self, rate=FIRST_RATES[self.width][self.optimizer])
        while (better := min(map(best._moved, (0, -1, 1)), key=lambda trial: trial._loss(work))) != best:
            best = better
        while (lower := best._moved(-1))._loss(work) < best._loss(work, seeds) > lower._loss(work, seeds):
            best = lower
        return best

    def _moved(self, places: int) -> "Trial":
        return dataclasses.replace(self, rate=RATES[RATES.index(self.rate) + places])

    def _loss(self, work: Path, seeds: int = 1) -> float:
        return statistics.mean(result["loss"] for result in self.results(work, seeds))

    def seconds(self, work: Path) -> float:
        """The CPU time of a bare step, at its quickest. Training may have shared the machine."""
        config = self._config(work, work)
        config = dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=VOCABULARY))
        programs, shape = TrainingPrograms(config, build_mesh(config.mesh)), config.stages().final
        batch = programs.batcher.place(
            *np.random.default_rng(0).integers(VOCABULARY, size=(2, *shape), dtype="i4")
        )
        state, step, times = programs.initial_state(), programs.compile_step(shape), []
        for _ in range(TIMED_STEPS):
            start = time.process_time()
            state, _ = jax.block_until_ready(step(state, batch, programs.place_controls()))
            times.append(time.process_time() - start)
        return min(times)

    def _config(self, work: Path, folder: Path) -> Config:
        settings = [f"run_dir={folder}", f"steps={self.steps}", f"seed={self.seed}", *SETTINGS]
        settings += [f"optimizer.name={self.optimizer}", f"optimizer.lr={self.rate}"]
        settings += [f"optimizer.warmup={self.steps // 10}", "eval.every=50", "eval.tokens=8192"]
        settings += [f"data.path={work / ('prose' if self.text == 'prose' else CODE.stdlib_folder)}"]
        return load_config(SMALL, [*WIDTHS[self.width], *settings])

    def _train(self, work: Path, folder: Path) -> dict[str, Any]:
        with open_run(self._config(work, folder)) as run:
            train_unless_interrupted(run)
            rows = list(run.folder.metrics.rows())
            return {
                "loss": held_out_loss(run, run.state.arrays["params"]),
                "curve": [(row["step"], row["tokens"], row["val_loss"]) for row in rows if "val_loss" in row],
            }


def prepare_texts(corpus: Path, work: Path) -> None:
    if not (work / "prose").exists():
        prepare([str(corpus / "*.jsonl*")], str(work / "prose"), vocab_size=VOCABULARY)
    stdlib_corpus(CODE, RunFolder(work))


def compare(work: Path, text: str, width: int, seeds: int, shares: list[float]) -> dict[Trial, list[Any]]:
    """Each tuned trial's results by seed. Muon is tuned for its longest run. Its others have one seed."""
    trials = [Trial(text, width, name, STEPS).tuned(work, seeds) for name in ("lamb", "adamw")]
    muon = Trial(text, width, "muon", round(shares[0] * STEPS)).tuned(work, seeds)
    shorter = [dataclasses.replace(muon, steps=round(share * STEPS)) for share in shares[1:]]
    return {
        trial: trial.results(work, 1 if trial in shorter else seeds) for trial in [*trials, muon, *shorter]
    }


def plot(
    panels: dict[str, dict[Trial, list[Any]]], seconds: dict[tuple[int, str], float], file: Path
) -> None:
    from matplotlib.figure import Figure

    figure = Figure((4 * len(panels), 6), layout="constrained")
    for (by_tokens, by_time), (title, results) in zip(
        figure.subplots(2, len(panels), squeeze=False).T, panels.items(), strict=True
    ):
        for trial, seeds in results.items():
            steps, tokens, _ = zip(*seeds[0]["curve"], strict=True)
            points = zip(*(seed["curve"] for seed in seeds), strict=True)
            losses = [statistics.mean(loss for _, _, loss in point) for point in points]
            label = f"{trial.optimizer}, {trial.steps} steps"
            by_tokens.plot([count / 1e6 for count in tokens], losses, label=label)
            by_time.plot([seconds[trial.width, trial.optimizer] * step for step in steps], losses)
        lowest = min(line.get_ydata()[-1] for line in by_time.lines)
        by_tokens.set(title=title, xlabel="Tokens, millions")
        by_time.set(xlabel="Seconds on one core")
        for axes in (by_tokens, by_time):
            axes.set(ylabel="Validation loss", ylim=(lowest - 0.05, lowest + 1.2))
        by_tokens.legend()
    figure.savefig(file, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of JSON Lines files")
    parser.add_argument("--work", type=Path, default=Path("runs/optimizers"))
    parser.add_argument(
        "--cases", nargs="+", default=["prose:64:3", "code:64:3", "prose:128:1"], help="TEXT:WIDTH:SEEDS"
    )
    parser.add_argument("--shares", nargs="+", type=float, default=[0.7, 0.5], help="of the steps, for Muon")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    logging.getLogger("yalm_jax").setLevel(logging.ERROR)
    (work := arguments.work.absolute()).mkdir(parents=True, exist_ok=True)
    prepare_texts(arguments.corpus, work)

    panels = {
        f"{text}, width {width}": compare(work, text, int(width), int(seeds), arguments.shares)
        for text, width, seeds in (case.split(":") for case in arguments.cases)
    }
    kinds = {(trial.width, trial.optimizer): trial for results in panels.values() for trial in results}
    seconds = {kind: trial.seconds(work) for kind, trial in kinds.items()}
    rows = [
        [
            *(title, trial.optimizer, str(trial.steps), f"{trial.rate:g}"),
            spread([seed["loss"] for seed in seeds], ".3f"),
            f"{1000 * seconds[trial.width, trial.optimizer]:.0f}",
        ]
        for title, results in panels.items()
        for trial, seeds in results.items()
    ]
    print_table(["Case", "Optimizer", "Steps", "Best rate", "Final loss", "ms a step"], rows)
    if arguments.plot:
        plot(panels, seconds, arguments.plot)


if __name__ == "__main__":
    main()
