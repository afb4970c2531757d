"""The report of some runs, as one HTML page."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np

from yalm_jax.config.parse import dump_config
from yalm_jax.errors import UserError
from yalm_jax.excp.tools.inventory import least_faithful
from yalm_jax.model.specs import count_parameters
from yalm_jax.report import charts, goodput, markup
from yalm_jax.report.history import History, differing_settings

MAX_EVENTS = 200


def render(runs: Sequence[History]) -> str:
    header = (
        "Run",
        "Parameters",
        "Step",
        "Loss",
        "Validation",
        "Peak rate",
        "Tokens/s",
        "Rollbacks",
        "Skipped",
        "Last event",
    )
    parts = [
        markup.head(runs[0].name if len(runs) == 1 else f"{len(runs)} runs"),
        markup.table(header, (_summary(number, run) for number, run in enumerate(runs, 1))),
        *_settings(runs),
        markup.picture(charts.loss_chart(runs), "Loss by step"),
        *_held_out(runs),
        markup.picture(charts.pace_charts(runs), "Learning rate, gradient norm and throughput by step"),
        *_wall_clock(runs),
        "<h2>Checkpoints</h2>",
        *_worst_tensors(runs),
        markup.picture(charts.checkpoint_charts(runs), "Size and fidelity of each checkpoint"),
    ]
    for run in runs:
        of_run = html.escape(f" of {run.name}") if len(runs) > 1 else ""
        if charts.thermometer_names(run):
            parts.append(
                f"<h2>Thermometers{of_run}</h2><p>Layers upward, steps across. Red is not finite.</p>"
            )
            parts.append(markup.picture(charts.heat_maps(run), "Each thermometer by layer and step"))
        if run.config.model.experts and any(charts.BUSIEST in row for row in run.readings):
            parts.append(f"<h2>Experts{of_run}</h2><p>Layers upward.</p>")
            parts.append(
                markup.picture(charts.expert_charts(run), "Each layer's routing, and its experts' loads")
            )
        parts.append(f"<h2>Events{of_run}</h2>")
        events = [event for event in run.events if event.get("event") != "save"]
        if len(events) > MAX_EVENTS:
            events = [event for event in events if event.get("event") != "skip"][-MAX_EVENTS:]
            parts.append(f"<p>{len(events)} of {len(run.events):,}, without the skips.</p>")
        parts.append(markup.table(("Step", "Event", "Time", "Details"), map(_event, events)))
        config = html.escape(dump_config(run.config))
        parts.append(f"<details><summary>Configuration</summary><pre>{config}</pre></details>")
    return "\n".join([*parts, "</html>\n"])


def _summary(number: int, run: History) -> list[str]:
    def newest(name: str, style: str, count: int = 1) -> str:
        values = run.steps[name][np.isfinite(run.steps[name])][-count:]
        return format(np.median(values), style) if len(values) else "-"

    return [
        f"{number}. {run.name}",
        _parameters(run),
        f"{newest('step', ',.0f')} of {run.config.steps:,}",
        newest("loss", ".4f"),
        newest("val_loss", ".4f"),
        run.peak_rate,
        newest("tokens_per_second", ",.0f", count=100),
        str(len(run.abandoned)),
        f"{np.sum(run.steps['skipped'] == 1):,}",
        str(run.events[-1].get("event")) if run.events else "-",
    ]


def _parameters(run: History) -> str:
    try:
        return f"{count_parameters(run.config.model):,}"
    except UserError:  # the model has a part from a plugin, which a report does not load
        return "-"


def _settings(runs: Sequence[History]) -> list[str]:
    settings = differing_settings(runs)
    rows = [(str(number), text) for number, text in enumerate(settings, 1)]
    return [markup.table(("Run", "Settings that differ"), rows)] if any(settings) else []


def _held_out(runs: Sequence[History]) -> list[str]:
    if not charts.held_out_names(runs):
        return []
    return [markup.picture(charts.held_out_charts(runs), "Validation loss of each source and set")]


def _worst_tensors(runs: Sequence[History]) -> list[str]:
    return [
        f"<p>{f'Run {number}: ' if len(runs) > 1 else ''}{html.escape(worst)}</p>"
        for number, run in enumerate(runs, 1)
        if (worst := least_faithful(run.checkpoints))
    ]


def _wall_clock(runs: Sequence[History]) -> list[str]:
    accounts = [goodput.account(run.events) for run in runs]
    shares = [goodput.goodput(seconds) for seconds in accounts]
    if all(share is None for share in shares):
        return []
    rows = [
        [label, *(_duration(seconds[part]) for seconds in accounts)] for part, label in goodput.PARTS.items()
    ]
    rows.append(["Goodput", *("-" if share is None else f"{share:.1%}" for share in shares)])
    return [
        "<h2>Wall clock</h2><p>Goodput is the useful steps' share of the time, stops aside.</p>",
        markup.table(["", *(f"Run {number}" for number in range(1, len(runs) + 1))], rows),
    ]


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} h" if seconds >= 7200 else f"{seconds:,.1f} s"


def _event(event: dict[str, Any]) -> list[str]:
    def brief(value: Any) -> str:
        if isinstance(value, dict):
            return "(" + ", ".join(f"{key} {brief(inner)}" for key, inner in value.items()) + ")"
        if isinstance(value, list):
            return "[" + ", ".join(map(brief, value)) + "]"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    elsewhere = "step", "event", "time", "seconds"
    rest = {key: value for key, value in event.items() if key not in elsewhere and value != {}}
    return [str(event["step"]), str(event.get("event")), str(event.get("time", "")), brief(rest)[1:-1]]
