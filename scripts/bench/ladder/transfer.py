"""Tunes the rate on a small run, and sweeps around the rule's prediction for a larger one.

    python -m scripts.bench.ladder.transfer STORE [STORE ...]

The larger run has 4 times the width, twice the depth and 4 times the tokens. A store has a vocabulary of 512.
"""

import argparse
from pathlib import Path

import numpy as np

from scripts.bench.ladder.training import RECIPES, WORK, Training, base_config, tune
from scripts.bench.tables import print_table

LARGER = [
    "model={hidden: 128, heads: 8, ffn: 384, layers: 4}",
    *("steps=2000", "optimizer.warmup=200"),
    "tuned_at={hidden: 32, layers: 2, tokens: 512000}",
]


def measure(store: Path, recipe: str, work: Path) -> list[str]:
    small = Training(base_config(store, recipe), work)
    tuned = float(f"{small.config.optimizer.lr * tune(small.loss)[0]:.3g}")
    large = Training(base_config(store, recipe, f"optimizer.lr={tuned}", *LARGER), work)
    predicted, (best, losses) = large.config.optimizer.lr, tune(large.loss)
    # The lowest point of the parabola, since the grid's best is no lower than the true one.
    near = sorted(losses, key=lambda factor: abs(np.log(factor / best)))[:3]
    parabola = np.polyfit(np.log(near), [losses[factor] for factor in near], 2)
    lowest = min(np.polyval(parabola, np.log(best)), *losses.values())
    return [
        *(store.name, recipe, f"{tuned:g}", f"{predicted:g}", f"{best * predicted:.3g}"),
        *(f"{max(best, 1 / best):.2f}×", f"{losses[1] / lowest - 1:.2%}"),
        ", ".join(f"{loss:.4f} at {factor:g}×" for factor, loss in losses.items()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", type=Path, nargs="+")
    parser.add_argument("--optimizers", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--work", type=Path, default=WORK)
    arguments = parser.parse_args()
    rows = [
        measure(store, name, arguments.work) for store in arguments.stores for name in arguments.optimizers
    ]
    print_table(["Text", "Optimizer", "Tuned", "Predicted", "Best", "Off by", "Cost", "Losses"], rows)


if __name__ == "__main__":
    main()
