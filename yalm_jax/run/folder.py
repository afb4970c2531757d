"""The files of a run, other than its checkpoints."""

import bisect
import contextlib
import datetime
import json
import math
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from yalm_jax.config.parse import dump_config, flatten_config, load_config
from yalm_jax.config.schema import Config
from yalm_jax.data.tokenizer import FILE_NAMES, Tokenizer, load_tokenizer
from yalm_jax.errors import require
from yalm_jax.excp.format.steps import Step, list_steps
from yalm_jax.excp.format.storage import absolute
from yalm_jax.model.config import SHAPE_KEYS
from yalm_jax.paths import copy_tree, folder_at, is_remote, replace_file
from yalm_jax.run import model_folder
from yalm_jax.run.ledger import Ledger, read_ledger

FIXED_KEYS = (
    *(f"model.{key}" for key in SHAPE_KEYS),
    "optimizer.name",
    "seed",
    "seq_len",
    "init.path",
    "init.step",
)
"""The stored state, the order of the data, and what a rollback to step 0 finds depend on these."""
ABANDONED = "abandoned"


class RunFolder:
    """A bucket cannot append, so its small files are worked on in a local copy, which `publish` sends back.

    Of a job's processes only the first `is_writer`. For the others, the methods that write do nothing.
    """

    def __init__(self, address: str | os.PathLike[str], is_writer: bool = True) -> None:
        self.is_writer, self.is_remote = is_writer, is_remote(address)
        self.root = folder_at(address) if self.is_remote else Path(absolute(folder_at(address)))
        self.address = str(self.root)
        self._copy = tempfile.TemporaryDirectory(prefix="yalm-run-") if self.is_remote else None
        self.path = Path(self._copy.name) if self._copy else self.root
        self.checkpoints = self.root / "checkpoints"
        self.config_file = self.path / "config.yaml"
        # People edit config.yaml and launch it, so what the checkpoints were trained with is kept apart.
        self._launch_file = self.path / "last-launch.yaml"
        self._ledger_file = self.path / "rollbacks.json"
        self.events_file = self.path / "events.jsonl"
        self.metrics_file = self.path / "metrics.jsonl"
        self.thermometers_file = self.path / "thermometers.jsonl"
        self.step_logs = self.metrics_file, self.thermometers_file
        self.tensorboard = self.path / "tensorboard"
        self._published: dict[Path, tuple[int, int]] = {}
        self._publishing = threading.Lock()
        self.fetch(self.config_file, self._launch_file, self._ledger_file, *self._tokenizer_files())

    def fetch(self, *files: Path) -> None:
        for file in files if self.is_remote else ():
            if (stored := self.root / str(file.relative_to(self.path))).exists():
                copy_tree(stored, file)
                self._published[file] = _version(file)

    def fetch_logs(self) -> None:
        self.fetch(self.events_file, *self.step_logs)

    def publish(self) -> None:
        if not (self.is_remote and self.is_writer):
            return
        with self._publishing:
            # The ledger goes last, because it may say that the others are in order.
            for file in sorted(self.path.rglob("*"), key=lambda file: file == self._ledger_file):
                name = str(file.relative_to(self.path))
                is_ours = file.is_file() and not name.startswith(("stdlib-", "wandb", "."))
                if is_ours and (version := _version(file)) != self._published.get(file):
                    copy_tree(file, self.root / name)
                    self._published[file] = version

    def steps(self) -> dict[int, Step]:
        """In a bucket a step has its name before it is whole."""
        steps = list_steps(str(self.checkpoints))
        return {number: step for number, step in steps.items() if not self.is_remote or step.is_committed()}

    def read_config(self) -> Config:
        file = self._launch_file if self._launch_file.exists() else self.config_file
        require(file.is_file(), f"{self.address} is not a run folder: it has no config.yaml.")
        return load_config(file)

    def require_compatible(self, config: Config, tokenizer: Tokenizer | None) -> dict[str, tuple[Any, Any]]:
        """The old and new value of each key that changed. `tokenizer` is None if it is yet to be trained."""
        elsewhere = "Choose another run_dir for a new run."
        require(self.path.is_dir() or not self.path.exists(), f"run_dir={self.path} is a file. {elsewhere}")
        has_steps = bool(self.steps())
        if not self._launch_file.exists():
            ours = [self.config_file, self.root / self.metrics_file.name, *self._tokenizer_files()]
            ours += [self.root / model_folder.DESCRIPTION, self.root / model_folder.IMPORT_RECORD]
            taken = " and ".join(path.name for path in ours + [self.checkpoints] * has_steps if path.exists())
            require(not taken, f"{self.address} is not a run folder, but holds {taken}. {elsewhere}")
        if not has_steps:
            return {}
        before = flatten_config(self.read_config())
        changed = {
            key: (before[key], new) for key, new in flatten_config(config).items() if new != before[key]
        }
        conflicts = "; ".join(
            "{}={}, not {}".format(key, *changed[key]) for key in FIXED_KEYS if key in changed
        )
        require(not conflicts, f"Cannot resume {self.address}: it was trained with {conflicts}. {elsewhere}")
        if tokenizer is None:
            same_tokenizer = not changed.keys() & {"data.path", "data.stdlib_chars", "data.stdlib_vocab"}
        else:
            same_tokenizer = tokenizer.content == load_tokenizer(self.path).content
        require(
            same_tokenizer, f"Cannot resume {self.address}: its tokenizer is not this data's. {elsewhere}"
        )
        return changed

    def record_setup(self, config: Config, tokenizer: Tokenizer) -> None:
        if not self.is_writer:
            return
        for file in (self._launch_file, self.config_file):
            replace_file(file, dump_config(config).encode())
        replace_file(self.path / tokenizer.file_name, tokenizer.content)
        for stale in self._tokenizer_files():
            if stale.name != tokenizer.file_name and stale.exists():
                for copy in {stale, self.root / stale.name}:
                    copy.unlink()

    def read_ledger(self) -> Ledger:
        return read_ledger(self._ledger_file)

    def record_ledger(self, ledger: Ledger) -> None:
        if self.is_writer:
            replace_file(self._ledger_file, ledger.dump())
            self.publish()

    def record_event(self, event: str, **details: Any) -> None:
        if not self.is_writer:
            return
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        with self.events_file.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            cut_short = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * cut_short + json_line({"event": event, "time": time, **details}))

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        return (row for row, _ in read_rows(self.metrics_file))

    def keep_logs_until(self, step: int, shelter: Path | None = None) -> None:
        """Drops the steps that are about to be done again, or moves them to `shelter`."""
        for log in self.step_logs:
            with log.open("a+b") as file:
                file.seek(end := last_row_until(log, step)[1])
                if shelter and (later := file.read()):
                    shelter.mkdir(parents=True, exist_ok=True)
                    replace_file(shelter / log.name, later)
                file.truncate(end)

    def _tokenizer_files(self) -> list[Path]:
        return [self.path / name for name in FILE_NAMES]


def json_line(values: dict[str, Any]) -> bytes:
    """JSON has no NaN or infinity, so they become null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [finite(inner) for inner in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(values), default=vars).encode() + b"\n"


def parse_row(line: bytes) -> dict[str, Any] | None:
    """None for anything but a whole row. A crash, or a run that is going on, can leave a partial one."""
    with contextlib.suppress(ValueError, RecursionError):
        row = json.loads(line)
        if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int):
            return row
    return None


def read_rows(log: Path, start: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole row from an offset on, with the offset of its end."""
    if not log.exists():
        return
    with log.open("rb") as file:
        file.seek(start)
        for line in iter(file.readline, b""):
            if row := parse_row(line):
                yield row, file.tell()


def last_row_until(log: Path, step: int) -> tuple[dict[str, Any] | None, int]:
    """With the offset of its end. It is found by halving, since logs grow large."""

    def is_later(offset: int) -> bool:
        return next((row["step"] for row, _ in read_rows(log, offset)), math.inf) > step

    after = bisect.bisect(range(log.stat().st_size if log.exists() else 0), False, key=is_later)
    return next(read_rows(log, after - 1)) if after else (None, 0)


def _version(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
