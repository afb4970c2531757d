"""Opens a model wherever it is. That may be in a compressed history of another trainer's checkpoints."""

import posixpath
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from yalm_jax import storage
from yalm_jax.convert.hf.config import read_config
from yalm_jax.convert.hf.folder import MAX_JSON_BYTES, SourceFolder
from yalm_jax.convert.hf.tensors import links
from yalm_jax.convert.hf.vocabulary import prepends_begin, read_settings, read_tokenizer
from yalm_jax.convert.history.record import LAYOUT_VERSION
from yalm_jax.convert.probe.names import EMBEDDING, Names, find_names
from yalm_jax.data.carried import CONFIG
from yalm_jax.errors import UserError, require
from yalm_jax.excp.arrays import boxes, trees
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.format.steps import Step
from yalm_jax.excp.history import Copies, History
from yalm_jax.excp.tools.compress import original_of
from yalm_jax.model.config import ModelConfig
from yalm_jax.run.histories import select_steps
from yalm_jax.run.model_folder import DESCRIPTION
from yalm_jax.run.model_source import PORTABLE_MODEL, ModelSource
from yalm_jax.run.publishing import is_model_file, model_files_in
from yalm_jax.run.weights import SavedWeights
from yalm_jax.storage.paths import Address
from yalm_jax.storage.portable import open_folder

MAX_MODEL_FILES = 100
UNRECORDED_ERROR = 0.25
"""Taken as a lossy weight's error in format versions 1 and 2."""


def open_model(address: Address, steps: str | Sequence[int] | int | None = None) -> ModelSource:
    """Opens a run, a model folder or a history, to read these steps of it. By default that is the newest."""
    root = open_folder(address)
    wanted = [steps] if isinstance(steps, int | np.integer) else steps
    numbered = (Step(root, name) for name in storage.children(root) if name.isdecimal())
    if any(step.items() for step in numbered) and not storage.is_file(
        f"{root}/{PORTABLE_MODEL}/{DESCRIPTION}"
    ):
        return _HistorySource(root, wanted)
    return ModelSource(root)


class _HistorySource(ModelSource):
    """The model in what `yalm ckpt compress` has made, as the last of the wanted steps describes it."""

    def __init__(self, root: str, wanted: str | Sequence[int] | None) -> None:
        steps = History(storage.absolute(root)).steps()
        last = select_steps(wanted, steps, root)[-1]
        self.address, self._saved = root, (saved := _ForeignWeights(root, steps))
        with tempfile.TemporaryDirectory("-yalm-model") as scratch:
            folder = saved.unpack(last, scratch)
            values = folder.read_json(CONFIG) or {}
            self.config, self.seq_len = read_config(values, f"The {CONFIG} of {folder.name}")
            self.tokenizer = read_tokenizer(folder, values, self.config.vocab_size)
            self.carried = self.tokenizer.carried if self.tokenizer else read_settings(folder, values)
            self.prepends_begin = prepends_begin(folder, self.tokenizer) if self.tokenizer else None
        self.max_length, self.known_to_need_fp32 = self.seq_len, None
        self.masks_documents = self.learns_starts = False
        saved.expect(self.config, last)


class _Original(msgspec.Struct):
    layout_version: int = 1
    files: dict[str, str] = {}
    permuted: list[str] = []


