"""Whether a launch may start or resume in a folder."""

import os
from typing import Any

from yalm_jax.config.parse import LAST_LAUNCH, flatten_config
from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.store import DESCRIPTION
from yalm_jax.data.tokenizer import FILE_NAMES, Tokenizer, UnknownTokenizer, load_tokenizer
from yalm_jax.errors import require
from yalm_jax.model.config import ARCHITECTURE_KEYS
from yalm_jax.run import model_folder
from yalm_jax.run.folder import CONFIG, RunFolder
from yalm_jax.run.phases import Phases, require_no_shorter_rows

FIXED_KEYS = (
    *(f"model.{key}" for key in ARCHITECTURE_KEYS),
    "optimizer.name",
    "seed",
    "init.path",
    "init.step",
)
"""The stored state, the order of the data, and what a rollback to step 0 finds depend on these."""
HARMLESS_KEYS = {"stop_at", "run_dir"}
"""They change nothing in what is trained."""
TEXT_KEYS = "data.path", "data.sources", "data.stdlib_chars", "data.stdlib_vocab"
"""A tokenizer that the run trains for itself depends on these."""
_ELSEWHERE = "Choose another run_dir for a new run."

Changes = dict[str, tuple[Any, Any]]
"""The old and the new value of each key that differs from the last launch's."""


def require_compatible(folder: RunFolder, config: Config, tokenizer: Tokenizer | None) -> Changes:
    """Refuses a folder that is not this run's. `tokenizer` is None if it is yet to be trained."""
    require(not folder.path.is_file(), f"run_dir={folder.path} is a file. {_ELSEWHERE}")
    has_steps = bool(folder.steps())
    if not folder.has(LAST_LAUNCH):
        ours = (
            CONFIG,
            folder.metrics.path.name,
            *FILE_NAMES,
            model_folder.DESCRIPTION,
            model_folder.IMPORT_RECORD,
        )
        taken = " and ".join([*filter(folder.has, ours), *(["checkpoints"] if has_steps else [])])
        require(not taken, f"{folder.address} is not a run folder, but holds {taken}. {_ELSEWHERE}")
    if not has_steps:
        return {}
    changed = differences(before := folder.read_config(), config)
    if is_same_start(before.init.path, config.init.path):
        changed.pop("init.path", None)
    conflicts = "; ".join("{}={}, not {}".format(key, *changed[key]) for key in FIXED_KEYS if key in changed)
    require(not conflicts, f"Cannot resume {folder.address}: it was trained with {conflicts}. {_ELSEWHERE}")
    if step := max(folder.surviving_steps(folder.read_rollback_log()), default=0):
        require_no_shorter_rows(folder.read_phases().settings_at(step).config.seq_len, config.seq_len)
    if tokenizer is None and folder.has(f"{config.data.stdlib_folder}/{DESCRIPTION}"):
        tokenizer = load_tokenizer(f"{folder.address}/{config.data.stdlib_folder}")
    if tokenizer is None:
        same_tokenizer = changed.keys().isdisjoint(TEXT_KEYS)
    else:
        own = load_tokenizer(folder.address)
        # A run on token files may be told their tokenizer later.
        is_named = isinstance(own, UnknownTokenizer) and bool(config.data.tokenizer)
        same_tokenizer = is_named or tokenizer.content == own.content
    require(same_tokenizer, f"Cannot resume {folder.address}: its tokenizer is not this data's. {_ELSEWHERE}")
    return changed


def differences(before: Config, now: Config) -> Changes:
    """The keys that were changed. An option counts only if that changes the model."""
    old, new = flatten_config(before), flatten_config(now)
    was, is_now = (flatten_config(config.model.architecture, "model.") for config in (before, now))
    given = {key: (old[key], new[key]) for key in new if new[key] != old[key] and key not in was}
    return {
        key: (was[key], is_now[key]) for key in was if was[key] != is_now[key] and old[key] != new[key]
    } | given


def replaced_sources(phases: Phases, corpus: Corpus) -> Changes:
    """The sources that have their old name and other text."""
    last = {source["name"]: key for key, source in phases.sources.items()}
    return {
        f"data.fingerprint/{source.name}": (last[source.name], key)
        for source, key in zip(corpus.sources, corpus.fingerprints, strict=True)
        if last.get(source.name, key) != key
    }


def is_same_start(recorded: str | None, path: str | None) -> bool:
    """Whether a recorded `init.path` names this absolute one, perhaps in a project that has been moved."""
    if recorded is None or path is None or recorded.rstrip("/") == path:
        return (recorded is None) == (path is None)
    recorded = os.path.normpath(os.path.expanduser(recorded))
    # The first release recorded it as typed.
    whole, relative = (recorded, os.path.relpath(path)) if os.path.isabs(recorded) else (path, recorded)
    return path == recorded or whole.endswith(f"/{relative.split('../')[-1]}")
