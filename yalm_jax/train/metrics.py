"""Writes each step's metrics from a thread of its own, so that the loop never waits for the newest step."""

import collections
import json
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from yalm_jax.errors import UserError
from yalm_jax.train.board import Board
from yalm_jax.train.config import Config
from yalm_jax.train.run_folder import RunFolder

MAX_STEPS_AHEAD = 2
"""How far the host may run ahead of the devices: enough to keep them busy, and no more."""

Row = dict[str, Any]


class MetricsWriter:
    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        done: int,
        peak_flops: float | None,
        on_row: Callable[[Row], None],
    ) -> None:
        self._folder, self._config, self._peak_flops, self._on_row = folder, config, peak_flops, on_row
        folder.keep_metrics_until(done)
        self._file = folder.metrics_file.open("a", buffering=1)
        self._board = Board(folder.tensorboard, first_step=done + 1)
        self._thread = ThreadPoolExecutor(1, "metrics")
        self._waiting: collections.deque[Future[None]] = collections.deque()
        self._failed = False
        self._previous_time = time.perf_counter()

    def add(self, row: Row) -> None:
        """The row's values may still be being computed."""
        self._waiting.append(self._thread.submit(self._write, row))
        while self._waiting and (len(self._waiting) > MAX_STEPS_AHEAD or self._waiting[0].done()):
            self._waiting.popleft().result()

    def sync(self) -> None:
        """Before a checkpoint: its steps must be on disk, and must have passed the guard."""
        while self._waiting:
            self._waiting.popleft().result()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._thread.shutdown()
        self._file.close()
        self._board.close()

    def _write(self, row: Row) -> None:
        if self._failed:
            return
        row = {key: value if isinstance(value, int) else value.item() for key, value in row.items()}
        now = time.perf_counter()
        speed = row["batch_size"] * row["seq_len"] / (now - self._previous_time)
        self._previous_time = now
        flops = speed * self._config.model.flops_per_token(row["seq_len"])
        row |= {"tokens_per_second": speed, "mfu": flops / self._peak_flops if self._peak_flops else None}

        if self._config.guard.enabled and not math.isfinite(row["loss"] + row["grad_norm"]):
            self._failed = True
            self._folder.record_event("diverged", step=row["step"])
            raise UserError(
                f"Step {row['step']} has loss {row['loss']} and gradient norm {row['grad_norm']}, so the run "
                "stops and saves nothing more. Resume with a lower optimizer.lr. To go back further, first "
                f"move the later steps out of {self._folder.checkpoints}."
            )
        finite = {key: value for key, value in row.items() if value is not None and math.isfinite(value)}
        self._file.write(json.dumps({key: finite.get(key) for key in row}) + "\n")  # JSON has no NaN
        self._board.add(finite.pop("step"), finite)
        self._on_row(row)
