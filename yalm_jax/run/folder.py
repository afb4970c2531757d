"""A run's folder: its configuration, records, logs and checkpoints."""

import contextlib
import datetime
import logging
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

from yalm_jax import storage
from yalm_jax.config.parse import LAST_LAUNCH, dump_config, parse_config
from yalm_jax.config.schema import Config
from yalm_jax.data.carried import CARRIED
from yalm_jax.data.tokenizer import FILE_NAMES, Tokenizer, files_of
from yalm_jax.errors import UserError
from yalm_jax.excp.format.locking import confirm_hold
from yalm_jax.excp.format.steps import Step
from yalm_jax.excp.history import History
from yalm_jax.run.logs import Log, Row
from yalm_jax.run.phases import Phases
from yalm_jax.run.rollback_log import MAX_BYTES, RollbackLog, parse_rollback_log

CONFIG, ROLLBACKS, PHASES, ABANDONED = "config.yaml", "rollbacks.json", "phases.json", "abandoned"

log = logging.getLogger(__name__)


class _HeldLog(Log):
    """A log that ends a launch which has lost its folder to another, at its next row."""

    def __init__(self, path: Path, checkpoints: str) -> None:
        super().__init__(path)
        self._checkpoints = checkpoints

    def append(self, row: Row) -> None:
        # A bucket's logs are local until they are published, so training need not wait for an answer.
        with contextlib.suppress(OSError):
            confirm_hold(self._checkpoints, may_wait=storage.is_local(self._checkpoints))
        super().append(row)


class RunFolder:
    """Of a job's processes only the first `is_writer`. For the others, the methods that write do nothing.

    A bucket cannot append, so there the logs are kept in a local `path`, which `publish` uploads.
    """

    def __init__(self, address: str | os.PathLike[str], is_writer: bool = True) -> None:
        self.address, self.is_writer = storage.absolute(address), is_writer
        self._mirror = None if storage.is_local(self.address) else tempfile.TemporaryDirectory("-yalm-run")
        self.path = Path(self._mirror.name if self._mirror else self.address)
        self.checkpoints = f"{self.address}/checkpoints"
        self.history = History(self.checkpoints)
        self.events = _HeldLog(self.path / "events.jsonl", self.checkpoints)
        self.metrics = _HeldLog(self.path / "metrics.jsonl", self.checkpoints)
        self.thermometers = _HeldLog(self.path / "thermometers.jsonl", self.checkpoints)
        self.tensorboard = self.path / "tensorboard"
        self._published: dict[Path, tuple[int, int]] = {}
        self._publishing = threading.Lock()

    def has(self, name: str) -> bool:
        return storage.is_file(f"{self.address}/{name}")

    def steps(self) -> dict[int, Step]:
        """The steps that were saved, oldest first."""
        return self.history.steps()

    def surviving_steps(self, rollback_log: RollbackLog) -> dict[int, Step]:
        """Without those that an interrupted rollback has yet to move."""
        return {number: step for number, step in self.steps().items() if rollback_log.keeps(number)}

    def read_config(self) -> Config:
        return parse_config(*self.read_config_file())

    def read_config_file(self) -> tuple[bytes, str]:
        """The content and address of the last launch's config, and not of config.yaml, which people edit."""
        for name in (LAST_LAUNCH, CONFIG):
            if (content := self.read(name)) is not None:
                return content, f"{self.address}/{name}"
        raise UserError(f"{self.address} is not a run folder: it has no {CONFIG}.")

    def record_setup(self, config: Config, tokenizer: Tokenizer) -> None:
        # The first makes the folder a run, so an interrupted launch can be repeated. The last ends a fork.
        self._write(LAST_LAUNCH, dump_config(config).encode())
        for name, content in (files := files_of(tokenizer)).items():
            self._write(name, content)
        for stale in (*FILE_NAMES, CARRIED):
            if stale not in files and self.is_writer and self.has(stale):
                storage.remove(f"{self.address}/{stale}")
        self._write(CONFIG, dump_config(config, to_edit=True).encode())

    def read_rollback_log(self) -> RollbackLog:
        if (content := self.read(ROLLBACKS)) is None:
            return RollbackLog()
        return parse_rollback_log(content, f"{self.address}/{ROLLBACKS}")

    def record_rollback_log(self, rollback_log: RollbackLog) -> None:
        self._write(ROLLBACKS, rollback_log.dump())

    def record_phases(self, phases: Phases, abandoned: int | None = None) -> None:
        self._write(phases_file(abandoned), phases.dump())

    def record_event(self, event: str, **details: Any) -> None:
        if self.is_writer:
            self.events.append(new_event(event, **details))

    def fetch(self, *files: Path) -> None:
        """Downloads files of `path` once, by default the logs. A writer must, or `publish` would cut them."""
        for file in files or (self.events.path, self.metrics.path, self.thermometers.path):
            if self._mirror and not file.exists() and self.has(name := str(file.relative_to(self.path))):
                storage.copy(f"{self.address}/{name}", str(file))
                self._published[file] = _version(file)

    def publish(self) -> None:
        """Makes the logs durable. What fails is warned of, and tried again the next time."""
        with self._publishing:
            for one in (self.events, self.metrics, self.thermometers):
                one.close()
            if self._mirror and self.is_writer:
                names = [name for name in storage.files(str(self.path)) if not name.startswith("stdlib-")]
                storage.for_each(self._upload, names)

    def _upload(self, name: str) -> None:
        try:
            if (version := _version(file := self.path / name)) != self._published.get(file):
                confirm_hold(self.checkpoints)
                storage.copy(str(file), f"{self.address}/{name}")
                self._published[file] = version
        except OSError as error:
            log.warning("A log was not uploaded. %s", error)

    def read(self, name: str) -> bytes | None:
        """A small file, or None if there is none. Its parser refuses one that is too long."""
        if (size := storage.size(file := f"{self.address}/{name}")) is None:
            return None
        return storage.read(file, slice(MAX_BYTES + 1)) if size else b""

    def _write(self, name: str, content: bytes) -> None:
        if self.is_writer:
            confirm_hold(self.checkpoints)
            storage.write(f"{self.address}/{name}", content)


def new_event(event: str, **details: Any) -> Row:
    return {
        "event": event,
        "time": datetime.datetime.now(datetime.UTC).isoformat("T", "milliseconds"),
        **details,
    }


def phases_file(abandoned: int | None) -> str:
    """The name of the run's record of phases, or of the one from before that rollback."""
    return PHASES if abandoned is None else f"{ABANDONED}/{abandoned}/{PHASES}"


def _version(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
