"""Runs a ladder, writes its forecast down, and only then trains the model that it forecast.

    python -m scripts.bench.ladder.forecasts STORE

It also gives each run's history, whose checkpoints all keep one bound on the KL divergence.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

from scripts.bench.ladder.training import BASE, RECIPES, WORK
from scripts.bench.tables import print_table
from yalm_jax.excp.history import CHAIN
from yalm_jax.excp.tools.inventory import UNCOMPRESSED_BYTES, take_inventory
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.ladder_record import Size, read_ladder


def yalm(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "yalm_jax", *map(str, arguments)], check=True)


def describe(size: Size, loss: float) -> list[str]:
    saved = take_inventory(RunFolder(size.run_dir).checkpoints).checkpoints
    chain = [checkpoint for checkpoint in saved if checkpoint.item == CHAIN]
    ratio = UNCOMPRESSED_BYTES * size.parameters / statistics.mean(checkpoint.bytes for checkpoint in chain)
    divergences = [checkpoint.divergence for checkpoint in chain]
    return [
        *(f"{count:,}" for count in (size.width, size.parameters, size.tokens)),
        *(f"{size.flops:.2g}", f"{loss:.4f}", str(len(chain)), f"{ratio:.0f}×"),
        f"{statistics.median(divergences):.4f}, at most {max(divergences):.4f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--widths", default="24,32,40,48,56,64")
    parser.add_argument("--forecast", type=int, default=176)
    parser.add_argument("--tokens-per-parameter", type=float, default=10)
    parser.add_argument("--optimizer", choices=RECIPES, default="muon")
    parser.add_argument("--work", type=Path, default=WORK)
    arguments = parser.parse_args()
    out = arguments.work / arguments.store.name
    yalm(
        *("ladder", BASE, f"data.path={arguments.store}", "model.heads=4"),
        f"optimizer={{{RECIPES[arguments.optimizer]}}}",
        *(f"--widths={arguments.widths}", f"--forecast={arguments.forecast}", f"--out={out}"),
        f"--tokens-per-parameter={arguments.tokens_per_parameter}",
    )
    ladder = read_ladder(str(out))
    forecast = ladder.forecast
    yalm("train", forecast.config)
    loss = list(RunFolder(forecast.run_dir).metrics.rows())[-1]["val_loss"]
    print_table(
        ["Width", "Parameters", "Tokens", "FLOPs", "Loss", "Checkpoints", "History", "KL"],
        [*(describe(rung, rung.loss) for rung in ladder.rungs), describe(forecast, loss)],
    )
    print(
        f"\nThe forecast was {forecast.loss:.4f} ({forecast.low:.4f} to {forecast.high:.4f}), "
        f"at {forecast.flops / ladder.rungs[-1].flops:.1f} times the largest rung's compute. "
        f"It is off by {forecast.loss / loss - 1:+.2%}."
    )


if __name__ == "__main__":
    main()
