"""Real faults before and after the first checkpoint, at three intervals between checkpoints.

Results are kept in --work, so that the same command goes on where it stopped.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

from scripts.bench.compression.protocol import train_unless_interrupted
from scripts.bench.tables import print_table
from yalm_jax.config.parse import load_config
from yalm_jax.config.schema import Config
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.files import find_files
from yalm_jax.data.prepare.store_writer import SplitWriter, store_texts
from yalm_jax.data.store import TokenStore
from yalm_jax.data.stream import TokenStream
from yalm_jax.data.tokenizer import train_tokenizer
from yalm_jax.parallel import cluster
from yalm_jax.parallel.compiler import use_compilation_cache
from yalm_jax.run.logs import read_rows
from yalm_jax.train.launch import open_run
from yalm_jax.train.loop import Trainer
from yalm_jax.train.stability.rollback import DivergedError

CONFIG = Path(__file__).with_name("stability.yaml")
VOCAB_SIZE, STORE_CHARS = 512, 6_000_000
INTERVALS, LATE_STEP, GARBAGE_STEPS = (20, 50, 250), 270, 60
FAULTS = {
    "garbage": f"{GARBAGE_STEPS} steps of garbage documents",
    "rate": "A learning rate 100 times too high",
    "nan": "A NaN in the weights of one of two processes",
    "fp16-gradients": "fp16: the loss scale jumps to 2^30",
    "fp16-activations": "fp16: a layer's weights grow 1,000-fold",
}


@dataclasses.dataclass(frozen=True)
class Case:
    fault: str
    seed: int
    every: int = INTERVALS[1]
    is_early: bool = False
    """Whether the fault strikes before the first checkpoint."""
    is_guarded: bool = True

    @property
    def step(self) -> int:
        """The last one before the fault."""
        if not self.is_early:
            return LATE_STEP
        return 0 if self.fault == "rate" else self.every * 3 // 5

    def folder(self, work: Path) -> Path:
        name = f"{self.fault}-seed{self.seed}-every{self.every}-at{self.step}"
        return work / (name if self.is_guarded else f"{name}-unguarded")


def corpus_store(corpus: Path, work: Path) -> Path:
    """The start of each of the corpus's files."""
    if not (folder := work / "tokens").exists():
        files = [file for file in find_files([corpus]) if file.suffix != ".md"]
        documents = []
        for file in files:
            left = STORE_CHARS // len(files)
            for text in Reader().texts([file]):
                documents.append(text[:left])
                if (left := left - len(text)) <= 0:
                    break
        store_texts(documents, train_tokenizer(documents, VOCAB_SIZE), folder, 0.03)
    return folder


