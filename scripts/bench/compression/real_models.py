"""Compresses series of real models with `yalm ckpt compress`, and measures each restored step with PyTorch.

    python -m scripts.bench.compression.real_models CORPUS [--series instruct noise:EleutherAI/pythia-70m ...]

A series is `instruct`, which is SmolLM2-135M and then its Instruct version; `noise:MODEL`, which is a model
with 30% noise and then the model itself; or a folder of steps, such as `trainer_history` leaves. `:blind`
after the first two removes the config, so that the model is not probed. KL is from the true step's
predictions to the restored one's.
"""

import argparse
import functools
import gzip
import inspect
import itertools
import json
import shutil
import statistics
import tempfile
import textwrap
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors.torch
import torch
import transformers

from scripts.bench.compression.trainer_history import size_of, yalm
from scripts.bench.tables import print_table
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.tools.inventory import take_inventory

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, LENGTH, NOISE = 4, 256, 0.3
KINDS = ("Prose", "Code", "Russian", "Chat")
QUESTIONS = (
    "Why is the sky blue, and why are sunsets red?",
    "Write a polite note to my neighbour about a dog that barks at night.",
    "I have eggs, rice and two carrots. What can I cook, and how?",
    "Explain to a child how a bank makes money.",
)


def download(name: str) -> Path:
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))


def load(folder: Path) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def texts(corpus: Path, work: Path) -> dict[str, list[str]]:
    """A few passages of each kind. The chats' answers are SmolLM2-135M-Instruct's own."""

    def documents(name: str) -> list[str]:
        with gzip.open(corpus / name) as lines:
            return [json.loads(line)["text"][:4000] for line in lines][-ROWS:]

    if not (file := work / "texts.json").exists():
        tokenizer, model = transformers.AutoTokenizer.from_pretrained(INSTRUCT), load(download(INSTRUCT))
        chats = []
        for question in QUESTIONS:
            turns = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
            chats.append(tokenizer.decode(model.generate(**prompt, max_new_tokens=120)[0]))
        code = [inspect.getsource(module)[6000:10000] for module in (argparse, shutil, statistics, textwrap)]
        found = documents("en.jsonl.gz"), code, documents("ru.jsonl.gz"), chats
        file.write_text(json.dumps(dict(zip(KINDS, found, strict=True))))
    return json.loads(file.read_text())


def make_series(name: str, folder: Path) -> list[Path]:
    """Writes two steps, and returns the folders of their true models."""
    kind, *options = name.split(":")
    models = [download(BASE), download(INSTRUCT)] if kind == "instruct" else [download(options[0])] * 2
    for number, model in enumerate(models, 1):
        (step := folder / f"checkpoint-{number}").mkdir(parents=True)
        for file in model.iterdir():
            if file.suffix == ".safetensors" or "blind" not in options:
                shutil.copy(file, step)
    if kind == "noise":
        torch.manual_seed(0)
        weights = safetensors.torch.load_file(file := folder / "checkpoint-1/model.safetensors")
        for key, weight in weights.items():
            if key.endswith("weight") and weight.ndim == 2:
                weight += NOISE * weight.float().std() * torch.randn(weight.shape)
        safetensors.torch.save_file(weights, file, {"format": "pt"})
    return models


@torch.no_grad()
def divergences(true: Path, step: Path, passages: dict[str, list[str]]) -> list[float]:
    """The KL on each kind of text, from the model in a folder to that of a compressed step."""
    model, restored, checkpoint = load(true), load(true), Checkpoint(f"{step}/default")
    parameters = dict(restored.named_parameters())
    for path in checkpoint.manifest.weights():
        own = parameters.get(path[-1], parameters.get(f"{restored.base_model_prefix}.{path[-1]}"))
        if own is not None:
            own.copy_(torch.from_numpy(checkpoint.read(path).astype(np.float32)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(true)

    def per_token(text: str) -> torch.Tensor:
        ids = tokenizer(text, return_tensors="pt")["input_ids"][:, :LENGTH]
        ours, theirs = (each(ids).logits[0].log_softmax(-1) for each in (model, restored))
        return (ours.exp() * (ours - theirs)).sum(-1)

    return [float(torch.cat(list(map(per_token, passages[kind]))).mean()) for kind in KINDS]


def measure(name: str, arguments: argparse.Namespace, passages: dict[str, list[str]]) -> list[list[str]]:
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        source, out = Path(name), Path(scratch) / "history"
        if source.is_dir():
            models = sorted(source.glob("checkpoint-*"), key=lambda step: int(step.name.split("-")[1]))
        else:
            models = make_series(name, source := Path(scratch) / "source")
        options = ["--exact=0", *arguments.options.split()]
        seconds, memory = yalm("ckpt", "compress", source, "--out", out, *options)
        entries, rows = take_inventory(str(out)).checkpoints, []
        for number, (model, entry) in enumerate(zip(models, entries, strict=True)):
            is_noise = name.startswith("noise") and number == 0
            is_wanted = not is_noise and (len(entries) - 1 - number) % arguments.every == 0
            if entry.error and is_wanted:
                kls = (f"{kl:.4f}" for kl in divergences(model, out / str(entry.step), passages))
                rows.append([name, str(entry.step), f"{8 * entry.bytes / entry.parameters:.2f}", *kls])
        speed = sum(entry.parameters for entry in entries) / seconds
        ratio = size_of(source) / size_of(out)
        print(f"{name}: {ratio:.1f}×, {speed / 1e6:.1f}M weights a CPU second, {memory:.0f} MB", flush=True)
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with en.jsonl.gz and ru.jsonl.gz")
    parser.add_argument("--work", type=Path, default=Path("runs/real-models"))
    parser.add_argument("--series", nargs="+", default=["instruct", "instruct:blind", f"noise:{BASE}"])
    parser.add_argument("--options", default="", help="more for the command")
    parser.add_argument("--every", type=int, default=1, help="measure one step in so many")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    each = functools.partial(measure, arguments=arguments, passages=texts(arguments.corpus, arguments.work))
    print_table(["Series", "Step", "Bits", *KINDS], list(itertools.chain(*map(each, arguments.series))))


if __name__ == "__main__":
    main()
