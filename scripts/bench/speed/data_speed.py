"""The speed and memory of `yalm prepare` beside its bare tokenizer's, and of the stream that a run reads.

The bare tokenizer has all cores, and the texts already in memory. `prepare` is timed as a whole command.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import sentencepiece
import tokenizers

from scripts.bench.tables import print_table
from yalm_jax.data.corpus import Corpus, Source, open_store
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.files import find_files
from yalm_jax.data.prepare.store_writer import FILE_TOKENS
from yalm_jax.data.store import DESCRIPTION
from yalm_jax.data.tokenizer import CORES, HuggingFaceTokenizer, load_tokenizer

BARE_BATCH = 1024
STEP_TOKENS, STEPS = 1 << 19, 20
# A child's ru_maxrss would start at this process's, which holds the whole corpus.
WITH_PEAK = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""
COMMAND = "from yalm_jax.cli import main; main()"
SEEK = """
import sys, time
from yalm_jax.data.corpus import Corpus, Source, open_store
start = time.perf_counter()
stream = Corpus([Source("", 1, open_store(sys.argv[1]))]).stream(1024, 0)
stream.rows(int(sys.argv[2]), 64, 1024)
print(time.perf_counter() - start)
"""


def in_own_process(program: str, *arguments: object) -> tuple[float, float, list[str]]:
    """Its seconds, its peak memory in MB, and what it printed."""
    start, command = time.perf_counter(), [sys.executable, "-c", WITH_PEAK + program, *map(str, arguments)]
    outcome = subprocess.run(command, capture_output=True, text=True)
    if outcome.returncode:
        sys.exit(outcome.stderr)
    *lines, peak = outcome.stdout.splitlines()
    return time.perf_counter() - start, int(peak) * 1024 / 1e6, lines


def write_repeated(texts: list[str], megabytes: int, file: Path) -> list[str]:
    written = []
    with file.open("wb") as out:
        for text in itertools.takewhile(lambda _: out.tell() < megabytes * 1e6, itertools.cycle(texts)):
            out.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")
            written.append(text)
    return written


def bare_encoder(store: Path) -> Callable[[list[str]], object]:
    """The library's quickest call."""
    tokenizer = load_tokenizer(store)
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        model = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.content, num_threads=CORES)
        return model.encode_as_numpy
    model = tokenizers.Tokenizer.from_str(tokenizer.content.decode())
    return model.compile().encode_batch if hasattr(model, "compile") else model.encode_batch_fast


def measure_prepare(texts: list[str], megabytes: int, tokenizer: str, rounds: int, store: Path) -> list[str]:
    file = store.with_suffix(".jsonl")
    written = write_repeated(texts, megabytes, file)
    ours, bare, peaks = [], [], []
    for _ in range(rounds):
        shutil.rmtree(store, ignore_errors=True)
        seconds, peak, _ = in_own_process(COMMAND, "prepare", file, "--tokenizer", tokenizer, "--out", store)
        encode, start = bare_encoder(store), time.perf_counter()
        for first in range(0, len(written), BARE_BATCH):
            encode(written[first : first + BARE_BATCH])
        ours, bare, peaks = [*ours, seconds], [*bare, time.perf_counter() - start], [*peaks, peak]
    file.unlink()
    speeds = (f"{megabytes / statistics.median(seconds):.1f}" for seconds in (ours, bare))
    share = statistics.median(theirs / own for own, theirs in zip(ours, bare, strict=True))
    return [f"{megabytes} MB", *speeds, f"{share:.0%}", f"{max(peaks):.0f} MB"]


def stream_speed(store: Path, length: int, sources: int) -> float:
    corpus = Corpus([Source(str(n), 1 + 2 * n, open_store(str(store))) for n in range(sources)])
    stream, start = corpus.stream(length, 0), time.perf_counter()
    for step in range(STEPS):
        stream.rows(step * STEP_TOKENS, STEP_TOKENS // length, length)
    return STEPS * STEP_TOKENS / (time.perf_counter() - start)


def stretch(store: Path, tokens: int, out: Path) -> Path:
    """A store of any size on no disk space: each of its files is a link to the first of `store`."""
    shutil.copytree(store, out, ignore=shutil.ignore_patterns("c"))
    (out / "train/c").mkdir()
    for number in range(-(-tokens // FILE_TOKENS)):
        os.symlink(store / "train/c/0", out / f"train/c/{number}")
    array, description = (json.loads((out / name).read_bytes()) for name in ("train/zarr.json", DESCRIPTION))
    array["shape"], description["train"]["tokens"] = [tokens], tokens
    (out / "train/zarr.json").write_text(json.dumps(array))
    (out / DESCRIPTION).write_text(json.dumps(description))
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of JSON Lines, which is repeated to each size")
    parser.add_argument("--tokenizer", help="by default, 32,000 pieces trained on the corpus")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500], help="the last 200 or more")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--tokens", type=float, nargs="+", default=[1e9, 1e12], help="of the stretched stores"
    )
    arguments = parser.parse_args()
    files = [file for file in find_files([arguments.corpus]) if file.suffix != ".md"]
    texts = list(Reader().texts(files))
    with tempfile.TemporaryDirectory(prefix="yalm-data-") as scratch:
        store, tokenizer = Path(scratch, "tokens"), arguments.tokenizer or f"{scratch}/vocabulary"
        if not arguments.tokenizer:
            seconds, peak, _ = in_own_process(COMMAND, "prepare", *files, "--out", tokenizer)
            print(f"The corpus once, with training its vocabulary: {seconds:.0f} s, {peak:.0f} MB\n")
        rows = [measure_prepare(texts, n, tokenizer, arguments.rounds, store) for n in arguments.megabytes]
        print_table(["Input", "prepare, MB/s", "Bare, MB/s", "Share", "Peak memory"], rows)
        print()
        rows = []
        for tokens in map(int, arguments.tokens):
            large = stretch(store, tokens, Path(scratch, str(tokens)))
            for position in (0, 10**15):
                _, peak, (seconds,) = in_own_process(SEEK, large, position)
                rows.append(
                    [f"{tokens:.0e}", f"{position:.0e}", f"{1e3 * float(seconds):.0f}", f"{peak:.0f} MB"]
                )
        print_table(["Tokens", "Position", "ms to open and read 64 rows", "Peak memory"], rows)
        print()
        cases = itertools.product(
            {"the last": store, f"{tokens:.0e}": large}.items(), (256, 1024, 2048), (1, 2)
        )
        rows = [
            [name, str(length), str(sources), f"{stream_speed(folder, length, sources) / 1e6:.1f}"]
            for (name, folder), length, sources in cases
        ]
        print_table(["Store", "Length", "Sources", "M tokens/s"], rows)


if __name__ == "__main__":
    main()
