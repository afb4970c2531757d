"""The report's figures. Each draws a bounded number of points, however long the run."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogFormatter, MaxNLocator
from numpy.typing import ArrayLike

from yalm_jax.model.thermometers import EXPERT_LOAD
from yalm_jax.report.history import HELD_OUT, Columns, History, as_number, short_labels

WIDTH = 12
BUCKETS = 600
MAX_MARKS = 200
TROUBLE = "#c0392b"
HEAT_COLUMNS = 3
BUSIEST, ENTROPY = "expert_load_max", "router_entropy"
ROUTING = {
    BUSIEST: "The busiest expert's load",
    "dead_experts": "Experts with no token",
    ENTROPY: "The router's entropy, nats",
}
LOAD_RANGE = 10
_DIVERGENCE = "KL, nats a token"


def loss_chart(runs: Sequence[History]) -> Figure:
    figure = Figure((WIDTH, 4.2), layout="constrained")
    axes = _prepare(figure.subplots(), "Loss", logarithmic=True)
    labels = short_labels(runs) if len(runs) > 1 else ["training"]
    for number, run in enumerate(runs):
        colour, steps = f"C{number}", run.steps
        for left in run.abandoned[-MAX_MARKS:]:
            _curve(axes, left, "loss", color=TROUBLE, alpha=0.45, label="abandoned steps")
        _curve(axes, steps, "loss", color=colour, label=labels[number])
        _dots(axes, steps["step"], steps["val_loss"], "o", color=colour, mfc="white", label="validation")
        skipped = steps["skipped"] == 1
        _dots(axes, steps["step"][skipped], steps["loss"][skipped], "x", color=TROUBLE, label="skipped")
        changes = np.flatnonzero(np.diff(steps["batch_size"]) + 1j * np.diff(steps["seq_len"])) + 1
        for index in changes[:MAX_MARKS]:
            axes.axvline(steps["step"][index], color=colour, linestyle=":", linewidth=1, label="new stage")
        _mark_phases(axes, run, colour)
        for event in [event for event in run.events if event.get("event") == "rollback"][-MAX_MARKS:]:
            back_to = as_number(event.get("to_step"))
            axes.axvline(back_to, color=TROUBLE, linestyle="--", linewidth=1, label="rolled back to")
    _legend(axes)
    return figure


def held_out_names(runs: Sequence[History]) -> list[str]:
    """The columns of each source and set that some run has measured."""
    columns = [column for run in runs for column in run.steps.items() if column[0].startswith(HELD_OUT)]
    return list(dict.fromkeys(name for name, values in columns if np.isfinite(values).any()))


def held_out_charts(runs: Sequence[History]) -> Figure:
    names = held_out_names(runs)
    rows = math.ceil(len(names) / HEAT_COLUMNS)
    figure = Figure((WIDTH, 2.4 * rows), layout="constrained")
    for index, name in enumerate(names, 1):
        axes = _prepare(figure.add_subplot(rows, min(HEAT_COLUMNS, len(names)), index), name)
        for number, run in enumerate(runs):
            if name in run.steps:
                _dots(axes, run.steps["step"], run.steps[name], "o-", color=f"C{number}", linewidth=1)
                _mark_phases(axes, run, f"C{number}")
    return figure


def pace_charts(runs: Sequence[History]) -> Figure:
    figure = Figure((WIDTH, 2.6), layout="constrained")
    titles = {"lr": "Learning rate", "grad_norm": "Gradient norm", "tokens_per_second": "Tokens/s"}
    columns = [run.steps | {"tokens_per_second": _speeds(run.steps)} for run in runs]
    for axes, (name, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        _prepare(axes, title, logarithmic=name == "grad_norm")
        for number, run in enumerate(runs):
            _curve(axes, columns[number], name, color=f"C{number}")
            _mark_phases(axes, run, f"C{number}")
        if name != "grad_norm":
            axes.set_ylim(bottom=0)
    return figure


def _speeds(steps: Columns) -> np.ndarray:
    """The tokens a second over each step and the one before.

    If a busy host reads two steps' results at once, the first gets the time of both and the second none.
    """
    tokens = steps["batch_size"] * steps["seq_len"]
    seconds = tokens / steps["tokens_per_second"]
    before = np.maximum(np.arange(len(tokens)) - 1, 0)
    return (tokens + tokens[before]) / (seconds + seconds[before])


def checkpoint_charts(runs: Sequence[History]) -> Figure:
    figure = Figure((WIDTH, 2.6), layout="constrained")
    panels = {
        "Size, MB": lambda entry: entry.bytes / 1e6,
        _DIVERGENCE: lambda entry: as_number(entry.divergence or None),
        "Error of the worst tensor, %": lambda entry: 100 * as_number(entry.error),
        "Rise in the probe's loss, %": lambda entry: 100 * as_number(entry.loss_rise),
    }
    entries = [entry for run in runs for entry in run.checkpoints]
    known = {title: value for title, value in panels.items() if np.isfinite(list(map(value, entries))).any()}
    for index, (title, value) in enumerate(known.items(), 1):
        axes = figure.add_subplot(1, len(known), index)
        _prepare(axes, title)
        for number, run in enumerate(runs):
            steps, values = [entry.step for entry in run.checkpoints], list(map(value, run.checkpoints))
            axes.plot(steps, values, ".-", color=f"C{number}", linewidth=0.8)
            if title == _DIVERGENCE:
                previous = [as_number(entry.previous_divergence or None) for entry in run.checkpoints]
                axes.plot(steps, previous, ":", color=f"C{number}", label="Previous checkpoint")
        if title == _DIVERGENCE:
            axes.set_yscale("log")
            axes.legend(handles=axes.get_legend_handles_labels()[0][:1], fontsize="small")
        else:
            axes.set_ylim(min(0, axes.get_ylim()[0]), max(1e-9, 1.1 * axes.get_ylim()[1]))
    return figure


def heat_maps(run: History) -> Figure:
    """A map of layers by steps for each thermometer, or a curve for one that the model has once."""
    names = thermometer_names(run)
    rows = math.ceil(len(names) / HEAT_COLUMNS)
    figure = Figure((WIDTH, 1.8 * rows))
    figure.subplots_adjust(0.05, 0.2 / rows, 0.97, 1 - 0.16 / rows, wspace=0.22, hspace=0.55)
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, HEAT_COLUMNS, index + 1)
        values = [row.get(name) for row in run.readings]
        if not any(isinstance(value, list) for value in values):
            steps = [row["step"] for row in run.readings]
            _prepare(axes, name).plot(steps, list(map(as_number, values)), linewidth=1)
            continue
        sizes, extent = _by_layer(run, name)
        positive = sizes[sizes > 0].compressed()
        low, high = (positive.min(), positive.max()) if positive.size else (1, 1)
        title, ticks = f"−{name}" if name.endswith("_min") else name, np.geomspace(low, high, 3)
        _heat_map(axes, title, sizes.clip(low), ticks, norm=LogNorm(low, high * 1.001), extent=extent)
    return figure


def thermometer_names(run: History) -> list[str]:
    """Those that `heat_maps` draws."""
    return sorted({name for row in run.readings for name in row} - {"step", EXPERT_LOAD, *ROUTING})[
        :MAX_MARKS
    ]


def expert_charts(run: History) -> Figure:
    """Each layer's routing by step, and below that the newest loads of its experts."""
    figure = Figure((WIDTH, 5.4), layout="constrained")
    grid = figure.add_gridspec(2, len(ROUTING), height_ratios=(2, 3))
    # Their scales are fixed at one end: by even loads, by no dead expert, and by a router with no preference.
    for column, (name, title) in enumerate(ROUTING.items()):
        values, extent = _by_layer(run, name)
        low = 1.0 if name == BUSIEST else 0.0
        high = max(low + 1, math.ceil(values.filled(0).max()))
        if name == ENTROPY:
            high = math.log(run.config.model.experts)
            low = min(high - 0.1, values.filled(high).min())
        axes = figure.add_subplot(grid[0, column])
        _heat_map(axes, title, values, [low, high], vmin=low, vmax=high, extent=extent)
    if run.loads:
        step, loads = run.loads
        axes, ticks = figure.add_subplot(grid[1, :]), [1 / LOAD_RANGE, 1, LOAD_RANGE]
        title = f"Each expert's load over an even one, at step {step:,}. Black has no token"
        colours = colormaps["coolwarm"].with_extremes(under="black")
        shown = np.ma.masked_invalid(np.where(loads == 0, ticks[0] / 2, loads.clip(ticks[0])))
        _heat_map(axes, title, shown, ticks, norm=LogNorm(ticks[0], ticks[-1]), cmap=colours)
        axes.set_xlabel("Expert", fontsize=8)
    return figure


