"""Compresses twelve checkpoints of transformers' own `Trainer`, and resumes it from an export.

    python -m scripts.bench.compression.trainer_history CORPUS [--model HuggingFaceTB/SmolLM2-135M ...]

Without --model, a small Llama with tied weights is trained from scratch.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers

from scripts.bench.compression.protocol import VOCABULARY
from scripts.bench.tables import print_table
from yalm_jax.data.tokenizer import train_tokenizer

CHECKPOINTS = 12
SMALL = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 4, "num_attention_heads": 4}
MEASURED = """
import sys
from yalm_jax.cli import main
try:
    main(sys.argv[1:])
finally:
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def read_rows(arguments: argparse.Namespace, count: int) -> list[dict[str, Any]]:
    with gzip.open(arguments.corpus / "en.jsonl.gz") as lines:
        texts = [json.loads(line)["text"] for line in lines][: count * arguments.length // 2000 + 100]
    if arguments.model:
        documents = transformers.AutoTokenizer.from_pretrained(arguments.model)(texts)["input_ids"]
    else:
        documents = train_tokenizer(texts[:200], VOCABULARY).encode(texts)
    tokens = np.concatenate(documents).astype(np.int64)
    rows = tokens[: tokens.size - tokens.size % arguments.length].reshape(-1, arguments.length)
    return [{"input_ids": row, "labels": row} for row in np.random.default_rng(0).permutation(rows)[:count]]


def train(arguments: argparse.Namespace, folder: Path, resume: Path | None = None) -> float:
    """The final loss on held-out rows."""
    torch.manual_seed(0)
    if arguments.model:
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    else:
        config = transformers.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **SMALL)
        model = transformers.LlamaForCausalLM(config)
    steps, held_out = CHECKPOINTS * arguments.every, arguments.held_out // arguments.length
    rows = read_rows(arguments, held_out + steps * arguments.batch)
    options = transformers.TrainingArguments(
        str(folder),
        max_steps=steps,
        save_steps=arguments.every,
        save_strategy="no" if resume else "steps",
        learning_rate=arguments.lr,
        warmup_steps=arguments.every // 2,
        per_device_train_batch_size=arguments.batch,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model) if arguments.model else None
    trainer = transformers.Trainer(
        model,
        options,
        transformers.default_data_collator,
        train_dataset=rows[held_out:],
        eval_dataset=rows[:held_out],
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer.evaluate()["eval_loss"]


def yalm(*arguments: object, setup: str = "") -> tuple[float, float]:
    """Runs a command after some code, and gives its CPU seconds and its peak memory in MB."""
    start = sum(os.times()[2:4])
    output = subprocess.check_output(
        [sys.executable, "-c", setup + MEASURED, *map(str, arguments)], text=True
    )
    print(output, file=sys.stderr)
    return sum(os.times()[2:4]) - start, int(output.split()[-1]) / 1024


def size_of(folder: Path) -> int:
    return sum(
        {file.stat().st_ino: file.stat().st_size for file in folder.rglob("*") if file.is_file()}.values()
    )


def compress(source: Path, name: str) -> list[str]:
    out = source.with_name(f"{source.name}-small")
    seconds, memory = yalm("ckpt", "compress", source, "--out", out, "--exact=0")
    first = size_of(min(out.iterdir(), key=lambda step: int(step.name)))
    step, delta = size_of(source) / CHECKPOINTS, (size_of(out) - first) / (CHECKPOINTS - 1)
    ratios = (f"{ratio:.1f}×" for ratio in (size_of(source) / size_of(out), step / delta))
    return [name, f"{step / 1e6:,.0f} MB", *ratios, f"{seconds:.0f} s", f"{memory:.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with en.jsonl.gz")
    parser.add_argument("--work", type=Path, default=Path("runs/trainer-history"), help="an empty folder")
    parser.add_argument("--model")
    parser.add_argument("--lr", type=float, default=2e-3)
    for name, default in {"every": 50, "batch": 16, "length": 128, "held-out": 65536, "resume-at": 6}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    work, resumed = arguments.work.absolute(), arguments.resume_at * arguments.every

    unbroken = train(arguments, work / "run")
    rows = [compress(work / "run", "The Trainer's folder")]
    (work / "bf16").mkdir()
    for folder in (work / "run").glob("checkpoint-*"):
        weights = safetensors.torch.load_file(folder / "model.safetensors")
        narrow = {name: weight.to(torch.bfloat16) for name, weight in weights.items()}
        safetensors.torch.save_file(narrow, work / "bf16" / f"{folder.name}.safetensors")
    rows.append(compress(work / "bf16", "Its weights alone, in bf16"))
    print_table(["Source", "A step", "Whole folder", "Mean delta", "CPU time", "Peak memory"], rows)

    yalm(
        "ckpt",
        "export",
        work / "run-small",
        "--out",
        work / "back",
        "--format=original",
        f"--steps={resumed}",
    )
    loss = train(arguments, work / "resumed", work / f"back/checkpoint-{resumed}")
    print(f"Final loss {unbroken:.4f}, and {loss:.4f} ({loss / unbroken - 1:+.2%}) from step {resumed}.")


if __name__ == "__main__":
    main()
