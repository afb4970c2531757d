"""Turns a config, a run's record and the data into what a launch will do, or refuses them.

It reads no file of the run and asks no other process, so every process comes to the same answer.
"""

import dataclasses
import logging
import os
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import optax

from yalm_jax import storage
from yalm_jax.config.parse import flatten_config
from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.stream import Boundary
from yalm_jax.data.tokenizer import TRAINED_EOS, ByteTokenizer, Tokenizer, UnknownTokenizer
from yalm_jax.errors import require
from yalm_jax.excp.arrays import trees
from yalm_jax.model.config import ARCHITECTURE_KEYS
from yalm_jax.model.specs import model_specs
from yalm_jax.optim.config import GIVEN
from yalm_jax.optim.custom import Given, Registered
from yalm_jax.optim.table import make_optimizer
from yalm_jax.run.corpus import with_epochs, with_vocabulary, with_whole_conversations
from yalm_jax.run.migrate import first_release_loss_hash
from yalm_jax.run.phases import RECORDED, Facts, Phase, Phases, require_no_shorter_rows
from yalm_jax.run.record import ELSEWHERE, RunRecord, identity
from yalm_jax.run.start import StartModel, with_start

FIXED_KEYS = (
    *(f"model.{key}" for key in ARCHITECTURE_KEYS),
    *("model.init_std", "optimizer.name", "seed", "init.step"),
)
"""The stored state, the order of the data, and what a rollback to step 0 finds depend on these."""
HARMLESS_KEYS = {"stop_at", "run_dir"}
"""They change nothing in what is trained."""
INCIDENTAL_KEYS = {
    *HARMLESS_KEYS,
    *("tokens", "micro_batch", "cpu_devices", "mesh", "sharding"),
    *("model.attention", "model.scan", "model.remat", "model.loss_chunk"),
    *("eval", "checkpoint", "thermometers", "profile", "watchdog", "wandb", "showcase"),
}
"""Keys and sections that say how a model is computed, watched or stored. `tokens` acts through `steps`."""
BUDGET_KEYS = "tokens", "batch_size", "seq_len", "curriculum"
TEXT_KEYS = "data.path", "data.sources", "data.stdlib_chars", "data.stdlib_vocab"
"""A tokenizer that the run trains for itself depends on these."""

Changes = dict[str, tuple[Any, Any]]
"""The old and the new value of each key that differs."""

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Launch:
    config: Config
    """With all that follows from the start model, the budget of tokens and the data filled in."""
    phases: Phases
    """The run's so far, with this launch's facts. The steps ahead are planned once a state is restored."""
    changed: Changes
    """Since the last launch."""
    boundary: Boundary | None
    """Where `data.mask_documents` cuts."""
    first_release_loss_hash: int | None
    """What a checkpoint of the first release holds in place of this launch's `loss_config_hash`."""


def resolve(
    config: Config,
    record: RunRecord,
    corpus: Corpus | None,
    start: StartModel | None = None,
    optimizer: optax.GradientTransformation | None = None,
) -> Launch:
    """What a launch will do.

    Args:
      config: as the user gave it, with absolute paths.
      record: of the run, which may not have begun.
      corpus: None if the run makes its own from the standard library.
      start: the model at `init.path`, which `require_same_start` has accepted.
      optimizer: the one that was given to `fit`.
    """
    last, tokenizer = record.trained, _tokenizer_of(config, corpus)
    if optimizer is not None:
        config = dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, name=GIVEN))
    if start:
        _require_tokenizer_of(start, config, tokenizer)
        config = with_start(config, start)
    config = _with_spent_budget(with_epochs(config, corpus), record)
    config = with_vocabulary(config, corpus, last.model.vocab_size if last else 0)
    config = with_whole_conversations(config, corpus, record.newest_step)

    changed: Changes = {}
    if last:
        changed = differences(last, config)
        changed.pop("init.path", None)  # it names the same model
        _require_resumable(config, record, changed)
        _require_same_tokenizer(config, record, changed, tokenizer)
    facts = Facts(
        learns_starts=record.phases.facts.learns_starts or not last,
        start_location=_relative(config.init.path, record.address),
        start_needs_fp32=start.needs_fp32 if start else None,
        own_optimizer=_own_optimizer(config, optimizer),
    )
    if last:
        _require_same_optimizer(config, record, facts)
    # Back at the seed, the phases still say which text the skips cover.
    phases = record.phases if last or (record.rollback_log.skips and record.phases.data) else Phases()
    return Launch(
        config=config,
        phases=dataclasses.replace(phases, facts=facts),
        changed=changed,
        boundary=_boundary(tokenizer, facts) if config.data.mask_documents else None,
        first_release_loss_hash=first_release_loss_hash(last, config) if last else None,
    )


def differences(before: Config, now: Config) -> Changes:
    """The keys that were changed. A key of the architecture counts only if that changes the model."""
    old, new = flatten_config(before), flatten_config(now)
    changes = {key: (old[key], new[key]) for key in new if old[key] != new[key]}
    old_model, new_model = vars(before.model.architecture), vars(now.model.architecture)
    for name in ARCHITECTURE_KEYS:
        if changes.pop(f"model.{name}", None) and old_model[name] != new_model[name]:
            changes[f"model.{name}"] = old_model[name], new_model[name]
    return changes


