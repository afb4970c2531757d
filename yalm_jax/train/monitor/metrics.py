"""Fetches each step's results on a thread of its own, and writes them down."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from yalm_jax.config.schema import Config
from yalm_jax.run.folder import RunFolder, json_line
from yalm_jax.train.monitor.tensorboard import Board
from yalm_jax.train.monitor.wandb import WeightsAndBiases

Row = dict[str, Any]
_PRIVATE = ("stop", "thermometers")


class MetricsWriter:
    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        done: int,
        peak_flops: float | None,
        on_row: Callable[[Row], None],
        wandb: WeightsAndBiases | None = None,
    ) -> None:
        self._config, self._peak_flops, self._on_row = config, peak_flops, on_row
        self._open = contextlib.ExitStack()
        self._files = []
        if folder.is_writer:
            folder.keep_logs_until(done)
            self._files = [self._open.enter_context(log.open("ab", buffering=0)) for log in folder.step_logs]
            board = self._open.enter_context(
                contextlib.closing(Board(folder.tensorboard, first_step=done + 1))
            )
            self._charts: list[Any] = [board, *filter(None, [wandb])]
        self._thread = self._open.enter_context(ThreadPoolExecutor(1, "metrics"))
        self._previous_time = time.perf_counter()

    def fetch(self, row: Row) -> Future[Row]:
        """The row's values may still be being computed."""
        return self._thread.submit(self._fetch, row)

    def write(self, row: Row) -> None:
        if not self._files:
            return
        step, public = row["step"], {key: value for key, value in row.items() if key not in _PRIVATE}
        self._files[0].write(json_line(public))
        scalars = {key: value for key, value in public.items() if key != "step"}
        if "thermometers" in row and (
            step % self._config.thermometers.every == 0 or step == 1 or row["skipped"]
        ):
            readings = {name: _shorten(values) for name, values in row["thermometers"].items()}
            self._files[1].write(json_line({"step": step, **readings}))
            for name, values in readings.items():
                by_layer = enumerate(values) if isinstance(values, list) else [(None, values)]
                scalars |= {name if n is None else f"{name}/layer_{n:02d}": value for n, value in by_layer}
        finite = {key: value for key, value in scalars.items() if value is not None and math.isfinite(value)}
        for chart in self._charts:
            chart.add(step, finite)
        self._on_row(row)

    def sync(self) -> None:
        """Before a checkpoint, whose steps must be on disk."""
        for file in self._files:
            os.fsync(file.fileno())

    def close(self) -> None:
        self._open.close()

    def _fetch(self, row: Row) -> Row:
        fetched = jax.device_get(row)
        row = {
            key: fetched[key].item() if isinstance(fetched[key], np.ndarray) else fetched[key] for key in row
        }
        now = time.perf_counter()
        speed = row["batch_size"] * row["seq_len"] / (now - self._previous_time)
        self._previous_time = now
        flops = speed * self._config.model.flops_per_token(row["seq_len"])
        return row | {
            "tokens_per_second": speed,
            "mfu": flops / self._peak_flops if self._peak_flops else None,
        }


def _shorten(values: np.ndarray) -> list[float] | float:
    return [float(f"{value:.4g}") for value in values] if values.ndim else float(f"{values:.4g}")
