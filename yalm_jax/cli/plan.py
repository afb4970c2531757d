import json
import os
from typing import Annotated

import typer

from yalm_jax.cli.model_options import Plugins
from yalm_jax.cli.train import ConfigSource, Overrides
from yalm_jax.parallel.hardware import CHIPS, parse_target
from yalm_jax.registry import import_plugins


def plan(
    config: ConfigSource,
    target: Annotated[
        str, typer.Option(help=f"CHIP:COUNT, or a TPU slice such as v4-1024. The chips: {', '.join(CHIPS)}.")
    ],
    overrides: Overrides = None,
    search: Annotated[bool, typer.Option("--search", help="Rank all meshes, and plan the best.")] = False,
    compiling: Annotated[
        bool, typer.Option("--compile", help="Also compile the real step for the target.")
    ] = False,
    plugins: Plugins = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Tell whether a run fits on a cluster, and what it would cost. It exits with 1 if it does not fit."""
    cluster, settings = parse_target(target), list(overrides or [])
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # it must not take an accelerator from a run
    from yalm_jax.cli.display.plan import show_plan
    from yalm_jax.config.parse import load_config
    from yalm_jax.config.schema import Config
    from yalm_jax.plan.compiled import compile_plan
    from yalm_jax.plan.estimate import make_plan
    from yalm_jax.plan.search import rank_meshes
    from yalm_jax.run.corpus import with_known_length, with_known_vocabulary
    from yalm_jax.run.start import with_planned_architecture

    import_plugins(plugins)

    def load(overrides: list[str]) -> Config:
        loaded = with_planned_architecture(load_config(config, overrides))
        return with_known_length(with_known_vocabulary(loaded))

    loaded = load(settings)
    ranked = rank_meshes(loaded, cluster) if search else None
    best = ranked[0]["overrides"] if ranked else []
    if best:
        loaded = load(settings + best)
    estimated = make_plan(loaded, cluster)
    compiled = compile_plan(loaded, cluster) if compiling and "problem" not in estimated else None
    if compiled:
        estimated["fits"] = compiled["fits"]
    if as_json:
        searched = {"search": ranked, "overrides": best} if search else {}
        print(json.dumps({**estimated, **searched, **({"compiled": compiled} if compiled else {})}))
    else:
        show_plan(estimated, ranked, compiled)
    if not estimated["fits"]:
        raise typer.Exit(1)
