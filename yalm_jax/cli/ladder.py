import re
from typing import Annotated

import typer

from yalm_jax.cli.model_options import Plugins
from yalm_jax.cli.prepare import parse_shard
from yalm_jax.cli.report import PAGE
from yalm_jax.cli.train import (
    ConfigSource,
    Coordinator,
    Overrides,
    PeerTimeout,
    Processes,
    ProcessId,
    TpuPod,
    train_with_progress,
)
from yalm_jax.console import messages
from yalm_jax.errors import UserError, require
from yalm_jax.parallel.hardware import parse_target
from yalm_jax.registry import import_plugins


def ladder(
    config: ConfigSource,
    widths: Annotated[str, typer.Option(help="The rungs' model.hidden: three or more, as in 128,192,256.")],
    out: Annotated[str, typer.Option(help="The folder for the runs, the report and the forecast's config.")],
    overrides: Overrides = None,
    tokens_per_parameter: Annotated[float, typer.Option(help="The length of every run.")] = 20,
    forecast: Annotated[
        int | None, typer.Option(help="The width to forecast.  [default: the config's own]")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="With --days, forecast the largest run that fits, as on h100:64.")
    ] = None,
    days: Annotated[float | None, typer.Option(help="The time that the run may take on --target.")] = None,
    shard: Annotated[str | None, typer.Option(help="I/N: this job's share, in an array of N jobs.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plugins: Plugins = None,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
    tpu_pod: TpuPod = False,
    peer_timeout: PeerTimeout = 100,
) -> None:
    """Tune the rate on small models, and forecast a large run's loss. The same command resumes."""
    sizes, share = parse_widths(widths), parse_shard(shard or "0/1")
    require((target is None) == (days is None), "--target and --days are one budget. Give both, or neither.")
    require(
        target is None or forecast is None, "A budget chooses the width. Leave out --forecast or --target."
    )
    cluster = None if target is None else parse_target(target)
    import jax

    from yalm_jax import storage
    from yalm_jax.cli.display.ladder import show_ladder
    from yalm_jax.cli.failing import leaving_together
    from yalm_jax.config.parse import load_config
    from yalm_jax.config.schema import Config
    from yalm_jax.ladder.budget import Budget
    from yalm_jax.ladder.climb import climb
    from yalm_jax.ladder.recipe import make_recipe
    from yalm_jax.parallel import peers
    from yalm_jax.parallel.cluster import Flags
    from yalm_jax.report.ladder import render_ladder
    from yalm_jax.train.launch import join_job

    loaded = load_config(config, overrides or [])
    goal: int | Budget = loaded.model.hidden if forecast is None else forecast
    if cluster and days is not None:
        goal = Budget(cluster, days)
    join_job(loaded, Flags(coordinator, processes, process_id, tpu_pod, peer_timeout))
    with peers.together():
        import_plugins(plugins)
    is_first = jax.process_index() == 0

    def train(run: Config) -> None:
        if is_first:
            messages.print(f"\nTraining {run.run_dir}")
        signal = train_with_progress(run)
        with peers.together():  # all have heard the signal, so none waits for another
            if signal:
                raise typer.Exit(128 + signal)

    with leaving_together():
        recipe = make_recipe(loaded, sizes, tokens_per_parameter, out, is_sharded=share[1] > 1)
        record = climb(recipe, goal, train, share)
    if is_first:
        if not record.pending:
            storage.write(f"{recipe.out}/{PAGE}", render_ladder(out, record).encode(errors="replace"))
        print(record.dump()) if as_json else show_ladder(record, f"{recipe.out}/{PAGE}")
    if record.problem:
        raise UserError(f"There is no forecast. {record.problem}")


def parse_widths(text: str) -> list[int]:
    words = re.split(r"[\s,]+", text.strip(", "))
    require(
        all(re.fullmatch("[0-9]{1,9}", word) for word in words),
        f"--widths takes whole numbers with commas between them, as in 128,192,256, not {text!r}.",
    )
    return list(map(int, words))
