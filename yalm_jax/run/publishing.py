"""Writes a history in its portable form, with what it takes to run its model and nothing else of a run."""

import posixpath
import re
from collections.abc import Iterator

from yalm_jax import storage
from yalm_jax.data.carried import MORE_TEMPLATES, OTHER_VOCABULARIES, SOURCE_FILES
from yalm_jax.errors import require
from yalm_jax.excp.format.steps import is_trainers
from yalm_jax.excp.tools.backlog import abandoned_histories
from yalm_jax.excp.tools.copy import Copied, Portable, copy_folder
from yalm_jax.run.folder import ABANDONED, CONFIG, RunFolder
from yalm_jax.run.histories import open_history
from yalm_jax.run.model_folder import DESCRIPTION
from yalm_jax.run.model_source import PORTABLE_MODEL, ModelSource
from yalm_jax.storage.portable import is_portable

_MODEL_FILE = re.compile(
    rf"config\.json|(original_)?tokenizer\.[\w.]{{1,40}}|{MORE_TEMPLATES}/\w[\w .-]{{0,200}}\.jinja"
)


def is_model_file(path: str) -> bool:
    """Whether it is one of the files that describe a Hugging Face model. No such path leaves its folder."""
    return path in (*SOURCE_FILES, *OTHER_VOCABULARIES) or bool(_MODEL_FILE.fullmatch(path))


def model_files_in(folder: str) -> list[str]:
    """Those that lie beside a history's steps, to describe the model of all of them."""
    templates = [f"{MORE_TEMPLATES}/{name}" for name in storage.children(f"{folder}/{MORE_TEMPLATES}")]
    return list(filter(is_model_file, storage.children(folder) + templates))


def publish_history(source: str, target: str) -> Iterator[Copied]:
    """Copies the steps of a run, of a manager's directory or of a portable history, and yields each."""
    history = open_history(source)
    folder, steps = history.folder, history.steps()
    require(steps, f"{source} has no checkpoint yet.")
    parent, name = posixpath.split(folder)
    is_in_run = name == "checkpoints" and not is_portable(folder) and is_trainers(steps[max(steps)])
    if is_in_run and (run := RunFolder(parent, is_writer=False)).has(CONFIG):
        require(
            not run.read_rollback_log().pending,
            f"A rollback of {source} was interrupted. Launch the run or repeat the rollback first.",
        )

        def histories() -> list[str]:  # the others are not copied, but they tell of a rollback meanwhile
            return [name, *storage.children(f"{parent}/{ABANDONED}")]

        return copy_folder(parent, target, histories, with_model(ModelSource(parent)))
    if is_portable(folder) and storage.is_file(f"{folder}/{PORTABLE_MODEL}/{DESCRIPTION}"):
        return copy_folder(folder, target, portable=with_model(ModelSource(folder)))

    def copy_model_files(copy: str) -> None:
        for path in model_files_in(folder):
            storage.copy(f"{folder}/{path}", f"{copy}/{path}")

    return copy_folder(folder, target, lambda: ["", *abandoned_histories(folder)], Portable(copy_model_files))


def with_model(source: ModelSource) -> Portable:
    """Has a portable copy describe this model."""
    return Portable(lambda copy: source.write_description(f"{copy}/{PORTABLE_MODEL}"), source.seed)
