"""Continues pre-training an open model, unbroken and with two resumes from each codec's compressed chain.

KL is from each true step's predictions to the restored one's, on held-out text that the probe never sees.
Results are kept in the work folder, so several calls can share the codecs out, one to a core.
"""

import argparse
import json
import logging
import statistics
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from scripts.bench.compression.protocol import UNBROKEN, Result, train_unless_interrupted
from scripts.bench.tables import print_table
from yalm_jax.cli.import_model import import_model
from yalm_jax.cli.prepare import prepare
from yalm_jax.config.parse import load_config
from yalm_jax.excp.history import CHAIN
from yalm_jax.excp.tools.export import replay
from yalm_jax.excp.tools.inventory import take_inventory
from yalm_jax.train.launch import open_run
from yalm_jax.train.loop import Trainer
from yalm_jax.train.saving.saver import Saver

CHECKPOINTS, RESUMES = 12, 2
KL_TOKENS, FINAL_TOKENS, NEW_TOKENS = 1024, 16_384, 12
SETTINGS = [
    *("precision=fp32", "batch_size=3", "seq_len=256", "micro_batch=3", "model.scan=false"),
    *(
        "optimizer={lr: 1e-5, warmup: 10}",
        "eval={every: 100000, tokens: 1024}",
        "checkpoint={exact: 0, probe_tokens: 2048}",
    ),
    *("guard.enabled=false", "watchdog.seconds=0"),  # a rollback would hide what a lossy resume costs
]
PROMPTS = "And the LORD said unto", "The capital of France is", "Он посмотрел на"


