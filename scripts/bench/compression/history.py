"""Saves an unbroken run's exact states through a new chain, and measures the folder and every step's KL.

KL is from the true step's predictions to the restored one's, on held-out text that the probe never sees.
`Nearer` is the KL to the true step before, over that. A chain is CODEC:CHECKPOINTS, then perhaps `:blind` for
no probe, or `:ROWS` for tiles as thin as the shards of a large job.
"""

import contextlib
import functools
import statistics
import tempfile
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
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


def measure(run: Trainer, codec: str, count: str, option: str = "") -> Result:
    tokens = run.setup.corpus.rows("validation", run.config.seq_len, KL_TOKENS)[0]

    @jax.jit
    def predict(params: Any) -> jax.Array:
        return jax.lax.map(lambda row: jax.nn.log_softmax(run.programs.model.bind(params)(row[None])), tokens)

    def kl(true: jax.Array, other: jax.Array) -> float:
        return float((jnp.exp(true) * (true - other)).sum(-1).mean())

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
        before = predict(run.programs.initial_state()["params"])
        restores = replay(
            (f"{folder}/{entry.step}/default" for entry in inventory.checkpoints), weights_only=True
        )
        for entry, (_, state), (restored, _) in zip(
            inventory.checkpoints, states(run, int(count)), restores, strict=True
        ):
            true = predict(state["params"])
            figures = {"kl": kl(true, predict(restored["params"])), "previous": kl(true, before)}
            rows.append(
                figures | {name: getattr(entry, name) for name in ("step", "kind", "bytes", "divergence")}
            )
            before = true
    return {"ratio": inventory.folder_ratio, "steps": rows}


def summarise(result: Result) -> list[str]:
    kls = [row["kl"] for row in result["steps"]]
    nearer = [row["previous"] / row["kl"] for row in result["steps"]]
    estimates = [row["divergence"] / row["kl"] for row in result["steps"] if row["divergence"]]
    return [
        f"{result['ratio']:.3g}×",
        f"{statistics.median(kls):.2g}, at most {max(kls):.3g}",
        f"{statistics.median(nearer):.2g}×, at least {min(nearer):.2g}×",
        f"{min(estimates):.2f} to {max(estimates):.2f}" if estimates else "",
    ]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument(
        "--chains", nargs="+", default=["resume:100", "resume:100:blind", "archive:25", "archive:25:blind"]
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    protocol = Protocol(arguments)
    with protocol.open_unbroken(arguments.seed) as run:
        results = {
            name: protocol.cached(f"history-{arguments.seed}-{name}", measure, run, *name.split(":"))
            for name in arguments.chains
        }
    header = "Chain", "Folder", "KL", "Nearer", "Divergence over KL"
    print_table(header, [[name, *summarise(result)] for name, result in results.items()])


if __name__ == "__main__":
    main()
