import json
import os
import re
from typing import Annotated

import typer

from yalm_jax.cli.model_options import Plugins
from yalm_jax.cli.train import ConfigSource, Overrides
from yalm_jax.errors import UserError, require
from yalm_jax.parallel.hardware import CHIPS, parse_target
from yalm_jax.registry import import_plugins


def plan(
    config: ConfigSource,
    target: Annotated[
        str,
        typer.Option(
            help="CHIP:COUNT, a TPU slice such as v4-1024, or cpu:COUNT to compile for simulated devices. "
            f"The chips: {', '.join(CHIPS)}."
        ),
    ],
    overrides: Overrides = None,
    search: Annotated[bool, typer.Option("--search", help="Rank all meshes, and plan the best.")] = False,
    compiling: Annotated[
        bool, typer.Option("--compile", help="Also compile the real step for the target.")
    ] = False,
    layouts: Annotated[
        list[str] | None,
        typer.Option(
            "--layout",
            help="Overrides, such as 'zero3 mesh.tensor=2'. Repeat it to set layouts side by side.",
        ),
    ] = None,
    plugins: Plugins = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Tell whether a run fits on a cluster, and what it would cost. It exits with 1 if it does not fit."""
    cluster, settings = parse_target(target), list(overrides or [])
    require(not (search and layouts), "Give either --search or --layout.")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # it must not take an accelerator from a run
    from yalm_jax.cli.display.plan import show_layouts, show_plan
    from yalm_jax.config.parse import load_config
    from yalm_jax.config.schema import Config
    from yalm_jax.plan.compiled import plan_by_compiling
    from yalm_jax.plan.estimate import Plan, make_plan
    from yalm_jax.plan.search import rank_meshes
    from yalm_jax.plan.topologies import simulate
    from yalm_jax.run.corpus import with_known_length, with_known_vocabulary
    from yalm_jax.run.start import with_planned_architecture

    if cluster.is_simulated:
        simulate(cluster)
    import_plugins(plugins)
    make = plan_by_compiling if compiling or cluster.is_simulated else make_plan

    def load(overrides: list[str]) -> Config:
        loaded = with_planned_architecture(load_config(config, overrides))
        return with_known_length(with_known_vocabulary(loaded))

    def compared(config: Config) -> Plan | str:
        try:
            return make(config, cluster)
        except UserError as error:  # the other layouts are still worth their rows
            return str(error)

    if layouts:
        configs = {layout: load(settings + split_overrides(layout)) for layout in layouts}
        plans = {layout: compared(one) for layout, one in configs.items()}
        rows = [
            {"layout": layout, **({"fits": False, "problem": one} if isinstance(one, str) else one)}
            for layout, one in plans.items()
        ]
        fits = any(row["fits"] for row in rows)
        if as_json:
            print(json.dumps({"target": str(cluster), "layouts": rows}))
        else:
            show_layouts(plans, cluster)
    else:
        ranked = rank_meshes(load(settings), cluster) if search else None
        best = ranked[0]["overrides"] if ranked else []
        planned = make(load(settings + best), cluster)
        fits = planned["fits"]
        if as_json:
            print(json.dumps({**planned, **({"search": ranked, "overrides": best} if search else {})}))
        else:
            show_plan(planned, cluster, ranked)
    if not fits:
        raise typer.Exit(1)


def split_overrides(text: str) -> list[str]:
    """Cuts at the spaces outside brackets, so that `mesh={fsdp: 2, tensor: 4}` stays whole."""
    overrides, depth = [""], 0
    for piece in re.split(r"(\s+)", text):
        depth += sum(map(piece.count, "[{")) - sum(map(piece.count, "]}"))
        if piece.isspace() and depth <= 0:
            overrides.append("")
        else:
            overrides[-1] += piece
    return list(filter(None, overrides))