def train(work: Path, codec: str, steps: int) -> Result:
    """Trains one run. The true weights of its checkpoints are kept beside it, to compare them with."""
    folder, save = work / codec, Saver.save
    settings = [*SETTINGS, f"run_dir={folder}", f"init.path={work / 'model'}", f"data.path={work / 'tokens'}"]
    settings += [f"steps={steps}", f"checkpoint.every={steps // CHECKPOINTS}"]
    settings += [f"checkpoint.codec={codec.replace(UNBROKEN, 'lossless')}"]

    def save_and_keep(saver: Saver, step: int, state: Any) -> None:
        if codec != UNBROKEN:
            np.savez(work / f"{codec}-{step}.npz", *jax.tree.leaves(state["params"]))
        save(saver, step, state)

    def launch(stop_at: int) -> Any:
        return open_run(load_config("continue", [*settings, f"stop_at={stop_at}"]))

    with mock.patch.object(Saver, "save", save_and_keep):
        for part in range(1, 0 if codec == UNBROKEN else RESUMES + 1):
            with launch(steps * part // (RESUMES + 1)) as run:
                train_unless_interrupted(run)
        with launch(steps) as run:
            start = describe(run, run.state.arrays["params"]) if codec == UNBROKEN else None
            train_unless_interrupted(run)
            result = {"start": start, "trained": describe(run, run.state.arrays["params"])}
            return result if codec == UNBROKEN else result | measure_chain(run, work, codec)


def describe(run: Trainer, params: Any) -> Result:
    """The held-out loss of some weights, and their greedy answers."""
    corpus, programs = run.setup.corpus, run.programs
    prompts = corpus.tokenizer.encode(PROMPTS)
    rows, starts = np.arange(len(prompts)), np.array([len(prompt) for prompt in prompts])
    tokens = np.array([np.pad(prompt, (0, starts.max() + NEW_TOKENS - len(prompt))) for prompt in prompts])
    choose = jax.jit(lambda params, tokens: programs.model.bind(params)(tokens).argmax(-1))
    for ends in starts + np.arange(NEW_TOKENS)[:, None]:
        tokens[rows, ends] = choose(params, tokens)[rows, ends - 1]
    held_out = programs.batcher.place(*corpus.rows("validation", run.config.seq_len, FINAL_TOKENS))
    answers = [
        corpus.tokenizer.decode(row[start:][:NEW_TOKENS]) for row, start in zip(tokens, starts, strict=True)
    ]
    return {"loss": float(programs.evaluate(params, held_out)), "answers": answers}


def measure_chain(run: Trainer, work: Path, codec: str) -> Result:
    resumes = [event["kind"] for event in run.folder.events.rows() if event["event"] == "resume"]
    if resumes != ["delta"] * RESUMES:
        raise SystemExit(f"{run.folder.address} has resumed from {resumes}. Delete it, and train it again.")
    layout, inventory = jax.tree.structure(run.state.arrays["params"]), take_inventory(run.folder.checkpoints)
    tokens = run.setup.corpus.rows("validation", run.config.seq_len, KL_TOKENS)[0]
    predict = jax.jit(lambda params: jax.nn.log_softmax(run.programs.model.bind(params)(tokens)))

    def kl(true: jax.Array, other: jax.Array) -> float:
        return float((jnp.exp(true) * (true - other)).sum(-1).mean())

    rows, before = [], None
    directories = (f"{run.folder.checkpoints}/{entry.step}/{CHAIN}" for entry in inventory.checkpoints)
    for entry, (restored, _) in zip(
        inventory.checkpoints, replay(directories, weights_only=True), strict=True
    ):
        true = predict(layout.unflatten(np.load(work / f"{codec}-{entry.step}.npz").values()))
        if before is not None:  # the first step is exact
            figures = {"kl": kl(true, predict(restored["params"])), "previous": kl(true, before)}
            rows.append(figures | {"step": entry.step, "bytes": entry.bytes})
        before = true
    ratios = {"delta": inventory.mean_delta_ratio, "folder": inventory.folder_ratio}
    return ratios | {"steps": rows, "restored": describe(run, restored["params"])}


def print_results(results: dict[str, Result]) -> None:
    unbroken = results.pop(UNBROKEN)
    rows = [
        [
            *(codec, f"{result['delta']:.3g}×", f"{result['folder']:.3g}×"),
            "{:.2g}, at most {:.2g}".format(
                *(f([row["kl"] for row in result["steps"]]) for f in (statistics.median, max))
            ),
            f"{min(row['previous'] / row['kl'] for row in result['steps']):.2g}×",
            f"{result['trained']['loss'] / unbroken['trained']['loss'] - 1:+.2%}",
        ]
        for codec, result in results.items()
    ]
    print_table(["Codec", "Mean delta", "Folder", "KL", "Nearer, at least", "Final loss"], rows)
    models = {"Pretrained": unbroken["start"], "Unbroken": unbroken["trained"]}
    models |= {
        f"{codec}, {key}": result[key] for codec, result in results.items() for key in ("trained", "restored")
    }
    rows = [
        [
            name,
            f"{model['loss']:.4f}",
            *(json.dumps(answer, ensure_ascii=False) for answer in model["answers"]),
        ]
        for name, model in models.items()
    ]
    print_table(["Model", "Held-out loss", *PROMPTS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of JSON Lines files")
    parser.add_argument("--work", type=Path, default=Path("runs/pythia"))
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--steps", type=int, default=192, help=f"a multiple of {CHECKPOINTS}")
    parser.add_argument("--codecs", nargs="+", default=[UNBROKEN, "resume", "paper"])
    arguments = parser.parse_args()
    logging.getLogger("yalm_jax").setLevel(logging.ERROR)
    if not ((work := arguments.work.absolute()) / "model").exists():
        import_model(arguments.model, str(work / "model"))
    if not (work / "tokens").exists():
        prepare([str(arguments.corpus / "*.jsonl*")], str(work / "tokens"), tokenizer=str(work / "model"))
    for codec in arguments.codecs:
        if not (file := work / f"{codec}.json").exists():
            file.write_text(json.dumps(train(work, codec, arguments.steps)))
    if (work / f"{UNBROKEN}.json").exists():
        print_results({file.stem: json.loads(file.read_text()) for file in sorted(work.glob("*.json"))})


if __name__ == "__main__":
    main()
