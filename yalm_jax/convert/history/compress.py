"""Compresses the series in a folder: at once, as one of several shards, or while it is trained."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from yalm_jax import excp, storage
from yalm_jax.convert.history.follow import follow
from yalm_jax.convert.history.holding import find_held
from yalm_jax.convert.history.naming import Prefixes
from yalm_jax.convert.history.probing import SeriesProbe
from yalm_jax.convert.history.sources import SeriesReader
from yalm_jax.errors import require
from yalm_jax.excp.chain.chain import writer_of
from yalm_jax.excp.history import History
from yalm_jax.excp.tools.backlog import Source
from yalm_jax.excp.tools.compress import Compressor
from yalm_jax.excp.tools.origin import folder_id
from yalm_jax.excp.tools.series import compress_series
from yalm_jax.excp.tools.shards import compress_shard


@dataclasses.dataclass(frozen=True)
class Options:
    """Those of `yalm ckpt compress` that decide what is stored."""

    codec: str = "resume"
    bits: float | None = None
    max_error: float | None = None
    exact: int = 1
    item: str | None = None
    named: Prefixes | None = None
    """Where the weights and moments are."""
    probe_text: str | None = None

    def chain(self) -> excp.Chain:
        roles = excp.Roles(*self.named) if self.named else None
        return excp.Chain(self.codec, bits=self.bits, max_error=self.max_error, exact=self.exact, roles=roles)


def compress_folder(source: str, target: str, options: Options, shard: tuple[int, int]) -> Iterator[int]:
    """Yields each step once it is compressed and has been read back."""
    address, reader = storage.absolute(source), _reader(source, target, options)
    compressor = Compressor(History(target), options.chain())
    if held := find_held(address, target):  # they may be all that is left of those steps
        require(shard[1] == 1, f"--follow holds steps in {held}. Give the command once without --shard.")
        return follow(address, reader, compressor, is_stopping=lambda: True)
    listing = reader.find(address)
    require(
        listing,
        f"{source} holds no series of checkpoints. Give the directory of a stock Orbax manager, or a local "
        "folder with numbered files or folders of tensors, such as checkpoint-500/ or step_500.pt.",
    )

    def part_of(numbers: list[int]) -> Source:
        return Source(address, reader.open(address, {number: listing[number] for number in numbers}))

    whole = part_of(list(listing))
    if shard[1] == 1:
        return compress_series(whole, compressor)
    return compress_shard(whole, part_of, target, options.chain(), shard, f"{folder_id(address)} {options}")


def follow_folder(
    source: str, target: str, options: Options, is_stopping: Callable[[], bool]
) -> Iterator[int]:
    """Yields each step that the trainer writes, likewise. The folder need not exist yet."""
    address, reader = storage.absolute(source), _reader(source, target, options)
    require(not storage.is_file(address), f"{source} is a file. Give the folder that the trainer saves in.")
    return follow(address, reader, Compressor(History(target), options.chain()), is_stopping)


def _reader(source: str, target: str, options: Options) -> SeriesReader:
    """Refuses wrong options before anything is read."""
    codec, text = writer_of(options.chain()).codec, options.probe_text
    require(
        codec.uses_probe or text is None, f"The codec {options.codec} uses no probe. Leave out --probe-text."
    )
    address = storage.absolute(source)
    real = [os.path.realpath(path) if storage.is_local(path) else path for path in (address, target)]
    require(
        not f"{real[1]}/".startswith(f"{real[0]}/"),
        f"The output must lie outside {source}, which is never changed.",
    )
    # A budget is for deltas, and sets no bound that a first step could be held to.
    probe = SeriesProbe(Path(address), text, codes_first=options.bits is None) if codec.uses_probe else None
    return SeriesReader(options.item, options.named, probe, codec.is_lossy)
