"""Compresses a trainer's steps while it trains."""

import logging
import time
from collections.abc import Callable, Generator, Iterator

from yalm_jax.convert.history.sources import SeriesReader
from yalm_jax.convert.history.watch import Watcher
from yalm_jax.errors import StorageError, TakenError, UserError
from yalm_jax.excp.tools.backlog import Source
from yalm_jax.excp.tools.compress import Compressor, SourceChangedError
from yalm_jax.excp.tools.series import compress_series

PAUSE_SECONDS = 0.2

log = logging.getLogger(__name__)


def follow(
    source: str, reader: SeriesReader, compressor: Compressor, is_stopping: Callable[[], bool]
) -> Iterator[int]:
    """Yields each step once it is in the history. Once `is_stopping`, it ends with those that are whole.

    The history is held only while steps are added, so `yalm ckpt thin` can run between them.
    """
    watcher, said = Watcher(source, compressor.history.folder), ""
    # A history that cannot be added to is refused now, and not hours later at the first step.
    yield from compress_series(Source(source, {}), compressor)
    try:
        with watcher.watching():
            if not is_stopping():
                log.info("Following %s. Ctrl-C ends that, after the steps that are whole.", source)
            while True:
                if is_last := is_stopping():
                    watcher.look()
                try:
                    if (yield from _compress_ready(watcher, reader, compressor, is_last)) and is_last:
                        break
                except (TakenError, StorageError) as error:
                    if is_last or not getattr(error, "transient", True):
                        raise
                    if said != str(error):
                        log.warning("%s. Trying again.", (said := str(error)).rstrip("."))
                time.sleep(PAUSE_SECONDS)
            for number in watcher.unfinished():
                log.warning("Step %d is still being written, and is left for a later call.", number)
    except BaseException:
        if watcher.held and watcher.unfinished():
            log.warning("Steps stay held in %s, and the same command takes them up.", watcher.held)
        raise


def _compress_ready(
    watcher: Watcher, reader: SeriesReader, compressor: Compressor, is_last: bool
) -> Generator[int, None, bool]:
    """Yields the steps that it adds, and returns whether it got through all that were ready."""
    if not (ready := watcher.ready(is_last)):
        return True
    try:
        steps = reader.open(watcher.folder, {number: list(step.files) for number, step in ready.items()})
        source = Source(watcher.source, steps, is_followed=True, newly_written=watcher.newly_written(ready))
        for added in compress_series(source, compressor):
            for number in filter(added.__ge__, ready):
                watcher.done(number, ready[number])
            yield added
    except SourceChangedError:
        return False
    except (ValueError, OSError) as error:
        if watcher.has_changed(ready):
            return False
        newest = max((n for n in ready if not ready[n].is_done), default=None)
        if (
            is_last
            or newest is None
            or not (isinstance(error, UserError) and watcher.may_be_unfinished(newest))
        ):
            raise
        log.warning("Step %d is tried again later, in case it is unfinished: %s", newest, error)
        ready[newest].is_doubtful = True
        return False
    for number, step in ready.items():
        watcher.done(number, step)
    return True
