"""Finds the batch that a run took, or will take, at a step."""

import contextlib

from yalm_jax.config.curriculum import Shape
from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Store, fingerprint, open_store
from yalm_jax.data.phases import phased_stream
from yalm_jax.data.released_splits import open_as_released
from yalm_jax.data.stream import Readable
from yalm_jax.data.tokenizer import Tokenizer, load_tokenizer
from yalm_jax.errors import UserError, require
from yalm_jax.run.corpus import find_corpus, stdlib_corpus
from yalm_jax.run.first_phase import with_first_phase
from yalm_jax.run.folder import ABANDONED, RunFolder
from yalm_jax.run.logs import Row, last_row_until, read_rows
from yalm_jax.run.phases import Phases


def locate_batch(folder: RunFolder, step: int) -> tuple[int, Shape]:
    """The position and shape of a step's batch: as logged, or for a step to come, as planned."""
    config = folder.read_config()
    require(1 <= step <= config.steps, f"The run has steps 1 to {config.steps}, not {step}.")
    row, _ = last_row_until(folder.metrics.path, step)
    if row and row["step"] == step:
        return _batch_of(row)
    newest, _ = last_row_until(folder.metrics.path, config.steps)
    require(newest == row, f"{folder.metrics.path.name} has lost step {step}, so its batch is unknown.")
    stages, (done, position) = config.stages(), _end_of(row)
    end = folder.read_rollback_log().after(position, stages.stretches(done + 1, step), config.seq_len)
    return end - stages.shape_at(step).tokens, stages.shape_at(step)


def batch_text(address: str, step: int, abandoned: int | None) -> tuple[int, list[str]]:
    """The position of a step's batch, and each row's text."""
    folder = RunFolder(address)
    config = folder.read_config()
    folder.fetch()
    if abandoned is None:
        position, shape = locate_batch(folder, step)
        phases = _phases_for(folder, config, step)
    else:
        folder.fetch(log_file := folder.path / ABANDONED / str(abandoned) / folder.metrics.path.name)
        rows = [row for row, _ in read_rows(log_file) if row["step"] == step]
        require(rows, f"Rollback {abandoned} of {folder.address} did not abandon step {step}.")
        position, shape = _batch_of(rows[0])
        phases = with_first_phase(folder.read_phases(abandoned), folder)
        phases.sources.update(folder.read_phases().sources)  # they may have moved since
    require(
        step > phases.known_after,
        f"The batch of step {step} is unknown: the run's data was changed later, by a release that kept no "
        "record of it.",
    )
    until = [one for one in phases.data if one.position < position + shape.tokens]
    first = max(index for index, one in enumerate(until) if one.position <= position)
    keys, tokenizer = {key for one in until[first:] for key, _ in one.weights}, load_tokenizer(folder.address)
    splits = {key: _open_source(folder, phases, key, tokenizer, step) for key in sorted(keys)}
    inputs = phased_stream(until, splits, config.seed).rows(position, *shape).inputs
    return position, [tokenizer.decode(row) for row in inputs.tolist()]


def _phases_for(folder: RunFolder, config: Config, step: int) -> Phases:
    """The record, and for a step to come, what the last launch's config would make of it."""
    phases = with_first_phase(folder.read_phases(), folder)
    done, position = _end_of(last_row_until(folder.metrics.path, step)[0])
    if done == step:
        return phases
    corpus = find_corpus(config.data) or stdlib_corpus(config.data, folder)
    return phases.replanned(config, corpus, folder.read_rollback_log(), done, position)


def _open_source(folder: RunFolder, phases: Phases, key: str, tokenizer: Tokenizer, step: int) -> Readable:
    """The training split with this fingerprint, from wherever the run last saw it."""
    data, path = phases.settings_at(step).config.data, phases.sources[key]["path"]

    def open_own(*_: object) -> Store:
        """The run's own store moves with it, and a fork makes it anew."""
        return stdlib_corpus(data, folder).sources[0].store

    for open_it in (open_store, open_as_released) if data.all_sources else (open_own,):
        # Storage that fails is no UserError, so it does not pass for data that is gone.
        with contextlib.suppress(UserError):
            if (store := open_it(path, tokenizer)) and key.startswith(fingerprint(store)):
                return store.split("train")
    raise UserError(
        f"Step {step} took text from {path}, which is gone, damaged or holds other text now. Put it back."
    )


def _batch_of(row: Row) -> tuple[int, Shape]:
    return row["position"], Shape(row["batch_size"], row["seq_len"])


def _end_of(row: Row | None) -> tuple[int, int]:
    """The step and the position that a run has come to after this row."""
    return (row["step"], row["position"] + _batch_of(row)[1].tokens) if row else (0, 0)
