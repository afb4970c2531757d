"""Runs a ladder: the sweep, then the rungs, then the fit and the forecast."""

import itertools
import logging
import statistics
from collections.abc import Sequence
from typing import Any

from yalm_jax import storage
from yalm_jax.config.parse import dump_config, with_overrides
from yalm_jax.config.schema import Config
from yalm_jax.errors import require
from yalm_jax.ladder import runs, sweep
from yalm_jax.ladder.budget import Budget, Choice, largest_run, training_flops
from yalm_jax.ladder.recipe import MAX_WIDTH, MIN_WIDTHS, Recipe, require_width
from yalm_jax.ladder.scaling_law import ScalingLaw
from yalm_jax.ladder.sizes import round_widths
from yalm_jax.model.specs import count_active_parameters, count_parameters
from yalm_jax.parallel import peers
from yalm_jax.run.ladder_record import Fit, Forecast, LadderRecord, Run, Rung, write_ladder

MAX_FIT_ERROR = 0.02
MAX_WIDTH_TO_DEPTH = 500
"""Twice that of the widest models that people train."""
CONFIG_HEADER = "# `yalm ladder` writes this file anew each time, so make any changes in a copy.\n"

log = logging.getLogger(__name__)


def climb(
    recipe: Recipe, goal: int | Budget, train: runs.Train, shard: tuple[int, int] = (0, 1)
) -> LadderRecord:
    """Trains what is left of a ladder. Once no run is pending, it writes the record into the folder.

    Args:
      recipe: the runs.
      goal: the width to forecast, or the budget from which to choose it.
      train: trains one run.
      shard: this job's number, from 0, and how many there are. All help with the sweep, since every rung
        needs its result. Then each trains its own share of the rungs.

    Returns:
      The ladder as it stands. It has a `forecast`, or runs that are `pending`, or else a `problem`.
    """
    with peers.together():
        choice = _choose(recipe, goal)  # before any training, since it may be refused
    losses = _sweep(recipe, train, shard[0])
    record = LadderRecord(sweep=[_run(recipe.sweep_run(step), losses[step]) for step in sorted(losses)])
    if (factor := sweep.best_factor(losses)) is None:
        record.problem = (
            f"The sweep found no best rate from {record.sweep[0].lr:g} to {record.sweep[-1].lr:g}. "
            "Look at its runs with `yalm report`, then begin another ladder with another optimizer.lr."
        )
    else:
        configs = recipe.rungs(factor)
        runs.finish(configs[::-1][shard[0] :: shard[1]], recipe.corpus, train)  # the longest first
        ended = [(config, runs.final_loss(config, recipe.corpus)) for config in configs]
        record.rungs = _rungs([(config, loss) for config, loss in ended if loss is not None])
        record.pending = [config.run_dir for config, loss in ended if loss is None]
        if record.pending:
            return record
        law, record.problem = _fit(record.rungs)
        if law:
            record.fit = Fit(**vars(law.curve), error=law.worst_error())
        if law and not record.problem:
            record.forecast = _forecast(recipe, factor, law, choice)
    peers.on_first(lambda: write_ladder(recipe.out, record))
    return record


def _choose(recipe: Recipe, goal: int | Budget) -> Choice:
    if isinstance(goal, Budget):
        widths = round_widths(recipe.config.model, recipe.widths[-1] + 1, MAX_WIDTH)
        return largest_run(goal, widths, lambda width: recipe.at(width, devices=goal.target.size))
    require_width(goal)
    require(
        goal > recipe.widths[-1],
        f"The forecast is for a model wider than the rungs. Set --forecast above {recipe.widths[-1]}.",
    )
    recipe.at(goal)
    return Choice(goal)


def _sweep(recipe: Recipe, train: runs.Train, shard: int) -> sweep.Losses:
    losses: dict[int, float] = {}
    while steps := sweep.next_steps(losses):
        configs = [recipe.sweep_run(step) for step in steps]
        first = shard % len(configs)  # so that the shards start on different runs
        runs.finish(configs[first:] + configs[:first], recipe.corpus, train)
        for step, config in zip(steps, configs, strict=True):
            losses[step] = runs.final_loss(config, recipe.corpus) or runs.DIVERGED
    return losses