def unmet_settings(launch: Launch, fingerprints: Sequence[str], step: int) -> Changes:
    """The launch's settings that would give another model than those which trained `step`."""
    then, now = launch.phases.at(step), Phase.of(launch.config, step, fingerprints)
    # The last launch may have changed the recorded keys, and then never trained.
    changes = {key: pair for key, pair in launch.changed.items() if _section(key) not in RECORDED}
    changes |= differences(then.config, now.config)
    # Data is known by its text, so a store may move, and another may take its place.
    of_text = [key for key in changes if _section(key) == "data" and key != "data.mask_documents"]
    text = {key: changes.pop(key) for key in of_text}
    if then.mixtures() != now.mixtures():
        changes |= text or {"data.fingerprint": (then.fingerprints, now.fingerprints)}
    return {key: pair for key, pair in changes.items() if INCIDENTAL_KEYS.isdisjoint((key, _section(key)))}


def _tokenizer_of(config: Config, corpus: Corpus | None) -> Tokenizer | None:
    """None if the run trains its own."""
    if corpus:
        return corpus.tokenizer
    return None if config.data.stdlib_vocab else ByteTokenizer()


def _require_tokenizer_of(start: StartModel, config: Config, tokenizer: Tokenizer | None) -> None:
    path = config.init.path
    require(
        start.tokenizer is None or (tokenizer and identity(tokenizer) == start.tokenizer),
        f"The data's tokenizer is not that of init.path={path}. "
        f"Make the token store with `yalm prepare --tokenizer {path}`, and pass it as data.path. "
        f"For another trainer's token files, set data.tokenizer={path}.",
    )


def _with_spent_budget(config: Config, record: RunRecord) -> Config:
    """Counts the steps so far towards `tokens` as they were, since the batch's shape may have changed."""
    last, step = record.config, record.newest_step
    if not (config.tokens and last and step):
        return config.with_budget()
    # A rollback may have changed the count since, but the same command must keep its schedule.
    if all(getattr(last, key) == getattr(config, key) for key in BUDGET_KEYS):
        return dataclasses.replace(config, steps=last.steps)
    return config.with_budget(step, record.phases.tokens_until(step))


def _require_resumable(config: Config, record: RunRecord, changed: Changes) -> None:
    require(
        record.last_config.optimizer.name != GIVEN or config.optimizer.name == GIVEN,
        f"{record.address} was trained with an optimizer of your own. Resume it from Python, with the same "
        "one in fit(..., optimizer=).",
    )
    conflicts = "; ".join("{}={}, not {}".format(key, *changed[key]) for key in FIXED_KEYS if key in changed)
    require(not conflicts, f"Cannot resume {record.address}: it was trained with {conflicts}. {ELSEWHERE}")
    if record.newest_step:
        require_no_shorter_rows(record.phases.at(record.newest_step).config.seq_len, config.seq_len)


def _own_optimizer(config: Config, given: optax.GradientTransformation | None) -> str | None:
    """A checksum of the paths and shapes in the state of a user's own optimizer, or None for one of ours."""
    optimizer = make_optimizer(config.optimizer, config.steps, model_specs(config.model), given=given)
    if not isinstance(optimizer, Given | Registered):
        return None
    leaves = jax.tree.leaves_with_path(optimizer.abstract_state()["custom"])
    arrays = [(trees.path_of(keys), array.shape) for keys, array in leaves]
    return f"{zlib.crc32(repr(sorted(arrays)).encode()):08x}"


def _require_same_optimizer(config: Config, record: RunRecord, facts: Facts) -> None:
    name = config.optimizer.name
    which = "that was given to fit(..., optimizer=)" if name == GIVEN else f"that is registered as `{name}`"
    require(
        record.phases.facts.own_optimizer in (None, facts.own_optimizer),
        f"Cannot resume {record.address}: the optimizer {which} keeps another state than the one that "
        "trained it. Use that one, or begin a new run with init.path.",
    )


def _require_same_tokenizer(
    config: Config, record: RunRecord, changed: Changes, tokenizer: Tokenizer | None
) -> None:
    new = identity(tokenizer) if tokenizer else record.own_stores.get(config.data.stdlib_folder)
    if new is None:  # the store is made again, with the run's own tokenizer
        is_same = changed.keys().isdisjoint(TEXT_KEYS)
    else:
        # A run on token files may be told their tokenizer later.
        is_named = record.tokenizer == identity(UnknownTokenizer()) and bool(config.data.tokenizer)
        is_same = is_named or new == record.tokenizer
    require(is_same, f"Cannot resume {record.address}: its tokenizer is not this data's. {ELSEWHERE}")


def _boundary(tokenizer: Tokenizer | None, facts: Facts) -> Boundary:
    if tokenizer is None:
        return Boundary(TRAINED_EOS)
    require(
        not isinstance(tokenizer, UnknownTokenizer),
        "data.mask_documents needs the id that ends a document, which token files do not record. Name their "
        "tokenizer with data.tokenizer, or set data.mask_documents=false.",
    )
    also_begins = tokenizer.bos == tokenizer.eos
    if also_begins and not facts.learns_starts:
        log.warning("This run never learns how a document starts. A new one with it as init.path would.")
    return Boundary(tokenizer.eos, also_begins and facts.learns_starts)


def _relative(path: str | None, address: str) -> str | None:
    if path and storage.is_local(path) and storage.is_local(address):
        return os.path.relpath(path, address)
    return None


def _section(key: str) -> str:
    return key.partition(".")[0]