def _by_layer(run: History, name: str) -> tuple[np.ma.MaskedArray, tuple[float, ...]]:
    """A thermometer's sizes as [layers, evenly spaced steps], and the extent of that picture."""
    steps, layers = np.array([row["step"] for row in run.readings]), run.config.model.layers
    # Skipped steps are read too, so the readings are not evenly spaced.
    nearest = np.searchsorted(steps, np.linspace(steps[0], steps[-1], BUCKETS)).clip(max=len(steps) - 1)
    values = (row.get(name) for row in run.readings)
    rows = [
        value if isinstance(value, list) and len(value) == layers else [None] * layers for value in values
    ]
    sizes = np.ma.masked_invalid(np.abs([list(map(as_number, row)) for row in rows]))[nearest].T
    return sizes, (steps[0] - 0.5, steps[-1] + 0.5, -0.5, layers - 0.5)


def _heat_map(axes: Any, title: str, values: np.ndarray, ticks: ArrayLike, **style: Any) -> None:
    image = axes.imshow(values, aspect="auto", origin="lower", interpolation="none", **style)
    image.set_cmap(image.get_cmap().with_extremes(bad=TROUBLE))
    _prepare(axes, title).grid(False)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    bar = axes.figure.colorbar(image, ax=axes, pad=0.02, ticks=ticks, format="%.2g")
    bar.minorticks_off()
    bar.ax.tick_params(labelsize=8)


