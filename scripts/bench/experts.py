"""Measures the FLOPs and the CPU time in which a mixture of experts reaches a tuned dense model's loss.

    python -m scripts.bench.experts CORPUS

Both have the same active parameters. The mixture trains whole schedules of fewer steps than the dense
model. Results are kept in --work.
"""

import argparse
import dataclasses
import itertools
import json
import logging
import math
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from scripts.bench.compression.protocol import held_out_loss, train_unless_interrupted
from scripts.bench.tables import print_table, spread
from yalm_jax.cli.prepare import prepare
from yalm_jax.config.parse import load_config
from yalm_jax.config.schema import Config
from yalm_jax.data.config import DataConfig
from yalm_jax.model.costs import flops_per_token
from yalm_jax.model.ops.grouped import Room
from yalm_jax.run.corpus import stdlib_corpus
from yalm_jax.run.folder import RunFolder
from yalm_jax.train.launch import open_run
from yalm_jax.train.loop import Trainer

BASE = Path(__file__).with_name("experts.yaml")
VOCABULARY = 512
CODE = DataConfig(stdlib_chars=25_000_000, stdlib_vocab=VOCABULARY)
STEPS = 1884
"""Of the dense model. They are 20 tokens a parameter at width 64."""
SHARE, SHORTER, LONGER = 0.63, 0.47, 0.85
"""Of those, for the mixture. With its router, the first takes 1.5 times fewer FLOPs, and the second 2."""
MICRO_BATCHES, TIMED_STEPS = (8, 32), 60
RATES = [float(f"{0.01 * 2 ** (k / 2):.2g}") for k in range(-12, 9)]


@dataclasses.dataclass(frozen=True)
class Trial:
    work: Path
    text: str
    width: int
    experts: tuple[str, ...] = ()
    """Keys under `model`, such as experts=16. The dense model has none."""
    share: float = 1.0
    """Of the dense model's steps."""
    rate: float = 0.01
    seed: int = 0

    @property
    def name(self) -> str:
        return "-".join(map(str, [self.text, self.width, *self.experts, self.share, self.rate, self.seed]))

    def result(self) -> dict[str, Any]:
        if not (file := self.work / f"{self.name}.json").exists():
            file.write_text(json.dumps(self._train()))
            shutil.rmtree(self.work / self.name)
        return json.loads(file.read_text())

    def loss(self) -> float:
        return self.result()["loss"]

    def losses(self, seeds: int) -> list[float]:
        return [dataclasses.replace(self, seed=seed).loss() for seed in range(seeds)]

    def tuned(self) -> "Trial":
        """The trial at the rate that lies between two worse ones."""
        best = self
        while True:
            place = RATES.index(best.rate)
            near = [dataclasses.replace(best, rate=RATES[place + move]) for move in (0, -1, 1)]
            if (better := min(near, key=Trial.loss)) == best:
                return best
            best = better

    def config(self) -> Config:
        sizes = f"model={{hidden: {self.width}, heads: {self.width // 32 or 1}, ffn: {3 * self.width}}}"
        steps = round(self.share * STEPS)
        settings = [sizes, *(f"model.{key}" for key in self.experts), f"steps={steps}", f"seed={self.seed}"]
        settings += [f"optimizer.lr={self.rate}", f"optimizer.warmup={steps // 10}"]
        settings += [f"data.path={self.work / ('prose' if self.text == 'prose' else CODE.stdlib_folder)}"]
        return load_config(BASE, [*settings, f"run_dir={self.work / self.name}"])

    def flops(self) -> float:
        config = self.config()
        return (
            config.steps * config.batch_size * config.seq_len * flops_per_token(config.model, config.seq_len)
        )

    def step_seconds(self) -> float:
        """The median CPU time of a step of the real loop, at the quickest of some micro-batches."""
        medians = []
        for rows in MICRO_BATCHES:
            config = dataclasses.replace(self.config(), micro_batch=rows, stop_at=2 * TIMED_STEPS)
            marks: list[float] = []
            with open_run(config) as run:
                run.train(lambda _, marks=marks: marks.append(time.process_time()))
            shutil.rmtree(config.run_dir)
            medians.append(np.median(np.diff(marks[TIMED_STEPS:])))
        return min(medians)

    def _train(self) -> dict[str, Any]:
        with open_run(self.config()) as run:
            train_unless_interrupted(run)
            result = {"loss": held_out_loss(run, run.state.arrays["params"])}
            return result | ({"rows": rows_over_ideal(run)} if self.experts else {})


