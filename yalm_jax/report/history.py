"""A run's logs as arrays, read quickly however long the run is, and while it is being written."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from yalm_jax.excp.inventory import Entry, take_inventory
from yalm_jax.train.checkpoints import CHAIN
from yalm_jax.train.config import Config
from yalm_jax.train.run_folder import ABANDONED, RunFolder, parse_row, read_rows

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

Columns = dict[str, np.ndarray]


@dataclasses.dataclass
class History:
    name: str
    config: Config
    steps: Columns
    """NaN where a step has no such figure."""
    abandoned: list[Columns]
    events: list[dict[str, Any]]
    readings: list[dict[str, Any]]
    checkpoints: list[Entry]


def read_history(address: str) -> History:
    folder = RunFolder(address)
    config = folder.read_config()
    folder.fetch_logs()
    rollbacks = range(1, folder.read_ledger().rollbacks + 1)
    left = [folder.path / ABANDONED / str(number) / folder.metrics_file.name for number in rollbacks]
    folder.fetch(*left)
    return History(
        name=address,
        config=config,
        steps=read_columns(folder.metrics_file),
        abandoned=[read_columns(file) for file in left],
        events=[event for event, _ in read_rows(folder.events_file)],
        readings=sample_rows(folder.thermometers_file, MAX_READINGS),
        checkpoints=[
            e
            for e in take_inventory(str(folder.checkpoints)).checkpoints
            if e.item == CHAIN and not e.problem
        ],
    )


def read_columns(log: Path) -> Columns:
    parts = [np.empty((0, len(COLUMNS)))]
    if log.exists():
        with log.open("rb") as file:
            while lines := file.readlines(CHUNK_BYTES):
                parts.append(_table(lines))
    table = np.concatenate(parts)
    return dict(zip(COLUMNS, table[np.isfinite(table[:, 0])].T, strict=True))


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


def _table(lines: list[bytes]) -> np.ndarray:
    try:  # one call for the whole chunk is several times quicker
        rows = json.loads(b"[" + b",".join(lines) + b"]")
        return np.array([list(map(row.get, COLUMNS)) for row in rows], float).reshape(-1, len(COLUMNS))
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        whole = filter(None, map(parse_row, lines))
        return np.array([[as_number(row.get(name)) for name in COLUMNS] for row in whole]).reshape(
            -1, len(COLUMNS)
        )
