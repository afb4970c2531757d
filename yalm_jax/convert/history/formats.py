"""Tells which formats a step's files are in, and has each read."""

from collections import defaultdict
from pathlib import Path

from yalm_jax.convert.history import distributed, megatron, zero
from yalm_jax.convert.history.layout import StepLayout, add_file


def lay_out(files: list[Path]) -> StepLayout:
    """The tensors in a step's files. Those that were joined from shards come first.

    Raises:
        UnknownLayoutError: Some of the files are in a layout that we know of, and cannot read.
    """
    layout, names = StepLayout(), defaultdict(list)
    for file in files:
        megatron.refuse_other_formats(file)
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


def is_sharded(files: list[Path]) -> bool:
    return bool(distributed.folders(files) or zero.find(files))


def lay_out_singly(files: list[Path]) -> StepLayout:
    """The tensors that each file holds by itself, which is enough to store any layout exactly."""
    layout = StepLayout()
    for file in files:
        add_file(layout, file)
    return layout