def rows_over_ideal(run: Trainer) -> float:
    """The rows that the experts compute for a batch of held-out text, over the tokens that chose them."""
    config, arch = run.config, run.config.model.architecture
    tokens = config.batch_size * config.seq_len
    room, ratios = Room.of(tokens, arch.active_experts, arch.experts), []
    rows = run.setup.corpus.rows("validation", config.seq_len, 64 * tokens)
    order = np.random.default_rng(0).permutation(len(rows.inputs))  # as training draws them
    for chosen in order[: len(order) - len(order) % config.batch_size].reshape(-1, config.batch_size):
        batch = run.programs.batcher.place(rows.inputs[chosen], rows.targets[chosen])
        _, counts = run.programs.token_losses(run.state.arrays["params"], batch)
        computed = arch.experts * room.capacity + room.tile * room.tiles(counts).sum(-1)
        ratios.append(computed.mean() / (tokens * arch.active_experts))
    return float(np.mean(ratios))


def tuned_trials(dense: Trial, experts: tuple[str, ...], seeds: int) -> tuple[Trial, Trial, Trial]:
    """The dense model, the mixture at the first share, and the mixture at a share beyond the crossing."""
    dense = dense.tuned()
    lower = RATES[RATES.index(dense.rate) - 1]
    sparse = dataclasses.replace(dense, experts=experts, share=SHARE, rate=lower).tuned()
    is_better = statistics.mean(sparse.losses(seeds)) < statistics.mean(dense.losses(seeds))
    return dense, sparse, dataclasses.replace(sparse, share=SHORTER if is_better else LONGER)


def compare(dense: Trial, experts: tuple[str, ...], seeds: int) -> list[str]:
    """A row of the table. It takes the loss as linear in the steps' logarithm, with one seed's slope."""
    dense, sparse, other = tuned_trials(dense, experts, seeds)
    slope = (other.loss() - sparse.loss()) / math.log(other.share / sparse.share)
    lead = statistics.mean(dense.losses(seeds)) - statistics.mean(sparse.losses(seeds))
    to_match = math.exp(lead / slope)
    dense_seconds, sparse_seconds = dense.step_seconds(), sparse.step_seconds()
    return [
        f"{dense.text}, width {dense.width}",
        *(f"{spread(trial.losses(seeds), '.3f')} at {trial.rate:g}" for trial in (dense, sparse)),
        f"{other.loss():.3f} in {other.share:.0%}",
        f"{dense.flops() / (to_match * sparse.flops()):.2f}",
        f"{1000 * dense_seconds:.0f}, {1000 * sparse_seconds:.0f}",
        f"{dense_seconds / (to_match * sparse.share * sparse_seconds):.2f}",
        f"{sparse.result()['rows']:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of JSON Lines files")
    parser.add_argument("--work", type=Path, default=Path("runs/experts"))
    parser.add_argument("--widths", nargs="+", type=int, default=[32, 64])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--experts", nargs="+", default=["experts=32"], help="keys under `model`")
    arguments = parser.parse_args()
    logging.getLogger("yalm_jax").setLevel(logging.ERROR)
    (work := arguments.work.absolute()).mkdir(parents=True, exist_ok=True)
    if not (work / "prose").exists():
        prepare([str(arguments.corpus / "*.jsonl*")], str(work / "prose"), vocab_size=VOCABULARY)
    stdlib_corpus(CODE, RunFolder(work))

    rows = [
        compare(Trial(work, text, width), tuple(arguments.experts), arguments.seeds)
        for width, text in itertools.product(arguments.widths, ("prose", "code"))
    ]
    losses = "Dense", f"Mixture in {SHARE:.0%} of the steps", "Another length"
    print_table(["Case", *losses, "Gain in FLOPs", "ms a step", "Gain in time", "Rows over ideal"], rows)


if __name__ == "__main__":
    main()
