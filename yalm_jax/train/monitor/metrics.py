"""Fetches each step's results on a thread of its own, and writes them down."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from yalm_jax.model.costs import flops_per_token
from yalm_jax.model.thermometers import EXPERT_LOAD
from yalm_jax.parallel.hardware import peak_flops
from yalm_jax.run.logs import Row
from yalm_jax.train.monitor.dashboards import TensorBoard, WeightsAndBiases
from yalm_jax.train.setup import Setup

EXPERTS_A_ROW = 8
"""The loads of E experts are logged in one row of every E / 8, and so add less than half to the log."""


class MetricsWriter:
    """Writes the steps after `done`, in place of any rows that the logs already have for them."""

    def __init__(
        self, setup: Setup, done: int, on_step: Callable[[Row], object] | None, wandb: WeightsAndBiases
    ) -> None:
        self._config, self._folder, self._on_step = setup.config, setup.folder, on_step
        self._wandb, self._board, mesh = wandb, None, setup.programs.layout.mesh
        self._peak_flops = (peak_flops(mesh.devices.flat[0].device_kind) or 0) * mesh.size
        if self._folder.is_writer:
            self._folder.metrics.cut_after(done)
            self._folder.thermometers.cut_after(done)
            self._board = TensorBoard(self._folder.tensorboard, first_step=done + 1)
        self._thread = ThreadPoolExecutor(1, "metrics")
        self._previous_time = time.perf_counter()

    def fetch(self, row: Row) -> Future[Row]:
        """Brings a row's values to the host, once they are computed."""
        return self._thread.submit(self._fetch, row)

    def write(self, row: Row) -> None:
        if self._board:
            scalars = self._log(row)
            finite = {
                key: value for key, value in scalars.items() if value is not None and math.isfinite(value)
            }
            for chart in (self._board, self._wandb):
                chart.add(row["step"], finite)
        if self._on_step:
            self._on_step(dict(row))

    def close(self) -> None:
        self._thread.shutdown(wait=False)  # after an error, a step may never end
        if self._board:
            self._board.close()

    def _log(self, row: Row) -> dict[str, float | None]:
        """Appends to the run's logs, and returns what it wrote as flat scalars."""
        scalars = {key: value for key, value in row.items() if key != "thermometers"}
        self._folder.metrics.append(scalars)
        step = scalars.pop("step")
        if "thermometers" in row and (
            step % self._config.thermometers.every == 0 or step == 1 or row["skipped"]
        ):
            thermometers = dict(row["thermometers"])
            # A dashboard would get a chart for each expert of each layer.
            loads = self._loads_if_due(step, thermometers.pop(EXPERT_LOAD, None))
            readings = {name: _shorten(values) for name, values in thermometers.items()}
            self._folder.thermometers.append({"step": step, **readings, **loads})
            for name, values in readings.items():
                by_layer = enumerate(values) if isinstance(values, list) else [(None, values)]
                scalars |= {name if n is None else f"{name}/layer_{n:02d}": value for n, value in by_layer}
        return scalars

    def _loads_if_due(self, step: int, load_LE: np.ndarray | None) -> Row:
        if load_LE is None:
            return {}
        every = self._config.thermometers.every * math.ceil(load_LE.shape[1] / EXPERTS_A_ROW)
        return {EXPERT_LOAD: _shorten(load_LE, digits=2)} if step % every == 0 or step == 1 else {}

    def _fetch(self, row: Row) -> Row:
        fetched = jax.device_get(row)
        row = {
            key: fetched[key].item() if isinstance(fetched[key], np.ndarray) else fetched[key] for key in row
        }
        now = time.perf_counter()
        speed = row["batch_size"] * row["seq_len"] / (now - self._previous_time)
        self._previous_time = now
        flops = speed * flops_per_token(self._config.model, row["seq_len"])
        return row | {
            "tokens_per_second": speed,
            "mfu": flops / self._peak_flops if self._peak_flops else None,
        }


def _shorten(values: np.ndarray, digits: int = 4) -> Any:
    return [_shorten(value, digits) for value in values] if values.ndim else float(f"{values:.{digits}g}")
