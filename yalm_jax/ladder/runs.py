"""Trains a ladder's runs and reads how they ended. Each is an ordinary run, which any shard may hold."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Sequence

import jax

from yalm_jax.config.parse import LAST_LAUNCH, show_value
from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.errors import TakenError, UserError, require
from yalm_jax.excp.format.locking import is_in_use
from yalm_jax.parallel import peers
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.logs import last_row_until
from yalm_jax.run.record import read_phases
from yalm_jax.run.resolve import INCIDENTAL_KEYS, differences
from yalm_jax.train.stability.rollback import DivergedError

POLL_SECONDS = 5
DIVERGED = math.inf
MOVABLE_KEYS = "data.path", "data.sources"
"""Data is known by its text, wherever it lies."""

Train = Callable[[Config], object]
"""Trains a run to its end, or raises."""

log = logging.getLogger(__name__)


def finish(configs: Sequence[Config], corpus: Corpus, train: Train) -> None:
    """Trains those of the runs that have not ended, and waits for any that another job is training."""
    waited: set[str] = set()
    while pending := [config for config in configs if final_loss(config, corpus) is None]:
        if any(_train_if_free(config, corpus, train) for config in pending):
            continue
        if pending[0].run_dir not in waited:
            log.info("Waiting for the job that trains %s.", pending[0].run_dir)
            waited.add(pending[0].run_dir)
        time.sleep(POLL_SECONDS)


def final_loss(config: Config, corpus: Corpus) -> float | None:
    """A run's last validation loss, `DIVERGED` if the guard had to act, or None if it has not ended."""
    return peers.on_first(lambda: _read_final_loss(config, corpus))


def _train_if_free(config: Config, corpus: Corpus, train: Train) -> bool:
    folder = RunFolder(config.run_dir)
    if peers.on_first(lambda: folder.has(LAST_LAUNCH) and is_in_use(folder.checkpoints)):
        return False
    try:
        with contextlib.suppress(DivergedError):
            train(config)
    except TakenError:
        if jax.process_count() > 1:  # the others have another error, so they cannot go on together
            raise
        return False
    finally:
        jax.clear_caches()  # no two runs share a program
    # Or else it would be launched again and again.
    require(
        final_loss(config, corpus) is not None,
        f"{config.run_dir} has ended, but its logs do not say how. Delete it to train it again.",
    )
    return True


def _read_final_loss(config: Config, corpus: Corpus) -> float | None:
    folder = RunFolder(config.run_dir)
    if not folder.has(LAST_LAUNCH):
        return None
    _require_same_run(config, corpus, folder)
    folder.fetch(folder.events.path, folder.metrics.path)
    events = {row.get("event") for row in folder.events.rows()}
    if "diverged" in events or folder.read_rollback_log().rollbacks:
        return DIVERGED
    row = last_row_until(folder.metrics.path, config.steps)[0] or {}
    if row.get("step") != config.steps or "val_loss" not in row or config.steps not in folder.steps():
        return None
    loss = row["val_loss"]
    return loss if isinstance(loss, float) and loss > 0 else DIVERGED  # the log has null for a NaN


def _require_same_run(config: Config, corpus: Corpus, folder: RunFolder) -> None:
    """Refuses a run that another ladder began, since the fit would mix two recipes."""
    fix = "Give the settings and the number of devices that began this ladder, or another --out."
    for key, (old, new) in differences(folder.read_config(), config).items():
        is_incidental = not INCIDENTAL_KEYS.isdisjoint((key, key.partition(".")[0])) and key != "eval.tokens"
        if not (is_incidental or key in MOVABLE_KEYS):
            raise UserError(
                f"{folder.address} was trained with {key}={show_value(old)}, not {show_value(new)}. {fix}"
            )
    then, now = read_phases(folder).settings[-1], config.data
    require(
        list(then.fingerprints) == corpus.fingerprints
        and then.config.data.weights_at(1) == now.weights_at(1),
        f"{folder.address} was trained on other data. {fix}",
    )
