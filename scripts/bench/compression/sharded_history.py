"""Compresses one small Llama's history in each sharded layout, and has its library resume from an export.

    python -m scripts.bench.compression.sharded_history CORPUS [--layouts plain,torchtitan,fsdp,zero2,zero3]

Two processes train. `sharded_trainer` lists the layouts, some of which need their library installed.
"""

import argparse
import functools
import json
from pathlib import Path

import numpy as np
import torch
import transformers

from scripts.bench.compression import sharded_trainer
from scripts.bench.compression.protocol import VOCABULARY
from scripts.bench.compression.trainer_history import read_rows, size_of, yalm
from scripts.bench.tables import print_table

RANKS, CHECKPOINTS = 2, 8
UNDER_FSDP = ("plain", "torchtitan", "fsdp", "olmo")
"""One run saves in all of these."""
SIZES = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 2, "num_attention_heads": 4}


def write_data(arguments: argparse.Namespace, work: Path) -> None:
    steps, held_out = CHECKPOINTS * arguments.every, 128
    rows = np.array([row["input_ids"] for row in read_rows(arguments, held_out + steps * arguments.batch)])
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **SIZES)
    config.architectures = ["LlamaForCausalLM"]
    for folder in (work, *(work / layout for layout in arguments.layouts)):
        config.save_pretrained(folder)  # so that every series is probed
    np.save(work / "held_out.npy", rows[:held_out])
    np.save(work / "batches.npy", rows[held_out:].reshape(steps, arguments.batch, -1))


def run(work: Path, layouts: list[str], every: int, resume: int = 0) -> None:
    """One rank's part of a run, which saves in all these layouts or else resumes from one."""
    trainer = sharded_trainer.trainer_for(layouts[0], transformers.LlamaConfig.from_pretrained(work))
    batches, held_out = (torch.from_numpy(np.load(work / f"{name}.npy")) for name in ("batches", "held_out"))
    if resume:
        trainer.load(layouts[0], work / f"{layouts[0]}-back", resume)
    for step in range(resume + every, len(batches) + 1, every):
        sharded_trainer.train(trainer, batches, range(step - every + 1, step + 1), every // 2)
        for layout in () if resume else layouts:
            trainer.save(layout, work / layout, step)
    with torch.no_grad():
        loss = float(trainer.loss(held_out))
    if torch.distributed.get_rank() == 0:
        with (work / "losses.jsonl").open("a") as losses:
            print(json.dumps({"layouts": layouts, "resume": resume, "loss": loss}), file=losses)


def final_losses(work: Path) -> dict[tuple[str, bool], float]:
    """By layout, and by whether the run was resumed."""
    file = work / "losses.jsonl"
    jobs = list(map(json.loads, file.read_text().splitlines())) if file.exists() else []
    return {(layout, job["resume"] > 0): job["loss"] for job in jobs for layout in job["layouts"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with en.jsonl.gz")
    parser.add_argument("--work", type=Path, default=Path("runs/sharded-history"), help="its runs are reused")
    parser.add_argument("--layouts", type=lambda text: text.split(","), default="plain,torchtitan,fsdp")
    for name, default in {"every": 30, "batch": 8, "length": 64, "resume-at": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.set_defaults(model=None)
    arguments = parser.parse_args()
    work, every, layouts = arguments.work.absolute(), arguments.every, arguments.layouts

    if untrained := [layout for layout in layouts if (layout, False) not in final_losses(work)]:
        write_data(arguments, work)
        runs = [[layout] for layout in untrained if layout not in UNDER_FSDP]
        for own in filter(None, [*runs, [layout for layout in untrained if layout in UNDER_FSDP]]):
            sharded_trainer.on_ranks(RANKS, own, functools.partial(run, work, own, every))
    resumed = arguments.resume_at * every
    for layout in layouts:
        small, back = work / f"{layout}-small", work / f"{layout}-back"
        yalm("ckpt", "compress", work / layout, "--out", small, "--exact=0")
        yalm("ckpt", "export", small, "--out", back, "--format=original", f"--steps={resumed}")
        sharded_trainer.on_ranks(RANKS, [layout], functools.partial(run, work, [layout], every, resumed))

    rows, losses = [], final_losses(work)
    parameters = transformers.LlamaForCausalLM(
        transformers.LlamaConfig.from_pretrained(work)
    ).num_parameters()
    for layout in layouts:
        before, after = size_of(work / layout), size_of(work / f"{layout}-small")
        unbroken, loss = losses[layout, False], losses[layout, True]
        sizes = (
            f"{before / 1e6:.1f} MB",
            f"{after / 1e6:.2f} MB",
            f"{12 * parameters * CHECKPOINTS / after:.1f}×",
        )
        rows.append([layout, *sizes, f"{unbroken:.4f}", f"{loss / unbroken - 1:+.2%}"])
    print_table(
        ["Layout", "Source", "History", "Against 12 bytes", "Final loss", f"Resumed at {resumed}"], rows
    )


if __name__ == "__main__":
    main()
