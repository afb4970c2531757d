"""Continues an open model on English prose with `yalm train`, and measures its history on other texts too.

KL is from each true step's predictions to the restored one's, on the texts of `real_models`. `Moved` is the
KL on prose to the true step before.
"""

import argparse
import itertools
import logging
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import transformers

from scripts.bench.compression.protocol import train_unless_interrupted
from scripts.bench.compression.real_models import BASE, KINDS, LENGTH, texts
from scripts.bench.compression.trainer_history import CHECKPOINTS
from scripts.bench.tables import print_table
from yalm_jax.cli.import_model import import_model
from yalm_jax.cli.prepare import prepare
from yalm_jax.config.parse import load_config
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.history import CHAIN, EXACT_COPY
from yalm_jax.excp.tools.inventory import take_inventory
from yalm_jax.train.launch import open_run
from yalm_jax.train.loop import Trainer

SETTINGS = [
    *("precision=fp32", "batch_size=2", "seq_len=128", "micro_batch=2", "eval={every: 100000, tokens: 1024}"),
    f"checkpoint={{exact: {CHECKPOINTS}, probe_tokens: 2048, minutes: null}}",
    *("guard.enabled=false", "watchdog.seconds=0"),
]


def measure(run: Trainer, rows: dict[str, list[list[int]]], every: int) -> None:
    predict = jax.jit(lambda params, ids: jax.nn.log_softmax(run.programs.model.bind(params)(ids[None])[0]))

    def params(step: int, item: str) -> Any:
        target = {"params": run.programs.abstract_state["params"]}
        return restore_item(f"{run.folder.checkpoints}/{step}/{item}", target)["params"]

    def kl(true: Any, other: Any, kind: str) -> str:
        each = []
        for ids in rows[kind]:
            ours, theirs = (predict(one, jnp.array(ids + [0] * (LENGTH - len(ids)))) for one in (true, other))
            each.append((jnp.exp(ours) * (ours - theirs)).sum(-1)[: len(ids)])
        return f"{jnp.concatenate(each).mean():.2g}"

    entries = [entry for entry in take_inventory(run.folder.checkpoints).checkpoints if entry.item == CHAIN]
    table = []
    for before, entry in list(itertools.pairwise(entries))[::-every][::-1]:
        true, restored = params(entry.step, EXACT_COPY), params(entry.step, CHAIN)
        moved = kl(true, params(before.step, EXACT_COPY), KINDS[0])
        figures = f"{8 * entry.bytes / entry.parameters:.2f}", f"{entry.error:.1%}", moved
        table.append([str(entry.step), *figures, *(kl(true, restored, kind) for kind in KINDS)])
    print_table(["Step", "Bits", "Worst tensor", "Moved", *KINDS], table)
    ratio = 12 * sum(entry.parameters for entry in entries) / sum(entry.bytes for entry in entries)
    print(f"The history is {ratio:.1f}× smaller. Its first step takes {entries[0].bytes / 1e6:.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with en.jsonl.gz and ru.jsonl.gz")
    parser.add_argument("--work", type=Path, default=Path("runs/real-models"))
    parser.add_argument("--model", default=BASE)
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--interval", type=int, default=5, help="steps between checkpoints")
    parser.add_argument("--every", type=int, default=1, help="measure one step in so many")
    arguments = parser.parse_args()
    logging.getLogger("yalm_jax").setLevel(logging.ERROR)
    if not ((work := arguments.work.absolute()) / "model").exists():
        import_model(arguments.model, str(work / "model"))
    if not (work / "tokens").exists():
        prepare([str(arguments.corpus / "en.jsonl.gz")], str(work / "tokens"), tokenizer=str(work / "model"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    rows = {
        kind: [ids[:LENGTH] for ids in tokenizer(passages)["input_ids"]]
        for kind, passages in texts(arguments.corpus, work).items()
    }
    settings = [f"run_dir={work / 'run'}", f"init.path={work / 'model'}", f"data.path={work / 'tokens'}"]
    settings += [f"steps={CHECKPOINTS * arguments.interval}", f"checkpoint.every={arguments.interval}"]
    settings += [f"optimizer={{lr: {arguments.lr}, warmup: {arguments.interval}}}"]
    with open_run(load_config("continue", [*SETTINGS, *settings])) as run:
        train_unless_interrupted(run)
        measure(run, rows, arguments.every)


if __name__ == "__main__":
    main()
