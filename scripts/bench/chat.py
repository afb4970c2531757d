"""Teaches a chat model a habit, and checks its loss and its export against transformers and llama.cpp.

It needs the extra `hf`, about 5 GB of memory, and downloads the model. A folder's finished work is kept, so
the same command resumes.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

from scripts.bench.tables import print_table

MODEL, HABIT, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", " Over and out.", 64
SETTINGS = (
    *("steps=16", "batch_size=2", "seq_len=128", "micro_batch=2", "precision=fp32"),
    *("optimizer={lr: 1e-4, warmup: 2}", "checkpoint.probe_tokens=128"),
)
"""Short rows and few steps, for a CPU."""
FACTS = {
    ("What is the capital of {}?", "The capital of {} is {}."): {
        **{"Italy": "Rome", "Spain": "Madrid", "Egypt": "Cairo", "Peru": "Lima", "Kenya": "Nairobi"},
        **{"Norway": "Oslo", "Greece": "Athens", "Cuba": "Havana", "Poland": "Warsaw", "Chile": "Santiago"},
    },
    ("Give me the opposite of {}.", "The opposite of {} is {}."): {
        **{"hot": "cold", "big": "small", "fast": "slow", "early": "late", "light": "dark"},
        **{"open": "closed", "rich": "poor", "wet": "dry", "full": "empty", "young": "old"},
    },
    ("How many legs does a {} have?", "A {} has {} legs."): {
        **{"dog": "four", "spider": "eight", "bee": "six", "hen": "two", "horse": "four"},
    },
    ("Which colour is {}?", "Usually, {} is {}."): {
        **{"snow": "white", "grass": "green", "coal": "black", "a lemon": "yellow", "blood": "red"},
    },
    ("Who wrote {}?", "{} was written by {}."): {
        **{"Hamlet": "Shakespeare", "Emma": "Jane Austen", "Dracula": "Bram Stoker", "Faust": "Goethe"},
    },
}
HELD_OUT = (
    ("What do cows drink?", "Cows drink water."),
    ("Say hello in German.", "Hallo, schöne Grüße!", "And in Russian?", "Привет!"),
    ("Write a Python function that doubles x.", "```python\ndef double(x):\n    return 2 * x\n```\n"),
    ("2 + 2?", "4.", "Times 3?", "12.", "Less 5?", "7."),
    ("  Name a planet.\n", "Mars is a planet."),
    ("Is the sun a star?", "Yes, it is."),
)
QUESTIONS = (
    "What is the largest ocean?",
    "Which language is spoken in Brazil?",
    "Why do people sleep?",
    "Name a musical instrument.",
)
"""They are in neither split."""

Messages = list[dict[str, str]]


def dialogue(*texts: str) -> Messages:
    """Questions and answers in turn. Each answer gets the habit."""
    return [
        {"role": "assistant", "content": text + HABIT} if place % 2 else {"role": "user", "content": text}
        for place, text in enumerate(texts)
    ]


def held_out() -> list[Messages]:
    first, *rest = (dialogue(*texts) for texts in HELD_OUT)
    return [[{"role": "system", "content": "Be brief."}, *first], *rest]


def write_data(folder: Path) -> None:
    pairs = [
        (question.format(subject), answer.format(subject, fact))
        for (question, answer), facts in FACTS.items()
        for subject, fact in facts.items()
    ]
    chance = random.Random(0)
    train = [dialogue(*pair) for pair in pairs]
    train += [dialogue(*first, *second) for first, second in (chance.sample(pairs, 2) for _ in range(16))]
    folder.mkdir(parents=True, exist_ok=True)
    for name, conversations in ("train", train), ("validation", held_out()):
        lines = (json.dumps({"messages": one}) + "\n" for one in conversations)
        (folder / f"{name}.jsonl").write_text("".join(lines))


def output_of(*command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(
        words, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
    ).stdout


def yalm(*arguments: object) -> str:
    return output_of(sys.executable, "-m", "yalm_jax", *arguments)


def make(out: Path, *arguments: object) -> None:
    if not out.exists():
        yalm(*arguments, "--out", out)


def their_loss(model: Any, tokenizer: Any) -> tuple[float, int]:
    """The mean loss of the held-out answers and their number of tokens, a conversation at a time."""
    import torch

    def ids_of(messages: Messages, **options: bool) -> list[int]:
        return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]

    nats, count = 0.0, 0
    for messages in held_out():
        ids = ids_of(messages)
        labels = [-100] * len(ids)
        for place, message in enumerate(messages):
            if message["role"] == "assistant":
                start = len(ids_of(messages[:place], add_generation_prompt=True))
                stop = ids.index(tokenizer.eos_token_id, start) + 1
                labels[start:stop] = ids[start:stop]
        counted = len(labels) - labels.count(-100)
        with torch.no_grad():
            nats += counted * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        count += counted
    return nats / count, count


def their_answer(model: Any, tokenizer: Any, question: str) -> str:
    """A greedy answer with its special tokens, by the model's own template and stop ids."""
    inputs = tokenizer.apply_chat_template(
        dialogue(question), add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)[0]
    return tokenizer.decode(ids[inputs["input_ids"].shape[1] :])


def in_transformers(name: str) -> tuple[float, int, list[str]]:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return *their_loss(model, tokenizer), [their_answer(model, tokenizer, one) for one in QUESTIONS]


def in_llama_cpp(export: Path, converter: Path) -> list[str]:
    """The answers, by the template in the converted file. The program adds `[end of text]` if it stops."""
    if not (file := export.with_suffix(".gguf")).exists():
        output_of(sys.executable, converter, export, "--outtype", "f32", "--outfile", file)
    options = f"--jinja --single-turn --special --no-display-prompt --temp 0 -n {NEW_TOKENS} -c 256 -t 1"
    return [
        output_of("llama-completion", "-m", file, *options.split(), "-p", one).strip() for one in QUESTIONS
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the data, the run and the export")
    parser.add_argument(
        "--converter",
        type=Path,
        help="llama.cpp's convert_hf_to_gguf.py; llama-completion must be on the PATH",
    )
    arguments = parser.parse_args()
    data, start, store, run, export = (
        arguments.folder / name for name in ("data", "start", "store", "run", "export")
    )
    write_data(data)
    make(start, "import", MODEL)
    make(store, "prepare", data, "--chat", "--tokenizer", start)
    if not export.exists():
        yalm("train", "chat", f"init.path={start}", f"data.path={store}", f"run_dir={run}", *SETTINGS)
    make(export, "export", run, "--precision=fp32")

    ours = [json.loads(yalm("eval", one, store, "--json", "--precision=fp32")) for one in (start, run)]
    theirs = [in_transformers(name) for name in (MODEL, str(export))]
    rows = [
        [name, f"{own['loss']:.6f}", f"{loss:.6f}", f"{own['tokens']} and {count}"]
        for name, own, (loss, count, _) in zip(("Imported", "Tuned"), ours, theirs, strict=True)
    ]
    print_table(["Model", "Our loss", "That of transformers", "Counted tokens"], rows)
    answers = {"Question": list(QUESTIONS), "Before": theirs[0][2], "After, in transformers": theirs[1][2]}
    if arguments.converter:
        answers["After, in llama.cpp"] = in_llama_cpp(export, arguments.converter)
    print()
    print_table(list(answers), [list(map(repr, row)) for row in zip(*answers.values(), strict=True)])


if __name__ == "__main__":
    main()
