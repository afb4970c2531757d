"""Finds the batch that a run took, or will take, at a step."""

from yalm_jax.config.curriculum import Shape
from yalm_jax.errors import require
from yalm_jax.run.corpus import find_corpus, stdlib_corpus
from yalm_jax.run.folder import ABANDONED, RunFolder
from yalm_jax.run.logs import last_row_until, read_rows


def locate_batch(folder: RunFolder, step: int) -> tuple[int, Shape]:
    """The position and shape of a step's batch: as logged, or for a step to come, as planned."""
    config = folder.read_config()
    require(1 <= step <= config.steps, f"The run has steps 1 to {config.steps}, not {step}.")
    done, position = 0, 0
    if row := last_row_until(folder.metrics.path, step)[0]:
        shape = Shape(row["batch_size"], row["seq_len"])
        if row["step"] == step:
            return row["position"], shape
        done, position = row["step"], row["position"] + shape.tokens
    newest, _ = last_row_until(folder.metrics.path, config.steps)
    require(newest == row, f"{folder.metrics.path.name} has lost step {step}, so its batch is unknown.")
    stages = config.stages()
    end = folder.read_ledger().after(position, stages.stretches(done + 1, step), config.seq_len)
    return end - stages.shape_at(step).tokens, stages.shape_at(step)


def batch_text(address: str, step: int, abandoned: int | None) -> tuple[int, list[str]]:
    """The position of a step's batch, and each row's text."""
    folder = RunFolder(address)
    config = folder.read_config()
    if abandoned is None:
        folder.fetch()
        position, shape = locate_batch(folder, step)
    else:
        folder.fetch(log_file := folder.path / ABANDONED / str(abandoned) / folder.metrics.path.name)
        rows = [row for row, _ in read_rows(log_file) if row["step"] == step]
        require(rows, f"Rollback {abandoned} of {folder.address} did not abandon step {step}.")
        position, shape = rows[0]["position"], Shape(rows[0]["batch_size"], rows[0]["seq_len"])
    corpus = find_corpus(config.data) or stdlib_corpus(config.data, folder.path)
    inputs, _ = corpus.stream(config.seq_len, config.seed).read(position, *shape)
    return position, [corpus.tokenizer.decode(row) for row in inputs.tolist()]
