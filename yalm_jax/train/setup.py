"""Checks a configuration against its devices, its data and its folder, and takes hold of them."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator

import jax
import optax

from yalm_jax import excp
from yalm_jax.config.parse import LAST_LAUNCH
from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.stream import Boundary
from yalm_jax.data.tokenizer import TRAINED_EOS, ByteTokenizer
from yalm_jax.errors import require
from yalm_jax.parallel.mesh import build_mesh, split_cpu
from yalm_jax.parallel.peers import peers
from yalm_jax.run.compatibility import Changes, replaced_sources, require_compatible
from yalm_jax.run.corpus import find_corpus, stdlib_corpus, with_absolute_paths, with_vocabulary
from yalm_jax.run.first_phase import with_first_phase
from yalm_jax.run.folder import PHASES, RunFolder
from yalm_jax.run.listing import Listing
from yalm_jax.run.logs import last_row_until
from yalm_jax.run.phases import Phases, parse_phases
from yalm_jax.run.rollback_log import RollbackLog
from yalm_jax.run.start import with_start_architecture
from yalm_jax.train.document_mask import require_ends, with_settled_mask
from yalm_jax.train.fine_tuning import with_checked_start
from yalm_jax.train.memory import fit_micro_batch
from yalm_jax.train.monitor.timesheet import Timesheet
from yalm_jax.train.monitor.wandb import require_wandb
from yalm_jax.train.programs import TrainingPrograms
from yalm_jax.train.saving.commit import Committer
from yalm_jax.train.stability.loss_config_hash import first_release_setting
from yalm_jax.train.stability.watchdog import Watchdog

BUDGET_KEYS = ("tokens", "batch_size", "seq_len", "curriculum")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Setup:
    """What stays the same for the whole of a launch."""

    config: Config
    programs: TrainingPrograms
    corpus: Corpus
    folder: RunFolder
    listing: Listing
    committer: Committer
    rollback_log: RollbackLog
    phases: Phases
    """As the last launch left them."""
    changed: Changes
    equivalent_setting: int | None
    """How the first release would have stored this launch's `loss_setting`."""
    boundary: Boundary | None
    watchdog: Watchdog
    timesheet: Timesheet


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
                found = find_corpus(config.data)
                config = with_start_architecture(with_absolute_paths(config))
                mesh = build_mesh(config.mesh)
                folder = RunFolder(config.run_dir, is_writer=jax.process_index() == 0)
            listing, has_begun = folder.keep_listing(), functools.partial(folder.has, LAST_LAUNCH)
            # A run is locked before it is listed. Any other folder is checked first, since locking writes.
            if is_run := peers.on_first(has_begun):
                stack.enter_context(excp.lock(folder.checkpoints))
            tokenizer = found.tokenizer if found else None if config.data.stdlib_vocab else ByteTokenizer()
            config = _with_spent_budget(with_checked_start(config, folder, tokenizer), folder)
            with peers.together():
                config = with_vocabulary(config, found)
            config = with_settled_mask(config, folder, tokenizer)
            boundary = Boundary(tokenizer.eos if tokenizer else TRAINED_EOS, bool(config.data.learn_starts))
            build = functools.partial(TrainingPrograms, mesh=mesh, optimizer=optimizer)
            programs = build(config)

            check_folder = functools.partial(require_compatible, folder, config, tokenizer)
            changed = peers.on_first(check_folder)
            if not is_run:
                stack.enter_context(excp.lock(folder.checkpoints))
                if peers.on_first(has_begun):  # another launch has come between
                    listing.forget()
                    changed = peers.on_first(check_folder)
            committer = Committer(folder.checkpoints, listing.note_save)
            equivalent = peers.on_first(lambda: first_release_setting(folder, config))
            peers.on_first(folder.fetch)
            if found is None:
                peers.on_first(lambda: bool(stdlib_corpus(config.data, folder)))  # the others find it
            with peers.together():
                corpus, rollback_log = found or stdlib_corpus(config.data, folder), folder.read_rollback_log()
            _require_same_text(corpus)
            if config.data.mask_documents:
                peers.on_first(lambda: require_ends(corpus))
            phases = _read_phases(folder, corpus, rollback_log)
            with peers.together():
                changed |= replaced_sources(phases, corpus)
        if config.micro_batch == "auto":
            with watchdog.exempt():
                programs = fit_micro_batch(programs, build)
        _describe(config, programs)
        yield Setup(
            config,
            programs,
            corpus,
            folder,
            listing,
            committer,
            rollback_log,
            phases,
            changed,
            equivalent,
            boundary if config.data.mask_documents else None,
            watchdog,
            timesheet,
        )


def _describe(config: Config, programs: TrainingPrograms) -> None:
    mesh = programs.layout.mesh
    axes = ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    log.info("Model: %s parameters in %s.", f"{programs.model.count_parameters():,}", config.precision)
    log.info("Devices: %d x %s (%s).", mesh.size, mesh.devices.flat[0].device_kind, axes)
    for warning in programs.layout.unused_axis_warnings():
        log.warning(warning)
    if programs.config.model.scan and not config.model.scan:
        log.info("Layers are scanned despite model.scan=false, so that only one is gathered at a time.")
    log.info("Attention kernel: %s.", " and ".join(dict.fromkeys(programs.kernels.values())))


def _with_spent_budget(config: Config, folder: RunFolder) -> Config:
    """Counts the steps so far towards `tokens` as they were, since the batch's shape may have changed."""

    def steps() -> int:
        step = (
            max(folder.surviving_steps(folder.read_rollback_log()), default=0)
            if folder.has(LAST_LAUNCH)
            else 0
        )
        if not step:
            return config.with_budget().steps
        last = folder.read_config()
        # A rollback may have changed the count since, but the same command must keep its schedule.
        if all(getattr(last, key) == getattr(config, key) for key in BUDGET_KEYS):
            return last.steps
        # A run from before phases.json has only its metrics to tell of earlier batch sizes.
        folder.fetch(folder.metrics.path)
        row, _ = last_row_until(folder.metrics.path, step)
        spent = row["tokens"] if row and row["step"] == step else folder.read_phases().tokens_until(step)
        return config.with_budget(step, spent).steps

    return dataclasses.replace(config, steps=peers.on_first(steps)) if config.tokens else config


def _require_same_text(corpus: Corpus) -> None:
    """Refuses a job whose hosts have different data at one path."""
    first = peers.on_first(lambda: corpus.fingerprints)
    with peers.together():
        for source, own, expected in zip(corpus.sources, corpus.fingerprints, first, strict=True):
            require(
                own == expected,
                f"{source.store.folder} holds other text than in process 0. Copy it to this host again.",
            )


def _read_phases(folder: RunFolder, corpus: Corpus, rollback_log: RollbackLog) -> Phases:
    """The record as it is before this launch. Process 0 reads it for all."""

    def read() -> str | None:
        # Back at the seed, the record still says which text the skips cover.
        if not (folder.has(LAST_LAUNCH) and (folder.steps() or (rollback_log.skips and folder.has(PHASES)))):
            return None
        return with_first_phase(folder.read_phases(), folder, corpus).dump().decode()

    content = peers.on_first(read)
    return Phases() if content is None else parse_phases(content.encode(), PHASES)
