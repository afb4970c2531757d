"""Checks a configuration against its devices, its data and its folder, and takes hold of them."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator

import jax

from yalm_jax import excp
from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.tokenizer import TRAINED_EOS, ByteTokenizer
from yalm_jax.parallel.mesh import build_mesh, split_cpu
from yalm_jax.parallel.peers import peers
from yalm_jax.run.compatibility import Changes, require_compatible
from yalm_jax.run.corpus import find_corpus, stdlib_corpus, with_absolute_paths, with_vocabulary
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.ledger import Ledger
from yalm_jax.train.commit import Committer
from yalm_jax.train.document_mask import with_settled_mask
from yalm_jax.train.fine_tuning import with_checked_start
from yalm_jax.train.loss_setting import first_release_setting
from yalm_jax.train.monitor.wandb import require_wandb
from yalm_jax.train.step.memory import fit_micro_batch
from yalm_jax.train.step.programs import TrainingPrograms
from yalm_jax.train.timesheet import Timesheet
from yalm_jax.train.watchdog import Watchdog

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Setup:
    """What stays the same for the whole of a launch."""

    config: Config
    programs: TrainingPrograms
    corpus: Corpus
    folder: RunFolder
    committer: Committer
    ledger: Ledger
    changed: Changes
    equivalent_setting: int | None
    """How the first release would have stored this launch's `loss_setting`."""
    watchdog: Watchdog
    timesheet: Timesheet


@contextlib.contextmanager
def set_up(config: Config, started: float | None = None) -> Iterator[Setup]:
    """Holds a run's folder. A bad config is refused before any write, and bad storage before compiling."""
    timesheet = Timesheet(started)
    split_cpu(config.cpu_devices)
    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(config.watchdog.seconds))
        with watchdog.watching("Opening the run"):
            with peers.together():
                require_wandb(config)
                found = find_corpus(config.data)
                config = with_vocabulary(with_absolute_paths(config), found)
                mesh = build_mesh(config.mesh)
                folder = RunFolder(config.run_dir, is_writer=jax.process_index() == 0)
            tokenizer = found.tokenizer if found else None if config.data.stdlib_vocab else ByteTokenizer()
            config = with_checked_start(config, folder, tokenizer)
            config = with_settled_mask(config, folder, tokenizer)
            end_of_document = tokenizer.eos if tokenizer else TRAINED_EOS
            build = functools.partial(TrainingPrograms, mesh=mesh, end_of_document=end_of_document)
            programs = build(config)

            check_folder = functools.partial(require_compatible, folder, config, tokenizer)
            peers.on_first(check_folder)
            stack.enter_context(excp.lock(folder.checkpoints))
            changed = peers.on_first(check_folder)  # another launch may have come between
            committer = Committer(folder.checkpoints)
            equivalent = peers.on_first(lambda: first_release_setting(folder, config))
            peers.on_first(folder.fetch)
            if found is None:
                peers.on_first(lambda: bool(stdlib_corpus(config.data, folder.path)))  # the others find it
            with peers.together():
                corpus, ledger = found or stdlib_corpus(config.data, folder.path), folder.read_ledger()
        if config.micro_batch == "auto":
            with watchdog.exempt():
                programs = fit_micro_batch(programs, build)
        _describe(config, programs, corpus)
        yield Setup(
            config, programs, corpus, folder, committer, ledger, changed, equivalent, watchdog, timesheet
        )


def _describe(config: Config, programs: TrainingPrograms, corpus: Corpus) -> None:
    mesh = programs.layout.mesh
    axes = ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    log.info("Model: %s parameters in %s.", f"{programs.model.count_parameters():,}", config.precision)
    log.info("Devices: %d x %s (%s).", mesh.size, mesh.devices.flat[0].device_kind, axes)
    for warning in programs.layout.unused_axis_warnings():
        log.warning(warning)
    if programs.config.model.scan and not config.model.scan:
        log.info("Layers are scanned despite model.scan=false, so that only one is gathered at a time.")
    log.info("Attention kernel: %s.", " and ".join(dict.fromkeys(programs.kernels.values())))
    planned = sum(shape.tokens * count for shape, count in config.stages().stretches(1, config.steps))
    for source, share in zip(corpus.sources, corpus.mixture.shares, strict=True):
        tokens = source.store.summaries["train"].tokens
        log.info(
            "Data: %s has %s training tokens, and gives %.4g%% of the run in %.3g epochs.",
            *(source.name, f"{tokens:,}", 100 * share, share * planned / tokens),
        )
