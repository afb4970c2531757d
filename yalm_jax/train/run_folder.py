"""The files of a run, other than its checkpoints."""

import contextlib
import datetime
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from yalm_jax.data.tokenizer import ByteTokenizer, SentencePieceTokenizer, Tokenizer, load_tokenizer
from yalm_jax.errors import require
from yalm_jax.excp.folder import list_steps
from yalm_jax.model.config import SHAPE_KEYS
from yalm_jax.train.config import Config
from yalm_jax.train.config_file import dump_config, flatten_config, load_config

FIXED_KEYS = (*(f"model.{key}" for key in SHAPE_KEYS), "optimizer.name", "seed", "seq_len")
"""The stored state depends on the first two kinds, and the order of the data on the last two."""


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config_file = self.path / "config.yaml"
        # People edit config.yaml and launch it, so what the checkpoints were trained with is kept apart.
        self._launch_file = self.path / "last-launch.yaml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"

    def read_config(self) -> Config:
        file = self._launch_file if self._launch_file.exists() else self.config_file
        require(file.is_file(), f"{self.path} is not a run folder: it has no config.yaml.")
        return load_config(file)

    def require_compatible(self, config: Config, tokenizer: Tokenizer | None) -> dict[str, tuple[Any, Any]]:
        """The old and new value of each key that changed. `tokenizer` is None if it is yet to be trained."""
        elsewhere = "Choose another run_dir for a new run."
        require(self.path.is_dir() or not self.path.exists(), f"run_dir={self.path} is a file. {elsewhere}")
        has_steps = bool(list_steps(str(self.checkpoints)))
        if not self._launch_file.exists():
            ours = [self.config_file, self.metrics_file, *self._tokenizer_files()] + [
                self.checkpoints
            ] * has_steps
            taken = " and ".join(path.name for path in ours if path.exists())
            require(not taken, f"{self.path} is not a run folder, but holds {taken}. {elsewhere}")
        if not has_steps:
            return {}
        before = flatten_config(self.read_config())
        changed = {
            key: (before[key], new) for key, new in flatten_config(config).items() if new != before[key]
        }
        conflicts = "; ".join(
            "{}={}, not {}".format(key, *changed[key]) for key in FIXED_KEYS if key in changed
        )
        require(not conflicts, f"Cannot resume {self.path}: it was trained with {conflicts}. {elsewhere}")
        if tokenizer is None:
            same_tokenizer = not changed.keys() & {"data.path", "data.stdlib_chars", "data.stdlib_vocab"}
        else:
            same_tokenizer = tokenizer.content == load_tokenizer(self.path).content
        require(same_tokenizer, f"Cannot resume {self.path}: its tokenizer is not this data's. {elsewhere}")
        return changed

    def record_setup(self, config: Config, tokenizer: Tokenizer) -> None:
        for file in (self._launch_file, self.config_file):
            _replace(file, dump_config(config).encode())
        _replace(self.path / tokenizer.file_name, tokenizer.content)
        for stale in self._tokenizer_files():
            if stale.name != tokenizer.file_name:
                stale.unlink(missing_ok=True)

    def record_event(self, event: str, **details: Any) -> None:
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        line = json.dumps({"event": event, "time": time, **details}, default=vars).encode() + b"\n"
        with (self.path / "events.jsonl").open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            cut_short = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * cut_short + line)

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        return (row for row, _ in self._metric_rows())

    def keep_metrics_until(self, step: int) -> None:
        """Drops the steps that a resumed run is about to do again."""
        end = max((end for row, end in self._metric_rows() if row["step"] <= step), default=0)
        with self.metrics_file.open("ab") as file:
            file.truncate(end)

    def _metric_rows(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole row with the offset of its end. A crash can leave a partial one."""
        if not self.metrics_file.exists():
            return
        with self.metrics_file.open("rb") as file:
            for line in iter(file.readline, b""):
                with contextlib.suppress(ValueError):
                    row = json.loads(line)
                    if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int):
                        yield row, file.tell()

    def _tokenizer_files(self) -> list[Path]:
        return [self.path / kind.file_name for kind in (ByteTokenizer, SentencePieceTokenizer)]


def _replace(file: Path, content: bytes) -> None:
    partial = file.with_name(f".{file.name}.partial")
    with partial.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(file)
