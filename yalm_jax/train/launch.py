"""Checks a configuration against its devices, its data and its folder, and opens the run."""

import contextlib
import functools
import logging
from collections.abc import Iterator

import jax

from yalm_jax import excp
from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.tokenizer import TRAINED_EOS, ByteTokenizer
from yalm_jax.excp.arrays import collectives
from yalm_jax.parallel.mesh import build_mesh, split_cpu
from yalm_jax.run.corpus import find_corpus, stdlib_corpus, with_absolute_paths, with_vocabulary
from yalm_jax.run.folder import RunFolder
from yalm_jax.train.fine_tuning import with_checked_start
from yalm_jax.train.loop import Run
from yalm_jax.train.monitor.wandb import require_wandb
from yalm_jax.train.step.memory import fit_micro_batch
from yalm_jax.train.step.programs import TrainingPrograms

log = logging.getLogger(__name__)


@contextlib.contextmanager
def open_run(config: Config) -> Iterator[Run]:
    """Every refusal of the configuration comes before anything is compiled or written."""
    require_wandb(config)
    corpus = find_corpus(config.data)
    config = with_vocabulary(with_absolute_paths(config), corpus)
    split_cpu(config.cpu_devices)
    mesh = build_mesh(config.mesh)
    folder = RunFolder(config.run_dir, is_writer=jax.process_index() == 0)
    tokenizer = corpus.tokenizer if corpus else None if config.data.stdlib_vocab else ByteTokenizer()
    config = with_checked_start(config, folder, tokenizer)
    build = functools.partial(
        TrainingPrograms, mesh=mesh, end_of_document=tokenizer.eos if tokenizer else TRAINED_EOS
    )
    programs = build(config)
    folder.require_compatible(config, tokenizer)
    with excp.lock(folder.checkpoints):
        changed = folder.require_compatible(config, tokenizer)  # another launch may have come between
        if folder.is_writer:
            folder.fetch_logs()
            corpus = corpus or stdlib_corpus(config.data, folder.path)
        collectives.anywhere(False)  # the others find it made
        corpus = corpus or stdlib_corpus(config.data, folder.path)
        if config.micro_batch == "auto":
            programs = fit_micro_batch(programs, build)
        axes = ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
        log.info("Model: %s parameters in %s.", f"{programs.model.count_parameters():,}", config.precision)
        log.info("Devices: %d x %s (%s).", mesh.size, mesh.devices.flat[0].device_kind, axes)
        for warning in programs.layout.unused_axis_warnings():
            log.warning(warning)
        if programs.config.model.scan and not config.model.scan:
            log.info("Layers are scanned despite model.scan=false, so that only one is gathered at a time.")
        log.info("Attention kernel: %s.", " and ".join(dict.fromkeys(programs.kernels.values())))
        _describe_data(corpus, config)
        yield Run(config, programs, folder, corpus, changed)


def _describe_data(corpus: Corpus, config: Config) -> None:
    planned = sum(shape.tokens * count for shape, count in config.stages().stretches(1, config.steps))
    for source, share in zip(corpus.sources, corpus.mixture.shares, strict=True):
        tokens = source.store.summaries["train"].tokens
        log.info(
            "Data: %s has %s training tokens, and gives %.4g%% of the run in %.3g epochs.",
            *(source.name, f"{tokens:,}", 100 * share, share * planned / tokens),
        )
