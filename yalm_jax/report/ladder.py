"""The report of a ladder: the sweep, the loss against compute with its fit, and every run."""

import html

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from yalm_jax.report import markup
from yalm_jax.report.charts import TROUBLE, WIDTH
from yalm_jax.run.ladder_record import SIZE_COLUMNS, LadderRecord, show_loss


def render_ladder(name: str, ladder: LadderRecord) -> str:
    sizes = [[run.run_dir, *rung.cells(), show_loss(run.loss)] for rung in ladder.rungs for run in rung.runs]
    parts = [markup.head(name)]
    if ladder.problem:
        parts.append(f"<p>There is no forecast. {html.escape(ladder.problem)}</p>")
    if forecast := ladder.forecast:
        sizes.append([f"{forecast.config} (forecast)", *forecast.cells(), show_loss(forecast.loss)])
        parts.append(
            f"<p>At width {forecast.width:,} the forecast is a validation loss of {forecast.loss:.4f}. "
            f"Its 90% interval is {forecast.low:.4f} to {forecast.high:.4f}.</p>"
        )
    parts += [
        markup.picture(ladder_charts(ladder), "Loss by learning rate, and loss by compute with its fit"),
        "<h2>Rungs</h2>",
        markup.table(("Run", *SIZE_COLUMNS, "Validation"), sizes),
        "<h2>Sweep</h2><p>These runs have the smallest rung's size.</p>",
        markup.table(
            ("Run", "Rate", "Validation"),
            ((run.run_dir, f"{run.lr:g}", show_loss(run.loss)) for run in ladder.sweep),
        ),
    ]
    return "\n".join([*parts, "</html>\n"])


def ladder_charts(ladder: LadderRecord) -> Figure:
    chart = Figure((WIDTH, 4), layout="constrained")
    by_rate, by_compute = chart.subplots(1, 2)

    sound = [run for run in ladder.sweep if run.loss is not None]
    by_rate.plot([run.lr for run in sound], [run.loss for run in sound], "o-", label="sweep")
    if rates := [run.lr for run in ladder.sweep if run.diverged]:
        at_top = {"transform": by_rate.get_xaxis_transform(), "color": TROUBLE}
        by_rate.plot(rates, [0.97] * len(rates), "x", label="diverged", **at_top)
    if ladder.rungs:
        by_rate.axvline(ladder.rungs[0].lr, color="C1", linestyle="--", label="chosen")

    points = [(rung.flops, run.loss) for rung in ladder.rungs for run in rung.runs if run.loss is not None]
    by_compute.plot([flops for flops, _ in points], [loss for _, loss in points], "o", label="rungs")
    if (fit := ladder.fit) and points:
        flops = np.geomspace(points[0][0], ladder.forecast.flops if ladder.forecast else points[-1][0])
        formula = f"{fit.floor:.3g} + {fit.scale:.3g} × FLOPs^−{fit.exponent:.3g}"
        by_compute.plot(flops, fit.floor + fit.scale * flops**-fit.exponent, "C0", linewidth=1, label=formula)
    if forecast := ladder.forecast:
        by_compute.vlines(forecast.flops, forecast.low, forecast.high, "C1")
        by_compute.plot(forecast.flops, forecast.loss, "sC1", label="forecast, with its 90% interval")

    for axes, label in ((by_rate, "Peak learning rate"), (by_compute, "Training FLOPs")):
        axes.set(xscale="log", xlabel=label, ylabel="Final validation loss")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8, frameon=False)
    by_rate.set_xticks([run.lr for run in ladder.sweep], [f"{run.lr:g}" for run in ladder.sweep], fontsize=8)
    return chart