def with_garbage(config: Config, step: int, out: Path) -> Path:
    """A copy of the store in which noise replaces what the run reads after this step."""
    store, window = TokenStore(Path(config.data.path)), config.seq_len
    rng = np.random.default_rng(config.seed)
    split, stages = store.split("train"), config.stages()
    tokens, stream = split.read([(0, split.size)]), TokenStream([split], window, config.seed)
    for number in range(stages.tokens(1, step) // window, stages.tokens(1, step + GARBAGE_STEPS) // window):
        (noise,) = store.tokenizer.encode(["".join(map(chr, rng.integers(33, 0x250, 2 * window)))])
        place = tokens[stream.locate(number)[1] :][1:window]
        place[:] = noise[: len(place)]
    shutil.copytree(store.folder, out, ignore=shutil.ignore_patterns("train"))
    writer = SplitWriter(out / "train", store.tokenizer.vocab_size)
    writer.append(tokens)
    writer.flush()
    return out


def strike(run: Trainer, fault: str) -> None:
    blocks = run.state.arrays["params"]["blocks"]
    if fault == "fp16-gradients":
        run.state.loss_scale.value = 2.0**30
    elif fault == "fp16-activations":
        for name in ("ffn_hidden", "ffn_gate"):
            blocks[name]["kernel"] = blocks[name]["kernel"].at[1].multiply(1000)
    elif fault == "nan" and jax.process_index() == 1:
        kernel = blocks["ffn_out"]["kernel"]
        own = kernel.addressable_data(0).at[1, 0, 0].set(math.nan)
        blocks["ffn_out"]["kernel"] = jax.make_array_from_single_device_arrays(
            kernel.shape, kernel.sharding, [own]
        )


def train(work: Path, case: Case) -> None:
    folder, fault = case.folder(work), case.fault
    settings = [
        f"run_dir={folder}",
        f"data.path={work / 'tokens'}",
        f"seed={case.seed}",
        f"checkpoint.every={case.every}",
        f"guard.enabled={case.is_guarded}",
    ]
    config = load_config(CONFIG, settings)
    if fault == "garbage":
        settings.append(f"data.path={with_garbage(config, case.step, folder / 'tokens')}")
    elif fault.startswith("fp16"):
        settings.append("precision=fp16")
    elif fault == "rate":
        if case.step:  # a sound run is resumed with a mistyped rate
            with open_run(dataclasses.replace(config, stop_at=case.step)) as run:
                train_unless_interrupted(run)
        settings.append(f"optimizer.lr={100 * config.optimizer.lr}")
    with open_run(load_config(CONFIG, settings)) as run:
        launch, is_due = run.run_step, [True]

        def launch_with_fault(*arguments):
            if run.state.progress.step == case.step and is_due:
                strike(run, fault)
                is_due.clear()
            return launch(*arguments)

        run.run_step = launch_with_fault
        with contextlib.suppress(DivergedError):
            train_unless_interrupted(run)


def outcome(work: Path, case: Case) -> dict:
    folder = case.folder(work)
    if not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        if case.fault == "nan":
            in_two_processes(work, case)
        else:
            train(work, case)
        (folder / "done").touch()
    rollbacks = [event for event, _ in read_rows(folder / "events.jsonl") if event["event"] == "rollback"]
    *_, (last, _) = read_rows(folder / "metrics.jsonl")
    result = {
        "loss": last.get("val_loss") or math.nan,
        "rollbacks": len(rollbacks),
        "lr_factor": rollbacks[-1]["lr_factor"] if rollbacks else 1,
    }
    print(folder.name, result, file=sys.stderr, flush=True)
    return result


def in_two_processes(work: Path, case: Case) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", __spec__.name, "-", "--work", str(work), "--worker"]
    workers = [subprocess.Popen([*command, json.dumps([port, rank, vars(case)])]) for rank in range(2)]
    if [worker.wait() for worker in workers] != [0, 0]:
        sys.exit("A worker failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of text")
    parser.add_argument("--work", type=Path, default=Path("runs/stability"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    work, seed = arguments.work.absolute(), arguments.seed
    os.environ["JAX_PLATFORMS"] = "cpu"  # for the workers
    use_compilation_cache()
    if arguments.worker:
        port, rank, case = json.loads(arguments.worker)
        cluster.join(cluster.Flags(f"127.0.0.1:{port}", 2, rank))
        train(work, Case(**case))
        return

    corpus_store(arguments.corpus, work)
    healthy = outcome(work, Case("none", seed))["loss"]

    def cell(case: Case) -> str:
        result = outcome(work, case)
        text = "NaN" if math.isnan(result["loss"]) else f"{result['loss'] / healthy - 1:+.1%}"
        cut = f", rate x {result['lr_factor']:.2g}" if result["lr_factor"] != 1 else ""
        return f"{text} ({result['rollbacks']}{cut})" if case.is_guarded else text

    rows = [
        [
            FAULTS[fault],
            "before" if is_early else "after",
            *(cell(Case(fault, seed, every, is_early)) for every in INTERVALS),
            cell(Case(fault, seed, is_early=is_early, is_guarded=False)),
        ]
        for fault in arguments.faults
        for is_early in (True, False)
    ]
    print(f"Healthy validation loss: {healthy:.3f}. In brackets are the rollbacks.\n")
    print_table(["Fault", "First checkpoint", *(f"Every {every}" for every in INTERVALS), "Unguarded"], rows)


if __name__ == "__main__":
    main()
