"""Publishes histories of an unbroken run's 100 states, and counts what a reader of each step downloads.

Each step has a reader of its own, with an empty cache, and the Hub is a stand-in on loopback. `run` is the
history that the trainer saves, read by `yalm_jax.load`. `compress` is what `yalm ckpt compress` makes of the
same states as stock Orbax checkpoints, with no probe, read by `yalm ckpt export --weights-only`.
"""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import orbax.checkpoint as ocp

import yalm_jax
from scripts.bench.compression.protocol import LONG_HISTORY, Protocol, Result, new_parser, states
from scripts.bench.compression.stand_in_hub import StandInHub
from scripts.bench.tables import print_table
from yalm_jax import excp
from yalm_jax.excp.tools.copy import copy_folder
from yalm_jax.excp.tools.export import export_steps, open_manager, write_stock
from yalm_jax.excp.tools.inventory import take_inventory
from yalm_jax.run.histories import choose_steps
from yalm_jax.run.model_source import ModelSource
from yalm_jax.run.publishing import publish_history, with_model
from yalm_jax.train.loop import Trainer

NAME, BF16_BYTES = "stand-in/history", 2


def of_the_trainer(run: Trainer, folder: Path) -> Result:
    chain = excp.Chain(probe=run.evaluator.probe, initial={"params": run.programs.initial_params})
    with ocp.CheckpointManager(folder / "history") as manager:
        for step, state in states(run, LONG_HISTORY):
            manager.save(step, args=excp.Save(state, chain))
    model = with_model(ModelSource(run.config.run_dir))
    list(copy_folder(f"{folder}/history", f"{folder}/public", portable=model))
    return count(folder / "public", lambda step: yalm_jax.load(f"hf://{NAME}", step=step, precision="bf16"))


def of_compress(run: Trainer, folder: Path) -> Result:
    with open_manager(f"{folder}/stock") as manager:
        for step, state in states(run, LONG_HISTORY):
            write_stock(manager, step, state)
    command = "ckpt", "compress", f"{folder}/stock", "--out", f"{folder}/history"
    subprocess.run([sys.executable, "-m", "yalm_jax", *command], check=True, stdout=subprocess.DEVNULL)
    list(publish_history(f"{folder}/history", f"{folder}/public"))

    def export(step: int) -> None:
        chosen = choose_steps(f"hf://{NAME}", str(step), None)
        list(export_steps(chosen, f"{folder}/out", to_orbax=False, weights_only=True, item=None))

    return count(folder / "public", export)


def count(public: Path, read: Callable[[int], object]) -> Result:
    checkpoints, downloads = take_inventory(str(public)).checkpoints, []
    with StandInHub().serving() as hub:
        hub.publish(NAME, public)
        for step in sorted({one.step for one in checkpoints}):
            with hub.new_reader():
                read(step)
            downloads.append({"step": step, "bytes": sum(size for _, size in hub.downloads)})
    return {"bf16_bytes": BF16_BYTES * checkpoints[0].parameters, "steps": downloads}


def summarise(result: Result) -> list[str]:
    *lossy, exact = (row["bytes"] / result["bf16_bytes"] for row in result["steps"])
    worst = max(result["steps"][:-1], key=lambda row: row["bytes"])
    return [
        f"{statistics.median(lossy):.2f}",
        f"{max(lossy):.2f}: {worst['bytes'] / 1e6:.2f} MB, at step {worst['step']}",
        f"{exact:.2f}",
        f"{sum(share <= 1 for share in [*lossy, exact])} of {len(lossy) + 1}",
    ]


def measure(run: Trainer, name: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        return {"run": of_the_trainer, "compress": of_compress}[name](run, Path(folder))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--histories", nargs="+", choices=("run", "compress"), default=["run", "compress"])
    arguments = parser.parse_args()
    protocol = Protocol(arguments)
    with protocol.open_unbroken() as run:
        results = {
            name: protocol.cached(f"download-{name}", measure, run, name) for name in arguments.histories
        }
    print(f"Over the weights in bf16, which take {next(iter(results.values()))['bf16_bytes'] / 1e6:.2f} MB:")
    header = "History", "Median step", "Worst lossy step", "The newest, exact", "Steps within bf16"
    print_table(header, [[name, *summarise(result)] for name, result in results.items()])


if __name__ == "__main__":
    main()
