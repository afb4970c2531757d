"""All that a run's folder says of the run, as one value. A launch decides from nothing else in the folder."""

import dataclasses
import hashlib
from typing import Any

from yalm_jax import storage
from yalm_jax.config.curriculum import Shape
from yalm_jax.config.parse import LAST_LAUNCH, dump_config, parse_config
from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.store import DESCRIPTION
from yalm_jax.data.tokenizer import FILE_NAMES, Tokenizer, load_tokenizer
from yalm_jax.errors import TakenError, UserError, require
from yalm_jax.run import model_folder
from yalm_jax.run.folder import CONFIG, PHASES, ROLLBACKS, RunFolder, phases_file
from yalm_jax.run.migrate import migrate_batches, migrate_data, migrate_phases, migrate_rollback_log
from yalm_jax.run.phases import Phases, parse_phases
from yalm_jax.run.rollback_log import RollbackLog, parse_rollback_log

ELSEWHERE = "Choose another run_dir for a new run."


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """With only its address, it is that of a run that has not begun."""

    address: str
    config: Config | None = None
    """That of the last launch."""
    phases: Phases = dataclasses.field(default_factory=Phases)
    rollback_log: RollbackLog = dataclasses.field(default_factory=RollbackLog)
    steps: tuple[int, ...] = ()
    """Those that are saved, among them any that an interrupted rollback has yet to move."""
    tokenizer: str | None = None
    """The `identity` of the one that trained those steps."""
    own_stores: dict[str, str] = dataclasses.field(default_factory=dict)
    """The `identity` of the tokenizer of each store that the run has made for itself, by the store's name."""

    @property
    def last_config(self) -> Config:
        """`config`, for a command that needs a run."""
        if self.config is None:
            raise UserError(f"{self.address} is not a run folder: it has no {CONFIG}.")
        return self.config

    @property
    def trained(self) -> Config | None:
        """The last launch's config, if the run has a step to go on from. Without one, it binds no launch."""
        return self.config if self.steps else None

    @property
    def newest_step(self) -> int:
        """The one from which a launch goes on, or 0."""
        return max(filter(self.rollback_log.keeps, self.steps), default=0)

    def locate_batch(self, step: int) -> tuple[int, Shape]:
        """The position and shape of a step's batch: as recorded, or after the newest step, as planned."""
        config, done = self.last_config, self.newest_step
        require(1 <= step <= config.steps, f"The run has steps 1 to {config.steps}, not {step}.")
        if step <= done:
            stretch = self.phases.stretch_at(step)
            return stretch.position_of(step), stretch.shape
        stages, position = config.stages(), self.phases.position_after(done)
        end = self.rollback_log.after(position, stages.stretches(done + 1, step), config.seq_len)
        return end - stages.shape_at(step).tokens, stages.shape_at(step)

    def with_data(self, folder: RunFolder, corpus: Corpus | None = None) -> "RunRecord":
        """For reading the run's text. An old run's sources are opened, or else looked for in `corpus`."""
        return dataclasses.replace(self, phases=migrate_data(folder, self.phases, corpus))

    def to_json(self) -> dict[str, Any]:
        """For the other processes, which call `from_json`."""
        return vars(self) | {
            "config": dump_config(self.config) if self.config else None,
            "phases": self.phases.dump().decode() if self.phases.settings else None,
            "rollback_log": self.rollback_log.dump().decode(),
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "RunRecord":
        config, phases = values["config"], values["phases"]
        parsed: dict[str, Any] = {
            "config": parse_config(config.encode(), LAST_LAUNCH) if config else None,
            "phases": parse_phases(phases.encode(), PHASES) if phases else Phases(),
            "rollback_log": parse_rollback_log(values["rollback_log"].encode(), ROLLBACKS),
            "steps": tuple(values["steps"]),
        }
        return cls(**values | parsed)


def identity(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(tokenizer.content).hexdigest()


def read_record(folder: RunFolder) -> RunRecord:
    """Reads a run of any release, or a folder in which none has begun. It opens no data."""
    if not (folder.has(LAST_LAUNCH) or folder.has(CONFIG)):
        return RunRecord(folder.address, rollback_log=folder.read_rollback_log())  # a fork writes that first
    config, phases, steps = folder.read_config(), read_phases(folder), tuple(folder.steps())
    rollback_log = migrate_rollback_log(folder, folder.read_rollback_log())
    phases = migrate_batches(folder, phases, rollback_log, steps)
    record = RunRecord(folder.address, config, phases, rollback_log, steps)
    if not steps:
        return record
    names = [name for name in storage.children(folder.address) if name.startswith("stdlib-")]
    stores = [name for name in names if folder.has(f"{name}/{DESCRIPTION}")]
    return dataclasses.replace(
        record,
        tokenizer=identity(load_tokenizer(folder.address)),
        own_stores={name: identity(load_tokenizer(f"{folder.address}/{name}")) for name in stores},
    )


def read_phases(folder: RunFolder, abandoned: int | None = None) -> Phases:
    """The phases alone, now or before a rollback. An old run's lack `batches`, and may lack `data`."""
    content = folder.read(name := phases_file(abandoned))
    stored = None if content is None else parse_phases(content, f"{folder.address}/{name}")
    return migrate_phases(folder, stored, is_abandoned=abandoned is not None)


def require_free(folder: RunFolder) -> None:
    """Refuses a folder for a new run if the run would overwrite anything in it."""
    require(not folder.path.is_file(), f"run_dir={folder.path} is a file. {ELSEWHERE}")
    of_a_run = CONFIG, folder.metrics.path.name, *FILE_NAMES
    of_a_model = model_folder.DESCRIPTION, model_folder.IMPORT_RECORD
    taken = [name for name in (*of_a_run, *of_a_model) if folder.has(name)]
    taken += ["checkpoints"] if folder.steps() else []
    if folder.has(LAST_LAUNCH):  # another launch has begun here meanwhile
        raise TakenError(folder.address)
    require(not taken, f"{folder.address} is not a run folder, but holds {' and '.join(taken)}. {ELSEWHERE}")
