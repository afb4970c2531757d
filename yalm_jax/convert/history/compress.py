"""Finds out what kind of series a folder holds, and compresses it."""

import functools
import os
from collections.abc import Iterator, Mapping

from yalm_jax import excp, storage
from yalm_jax.convert.history.naming import Prefixes
from yalm_jax.convert.history.series import find_file_series
from yalm_jax.errors import require
from yalm_jax.excp.tools.compress import SourceStep, compress_series
from yalm_jax.excp.tools.stock_series import find_stock_series


def compress_folder(
    source: str, target: str, codec: str, bits: float | None, item: str | None, named: Prefixes | None
) -> Iterator[int]:
    """Yields each step once it is compressed. `named` says where the weights and moments are."""
    chain = functools.partial(excp.Chain, codec, bits=bits, exact=0)
    chain()  # it refuses a wrong option before anything is read
    address = storage.absolute(source)
    real = [os.path.realpath(path) if storage.is_local(path) else path for path in (address, target)]
    require(
        not f"{real[1]}/".startswith(f"{real[0]}/"),
        f"The output must lie outside {source}, which is never changed.",
    )
    steps: Mapping[int, SourceStep] = find_stock_series(address, item)
    roles = excp.Roles(*named) if steps and named else None
    if not steps and storage.is_local(address):
        steps = find_file_series(address, named)
    require(
        steps,
        f"{source} holds no series of checkpoints. Give the directory of a stock Orbax manager, or a local "
        "folder with numbered files or folders of tensors, such as checkpoint-500/ or step_500.pt.",
    )
    return compress_series(steps, target, chain(roles=roles))
