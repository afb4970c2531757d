"""Healthy runs on awkward data, which the guard must leave alone.

A run in which the guard skipped nothing and never went back took an unguarded run's steps. Any other is
trained again without the guard. Results are kept in --work, so the same command goes on where it stopped.
"""

import argparse
import itertools
import json
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import yalm_jax
from scripts.bench.stability.rescue import CONFIG
from scripts.bench.tables import print_table
from yalm_jax.convert.hf.importing import import_model
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.tokenizer import load_tokenizer, train_tokenizer

VOCAB_SIZE, CODE_VOCAB_SIZE, CHARS, CODE_CHARS, DOCUMENT_CHARS = 512, 2048, 3_000_000, 30_000_000, 4000
OPEN_MODEL = "HuggingFaceTB/SmolLM2-135M"
QUIET = "eval.every=10000", "checkpoint={every: 500, codec: lossless}"
CODE = "data.path=WORK/code"


def small(*settings: str) -> list[str]:
    return [str(CONFIG), *settings]


def small_batches(rows: int, data: str) -> list[str]:
    return small(data, f"batch_size={rows}", "curriculum=[]", "steps=3000", "optimizer.lr=5e-3")


def english_with(source: str, weights: tuple[int, int]) -> str:
    sources = zip(("english", source), weights, strict=True)
    return f"data.sources={json.dumps([{'path': f'WORK/{name}', 'weight': one} for name, one in sources])}"


RUNS = {
    "rare-source": small(english_with("russian", (399, 1)), "batch_size=8", "curriculum=[]", "steps=1500"),
    "rare-source-batch-1": small_batches(1, english_with("russian", (99, 1))),
    "rare-documents-batch-2": small_batches(2, "data.path=WORK/sprinkled"),
    "easy-source-batch-1": small_batches(1, english_with("repetitive", (19, 1))),
    "code-batch-1": small_batches(1, CODE),
    "code-short-rows": small(
        CODE, "seq_len=256", "batch_size=8", "curriculum=[{until: 400, batch_size: 8, seq_len: 32}]"
    ),
    "changing-mixture": small(
        english_with("russian", (1, 0)),
        "data.schedule=[{after: 200, weights: [0, 1]}, {after: 400, weights: [9, 1]}]",
    ),
    "sorted-corpus": small("data.path=WORK/sorted"),
    "many-epochs": small("data.path=WORK/little"),
    "code-adamw": small(CODE, "steps=1500", "optimizer={name: adamw, lr: 3e-3}"),
    "code-muon": small(CODE, "steps=1500", "optimizer={name: muon, lr: 5e-3}"),
    "quickstart-code": [
        "quickstart",
        *("data={stdlib_chars: 0, stdlib_vocab: 0, path: WORK/library}", "steps=2000", "cpu_devices=1"),
    ],
    "smollm2-continued": [
        "continue",
        *("init.path=WORK/smollm2", "data.path=WORK/smollm2-text", "precision=fp32", "eval.tokens=1024"),
        *("batch_size=4", "seq_len=64", "micro_batch=4", "steps=80", "optimizer.warmup=10"),
    ],
}
"""Each run's config and settings."""


def first(texts: Iterable[str], chars: int) -> list[str]:
    """Short documents from the start of these texts, with about so many characters in all."""
    pieces = (text[at : at + DOCUMENT_CHARS] for text in texts for at in range(0, len(text), DOCUMENT_CHARS))
    return list(itertools.islice(pieces, chars // DOCUMENT_CHARS))


def source_files(library: Path) -> Iterator[str]:
    return (file.read_text("utf-8", "replace") for file in sorted(library.rglob("*.py")))


def make_stores(corpus: Path, library: Path, work: Path) -> None:
    english, russian = (first(Reader().texts([corpus / f"{name}.jsonl.gz"]), CHARS) for name in ("en", "ru"))
    code = first(source_files(library), CODE_CHARS)
    some_code = code[:: CODE_CHARS // CHARS]
    tokenizer = train_tokenizer(english + russian + some_code, VOCAB_SIZE)
    texts = {
        "english": english,
        "russian": russian,
        "code": some_code,
        "repetitive": [f"{number} " + "ha " * 1000 for number in range(100)],
        "sprinkled": english + russian[: len(english) // 100],
        "sorted": english + some_code + russian,
        "little": english[:20],
    }
    for name, documents in texts.items():
        store_texts(documents, tokenizer, work / name, 0.05)
    store_texts(code, train_tokenizer(some_code, CODE_VOCAB_SIZE), work / "library", 0.01)
    import_model(OPEN_MODEL, str(work / "smollm2"))
    # So little that the model goes through it several times, and may learn it by heart.
    store_texts(english[:9], load_tokenizer(str(work / "smollm2")), work / "smollm2-text", 0.15)


def outcome(work: Path, name: str, seed: int, is_guarded: bool = True) -> dict:
    folder = work / f"run-{name}-{seed}{'' if is_guarded else '-unguarded'}"
    if not (record := folder.with_suffix(".json")).exists():
        shutil.rmtree(folder, ignore_errors=True)
        config, *settings = (text.replace("WORK", str(work / "inputs")) for text in RUNS[name])
        settings += [*QUIET, f"run_dir={folder}", f"seed={seed}", f"guard.enabled={is_guarded}"]
        rows: list[dict] = []
        result = yalm_jax.fit(config, *settings, on_step=rows.append)
        if result.signal:
            sys.exit(128 + result.signal)
        figures = {
            "steps": result.step,
            "loss": result.val_loss,
            "rollbacks": result.rollbacks,
            "skipped": sum(row["skipped"] for row in rows),
            "logit": max(float(row["thermometers"]["attention_logit_max"].max()) for row in rows),
        }
        record.write_text(json.dumps(figures))
    print(folder.name, record.read_text(), file=sys.stderr, flush=True)
    return json.loads(record.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with en.jsonl.gz and ru.jsonl.gz")
    parser.add_argument("library", type=Path, help="a folder with a large Python library's source")
    parser.add_argument("--work", type=Path, default=Path("runs/healthy"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    if not (work / "inputs/smollm2-text").exists():
        shutil.rmtree(work / "inputs", ignore_errors=True)
        make_stores(arguments.corpus, arguments.library, work / "inputs")
    rows = []
    for name in arguments.runs:
        run = outcome(work, name, arguments.seed)
        has_acted = run["skipped"] or run["rollbacks"]
        free = outcome(work, name, arguments.seed, is_guarded=False) if has_acted else run
        cost = f"{run['loss'] / free['loss'] - 1:+.2%}" if has_acted else "the same steps"
        figures = f"{run['steps']:,}", f"{run['loss']:.3f}", f"{run['logit']:,.0f}"
        rows.append([name, *figures, str(run["skipped"]), str(run["rollbacks"]), cost])
    header = "Run", "Steps", "Validation loss", "Largest logit", "Skipped", "Rollbacks", "Against no guard"
    print_table(header, rows)


if __name__ == "__main__":
    main()
