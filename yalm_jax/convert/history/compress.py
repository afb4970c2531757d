"""Finds out what kind of series a folder holds, and compresses it."""

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from yalm_jax import excp, storage
from yalm_jax.convert.history.naming import Prefixes
from yalm_jax.convert.history.probing import SeriesProbe
from yalm_jax.convert.history.series import find_file_series
from yalm_jax.errors import require
from yalm_jax.excp.chain.chain import writer_of
from yalm_jax.excp.codecs.protocol import Limits
from yalm_jax.excp.tools.compress import SourceStep, compress_series
from yalm_jax.excp.tools.stock_series import find_stock_series


def compress_folder(
    source: str,
    target: str,
    codec: str,
    limits: Limits,
    item: str | None,
    named: Prefixes | None,
    probe_text: str | None,
) -> Iterator[int]:
    """Yields each step once it is compressed. `named` says where the weights and moments are."""
    chain = functools.partial(excp.Chain, codec, bits=limits.bits, max_error=limits.max_error, exact=0)
    uses_probe = writer_of(chain()).codec.uses_probe  # a wrong option is refused before anything is read
    require(uses_probe or probe_text is None, f"The codec {codec} uses no probe. Leave out --probe-text.")
    address = storage.absolute(source)
    real = [os.path.realpath(path) if storage.is_local(path) else path for path in (address, target)]
    require(
        not f"{real[1]}/".startswith(f"{real[0]}/"),
        f"The output must lie outside {source}, which is never changed.",
    )
    steps: Mapping[int, SourceStep] = find_stock_series(address, item)
    roles = excp.Roles(*named) if steps and named else None
    require(
        not steps or probe_text is None,
        f"{source} holds Orbax's checkpoints, which do not say what model they are. Leave out --probe-text.",
    )
    if not steps and storage.is_local(address):
        # A budget is for deltas, and sets no bound that a first step could be held to.
        probe = (
            SeriesProbe(Path(address), probe_text, codes_first=limits.bits is None) if uses_probe else None
        )
        steps = find_file_series(address, named, probe)
    require(
        steps,
        f"{source} holds no series of checkpoints. Give the directory of a stock Orbax manager, or a local "
        "folder with numbered files or folders of tensors, such as checkpoint-500/ or step_500.pt.",
    )
    return compress_series(steps, target, chain(roles=roles))
