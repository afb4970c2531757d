"""Gives steps their own copies of what they are decoded from, before the steps that hold it are deleted."""

import contextlib
import dataclasses
from collections.abc import Collection

from yalm_jax import storage
from yalm_jax.errors import DamagedError
from yalm_jax.excp.chain import lineage
from yalm_jax.excp.chain.reader import Checkpoint, Files
from yalm_jax.excp.format import container
from yalm_jax.excp.format.manifest import MANIFEST, Ancestor
from yalm_jax.excp.format.steps import Step, siblings


def free_from(oldest: Step, leaving: Collection[int | None]) -> None:
    """Makes the other steps independent of those that are leaving, the oldest of which is given.

    Every step restores at every moment, so after a failure it can be called again.
    """
    changing, dependent = set(leaving), []
    for number, step in siblings(oldest).items():
        if number > (oldest.number or 0) and number not in leaving:
            for item in step.items():
                with contextlib.suppress(DamagedError):  # without its manifest, it has nothing to lose
                    checkpoint = Checkpoint(f"{step.directory}/{item}")
                    if changing & lineage.steps_needed(checkpoint.manifest.ancestors):
                        changing.add(number)
                        dependent.append(checkpoint.directory)
    # Newest first, because a step knows its ancestors by the checksums of the manifests that are replaced.
    for directory in reversed(dependent):
        checkpoint = Checkpoint(directory)
        ancestors = [_take_in(files, directory) for files in checkpoint.ancestors]
        storage.write(f"{directory}/{MANIFEST}", with_ancestors(checkpoint.own.head, ancestors))


def with_ancestors(manifest: container.Container, ancestors: list[Ancestor], **others: str) -> bytes:
    """A manifest's file with its ancestors elsewhere and any `others` changed. It keeps its version."""
    entries = [
        entry | {"location": ancestor.location, "checksum": ancestor.checksum}
        for entry, ancestor in zip(manifest.header["ancestors"], ancestors, strict=True)
    ]
    header = manifest.header | {"ancestors": entries, **others}
    if header == manifest.header:
        return storage.read(manifest.address)
    records = map(manifest.record, range(len(manifest.header["records"])))
    return b"".join(container.pack(header, records, manifest.version))


def _take_in(files: Files, directory: str) -> Ancestor:
    """Copies an ancestor from another step into an item, and returns its entry for that."""
    assert files.ancestor
    if not lineage.steps_needed([files.ancestor]):
        return files.ancestor
    try:
        lineage.copy_in([(files, name) for name in files.names()], directory)
    except FileNotFoundError:
        if all(storage.is_file(files.prefix + name) for name in files.names()):
            raise
        return files.ancestor  # it was lost before, and its place stays on record
    return dataclasses.replace(files.ancestor, location=f"{lineage.LINKS}/{files.id}.")
