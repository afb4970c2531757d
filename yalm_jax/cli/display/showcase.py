"""The end of the quickstart: what the checkpoints cost, how faithful they are, and what the model writes."""

import tempfile
from pathlib import Path

import orbax.checkpoint as ocp
from rich.filesize import decimal

from yalm_jax.console import figure, new_table, printable, results
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.history import CHAIN
from yalm_jax.excp.tools.inventory import least_faithful, take_inventory
from yalm_jax.infer.load import load
from yalm_jax.train.loop import Trainer

PROMPT = "def read_config(path):\n"
SAMPLE_TOKENS, TEMPERATURE = 100, 0.7


def show_run(run: Trainer) -> None:
    inventory, steps = take_inventory(run.folder.checkpoints), run.folder.steps()
    stock = stock_bytes(run)
    all_stock = stock * len(steps)
    true_losses = {row["step"]: row["val_loss"] for row in run.folder.metrics.rows() if row.get("val_loss")}
    target = {"params": run.programs.abstract_state["params"]}

    table = new_table(
        "Step",
        "Kind",
        "ExCP",
        "Stock Orbax",
        "Smaller",
        "KL",
        "Previous",
        "True loss",
        "Restored loss",
    )
    for entry in inventory.checkpoints:
        if entry.item == CHAIN and not entry.problem:
            params = restore_item(f"{steps[entry.step].directory}/{CHAIN}", target)["params"]
            restored = run.evaluator.validate(params)["val_loss"]
            divergences = (figure(value, ".2g") for value in (entry.divergence, entry.previous_divergence))
            losses = figure(true_losses.get(entry.step), ".4f"), f"{restored:.4f}"
            sizes = decimal(entry.bytes), decimal(stock), f"{stock / entry.bytes:.1f}x"
            table.add_row(str(entry.step), entry.kind, *sizes, *divergences, *losses)
    results.print(table)
    results.print(
        "KL estimates the divergence from the true model to the restored one, in nats a token. "
        "Previous is the same for the checkpoint before."
    )
    if worst := least_faithful(inventory.checkpoints):
        results.print(printable(worst))
    results.print("Losses are on held-out text. Stock Orbax's size is measured on the last step.")
    if inventory.mean_delta_ratio:
        results.print(
            f"A delta is on average {inventory.mean_delta_ratio:.1f}x smaller than 12 bytes a parameter."
        )
    results.print(
        f"The whole folder, exact copy included, takes {decimal(inventory.total_bytes)}. "
        f"Stock Orbax would take {decimal(all_stock)}, {all_stock / inventory.total_bytes:.1f}x as much."
    )

    model = load(run.folder.address, precision=run.config.precision)
    (sample,) = model.generate([PROMPT], temperature=TEMPERATURE, out_seq_length=SAMPLE_TOKENS)
    results.print(f"\nGenerated text:\n\n{printable(sample.error or PROMPT + str(sample.text))}")


def stock_bytes(run: Trainer) -> int:
    with tempfile.TemporaryDirectory() as folder:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(Path(folder, "stock"), run.state.to_tree())
        return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
