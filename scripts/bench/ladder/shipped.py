"""Tunes one rate for all parameters on a small run, and gives the rule's rate for each shipped config.

python -m scripts.bench.ladder.shipped STORE
"""

import argparse
import dataclasses
from pathlib import Path

from scripts.bench.ladder.training import BASE, WORK, Training, base_config, tune
from scripts.bench.tables import print_table
from yalm_jax.config.parse import load_config
from yalm_jax.config.transfer import transfer

SHIPPED = {
    "lamb": ["yalm-125m", "yalm-1.3b", "yalm-13b", "yalm-100b", "yalm-100b-v4-1024"],
    "adamw": ["llama-8b", "olmoe-1b-7b", "qwen3-30b-a3b"],
}
AS_SHIPPED = {
    "lamb": [
        "model={family: yalm, embed: 32, tied_head: null, init_std: 0.02}",
        "optimizer.weight_decay=0.01",
    ],
    "adamw": ["model.init_std=0.02", "optimizer={embedding_lr_factor: 1, weight_decay: 0.1, beta2: 0.95}"],
}
SCHEDULE = "optimizer={decay: cosine, final_lr_fraction: 0.1}"


def rate_by_rule(name: str, tuned: float) -> float:
    config = load_config(name)
    config = dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, lr=tuned))
    return float(f"{transfer(config, load_config(BASE).scale).optimizer.lr:.2g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--work", type=Path, default=WORK)
    arguments = parser.parse_args()
    rows = []
    for optimizer, names in SHIPPED.items():
        small = Training(
            base_config(arguments.store, optimizer, SCHEDULE, *AS_SHIPPED[optimizer]), arguments.work
        )
        tuned = float(f"{small.config.optimizer.lr * tune(small.loss)[0]:.2g}")
        rows += [[name, optimizer, f"{tuned:g}", f"{rate_by_rule(name, tuned):g}"] for name in names]
    print_table(["Config", "Optimizer", "Tuned", "By the rule"], rows)


if __name__ == "__main__":
    main()
