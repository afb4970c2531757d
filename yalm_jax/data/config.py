"""The config keys under `data` and `eval`."""

import dataclasses
import posixpath

from yalm_jax.data.registered import is_registered, name_and_argument
from yalm_jax.data.tokenizer import VOCAB_RANGE
from yalm_jax.errors import require, require_at_least

MAX_SOURCES = 1024


@dataclasses.dataclass(frozen=True)
class SourceConfig:
    path: str
    weight: float = 1.0
    name: str | None = None

    def __post_init__(self) -> None:
        require(self.weight >= 0, f"The weight of {self.path} must be 0 or positive, not {self.weight}.")

    @property
    def label(self) -> str:
        return _label(self.path, self.name)


@dataclasses.dataclass(frozen=True)
class MixtureStage:
    """The weight of each of `data.sources`, for the steps after `after`."""

    after: int
    weights: tuple[float, ...]

    def __post_init__(self) -> None:
        require_at_least(1, self, "In data.schedule, ", "after")
        require(
            any(self.weights) and min(self.weights) >= 0,
            f"In data.schedule, the weights after step {self.after} must be 0 or positive, and not all 0.",
        )


@dataclasses.dataclass(frozen=True)
class DataConfig:
    path: str | None = None
    """A token store from `yalm prepare`, or [another trainer's token
    files](../how-to/data.md#other-trainers-token-files)."""
    sources: tuple[SourceConfig, ...] = ()
    """In place of a path, [a mixture](../how-to/data.md#mixing-sources) of up to 1,024. A `weight` defaults
    to 1 and may be 0. A `name` defaults to the path's last part."""
    tokenizer: str | None = None
    """[The tokenizer](../how-to/data.md#choosing-a-tokenizer) of other trainers' token files."""
    stdlib_chars: int = 0
    """Without a path: train on this many characters of the Python standard library."""
    stdlib_vocab: int = 0
    """SentencePiece pieces to train on the standard library; 0 uses bytes."""
    mask_documents: bool = False
    """A token attends only to its own document. A source of
    [conversations](../how-to/chat.md#choosing-the-batch) turns it on."""
    schedule: tuple[MixtureStage, ...] = ()
    """Later weights for the mixture of `data.sources`."""

    def __post_init__(self) -> None:
        require_at_least(0, self, "data.", "stdlib_chars")
        require(not (self.path and self.sources), "Set data.path or data.sources, but not both.")
        require(self.all_sources or not self.tokenizer, "data.tokenizer needs data.path or data.sources.")
        require(len(self.sources) <= MAX_SOURCES, f"data.sources may have {MAX_SOURCES} entries at most.")
        labels = [source.label for source in self.sources]
        twice = next((label for label in labels if labels.count(label) > 1), None)
        require(twice is None, f"Two of data.sources are called {twice}. Give each its own `name`.")
        require(any(self.weights_at(1)), "All of data.sources have the weight 0. Give one a positive weight.")
        starts = [stage.after for stage in self.schedule]
        require(starts == sorted(set(starts)), f"data.schedule must have rising steps, not {starts}.")
        for stage in self.schedule:
            require(
                len(stage.weights) == len(self.sources),
                f"data.schedule has {len(stage.weights)} weights after step {stage.after}, for "
                f"{len(self.sources)} data.sources. Give one for each, in the same order.",
            )
        require(
            not self.stdlib_vocab or self.stdlib_vocab in VOCAB_RANGE,
            f"data.stdlib_vocab must be 0, or from {VOCAB_RANGE[0]} to {VOCAB_RANGE[-1]}.",
        )

    @property
    def all_sources(self) -> tuple[SourceConfig, ...]:
        return (SourceConfig(self.path),) if self.path else self.sources

    def weights_at(self, step: int) -> tuple[float, ...]:
        """Each source's weight in a step, counted from 1."""
        first = tuple(source.weight for source in self.sources) or (1.0,)
        return next((stage.weights for stage in reversed(self.schedule) if stage.after < step), first)

    @property
    def stdlib_folder(self) -> str:
        return f"stdlib-{self.stdlib_chars}-{self.stdlib_vocab}"


@dataclasses.dataclass(frozen=True)
class EvalSet:
    path: str
    name: str | None = None

    @property
    def label(self) -> str:
        return _label(self.path, self.name)


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    every: int = 1000
    """Steps between validation losses. The last step has one too."""
    tokens: int = 1 << 20
    """Held-out tokens to use from each source and set, as evenly spaced rows."""
    sets: tuple[EvalSet, ...] = ()
    """Stores, token files or text to [evaluate](../how-to/use.md#evaluating) as `val_loss/NAME`, such as
    `{path: exam.jsonl, name: exam}`. Of text it reads only the beginning. Token files count as held out
    whole, unless the run trains on them."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "eval.", "every", "tokens")


def _label(path: str, name: str | None) -> str:
    if name:
        return name
    return name_and_argument(path)[0] if is_registered(path) else posixpath.basename(path.rstrip("/"))
