"""What the benchmarks that train share: runs of the real trainer, kept so that none is repeated."""

import argparse
import dataclasses
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from yalm_jax.cli.display.showcase import stock_bytes
from yalm_jax.cli.prepare import prepare
from yalm_jax.config.parse import load_config
from yalm_jax.config.schema import Config
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.format.steps import list_steps
from yalm_jax.excp.history import CHAIN
from yalm_jax.excp.tools.inventory import take_inventory
from yalm_jax.train.launch import open_run
from yalm_jax.train.loop import Trainer

CHECKPOINTS, RESUMES = 25, 4
LONG_HISTORY = 100
"""The checkpoints of an unbroken run, from which any chain is made again."""
VOCABULARY = 2048
FINAL_TOKENS = 1 << 18
UNBROKEN = "unbroken"

Result = dict[str, Any]


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", type=Path, help="a folder of JSON Lines files")
    parser.add_argument("--work", type=Path, default=Path("runs/compression"), help="keeps runs and results")
    parser.add_argument("--size", choices=("small", "medium", "code"), default="small")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes the training config"
    )
    return parser


class Protocol:
    def __init__(self, arguments: argparse.Namespace) -> None:
        logging.getLogger("yalm_jax").setLevel(logging.ERROR)
        self._file, self._overrides = Path(__file__).with_name(f"{arguments.size}.yaml"), arguments.set
        self.work = arguments.work.absolute() / "_".join([arguments.size, *arguments.set])
        if arguments.size == "code":  # the quickstart, with its own text and schedule
            self._file = "quickstart"
            self._overrides = ["cpu_devices=1", "showcase=false", "guard.enabled=false", *arguments.set]
            self._tokens = None
            return
        self._tokens = arguments.work.absolute() / "tokens"
        if not self._tokens.exists():
            prepare([str(arguments.corpus / "*.jsonl*")], str(self._tokens), vocab_size=VOCABULARY)

    def config(self, name: str, seed: int) -> Config:
        """`name` is "unbroken", a codec, or a codec with its bits, such as "resume@0.6"."""
        codec, _, bits = name.replace(UNBROKEN, "lossless").partition("@")
        config = load_config(self._file, self._overrides)
        every = config.steps // CHECKPOINTS
        settings = [f"checkpoint.codec={codec}", f"checkpoint.bits={bits or 'null'}", "checkpoint.exact=0"]
        settings += [
            f"checkpoint.every={config.steps // LONG_HISTORY if name == UNBROKEN else every}",
            f"eval.every={every}",
            f"seed={seed}",
        ]
        config = load_config(self._file, [*self._overrides, *settings])
        data = dataclasses.replace(config.data, path=self._tokens and str(self._tokens))
        return dataclasses.replace(config, run_dir=str(self.work / f"{name}-{seed}"), data=data)

    def cached(self, name: str, measure: Callable[..., Result], *arguments: Any) -> Result:
        file = self.work / f"{name}.json"
        if not file.exists():
            file.write_text(json.dumps(measure(*arguments)))
        return json.loads(file.read_text())

    def result(self, name: str, seed: int) -> Result:
        return self.cached(
            f"{name}-{seed}", _train, self.config(name, seed), 0 if name == UNBROKEN else RESUMES
        )

    def open_unbroken(self, seed: int = 0) -> Any:
        """A finished run, whose exact checkpoints are the cached trajectory. It has a probe."""
        self.result(UNBROKEN, seed)
        config = self.config(UNBROKEN, seed)
        return open_run(
            dataclasses.replace(config, checkpoint=dataclasses.replace(config.checkpoint, codec="resume"))
        )


def states(run: Trainer, count: int = CHECKPOINTS) -> Iterator[tuple[int, Any]]:
    """So many evenly spaced states of an unbroken run."""
    for number, step in list_steps(run.folder.checkpoints).items():
        if number % (run.config.steps // count) == 0:
            yield number, restore_item(f"{step.directory}/{CHAIN}", run.programs.abstract_state)


def true_losses(run: Trainer) -> dict[int, float]:
    return {row["step"]: row["val_loss"] for row in run.folder.metrics.rows() if row.get("val_loss")}


def held_out_loss(run: Trainer, params: Any) -> float:
    """On far more text than the run's own evaluations, since final losses differ by little."""
    rows = run.setup.corpus.rows("validation", run.config.seq_len, FINAL_TOKENS)
    return float(run.programs.evaluate(params, run.programs.batcher.place(*rows)))


def train_unless_interrupted(run: Trainer) -> None:
    """After a signal the trainer saves and returns, which must not pass for a result."""
    run.train()
    if run.stop.agreed:
        raise SystemExit(128 + run.stop.agreed)


def _train(config: Config, resumes: int) -> Result:
    for part in range(1, resumes + 1):
        with open_run(dataclasses.replace(config, stop_at=config.steps * part // (resumes + 1))) as run:
            train_unless_interrupted(run)
    # Only the last launch keeps an exact copy, so the final loss is the trained model's, with no error.
    with open_run(
        dataclasses.replace(config, checkpoint=dataclasses.replace(config.checkpoint, exact=1))
    ) as run:
        train_unless_interrupted(run)
        events = map(json.loads, (run.folder.path / "events.jsonl").read_text().splitlines())
        if sum(event["event"] == "resume" and event["kind"] != "exact" for event in events) > resumes:
            raise SystemExit(f"{config.run_dir} was interrupted, and so has resumed too often. Delete it.")
        final = {
            "final_loss": held_out_loss(run, run.state.arrays["params"]),
            "stock_bytes": stock_bytes(run),
        }
        return final | _measure_chain(run, run.folder.checkpoints)


def _measure_chain(run: Trainer, directory: str) -> Result:
    inventory, losses, steps = take_inventory(directory), true_losses(run), list_steps(directory)
    target = {"params": run.programs.abstract_state["params"]}
    rises = [
        float(run.evaluator.validate(restore_item(f"{step.directory}/{CHAIN}", target)["params"])["val_loss"])
        / losses[number]
        - 1
        for number, step in steps.items()
        if number in losses
    ]
    sizes = [entry.bytes for entry in inventory.checkpoints if entry.item == CHAIN]
    exact_copy = sum(entry.bytes for entry in inventory.checkpoints) - sum(sizes)
    return {
        "ratio": inventory.mean_delta_ratio or inventory.uncompressed_bytes / sum(sizes),
        "folder_ratio": inventory.folder_ratio,
        "chain_ratio": inventory.uncompressed_bytes / (inventory.total_bytes - exact_copy),
        "uncompressed_bytes": inventory.uncompressed_bytes // len(sizes),
        "bytes": sizes,
        "restored_rises": rises,
    }
