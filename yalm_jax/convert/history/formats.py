"""Tells which formats a step's files are in, and has each read."""

import json
from collections import defaultdict
from pathlib import Path

from yalm_jax.convert.history import distributed, zero
from yalm_jax.convert.history.layout import StepLayout, UnknownLayoutError, add_file

_MEGATRON_CONFIG_BYTES = 1 << 12


def lay_out(files: list[Path]) -> StepLayout:
    """The tensors in a step's files. Those that were joined from shards come first.

    Raises:
        UnknownLayoutError: Some of the files are in a layout that we know of, and cannot read.
    """
    layout, names = StepLayout(), defaultdict(list)
    for file in files:
        _refuse_older_megatron(file)
        names[file.parent].append(file.name)
    for folder in distributed.folders(files):
        distributed.add_folder(layout, folder)
    taken = set()
    for own in zero.find(files):
        zero.add_files(layout, own, names[own.folder])
        taken |= {*own.models.values(), *own.optimizers.values()}
    for file in files:
        if file not in taken:
            add_file(layout, file)
    return layout


def lay_out_singly(files: list[Path]) -> StepLayout:
    """The tensors that each file holds by itself, which is enough to store any layout exactly."""
    layout = StepLayout()
    for file in files:
        add_file(layout, file)
    return layout


def _refuse_older_megatron(file: Path) -> None:
    if file.name == "distrib_optim.pt":
        layout = "Megatron's legacy distributed optimizer"
    elif file.name == "metadata.json" and _sharded_backend(file) == "zarr":
        layout = "Megatron's Zarr format"
    else:
        return
    raise UnknownLayoutError(file.parent, layout, distributed.MEGATRON_REMEDY)


def _sharded_backend(file: Path) -> object:
    with file.open("rb") as stream:
        content = stream.read(_MEGATRON_CONFIG_BYTES)
    try:
        return json.loads(content)["sharded_backend"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None  # another trainer's file of that name