class _ForeignWeights(SavedWeights):
    """Weights that are stored under the names and in the layouts of `transformers`."""

    is_of_run = False

    def expect(self, config: ModelConfig, described: int) -> None:
        """Sets the model that every step must be, which is that of the step `described`."""
        self._architecture, self._described = config.architecture, described
        self._links = {
            (link.name, fused): link for fused in (False, True) for link in links(config.architecture, fused)
        }
        self._names: dict[str, Names] = {}
        """By the id of each checkpoint that has been checked."""
        self.weights(described)

    def unpack(self, number: int, scratch: str, only: str | None = None) -> SourceFolder:
        """Writes the files that describe a step's model, or `only` one, into an empty folder.

        A file that the step lacks may lie in the history's own folder, for all steps.
        """
        files, label = self._original(number).files, f"step {number} of {self.address}"
        configs = [path for path in files.values() if posixpath.basename(path) == CONFIG]
        home = min(configs, key=lambda path: path.count("/"), default=f"{_first_folder(files)}/{CONFIG}")
        own = {path.removeprefix(home.removesuffix(CONFIG)): key for key, path in files.items()}
        shared = model_files_in(self.address)
        names = [name for name in {*own, *shared} if is_model_file(name) and only in (None, name)]
        require(
            CONFIG in names,
            f"There is no {CONFIG} in {label}, so its model is unknown. Copy the model's {CONFIG} and its "
            f"tokenizer's files into {self.address}.",
        )
        require(len(names) <= MAX_MODEL_FILES, f"There are too many files of a tokenizer in {label}.")
        for name in names:
            (file := Path(scratch, name)).parent.mkdir(exist_ok=True)
            file.write_bytes(self._file(number, own[name]) if name in own else self._shared_file(name))
        folder = SourceFolder(scratch)
        folder.name = label
        return folder

    def check(self, number: int, checkpoint: Checkpoint) -> None:
        if checkpoint.manifest.id in self._names:
            return
        with tempfile.TemporaryDirectory("-yalm-model") as scratch:
            folder = self.unpack(number, scratch, only=CONFIG)
            config, _ = read_config(folder.read_json(CONFIG) or {}, f"The {CONFIG} of {folder.name}")
        require(
            config.architecture == self._architecture,
            f"The {CONFIG} of {folder.name} describes another model than that of step {self._described}. "
            "Take the steps of one model at a time.",
        )
        arrays = checkpoint.manifest.arrays()
        shapes = {path[1]: leaf.shape for path, leaf in arrays.items() if path[:-1] == ("params",)}
        try:
            names = find_names(self._architecture, shapes)
            turned = names.all().intersection(self._original(number).permuted)
            require(not turned, f"it holds {min(turned, default='')} transposed.")
            if self._architecture.tied_head and names.output_table != names.embedding:
                require(
                    _may_be_equal(checkpoint, names.embedding, names.output_table),
                    f"its {CONFIG} has tie_word_embeddings=true, but {names.output_table} differs from "
                    f"{names.embedding}.",
                )
        except UserError as error:
            raise UserError(f"Cannot run {folder.name}, because {error}") from None
        self._names[checkpoint.manifest.id] = names

    def read(self, checkpoint: Checkpoint, name: str, box: boxes.Box) -> np.ndarray:
        names = self._names[checkpoint.manifest.id]
        link = self._links[name, names.is_fused]

        def part(layer: int | None, box: boxes.Box) -> np.ndarray:
            whole = link.join([checkpoint.read(path) for path in _paths(names, name, layer)])
            return whole[boxes.within(box, boxes.whole(whole.shape))]

        if not link.spec.stacked:
            return part(None, box)
        return np.stack([part(layer, box[1:]) for layer in range(*box[0])])

    def paths(self, name: str) -> set[trees.Path]:
        layers = self._links[name, False].layers
        return {path for names in self._names.values() for n in layers for path in _paths(names, name, n)}

    def _original(self, number: int) -> _Original:
        step = self.steps[number]
        try:
            original = msgspec.convert(original_of(step), _Original)
        except msgspec.ValidationError as error:
            raise UserError(
                f"The record of {step.directory}'s original layout is damaged: {error}."
            ) from None
        require(
            original.layout_version <= LAYOUT_VERSION,
            f"{step.directory} was compressed by a later release. Upgrade yalm-jax.",
        )
        require(
            original.files,
            f"{self.address} does not say what model it holds. Give a run folder, or a history that "
            "`yalm ckpt compress` made of a Hugging Face model's files. `yalm ckpt export` writes any "
            "step's tensors.",
        )
        return original

    def _file(self, number: int, key: str) -> bytes:
        def read(checkpoint: Checkpoint) -> bytes:
            stored = checkpoint.manifest.arrays().get(("files", key))
            if stored is None or stored.size_in_bytes > MAX_JSON_BYTES:
                raise UserError(f"In {checkpoint.directory}, the file {key!r:.200} is missing or too large.")
            return checkpoint.read(("files", key)).tobytes()

        # Every copy has the files exactly, but an exact one has them in one blob with the optimizer's state.
        return Copies.pinned(self.copies(number).directories[::-1]).read(read)

    def _shared_file(self, name: str) -> bytes:
        content = storage.read(f"{self.address}/{name}", slice(MAX_JSON_BYTES + 1))
        require(len(content) <= MAX_JSON_BYTES, f"{self.address}/{name} is too large to describe a model.")
        return content


def _may_be_equal(checkpoint: Checkpoint, *names: str) -> bool:
    """Whether two weights differ by no more than their compression explains."""
    paths, arrays = [("params", name) for name in names], checkpoint.manifest.arrays()
    errors = sum(arrays[path].error or UNRECORDED_ERROR for path in paths if checkpoint.is_lossy(path))
    first, second = (checkpoint.read(path).astype(np.float32) for path in paths)
    return bool(np.linalg.norm(first - second) <= 2 * errors * np.linalg.norm(first))


def _first_folder(files: dict[str, str]) -> str:
    return min(files.values()).partition("/")[0]


def _paths(names: Names, name: str, layer: int | None) -> list[trees.Path]:
    """Where the tensors are stored that hold one of our parameters, or one layer of it."""
    group = (
        {EMBEDDING: [names.embedding], **names.ends, **names.output} if layer is None else names.layers[layer]
    )
    return [("params", stored) for stored in group[name]]
