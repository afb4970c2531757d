"""Real faults, with and without the guard, and healthy runs that must raise no alarm.

Results are kept in --work, so that the same command goes on where it stopped.
"""

import argparse
import contextlib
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
from scripts.bench.tables import print_table, spread
from yalm_jax.config.parse import load_config
from yalm_jax.config.schema import Config
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.files import find_files
from yalm_jax.data.prepare.store_writer import SplitWriter, store_texts
from yalm_jax.data.prepare.vocabulary import train_tokenizer
from yalm_jax.data.store import TokenStore
from yalm_jax.data.stream import TokenStream
from yalm_jax.parallel import cluster
from yalm_jax.parallel.compiler import use_compilation_cache
from yalm_jax.run.logs import read_rows
from yalm_jax.train.launch import open_run
from yalm_jax.train.loop import Trainer
from yalm_jax.train.rollback import DivergedError

CONFIG = Path(__file__).with_name("stability.yaml")
VOCAB_SIZE, STORE_CHARS = 512, 6_000_000
FAULT_STEP, GARBAGE_STEPS = 270, 60
FAULTS = {
    "garbage": f"{GARBAGE_STEPS} steps of garbage documents",
    "rate": "A learning rate 100 times too high",
    "nan": "A NaN in the weights of one of two processes",
    "fp16-gradients": "fp16: the loss scale jumps to 2^30",
    "fp16-activations": "fp16: a layer's weights grow 1,000-fold",
}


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


def with_garbage(config: Config, out: Path) -> Path:
    """A copy of the store in which noise replaces what the run reads from FAULT_STEP on."""
    store, window = TokenStore(Path(config.data.path)), config.seq_len
    rng = np.random.default_rng(config.seed)
    split, stages = store.split("train"), config.stages()
    tokens, stream = split.read([(0, split.size)]), TokenStream([split], window, config.seed)
    first = sum(stages.shape_at(step).tokens for step in range(1, FAULT_STEP)) // window
    for number in range(first, first + GARBAGE_STEPS * config.batch_size):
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


def train(work: Path, fault: str, seed: int, guarded: bool) -> None:
    folder = run_folder(work, fault, seed, guarded)
    settings = [
        f"run_dir={folder}",
        f"data.path={work / 'tokens'}",
        f"seed={seed}",
        f"guard.enabled={guarded}",
    ]
    config = load_config(CONFIG, settings)
    if fault == "garbage":
        settings.append(f"data.path={with_garbage(config, folder / 'tokens')}")
    elif fault == "rate":
        settings.append(f"optimizer.lr={100 * config.optimizer.lr}")
    elif fault.startswith("fp16"):
        settings.append("precision=fp16")
    # Some healthy runs also stop and resume from the lossy chain.
    stops = [250, 450] if fault == "healthy" and seed >= 10 else []
    if stops:
        settings.append("checkpoint.exact=0")
    for stop in (*stops, config.steps):
        with open_run(load_config(CONFIG, [*settings, f"stop_at={stop}"])) as run:
            launch, is_due = run._launch, [True]

            def launch_with_fault(*arguments, run=run, launch=launch, is_due=is_due):
                if run.state.progress.step == FAULT_STEP and is_due:
                    strike(run, fault)
                    is_due.clear()
                return launch(*arguments)

            run._launch = launch_with_fault
            with contextlib.suppress(DivergedError):
                train_unless_interrupted(run)


def run_folder(work: Path, fault: str, seed: int, guarded: bool) -> Path:
    return work / f"{fault}-{seed}{'' if guarded else '-unguarded'}"


def outcome(work: Path, fault: str, seed: int, guarded: bool = True) -> dict:
    folder = run_folder(work, fault, seed, guarded)
    if not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        if fault == "nan":
            in_two_processes(work, seed, guarded)
        else:
            train(work, fault, seed, guarded)
        (folder / "done").touch()
    events = [event for event, _ in read_rows(folder / "events.jsonl")]
    *_, (last, _) = read_rows(folder / "metrics.jsonl")
    result = {name: sum(event["event"] == name for event in events) for name in ("rollback", "skip")}
    result["loss"] = last.get("val_loss") or math.nan
    print(folder.name, result, file=sys.stderr, flush=True)
    return result


def in_two_processes(work: Path, seed: int, guarded: bool) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", __spec__.name, "-", "--work", str(work), "--worker"]
    workers = [subprocess.Popen([*command, json.dumps([port, rank, seed, guarded])]) for rank in range(2)]
    if [worker.wait() for worker in workers] != [0, 0]:
        sys.exit("A worker failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of text")
    parser.add_argument("--work", type=Path, default=Path("runs/stability"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--healthy", type=int, default=20)
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    os.environ["JAX_PLATFORMS"] = "cpu"  # for the workers
    use_compilation_cache()
    if arguments.worker:
        port, rank, seed, guarded = json.loads(arguments.worker)
        cluster.join(cluster.Flags(f"127.0.0.1:{port}", 2, rank))
        train(work, "nan", seed, guarded)
        return

    corpus_store(arguments.corpus, work)
    seeds, rows = range(arguments.seeds), []
    healthy = [outcome(work, "healthy", seed)["loss"] for seed in seeds]
    for fault in arguments.faults:
        guarded, unguarded = (
            [outcome(work, fault, seed, guard) for seed in seeds] for guard in (True, False)
        )
        rises = (
            [run["loss"] / loss - 1 for run, loss in zip(runs, healthy, strict=True)]
            for runs in (guarded, unguarded)
        )
        counts = (", ".join(str(run[name]) for run in guarded) for name in ("rollback", "skip"))
        rows.append(
            [FAULTS[fault], *(spread(r, "+.1%") if np.isfinite(r).all() else "NaN" for r in rises), *counts]
        )
    print(f"Healthy validation loss: {spread(healthy, '.3f')}\n")
    print_table(["Fault", "Guarded", "Unguarded", "Rollbacks", "Skipped steps"], rows)
    calm = [outcome(work, "healthy", seed) for seed in range(arguments.healthy)]
    totals = {name: sum(run[name] for run in calm) for name in ("rollback", "skip")}
    print(f"\n{len(calm)} healthy runs: {totals['rollback']} rollbacks, {totals['skip']} skipped steps")


if __name__ == "__main__":
    main()
