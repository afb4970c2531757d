"""The weights that a run folder or a model folder holds, read a part at a time."""

import fnmatch
from collections.abc import Iterator, Sequence

from yalm_jax import storage
from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Source, fingerprint, is_among, open_store
from yalm_jax.data.released_splits import require_same_splits
from yalm_jax.data.token_files import bare_files
from yalm_jax.data.tokenizer import Tokenizer, UnknownTokenizer, find_tokenizer, open_tokenizer, require_fits
from yalm_jax.errors import require
from yalm_jax.run.corpus import stdlib_corpus
from yalm_jax.run.folder import CONFIG, RunFolder
from yalm_jax.run.histories import select_steps
from yalm_jax.run.model_folder import DESCRIPTION, IMPORT_RECORD, ModelFolder, measure_need, recorded_need
from yalm_jax.run.record import read_phases
from yalm_jax.run.weights import RunWeights, Weights
from yalm_jax.storage.paths import Address, parse_address


class ModelSource:
    """The config, tokenizer and weights of a run folder, or of a model folder, whose only step is 0."""

    def __init__(self, address: Address) -> None:
        root = parse_address(address)
        self.address, self._imported, self._steps = root, None, {}
        names = storage.children(storage.absolute(root))
        require(
            names,
            f"{root} is not a folder, or is empty. Give a run folder, or a model folder. "
            "`yalm import` makes one from a name on the Hugging Face hub.",
        )
        if DESCRIPTION in names:
            self._imported = ModelFolder(root)
            self.config, self.seq_len = self._imported.config, self._imported.seq_len
            self.masks_documents = self._imported.masks_documents
            self.learns_starts = self._imported.learns_starts
            self.prepends_begin: bool | None = self._imported.prepends_begin
            """Whether a text takes the begin id in transformers. None unless the model came from there."""
            self.max_length = self._imported.max_length
            """The longest rows that it was trained on, here or before it came here."""
            self.tokenizer: Tokenizer | None = find_tokenizer(root)
            self.known_to_need_fp32 = recorded_need(root)
            """None if only a measurement can tell."""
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
        self._folder = folder = RunFolder(address)
        run = folder.read_config()
        tokenizer, rollback_log = find_tokenizer(root), folder.read_rollback_log()
        self.tokenizer = None if isinstance(tokenizer, UnknownTokenizer) else tokenizer
        self._steps = folder.surviving_steps(rollback_log)
        require(self._steps, f"{self.address} has no checkpoint yet.")
        # The last launch may have changed these, and then never trained.
        phases = read_phases(folder)
        trained = phases.at(max(self._steps)).config
        self.config, self.prepends_begin = run.model, run.init.prepend_begin
        self.seq_len, self.max_length = trained.seq_len, max(trained.seq_len, run.init.max_length or 0)
        self.masks_documents = trained.data.mask_documents
        has_one_id = self.tokenizer is not None and self.tokenizer.bos == self.tokenizer.eos
        self.learns_starts = self.masks_documents and has_one_id and phases.facts.learns_starts
        self.known_to_need_fp32 = _need_of_run(run, phases.facts.start_needs_fp32)
        self._saved = RunWeights(root, self._steps, self.config)

    def needs_fp32(self, step: int | None = None) -> bool:
        """Whether bf16 would spoil the model. Unless that is known, it is measured on this step."""
        if self.known_to_need_fp32 is None:
            return measure_need(self.config, self.weights(step).read)
        return self.known_to_need_fp32

    def select(self, steps: str | Sequence[int] | None) -> list[int]:
        """The steps that `--steps` names, by default the newest."""
        return select_steps(steps, self._steps or [0], self.address)

    def choose(self, step: int | None) -> int:
        """One step, by default the newest."""
        return self.select(None if step is None else [step])[0]

    def own_data(self) -> dict[str, str]:
        """The address of each source of the run's last launch, by its name."""
        require(not self._imported, f"{self.address} has no data of its own. Give a token store or text.")
        data = self._folder.read_config().data
        if data.all_sources:
            recorded = read_phases(self._folder).sources
            for one in data.all_sources:
                if bare_files(one.path):
                    source = Source(one.label, one.weight, open_store(one.path))
                    require_same_splits(source, fingerprint(source.store), recorded)
            return {source.label: source.path for source in data.all_sources}
        # A fork, or a run in a bucket, does not keep its store of the standard library.
        return {one.name: str(one.store.folder) for one in stdlib_corpus(data, self._folder).sources}

    def has_source(self, address: str) -> bool:
        """Whether the run's last launch had the data at this address, under any of its names."""
        sources = () if self._imported else self._folder.read_config().data.all_sources
        return is_among(address, (one.path for one in sources))

    def weights(self, step: int | None) -> Weights:
        """A step's weights, from its exact copy if it has one."""
        number = self.choose(step)
        return Weights(0, "exact", self._imported.read) if self._imported else self._saved.weights(number)

    def require_trainable(self, step: int) -> None:
        """Refuses a step as the start of a run if only the codec `archive` keeps it."""
        if not self._imported:
            self._saved.require_trainable(step)

    def walk(self, steps: Sequence[int], only: str | None = None) -> Iterator[Weights]:
        """Yields the weights of rising steps, decoding each, or `only` one tensor, from the one before."""
        return iter([self.weights(0)]) if self._imported else self._saved.walk(steps, only)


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
    return tokenizer