class _MinorLabels(LogFormatter):
    """Its own form is 8e-01."""

    def __call__(self, value: float, position: int | None = None) -> str:
        return super().__call__(value, position) and f"{value:g}"


def _prepare(axes: Any, title: str, logarithmic: bool = False) -> Any:
    axes.set_title(title, loc="left", fontsize=10, parse_math=False)
    axes.tick_params(which="both", labelsize=8)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5]))
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda step, _: f"{step / 1000:g}k" if step >= 1e4 else f"{step:g}")
    )
    if logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(_MinorLabels(minor_thresholds=(2, 1)))
    return axes


def _curve(axes: Any, columns: Columns, name: str, color: str, **style: Any) -> None:
    """Each bucket's mean, over a band from its least to its greatest, so that no spike is lost."""
    known = np.isfinite(columns[name])
    steps, values = columns["step"][known], columns[name][known]
    if not len(steps):
        return
    starts = np.arange(0, len(steps), math.ceil(len(steps) / BUCKETS))
    counts = np.diff(starts, append=len(steps))
    middles = np.add.reduceat(steps, starts) / counts
    axes.plot(middles, np.add.reduceat(values, starts) / counts, color=color, linewidth=1, **style)
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    axes.fill_between(middles, low, high, color=color, alpha=0.2, linewidth=0)


def _dots(axes: Any, steps: np.ndarray, values: np.ndarray, marker: str, **style: Any) -> None:
    if (known := np.flatnonzero(np.isfinite(values))).size:
        shown = known[:: math.ceil(known.size / MAX_MARKS)]
        axes.plot(steps[shown], values[shown], marker, markersize=4, **style)


def _mark_phases(axes: Any, run: History, colour: str) -> None:
    for step in run.phases[:MAX_MARKS]:
        axes.axvline(step, color=colour, linestyle="-.", linewidth=0.8, label="new phase")


def _legend(axes: Any) -> None:
    handles, labels = axes.get_legend_handles_labels()
    if once := dict(zip(labels, handles, strict=True)):
        axes.legend(
            once.values(),
            [label.replace("$", r"\$") for label in once],
            fontsize=8,
            ncols=min(len(once), 7, 180 // (8 + max(map(len, once)))),
            frameon=False,
            loc="lower right",
            bbox_to_anchor=(1, 0.99),
        )
