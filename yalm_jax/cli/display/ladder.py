"""What `yalm ladder` prints."""

import shlex

from yalm_jax import storage
from yalm_jax.console import new_table, results
from yalm_jax.run.ladder_record import SIZE_COLUMNS, Forecast, LadderRecord, show_loss


def show_ladder(ladder: LadderRecord, page: str) -> None:
    sweep = new_table("Rate", "Validation loss")
    for run in ladder.sweep:
        sweep.add_row(f"{run.lr:g}", show_loss(run.loss))
    results.print(sweep)

    sizes = new_table(*SIZE_COLUMNS, "Validation loss")
    for rung in ladder.rungs:
        sizes.add_row(*rung.cells(), show_loss(rung.loss))
    if ladder.forecast:
        sizes.add_row(*ladder.forecast.cells(), f"forecast {ladder.forecast.loss:.4f}")
    if ladder.rungs:
        results.print(sizes)

    if ladder.pending:
        results.print(f"Other shards have {len(ladder.pending)} run(s) left. The last to end will forecast.")
        return
    results.print(f"The report is {page}")
    if ladder.forecast:
        _show_forecast(ladder.forecast, ladder.rungs[-1].flops)


def _show_forecast(forecast: Forecast, largest_flops: float) -> None:
    results.print(
        f"At {forecast.flops / largest_flops:,.0f} times the largest rung's compute, the forecast is "
        f"{forecast.loss:.4f}, with a 90% interval of {forecast.low:.4f} to {forecast.high:.4f}."
    )
    if forecast.target:
        results.print(f"The planner expects it to take {forecast.days:.3g} days on {forecast.target}.")
    if storage.is_local(forecast.config):
        results.print(f"Train it with: yalm train {shlex.quote(forecast.config)}")
    else:
        results.print(f"Download {forecast.config}, and train it.")
