"""Checks a configuration against its devices, its data and its folder, and takes hold of them."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator
from typing import Any

import jax
import optax

from yalm_jax.config.curriculum import Shape
from yalm_jax.config.parse import LAST_LAUNCH
from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.tokenizer import Tokenizer
from yalm_jax.errors import require
from yalm_jax.model.specs import count_active_parameters
from yalm_jax.parallel import peers
from yalm_jax.parallel.mesh import build_mesh, split_cpu
from yalm_jax.run.corpus import find_corpus, stdlib_corpus, with_absolute_paths
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.record import RunRecord, read_record, require_free
from yalm_jax.run.resolve import Launch, resolve
from yalm_jax.run.rollback_log import RollbackLog
from yalm_jax.run.start import StartModel, read_start, require_same_start
from yalm_jax.run.tokenizer import run_tokenizer
from yalm_jax.train.memory import fit_micro_batch
from yalm_jax.train.monitor.dashboards import require_wandb
from yalm_jax.train.monitor.timesheet import Timesheet
from yalm_jax.train.programs import TrainingPrograms
from yalm_jax.train.stability.watchdog import Watchdog

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Setup(Launch):
    """A launch, with what it holds from its beginning to its end. Only the rollback log changes."""

    programs: TrainingPrograms
    corpus: Corpus
    tokenizer: Tokenizer
    """The one that the run keeps. Only process 0, which writes it, knows what the model carries."""
    folder: RunFolder
    rollback_log: RollbackLog
    watchdog: Watchdog
    timesheet: Timesheet

    def watching_step(self, shape: Shape) -> contextlib.AbstractContextManager[None]:
        """Bounds a wait for a step of this shape."""
        return self.watchdog.watching("A step", shape, is_brief=True)

    def record_event(self, event: str, step: int, **details: object) -> None:
        """Logs an event, with what the time since the last such went into."""
        self.folder.record_event(event, step=step, **details, seconds=self.timesheet.take())


@contextlib.contextmanager
def set_up(
    config: Config, started: float | None = None, optimizer: optax.GradientTransformation | None = None
) -> Iterator[Setup]:
    """Holds a run's folder. A bad config is refused before any write, and bad storage before compiling."""
    timesheet = Timesheet(started)
    split_cpu(config.cpu_devices)
    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(config.watchdog.seconds))
        with watchdog.watching("Opening the run"):
            with peers.together():
                require_wandb(config)
                found, config = find_corpus(config.data), with_absolute_paths(config)
                build = functools.partial(TrainingPrograms, mesh=build_mesh(config.mesh), optimizer=optimizer)
                folder = RunFolder(config.run_dir, is_writer=jax.process_index() == 0)
            # A run is locked before it is read. Any other folder is locked last, since locking writes.
            if is_run := peers.on_first(lambda: folder.has(LAST_LAUNCH)):
                stack.enter_context(folder.history.writing())
            record, start = _read_for_all(config, folder, found, is_run)
            with peers.together():
                launch = resolve(config, record, found, start, optimizer)
                programs = build(launch.config)
            if not is_run:
                stack.enter_context(folder.history.writing())
                peers.on_first(lambda: require_free(folder))  # another launch may have come between
            peers.on_first(folder.fetch)
            corpus = _checked_corpus(launch.config, folder, found)
            with peers.together():
                tokenizer = corpus.tokenizer
                if folder.is_writer:
                    tokenizer = run_tokenizer(launch.config, record, corpus)
        if config.micro_batch == "auto":
            with watchdog.exempt():
                programs = fit_micro_batch(programs, build)
        _describe(launch.config, programs)
        yield Setup(
            **vars(launch),
            programs=programs,
            corpus=corpus,
            tokenizer=tokenizer,
            folder=folder,
            rollback_log=record.rollback_log,
            watchdog=watchdog,
            timesheet=timesheet,
        )


def _read_for_all(
    config: Config, folder: RunFolder, corpus: Corpus | None, is_run: bool
) -> tuple[RunRecord, StartModel | None]:
    """Process 0 alone reads the run and the model that it starts from, which may change between two looks."""

    def read() -> tuple[dict[str, Any], dict[str, Any] | None]:
        if not is_run:
            require_free(folder)
        record = read_record(folder).with_data(folder, corpus)
        require_same_start(config, record)  # before another model is opened in vain
        start = read_start(config, record)
        return record.to_json(), vars(start) if start else None

    record, start = peers.on_first(read)
    return RunRecord.from_json(record), StartModel(**start) if start else None


def _checked_corpus(config: Config, folder: RunFolder, found: Corpus | None) -> Corpus:
    """The data, made first if it is the run's own. It refuses hosts that have different text at one path."""
    if found is None:
        peers.on_first(lambda: bool(stdlib_corpus(config.data, folder)))  # the others find it
    with peers.together():
        corpus = found or stdlib_corpus(config.data, folder)
    first = peers.on_first(lambda: corpus.fingerprints)
    with peers.together():
        require_same_text(corpus, first)
    # Conversations turn it on by themselves, whatever the other sources hold.
    if config.data.mask_documents and not corpus.chat_stores:
        peers.on_first(corpus.require_ends)
    return corpus


def require_same_text(corpus: Corpus, fingerprints: list[str]) -> None:
    """Refuses data that does not have the fingerprints which process 0 found."""
    for source, own, expected in zip(corpus.sources, corpus.fingerprints, fingerprints, strict=True):
        require(
            own == expected,
            f"{source.store.folder} holds other text than in process 0. Copy it to this host again.",
        )


def _describe(config: Config, programs: TrainingPrograms) -> None:
    mesh = programs.layout.mesh
    axes = ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    model = f"{programs.model.count_parameters():,} parameters in {config.precision}"
    if (arch := config.model.architecture).experts:
        active = count_active_parameters(config.model)
        model += (
            f", of which {active:,} are active: a token takes {arch.active_experts} of {arch.experts} experts"
        )
    log.info("Model: %s.", model)
    log.info("Devices: %d x %s (%s).", mesh.size, mesh.devices.flat[0].device_kind, axes)
    for warning in programs.layout.unused_axis_warnings():
        log.warning(warning)
    if programs.config.model.scan and not config.model.scan:
        log.info("Layers are scanned despite model.scan=false, or XLA would gather or recompute all at once.")
    log.info("Attention kernel: %s.", " and ".join(dict.fromkeys(programs.kernels.values())))
