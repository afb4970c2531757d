"""A run's logs as arrays, read quickly however long the run is, and while it is being written."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.json

from yalm_jax.config.parse import flatten_config, show_value
from yalm_jax.config.schema import Config
from yalm_jax.excp.history import CHAIN
from yalm_jax.excp.tools.inventory import CheckpointSummary, take_inventory
from yalm_jax.model.thermometers import EXPERT_LOAD
from yalm_jax.run.folder import ABANDONED, RunFolder
from yalm_jax.run.logs import parse_row, read_rows
from yalm_jax.run.phases import Phases
from yalm_jax.run.record import read_phases
from yalm_jax.run.resolve import HARMLESS_KEYS
from yalm_jax.run.rollback_log import RollbackLog

COLUMNS = (
    "step",
    "loss",
    "val_loss",
    "lr",
    "grad_norm",
    "tokens_per_second",
    "batch_size",
    "seq_len",
    "skipped",
)
CHUNK_BYTES = 1 << 22
MAX_READINGS = 400
MAX_HELD_OUT = 24
HELD_OUT = "val_loss/"

MAX_LABEL = 60

Columns = dict[str, np.ndarray]


@dataclasses.dataclass
class History:
    name: str
    config: Config
    rollback_log: RollbackLog
    steps: Columns
    """NaN where a step has no such figure."""
    abandoned: list[Columns]
    events: list[dict[str, Any]]
    readings: list[dict[str, Any]]
    checkpoints: list[CheckpointSummary]
    phases: list[int]
    """The first step of each phase but the first, of those that have begun."""
    loads: tuple[int, np.ndarray] | None = None
    """In a mixture, the newest step that logged its experts' loads, and those as [layers, experts]."""

    @property
    def peak_rate(self) -> str:
        """The peak learning rate that is really in use, or its share of an optimizer's own."""
        rate = self.rollback_log.peak_rate(self.config)
        return f"{self.rollback_log.lr_factor:.4g} x its own" if rate is None else f"{rate:.4g}"


def read_history(address: str) -> History:
    folder = RunFolder(address)
    config = folder.read_config()
    folder.fetch()
    rollback_log = folder.read_rollback_log()
    rollbacks = range(1, rollback_log.rollbacks + 1)
    left = [folder.path / ABANDONED / str(number) / folder.metrics.path.name for number in rollbacks]
    for file in left:
        folder.fetch(file)
    phases, events = read_phases(folder), list(folder.events.rows())
    steps = read_columns(folder.metrics.path, (*COLUMNS, *_held_out(config, phases, events)))
    return History(
        name=address,
        config=config,
        rollback_log=rollback_log,
        steps=steps,
        abandoned=[read_columns(file) for file in left],
        events=events,
        readings=sample_rows(folder.thermometers.path, MAX_READINGS),
        checkpoints=[
            e for e in take_inventory(folder.checkpoints).checkpoints if e.item == CHAIN and not e.problem
        ],
        phases=[step + 1 for step in phases.turning_points() if step < steps["step"].max(initial=0)],
        loads=_newest_loads(folder.thermometers.path) if config.model.experts else None,
    )


def _newest_loads(log: Path) -> tuple[int, np.ndarray] | None:
    """Only some rows have them, so it looks through the log's end."""
    if not log.exists():
        return None
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - CHUNK_BYTES))
        lines = [line for line in file if f'"{EXPERT_LOAD}"'.encode() in line]
    for row in filter(None, map(parse_row, reversed(lines))):
        with contextlib.suppress(KeyError, TypeError, ValueError):  # it is no table
            loads = np.array([list(map(as_number, layer)) for layer in row[EXPERT_LOAD]])
            if loads.size:
                return row["step"], loads
    return None


def _held_out(config: Config, phases: Phases, events: list[dict[str, Any]]) -> list[str]:
    """The columns of the sets and sources that the run has, or has had."""
    names = [one.label for one in config.eval.sets]
    for event in events:
        with contextlib.suppress(KeyError, TypeError, IndexError):  # it changed no set
            names += [one["name"] for one in event["changed"]["eval.sets"][0]]
    names += [one.label for each in reversed(phases.settings) for one in each.config.data.sources]
    return [f"{HELD_OUT}{name}" for name in dict.fromkeys(names)][:MAX_HELD_OUT]


def read_columns(log: Path, names: Sequence[str] = COLUMNS) -> Columns:
    parts = [np.empty((0, len(names)))]
    if log.exists():
        with log.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES) + file.readline():
                parts.append(_table(chunk, names))
    table = np.concatenate(parts)
    return dict(zip(names, table[np.isfinite(table[:, 0])].T, strict=True))


def sample_rows(log: Path, most: int) -> list[dict[str, Any]]:
    """Rows at even distances through the file, and its last."""
    size = log.stat().st_size if log.exists() else 0
    rows = {}
    for offset in range(0, size, max(1, size // most)):
        for row, _ in read_rows(log, offset):
            rows[row["step"]] = row
            break
    rows |= {row["step"]: row for row, _ in list(read_rows(log, size - min(size, 1 << 17)))[-1:]}
    return [rows[step] for step in sorted(rows)]


def as_number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else np.nan


def _table(chunk: bytes, names: Sequence[str]) -> np.ndarray:
    schema = pyarrow.schema({name: "bool" if name == "skipped" else "double" for name in names})
    options = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore")
    try:  # many times quicker than Python's parser, but one odd line makes it refuse the chunk
        table = pyarrow.json.read_json(pyarrow.BufferReader(chunk), parse_options=options)
        return np.column_stack([table[name].cast(pyarrow.float64()).to_numpy() for name in names])
    except pyarrow.ArrowInvalid:
        rows = filter(None, map(parse_row, chunk.splitlines(keepends=True)))
        numbers = [[as_number(row.get(name)) for name in names] for row in rows]
        return np.array(numbers).reshape(-1, len(names))


def differing_settings(runs: Sequence[History]) -> list[str]:
    """For each run, `key=value` for the keys in which some differ."""
    shown = [_settings(run) for run in runs]
    keys = [key for key in shown[0] if any(one[key] != shown[0][key] for one in shown)]
    return [" ".join(f"{key}={one[key]}" for key in keys) for one in shown]


def short_labels(runs: Sequence[History]) -> list[str]:
    """For a legend. The page's table has the settings in full, under the same numbers."""
    return [
        f"{number}. {text[:MAX_LABEL]}{'…' * (len(text) > MAX_LABEL)}" if text else f"run {number}"
        for number, text in enumerate(differing_settings(runs), 1)
    ]


def _settings(run: History) -> dict[str, str]:
    flat = flatten_config(run.config)
    shown = {key: show_value(value) for key, value in flat.items() if key not in HARMLESS_KEYS}
    # A rescued run must not win a sweep for a rate that it could not bear.
    if run.rollback_log.lr_factor != 1:
        shown["optimizer.lr"] = f"{run.peak_rate} (configured as {shown['optimizer.lr']})"
    return shown
