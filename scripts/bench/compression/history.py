"""Saves an unbroken run's exact states through a new chain, and measures the folder and every step's KL.

KL is from the true step's predictions to the restored one's, on held-out text that the probe never sees.
`Nearer` is the KL to the true step before, over that. A chain is CODEC:CHECKPOINTS, then perhaps `:blind` for
no probe, or `:ROWS` for tiles as thin as the shards of a large job. With `--size code`, the KL is also taken
on the corpus, which is then a kind of text that the run has never seen.
"""

import argparse
import contextlib
import functools
import gzip
import itertools
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from scripts.bench.compression.protocol import Protocol, Result, new_parser, states
from scripts.bench.tables import print_table
from yalm_jax import excp
from yalm_jax.excp.arrays import boxes, tiles
from yalm_jax.excp.tools.export import replay
from yalm_jax.excp.tools.inventory import take_inventory
from yalm_jax.train.loop import Trainer

KL_TOKENS = 8192


def thin_regions(rows: int, _sharding: Any, shape: tuple[int, ...], _process: int) -> list[tiles.Region]:
    """Cuts each matrix across its shorter side, as if each part were on a process of its own."""
    whole = boxes.whole(shape)
    if tiles.min_side(shape) == tiles.MIN_SIDE:
        return [tiles.Region(whole, (0,))]
    axis = min(len(shape) - 2, len(shape) - 1, key=shape.__getitem__)
    spans = [(start, min(start + rows, shape[axis])) for start in range(0, shape[axis], rows)]
    return [tiles.Region((*whole[:axis], span, *whole[axis + 1 :]), (0,)) for span in spans]


def unseen_rows(run: Trainer, corpus: Path) -> np.ndarray:
    """A row from the start of each of some documents of each file."""
    files, length = sorted(corpus.glob("*.jsonl.gz")), run.config.seq_len
    rows: list[Any] = []
    for file in files:
        with gzip.open(file) as lines:
            documents = (
                run.setup.tokenizer.encode([json.loads(line)["text"][: 16 * length]])[0] for line in lines
            )
            whole = (ids[:length] for ids in documents if len(ids) >= length)
            rows += itertools.islice(whole, KL_TOKENS // length // len(files))
    return np.array(rows, np.int32)


def with_routers(params: Any, source: Any) -> Any:
    return jax.tree.map_with_path(
        lambda path, own, other: other if path[-1].key == "router" else own, params, source
    )


def measure(run: Trainer, arguments: argparse.Namespace, codec: str, count: str, option: str = "") -> Result:
    held_out = run.setup.corpus.rows("validation", run.config.seq_len, KL_TOKENS)[0]
    unseen = unseen_rows(run, arguments.corpus) if arguments.size == "code" else None

    @jax.jit
    def predict(params: Any, tokens: np.ndarray) -> jax.Array:
        return jax.lax.map(lambda row: jax.nn.log_softmax(run.programs.model.bind(params)(row[None])), tokens)

    def kl(true: jax.Array, other: jax.Array) -> float:
        return float((jnp.exp(true) * (true - other)).sum(-1).mean())

    def distances(params: Any, restored: Any, before: Any) -> dict[str, float]:
        true = predict(params, held_out)
        others = {"kl": restored, "previous": before}
        if run.config.model.experts:
            others["exact_routers"] = with_routers(restored, params)
        found = {name: kl(true, predict(other, held_out)) for name, other in others.items()}
        return (
            found
            if unseen is None
            else found | {"unseen": kl(predict(params, unseen), predict(restored, unseen))}
        )

    initial = {"params": run.programs.initial_params}
    chain = excp.Chain(
        codec, probe=None if option == "blind" else run.evaluator.probe, initial=initial, exact=0
    )
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if option.isdecimal():
            stack.enter_context(
                mock.patch.object(tiles, "regions", functools.partial(thin_regions, int(option)))
            )
        with ocp.CheckpointManager(folder) as manager:
            for step, state in states(run, int(count)):
                manager.save(step, args=excp.Save(state, chain))
        inventory, rows = take_inventory(folder), []
        before = run.programs.initial_state()["params"]
        restores = replay(
            (f"{folder}/{entry.step}/default" for entry in inventory.checkpoints), weights_only=True
        )
        for entry, (_, state), (restored, _) in zip(
            inventory.checkpoints, states(run, int(count)), restores, strict=True
        ):
            rows.append({name: getattr(entry, name) for name in ("step", "kind", "bytes", "divergence")})
            if len(rows) % arguments.kl_every == 0:
                rows[-1] |= distances(state["params"], restored["params"], before)
            before = state["params"]
    return {"ratio": inventory.folder_ratio, "steps": rows}


def summarise(result: Result) -> list[str]:
    def spread(name: str) -> str:
        values = [row[name] for row in result["steps"] if row.get(name)]
        return f"{statistics.median(values):.2g}, at most {max(values):.3g}" if values else ""

    measured = [row for row in result["steps"] if "kl" in row]
    nearer = [row["previous"] / row["kl"] for row in measured]
    estimates = [row["divergence"] / row["kl"] for row in measured if row["divergence"]]
    return [
        f"{result['ratio']:.3g}×",
        spread("kl"),
        f"{statistics.median(nearer):.2g}×, at least {min(nearer):.2g}×",
        f"{min(estimates):.2f} to {max(estimates):.2f}" if estimates else "",
        *map(spread, ("divergence", "unseen", "exact_routers")),
    ]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument(
        "--chains", nargs="+", default=["resume:100", "resume:100:blind", "archive:25", "archive:25:blind"]
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kl-every", type=int, default=1, help="measures the KL of every Nth checkpoint")
    arguments = parser.parse_args()
    protocol = Protocol(arguments)
    with protocol.open_unbroken(arguments.seed) as run:
        results = {
            name: protocol.cached(
                f"history-{arguments.seed}-{name}", measure, run, arguments, *name.split(":")
            )
            for name in arguments.chains
        }
    header = "Chain", "Folder", "KL", "Nearer", "Divergence over KL"
    print_table(
        (*header, "Divergence", "KL on unseen text", "KL with exact routers"),
        [[name, *summarise(result)] for name, result in results.items()],
    )


if __name__ == "__main__":
    main()
