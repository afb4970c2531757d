"""`yalm ckpt compress`: turn another trainer's checkpoints into a history."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Annotated

import typer

from yalm_jax import storage
from yalm_jax.cli.ckpt import Item, Out
from yalm_jax.cli.display.inventory import print_inventory
from yalm_jax.cli.prepare import parse_shard
from yalm_jax.console import results
from yalm_jax.errors import require
from yalm_jax.storage.paths import parse_address


def compress(
    source: Annotated[
        str, typer.Argument(help="A folder of Orbax, safetensors or PyTorch checkpoints. It is only read.")
    ],
    out: Out,
    exact: Annotated[int, typer.Option(min=0, help="Also keep this many of the newest steps exactly.")] = 1,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep running beside the trainer, until Ctrl-C or SIGTERM.")
    ] = False,
    shard: Annotated[
        str, typer.Option(help="I/N: do one of N parts. The last to finish joins them.")
    ] = "0/1",
    codec: Annotated[str, typer.Option(help="resume, archive, paper or lossless.")] = "resume",
    bits: Annotated[
        float | None, typer.Option(help="Bits for each parameter, instead of the codec's.")
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(help="The bound on each tensor's relative error.  [default: 0.25]")
    ] = None,
    probe_text: Annotated[
        str | None, typer.Option(help="Text files to probe the model with, instead of its own samples.")
    ] = None,
    item: Item = None,
    weights: Annotated[str | None, typer.Option(help="The weights' path, if it is not found.")] = None,
    first_moment: Annotated[str | None, typer.Option(help="With --weights: the first moments' path.")] = None,
    second_moment: Annotated[
        str | None, typer.Option(help="With --weights: the second moments' path.")
    ] = None,
) -> None:
    """Turn a series of checkpoints into a chain: Orbax's, a transformers Trainer's, or any tensor files."""
    require(
        weights is not None or not (first_moment or second_moment), "Naming a moment needs --weights too."
    )
    numbers, target = parse_shard(shard), storage.absolute(parse_address(out))
    require(not follow or numbers[1] == 1, "--follow takes the steps in turn. Leave out --shard.")
    with _stopping_on_signal() if follow else contextlib.nullcontext() as is_stopping:
        from yalm_jax.convert.history.compress import Options, compress_folder, follow_folder
        from yalm_jax.convert.history.naming import Prefixes

        named = None if weights is None else Prefixes(weights, first_moment, second_moment)
        options = Options(codec.lower(), bits, max_error, exact, item, named, probe_text)
        if is_stopping:
            steps = follow_folder(source, target, options, is_stopping)
        else:
            steps = compress_folder(source, target, options, numbers)
        for step in steps:
            results.print(f"Compressed step {step}.")
    _print_history(target)


@contextlib.contextmanager
def _stopping_on_signal() -> Iterator[Callable[[], bool]]:
    """Gives a test of whether SIGINT or SIGTERM has come. A second one has its usual effect."""
    received: list[int] = []

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def receive(number: int, _frame: object) -> None:
        received.append(number)
        restore()

    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        for number in usual:
            signal.signal(number, receive)
        yield lambda: bool(received)
    finally:
        restore()


def _print_history(target: str) -> None:
    from yalm_jax.cli.display.compression import print_losses
    from yalm_jax.excp.tools.inventory import take_inventory
    from yalm_jax.excp.tools.series import has_unfinished_shards

    if has_unfinished_shards(target):
        return
    inventory = take_inventory(target)
    if not inventory.checkpoints:
        results.print("There was no step to compress.")
        return
    print_inventory(inventory)
    print_losses(inventory, target)