def _run(config: Config, loss: float) -> Run:
    diverged = loss == runs.DIVERGED
    return Run(config.run_dir, config.optimizer.lr, config.seed, None if diverged else loss, diverged)


def _size(config: Config) -> dict[str, Any]:
    return {
        "width": config.model.hidden,
        "layers": config.model.layers,
        "parameters": count_parameters(config.model),
        "active_parameters": count_active_parameters(config.model),
        "batch_size": config.batch_size,
        "steps": config.steps,
        "tokens": config.scale.tokens,
        "flops": float(training_flops(config)),
        "lr": config.optimizer.lr,
        "run_dir": config.run_dir,
    }


def _rungs(ended: Sequence[tuple[Config, float]]) -> list[Rung]:
    rungs = []
    for _, group in itertools.groupby(ended, lambda pair: pair[0].model.hidden):
        seeds = list(group)
        losses = [loss for _, loss in seeds if loss != runs.DIVERGED]
        rung = Rung(
            **_size(seeds[0][0]),
            loss=statistics.fmean(losses) if losses else None,
            diverged=not losses,
            runs=[_run(config, loss) for config, loss in seeds],
        )
        rungs.append(rung)
    return rungs


def _fit(rungs: Sequence[Rung]) -> tuple[ScalingLaw | None, str | None]:
    """The law, if there are rungs enough for one, and any reason not to forecast from it."""
    sound = [(rung, rung.loss) for rung in rungs if rung.loss is not None]
    diverged = ", ".join(run.run_dir for rung in rungs for run in rung.runs if run.diverged)
    if len(sound) < MIN_WIDTHS or rungs[-1].diverged:
        return None, (
            f"These diverged at the tuned rate: {diverged}. A larger run may too. Look at them with `yalm "
            "report`, then begin another ladder with a longer optimizer.warmup or with model.qk_norm=true."
        )
    if diverged:
        log.warning("These diverged, and are left out of the fit: %s.", diverged)
    points = [(rung.flops, run.loss) for rung in rungs for run in rung.runs if run.loss is not None]
    law = ScalingLaw([flops for flops, _ in points], [loss for _, loss in points])
    fix = "Give --widths that are larger and further apart, or raise --tokens-per-parameter."
    for (narrow, narrow_loss), (wide, wide_loss) in itertools.pairwise(sound):
        if wide_loss >= narrow_loss:
            return law, f"The fit is poor: width {wide.width} ends no lower than width {narrow.width}. {fix}"
    if law.curve.floor < 0:
        return law, f"The fit is poor: the loss falls too fast for a power law that stays above zero. {fix}"
    if (error := law.worst_error()) > MAX_FIT_ERROR:
        return law, f"The fit is poor: the rungs follow no power law, and one is {error:.1%} off it. {fix}"
    return law, None


def _forecast(recipe: Recipe, factor: float, law: ScalingLaw, choice: Choice) -> Forecast:
    """Forecasts the chosen run's loss, and writes its config."""
    devices = choice.target.size if choice.target else None
    config = with_overrides(recipe.at(choice.width, factor, devices), choice.overrides)
    epochs, source = recipe.epochs(config)
    if epochs > 1:
        log.warning("The forecast is for fresh data, but that run would read %s %.3g times.", source, epochs)
    if config.model.hidden > MAX_WIDTH_TO_DEPTH * config.model.layers:
        log.warning("That model is very wide for its depth. A ladder with more model.layers would do better.")
    file, flops = f"{config.run_dir}.yaml", training_flops(config)
    peers.on_first(lambda: storage.write(file, (CONFIG_HEADER + dump_config(config, to_edit=True)).encode()))
    low, high = law.interval(flops)
    return Forecast(
        **_size(config),
        loss=law.curve(flops),
        low=low,
        high=high,
        config=file,
        epochs=epochs,
        target=str(choice.target) if choice.target else None,
        days=choice.days,
    )
