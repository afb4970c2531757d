"""Times our trainer, with a ladder's settings, to the loss at which PyTorch with tuned AdamW ends.

    taskset -c 0 python -m scripts.bench.ladder.time_to_loss STORE

Run `forecasts` on the store first. Both sides train its largest rung's model, from the same initial weights
and on the same batches. AdamW is tuned in JAX, and Muon is not tuned at all at this size.
"""

import argparse
import bisect
import dataclasses
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import torch

from scripts.bench.ladder import peer
from scripts.bench.ladder.training import WORK, Training, base_config, batches, corpus_of, tune
from scripts.bench.tables import print_table, spread
from yalm_jax.config.parse import load_config, with_overrides
from yalm_jax.config.schema import Config
from yalm_jax.config.transfer import rounded, transfer
from yalm_jax.model.specs import tensor_name
from yalm_jax.parallel.mesh import build_mesh
from yalm_jax.run.ladder_record import read_ladder
from yalm_jax.train.launch import open_run
from yalm_jax.train.programs import TrainingPrograms

SEEDS = 3
PERCENTS = range(30, 101, 2)
"""The lengths of our run that are tried, as shares of the peer's."""
TRIAL_STEPS = 100
IGNORED = -100
"""The target that PyTorch leaves out of a loss."""


class Result(NamedTuple):
    loss: float
    seconds: float
    """Of all the steps, by the wall clock. The first, which compiles, counts as an average one."""


def seconds_of(ends: list[float]) -> float:
    return (ends[-1] - ends[0]) * len(ends) / (len(ends) - 1)


def train_ours(config: Config) -> Result:
    """Trains with the data stream, the guard, the thermometers and the logs, but saves only at the end."""
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        settings = "thermometers.enabled=true", "checkpoint.every=1000000"
        with open_run(with_overrides(config, [f"run_dir={folder}/run", *settings])) as run:
            loss = run.train(lambda _: ends.append(time.perf_counter())).val_loss
    return Result(loss, seconds_of(ends))


def train_peer(config: Config) -> Result:
    params = TrainingPrograms(config, build_mesh(config.mesh)).initial_state()["params"]
    model = peer.Llama({tensor_name(path): x for path, x in jax.tree.leaves_with_path(params)}, config)
    model.compile(dynamic=False)
    rows, ends = torch.tensor(np.array([one[:2] for one in batches(config)])).long(), []
    peer.train(model, config, rows, lambda: ends.append(time.perf_counter()))
    held_out = corpus_of(config).rows("validation", config.seq_len, config.eval.tokens)
    targets = np.where(held_out.loss_mask, held_out.targets, IGNORED)
    with torch.no_grad():
        loss = model.forward(*torch.tensor(np.array([held_out.inputs, targets])).long()).item()
    return Result(loss, seconds_of(ends))


def with_best_micro_batch(config: Config, train: Callable[[Config], Result]) -> Config:
    def seconds(rows: int) -> float:
        trial = with_overrides(config, [f"steps={TRIAL_STEPS}", f"micro_batch={rows}", "eval.tokens=1024"])
        return train(trial).seconds

    sizes = [config.batch_size // parts for parts in (1, 2, 4)]
    return dataclasses.replace(config, micro_batch=min(sizes, key=seconds))


def tuned_adamw(rung: Config, store: Path, work: Path) -> dict[str, Config]:
    """The rate moves by factors of √2, the embedding's factor by 2 and the weight decay by 3."""
    base = base_config(store, "adamw")
    start = dataclasses.replace(base.optimizer, warmup=rung.optimizer.warmup)
    start = transfer(dataclasses.replace(rung, optimizer=start), base.scale).optimizer

    def with_(config: Config, **settings: float) -> Config:
        settings = {key: rounded(value) for key, value in settings.items()}
        return dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, **settings))

    def best(config: Config, key: str, spacing: float) -> Config:
        value = getattr(config.optimizer, key)
        factor, _ = tune(
            lambda factor: Training(with_(config, **{key: value * factor}), work).loss(), spacing
        )
        return with_(config, **{key: value * factor})

    config = dataclasses.replace(rung, optimizer=start)
    one_rate = best(with_(config, embedding_lr_factor=1, vector_lr_factor=1), "lr", 2**0.5)
    own_rates = best(best(config, "lr", 2**0.5), "embedding_lr_factor", 2)
    return {"One rate": one_rate, "The embeddings' own rate": best(own_rates, "weight_decay", 3)}


def shortened(rung: Config, percent: int) -> Config:
    steps, warmup = (count * percent // 100 for count in (rung.steps, rung.optimizer.warmup))
    return transfer(with_overrides(rung, [f"steps={steps}", f"optimizer.warmup={warmup}"]), rung.scale)


def compare(rung: Config, adamw: Config, work: Path) -> list[str]:
    def seeds(config: Config) -> list[Config]:
        return [dataclasses.replace(config, seed=seed) for seed in range(SEEDS)]

    def loss_at(percent: int) -> float:
        return statistics.mean(Training(config, work).loss() for config in seeds(shortened(rung, percent)))

    target = statistics.mean(Training(config, work).loss() for config in seeds(adamw))
    percent = PERCENTS[
        bisect.bisect_left(PERCENTS[:-1], True, key=lambda percent: loss_at(percent) <= target)
    ]
    muon = shortened(rung, percent)
    ours, theirs = with_best_micro_batch(muon, train_ours), with_best_micro_batch(adamw, train_peer)
    # In turn, so that the machine's other work slows both alike.
    rounds = [(train_peer(a), train_ours(b)) for a, b in zip(seeds(theirs), seeds(ours), strict=True)]
    settings = adamw.optimizer
    cells = [f"{settings.lr:g}, {settings.embedding_lr_factor:g}, {settings.weight_decay:g}"]
    for config, results in zip((theirs, ours), zip(*rounds, strict=True), strict=True):
        losses, seconds = zip(*results, strict=True)
        cells += [
            f"{config.steps} of {config.micro_batch} rows",
            spread(losses, ".4f"),
            spread(seconds, ".1f"),
        ]
    return [*cells, spread([peers.seconds / own.seconds for peers, own in rounds], ".2f")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--work", type=Path, default=WORK)
    arguments = parser.parse_args()
    logging.getLogger("yalm_jax").setLevel(logging.ERROR)
    largest = read_ladder(str(arguments.work / arguments.store.name)).rungs[-1]
    rung = load_config(f"{largest.run_dir}/config.yaml", [f"steps={largest.steps}"])
    baselines = tuned_adamw(rung, arguments.store, arguments.work)
    side = "Steps", "Loss", "Seconds"
    print_table(
        [
            "AdamW",
            "Rate, embeddings' factor, decay",
            *side,
            *(f"Our {name.lower()}" for name in side),
            "Sooner",
        ],
        [[name, *compare(rung, adamw, arguments.work)] for name, adamw in baselines.items()],
    )


if __name__ == "__main__":
    main()
