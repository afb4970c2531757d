"""Finds the batch that a run took, or will take, at a step."""

import contextlib

from yalm_jax.config.curriculum import Shape
from yalm_jax.data.corpus import Store, fingerprint, open_store
from yalm_jax.data.phases import phased_stream
from yalm_jax.data.registered import is_registered
from yalm_jax.data.released_splits import open_as_released
from yalm_jax.data.showing import row_text
from yalm_jax.data.stream import Readable
from yalm_jax.data.tokenizer import Tokenizer, load_tokenizer
from yalm_jax.errors import UserError, require
from yalm_jax.run.corpus import find_corpus, stdlib_corpus
from yalm_jax.run.folder import ABANDONED, RunFolder
from yalm_jax.run.logs import read_rows
from yalm_jax.run.migrate import migrate_data
from yalm_jax.run.phases import Phase, Phases
from yalm_jax.run.record import RunRecord, read_phases, read_record


def batch_text(address: str, step: int, abandoned: int | None) -> tuple[int, list[str]]:
    """The position of a step's batch, and each row's text."""
    folder = RunFolder(address)
    record = read_record(folder)
    config, record = record.last_config, record.with_data(folder)
    if abandoned is None:
        position, shape = record.locate_batch(step)
        phases = record.phases if _is_as_recorded(record, step, position) else _replanned(folder, record)
    else:
        position, shape = _abandoned_batch(folder, abandoned, step)
        phases = migrate_data(folder, read_phases(folder, abandoned), None)
        phases.sources.update(record.phases.sources)  # they may have moved since
    require(
        step > phases.known_after,
        f"The batch of step {step} is unknown: the run's data was changed later, by a release that kept no "
        "record of it.",
    )
    until = [one for one in phases.data if one.position < position + shape.tokens]
    first = max(index for index, one in enumerate(until) if one.position <= position)
    keys, tokenizer = {key for one in until[first:] for key, _ in one.weights}, load_tokenizer(folder.address)
    splits = {key: _open_source(folder, phases, key, tokenizer, step) for key in sorted(keys)}
    rows = phased_stream(until, splits, config.seed).rows(position, *shape)
    return position, [row_text(rows, number, tokenizer) for number in range(shape.batch_size)]


def _is_as_recorded(record: RunRecord, step: int, position: int) -> bool:
    """Whether the phases hold for a step. After the newest, a rollback by hand or a fork may outdate them."""
    phases = record.phases
    if step <= record.newest_step:
        return True
    has_config = phases.settings[-1].config == Phase.of(record.last_config, 0).config
    return has_config and phases.stretch_at(step).position_of(step) == position


def _replanned(folder: RunFolder, record: RunRecord) -> Phases:
    """What the last launch's config would make of the phases, if it were launched again."""
    config, done = record.last_config, record.newest_step
    corpus = find_corpus(config.data) or stdlib_corpus(config.data, folder)
    return record.phases.replanned(
        config, corpus, record.rollback_log, done, record.phases.position_after(done)
    )


def _abandoned_batch(folder: RunFolder, rollback: int, step: int) -> tuple[int, Shape]:
    """The batch that is shown for a row of the log that a rollback left behind."""
    folder.fetch(log_file := folder.path / ABANDONED / str(rollback) / folder.metrics.path.name)
    row = next((row for row, _ in read_rows(log_file) if row["step"] == step), None)
    if row is None:
        raise UserError(f"Rollback {rollback} of {folder.address} did not abandon step {step}.")
    return row["position"], Shape(row["batch_size"], row["seq_len"])


def _open_source(folder: RunFolder, phases: Phases, key: str, tokenizer: Tokenizer, step: int) -> Readable:
    """The training split with this fingerprint, from wherever the run last saw it."""
    data, path = phases.at(step).config.data, phases.sources[key]["path"]

    def open_own(*_: object) -> Store:
        """The run's own store moves with it, and a fork makes it anew."""
        return stdlib_corpus(data, folder).sources[0].store

    for open_it in (open_store, open_as_released) if data.all_sources else (open_own,):
        # Storage that fails is no UserError, so it does not pass for data that is gone.
        # Nor does a source of the user's own whose module was not named.
        with contextlib.nullcontext() if is_registered(path) else contextlib.suppress(UserError):
            if (store := open_it(path, tokenizer)) and key.startswith(fingerprint(store)):
                return store.split("train")
    raise UserError(
        f"Step {step} took text from {path}, which is gone, damaged or holds other text now. Put it back."
    )
