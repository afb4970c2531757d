"""The weights that a run, its portable copy or a model folder holds, read a part at a time."""

import fnmatch
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

from yalm_jax import storage
from yalm_jax.config.schema import Config
from yalm_jax.data.carried import Carried, read_carried
from yalm_jax.data.corpus import Source, fingerprint, is_among, open_store
from yalm_jax.data.inheritance import adopted
from yalm_jax.data.released_splits import require_same_splits
from yalm_jax.data.token_files import bare_files
from yalm_jax.data.tokenizer import (
    Tokenizer,
    UnknownTokenizer,
    files_of,
    find_tokenizer,
    open_tokenizer,
    require_fits,
)
from yalm_jax.errors import UserError, require
from yalm_jax.excp.history import History
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.specs import named_specs
from yalm_jax.run.corpus import stdlib_corpus
from yalm_jax.run.folder import CONFIG, RunFolder
from yalm_jax.run.histories import select_steps
from yalm_jax.run.model_folder import (
    DESCRIPTION,
    IMPORT_RECORD,
    ModelFolder,
    describe,
    finish,
    measure_need,
    record_need,
    recorded_need,
)
from yalm_jax.run.record import read_phases
from yalm_jax.run.weights import RunWeights, SavedWeights, Weights, require_trainable, seeded_weights
from yalm_jax.storage.paths import Address
from yalm_jax.storage.portable import INDEX, open_folder, read_index

PORTABLE_MODEL = "model"
"""In a portable copy of a run: a model folder without weights."""

log = logging.getLogger(__name__)


