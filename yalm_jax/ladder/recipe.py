"""What a ladder trains: the config of each of its runs, checked before any of them begins."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax

from yalm_jax import storage
from yalm_jax.config.parse import LAST_LAUNCH
from yalm_jax.config.schema import Config, ProfileConfig
from yalm_jax.config.transfer import rule_of
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.stream import first_order
from yalm_jax.errors import UserError, require
from yalm_jax.ladder.sizes import at_width
from yalm_jax.parallel import peers
from yalm_jax.parallel.mesh import MeshConfig, build_mesh
from yalm_jax.parallel.rules import ShardingRules
from yalm_jax.run.corpus import (
    find_corpus,
    store_stdlib,
    with_absolute_paths,
    with_epochs,
    with_vocabulary,
    with_whole_conversations,
)
from yalm_jax.storage.paths import require_known
from yalm_jax.train.sharding_plan import ShardingPlan

MIN_WIDTHS, MAX_WIDTHS, MAX_WIDTH = 3, 64, 1 << 17
SEEDS = 3
"""Of the smallest rung. Their losses show how much of the rungs' differences is noise."""
MIN_STEPS = 10
EVALUATIONS, SAVES = 4, 10
"""The most that a rung has before its end. As many as a large run has would cost more than its training."""
MIN_EVAL_TOKENS = 1 << 16
"""With fewer, the choice of rows would add as much noise as the seed does."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A config that can be had at any width. A `factor` multiplies the rate that the rule gives there."""

    config: Config
    corpus: Corpus
    widths: tuple[int, ...]
    """The rungs', in rising order."""
    tokens_per_parameter: float
    out: str

    def at(self, width: int, factor: float = 1.0, devices: int | None = None) -> Config:
        """The run for a user to train, by default on as many devices as the ladder has."""
        optimizer = dataclasses.replace(self.config.optimizer, lr=self.config.optimizer.lr * factor)
        config = dataclasses.replace(self.config, optimizer=optimizer, run_dir=f"{self.out}/forecast-{width}")
        return at_width(config, width, self.tokens_per_parameter, devices or jax.device_count())

    def sweep_run(self, step: int) -> Config:
        # Named by its rate, a run with other settings would get a new folder, and not be refused.
        return self._as_rung(self.at(self.widths[0], 2.0**step), f"sweep-x{2.0**step:g}")

    def rungs(self, factor: float) -> list[Config]:
        """From the smallest, with its further seeds, to the largest."""
        smallest, *others = (self.at(width, factor) for width in self.widths)
        seeds = [(smallest.seed + index) % 2**32 for index in range(SEEDS)]
        return [
            *(
                self._as_rung(dataclasses.replace(smallest, seed=seed), f"width-{self.widths[0]}-seed-{seed}")
                for seed in seeds
            ),
            *(self._as_rung(config, f"width-{config.model.hidden}") for config in others),
        ]

    def epochs(self, config: Config) -> tuple[float, str]:
        """How often a run reads the source that it reads most often, and that source's name."""
        ends = [
            0,
            *(stage.after for stage in config.data.schedule if stage.after < config.steps),
            config.steps,
        ]
        read = [0.0] * len(self.corpus.sources)
        for after, last in itertools.pairwise(ends):
            weights, tokens = config.data.weights_at(last), config.stages().tokens(after + 1, last)
            read = [sum_ + tokens * weight / sum(weights) for sum_, weight in zip(read, weights, strict=True)]
        epochs = []
        for source, tokens_read in zip(self.corpus.sources, read, strict=True):
            rows = first_order(source.store.split("train"), config.seq_len, config.seed).windows
            epochs.append((tokens_read / config.seq_len / max(1, rows), source.name))
        return max(epochs)

    def _as_rung(self, config: Config, name: str) -> Config:
        def interval(every: int, most: int) -> int:
            return max(every, config.steps // most)

        config = dataclasses.replace(
            config,
            run_dir=f"{self.out}/{name}",
            # A rescued run counts as diverged, so a rescue would be wasted.
            guard=dataclasses.replace(config.guard, tries=0),
            eval=dataclasses.replace(config.eval, every=interval(config.eval.every, EVALUATIONS)),
            checkpoint=dataclasses.replace(config.checkpoint, every=interval(config.checkpoint.every, SAVES)),
        )
        try:
            ShardingPlan(config, build_mesh(config.mesh))
        except UserError:  # the layout is for the large model, on its own cluster
            return dataclasses.replace(config, mesh=MeshConfig(data=-1, fsdp=1), sharding=ShardingRules())
        return config


def make_recipe(
    config: Config, widths: Sequence[int], tokens_per_parameter: float, out: str, is_sharded: bool = False
) -> Recipe:
    """Opens the data, and refuses a ladder with a rung that cannot be trained or would repeat its data."""
    with peers.together():
        _require_sound_request(config, widths, tokens_per_parameter, out)
        out = storage.absolute(out)
        has_data = find_corpus(config.data) is not None
        require(
            has_data or not is_sharded,
            "--shard needs one token store for all. Make it with `yalm prepare`, and pass data.path.",
        )
    if not has_data:  # each rung would train a tokenizer of its own, and their losses could not be compared
        folder = f"{out}/{config.data.stdlib_folder}"
        peers.on_first(lambda: store_stdlib(config.data, folder))
        data = dataclasses.replace(config.data, path=folder, stdlib_chars=0, stdlib_vocab=0)
        config = dataclasses.replace(config, data=data)
    with peers.together():
        corpus = find_corpus(config.data)
        assert corpus
        config = with_vocabulary(with_epochs(with_absolute_paths(config), corpus).with_budget(), corpus)
        config = dataclasses.replace(
            with_whole_conversations(config, corpus),
            eval=dataclasses.replace(config.eval, tokens=max(config.eval.tokens, MIN_EVAL_TOKENS)),
            profile=ProfileConfig(),
            showcase=False,
        )
        recipe = Recipe(config, corpus, tuple(sorted(widths)), tokens_per_parameter, out)
        _require_trainable(recipe)
    return recipe


def _require_sound_request(
    config: Config, widths: Sequence[int], tokens_per_parameter: float, out: str
) -> None:
    rule_of(config)
    require(config.init.path is None, "A ladder trains models from their seeds. Leave out init.path.")
    require(config.optimizer.lr > 0, "The sweep starts from optimizer.lr, so that must be above 0.")
    require(
        MIN_WIDTHS <= len(set(widths)) == len(widths) <= MAX_WIDTHS,
        f"--widths takes from {MIN_WIDTHS} to {MAX_WIDTHS} different widths, as in 128,192,256.",
    )
    for width in widths:
        require_width(width)
    require(
        0 < tokens_per_parameter <= 1e6,
        f"--tokens-per-parameter must be above 0 and at most a million, not {tokens_per_parameter}.",
    )
    require_known("--out", out)
    require(not storage.is_file(out), f"--out {out} is a file. Give a folder.")
    require(
        not storage.is_file(f"{out}/{LAST_LAUNCH}"),
        f"--out {out} is a run. Give the ladder a folder of its own.",
    )


def require_width(width: int) -> None:
    require(
        2 <= width <= MAX_WIDTH and width % 2 == 0,
        f"A width is an even number from 2 to {MAX_WIDTH:,}, and {width} is not.",
    )


def _require_trainable(recipe: Recipe) -> None:
    for width in recipe.widths:
        try:
            config = recipe.at(width)
        except UserError as error:
            raise UserError(f"The rung of width {width} cannot be trained. {error}") from None
        require(
            config.steps >= MIN_STEPS,
            f"The rung of width {width} would have {config.steps} step(s), too few to learn from. "
            "Raise --tokens-per-parameter, or lower batch_size.",
        )
    epochs, source = recipe.epochs(config)
    most = math.floor(100 * recipe.tokens_per_parameter / max(1, epochs)) / 100
    require(
        epochs <= 1,
        f"The rung of width {width} would read {source} {epochs:.3g} times, and repeated data would bend the "
        f"curve. Give more data or narrower --widths, or lower --tokens-per-parameter below {most:g}.",
    )