class ModelSource:
    """The config, tokenizer and weights of a run, of its portable copy, or of a model folder.

    Step 0 is the weights that a run began with, and the only step of a model folder.
    """

    address: str
    config: ModelConfig
    tokenizer: Tokenizer | None
    carried: Carried
    """What its source said beside the weights. A tokenizer carries the same."""
    seq_len: int
    max_length: int
    """The longest rows that it was trained on, here or before it came here."""
    masks_documents: bool
    learns_starts: bool
    prepends_begin: bool | None
    """Whether a text takes the begin id in transformers. None unless the model came from there."""
    known_to_need_fp32: bool | None
    """None if only a measurement can tell."""
    seed: int | None = None
    """That of step 0, if the model began from a seed."""
    _run: RunFolder | None = None
    _saved: SavedWeights | None = None
    _start: Callable[[], Weights] | None = None
    """Gives a step 0 that is neither saved nor from a seed."""

    def __init__(self, address: Address) -> None:
        self.address = root = open_folder(address)
        names = storage.children(storage.absolute(root))
        require(
            names,
            f"{root} is not a folder, or is empty. Give a run folder, or a model folder. "
            "`yalm import` makes one from a name on the Hugging Face hub.",
        )
        if INDEX in names:
            self._open_portable()
            return
        if DESCRIPTION in names:
            read = self._read_description(root).read
            self._start = lambda: Weights(0, "exact", read)
            return
        require(
            IMPORT_RECORD not in names,
            f"The import into {root} was not finished. The same `yalm import-yalm` command resumes it.",
        )
        require(
            not fnmatch.filter(names, "layer_*.pt"),
            f"{root} is Yandex's release. Convert it with `yalm import-yalm`.",
        )
        require(
            "config.json" not in names or CONFIG in names,
            f"{root} is a Hugging Face folder. Convert it first: `yalm import {root} --out DIR`.",
        )
        self._open_run()

    def _read_description(self, address: str) -> ModelFolder:
        folder = ModelFolder(address)
        self.config, self.seq_len, self.max_length = folder.config, folder.seq_len, folder.max_length
        self.masks_documents, self.learns_starts = folder.masks_documents, folder.learns_starts
        self.prepends_begin, self.tokenizer = folder.prepends_begin, find_tokenizer(address)
        self.carried = self.tokenizer.carried if self.tokenizer else read_carried(address)
        self.known_to_need_fp32 = recorded_need(address)
        return folder

    def write_description(self, folder: str) -> None:
        """Writes all of a model folder but its weights. The file that makes it look whole comes last."""
        files = files_of(self.tokenizer) if self.tokenizer else self.carried.stored_files()
        for name, content in files.items():
            storage.write(f"{folder}/{name}", content)
        if self.known_to_need_fp32 is not None:
            record_need(folder, self.known_to_need_fp32)
        masking = {"mask_documents": self.masks_documents, "learn_starts": self.learns_starts}
        inherited = {"max_length": self.max_length, "prepend_begin": self.prepends_begin}
        finish(folder, describe(self.config, self.seq_len) | masking | inherited)

    def _open_portable(self) -> None:
        root = self.address
        require(
            storage.is_file(f"{root}/{PORTABLE_MODEL}/{DESCRIPTION}"),
            f"{root} has no {PORTABLE_MODEL}/{DESCRIPTION}, so it is no whole copy of a run. To train from "
            "another trainer's history, take a step through `yalm export` and `yalm import`.",
        )
        self._read_description(f"{root}/{PORTABLE_MODEL}")
        self.seed, steps = read_index(root).seed, History(storage.absolute(root)).steps()
        require(steps, f"{root} has no checkpoint. Download it again.")
        self._saved = RunWeights(root, steps, self.config)

    def _open_run(self) -> None:
        self._run = folder = RunFolder(self.address)
        run = folder.read_config()
        tokenizer, rollback_log = find_tokenizer(self.address), folder.read_rollback_log()
        self.tokenizer = None if isinstance(tokenizer, UnknownTokenizer) else tokenizer
        self.carried = tokenizer.carried if tokenizer else Carried()
        steps = folder.surviving_steps(rollback_log)
        require(steps, f"{self.address} has no checkpoint yet.")
        # The last launch may have changed these, and then never trained.
        phases = read_phases(folder)
        trained = phases.at(max(steps)).config
        self.config, self.prepends_begin = run.model, run.init.prepend_begin
        self.seq_len, self.max_length = trained.seq_len, max(trained.seq_len, run.init.max_length or 0)
        self.masks_documents = trained.data.mask_documents
        has_one_id = self.tokenizer is not None and self.tokenizer.bos == self.tokenizer.eos
        self.learns_starts = self.masks_documents and has_one_id and phases.facts.learns_starts
        self.known_to_need_fp32 = _need_of_run(run, phases.facts.start_needs_fp32)
        self._saved = RunWeights(self.address, steps, self.config)
        if run.init.path is None:
            self.seed = run.seed
        else:
            self._start = functools.partial(self._weights_at, run.init.path, run.init.step)

    def _weights_at(self, path: str, step: int | None) -> Weights:
        """Those of the model from which the run started."""
        began = f"Step 0 of {self.address} is the model at init.path={path}"
        try:
            start = ModelSource(path)
            weights = start.weights(step)
        except UserError as error:
            raise UserError(f"{began}, which does not open: {error}") from None
        require(_shapes(start.config) == _shapes(self.config), f"{began}, but another has taken its place.")
        log.info("%s.", began)
        return Weights(0, weights.kind, weights.read, weights.loss)

    def needs_fp32(self, step: int | None = None) -> bool:
        """Whether bf16 would spoil the model. Unless that is known, it is measured on this step."""
        if self.known_to_need_fp32 is None:
            return measure_need(self.config, self.weights(step).read)
        return self.known_to_need_fp32

    def select(self, steps: str | Sequence[int] | None) -> list[int]:
        """The steps that `--steps` names, by default the newest."""
        has_start = self.seed is not None or self._start is not None
        return select_steps(steps, self._saved.steps if self._saved else [0], self.address, has_start)

    def choose(self, step: int | None) -> int:
        """One step, by default the newest."""
        return self.select(None if step is None else [step])[0]

    def own_data(self) -> dict[str, str]:
        """The address of each source of the run's last launch, by its name."""
        if self._run is None:
            raise UserError(f"{self.address} has no data of its own. Give a token store or text.")
        data = self._run.read_config().data
        if data.all_sources:
            recorded = read_phases(self._run).sources
            for one in data.all_sources:
                if bare_files(one.path):
                    source = Source(one.label, one.weight, open_store(one.path))
                    require_same_splits(source, fingerprint(source.store), recorded)
            return {source.label: source.path for source in data.all_sources}
        # A fork, or a run in a bucket, does not keep its store of the standard library.
        return {one.name: str(one.store.folder) for one in stdlib_corpus(data, self._run).sources}

    def has_source(self, address: str) -> bool:
        """Whether the run's last launch had the data at this address, under any of its names."""
        sources = self._run.read_config().data.all_sources if self._run else ()
        return is_among(address, (one.path for one in sources))

    def weights(self, step: int | None) -> Weights:
        """A step's weights, from its exact copy if it has one."""
        number = self.choose(step)
        if self._saved and number in self._saved.steps:
            return self._saved.weights(number)
        return self._start() if self._start else seeded_weights(self.config, self.seed or 0)

    def require_trainable(self, step: int) -> None:
        """Refuses a step as the start of a run if only the codec `archive` keeps it."""
        if self._saved and step in self._saved.steps:
            require_trainable(self.address, self._saved.steps, step, "Choose another init.step.")

    def walk(self, steps: Sequence[int], only: str | None = None) -> Iterator[Weights]:
        """Yields the weights of rising steps, decoding each, or `only` one tensor, from the one before."""
        saved = [step for step in steps if self._saved and step in self._saved.steps]
        if len(saved) < len(steps):
            yield self.weights(0)
        if self._saved:
            yield from self._saved.walk(saved, only)


def _shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: spec.shape for name, spec in named_specs(config).items()}


def _need_of_run(run: Config, start_needs_fp32: bool | None) -> bool | None:
    """A run inherits a need for fp32. Only training in bf16 shows that it has not developed one."""
    inherited = start_needs_fp32 if run.init.path else False
    return inherited if inherited or run.precision == "bf16" else None


def choose_tokenizer(source: ModelSource, vocab_file: Address | None) -> Tokenizer | None:
    if vocab_file is None:
        return source.tokenizer
    tokenizer = open_tokenizer(str(vocab_file))
    require_fits(tokenizer, source.config.vocab_size, str(vocab_file))
    require(
        source.tokenizer is None or source.tokenizer.content == tokenizer.content,
        f"{vocab_file} is not the tokenizer that {source.address} has. Leave --vocab-file out.",
    )
    return source.tokenizer or adopted(tokenizer, source.carried)
