"""An encoded checkpoint on its way to the storage."""

import dataclasses
import posixpath
import secrets

import jax

from yalm_jax.excp.arrays.snapshot import Snapshot
from yalm_jax.excp.chain import lineage
from yalm_jax.excp.chain.lineage import Lineage
from yalm_jax.excp.codecs.table import require_decodable
from yalm_jax.excp.format.manifest import EXACT, Manifest
from yalm_jax.excp.format.steps import EXACT_COPY, locate
from yalm_jax.excp.format.writer import Draft, write_manifest
from yalm_jax.parallel import peers


def new_id() -> str:
    """The same on every process."""
    return peers.broadcast(secrets.token_bytes(6)).hex()


@dataclasses.dataclass
class PendingItem:
    """Every process writes its blobs, and then process 0 the manifest."""

    id: str
    directory: str
    codec: str
    snapshot: Snapshot
    lineage: Lineage
    draft: Draft
    measured: dict[str, float]
    is_copy: bool = False
    """Whether it is the exact copy within another item."""
    files: dict[str, int] = dataclasses.field(default_factory=dict)

    def with_all_exact(self) -> "PendingItem":
        """The same state, stored losslessly and on its own."""
        draft, weights = Draft(), self.snapshot.roles.weight_paths()
        for path, array in self.snapshot.arrays().items():
            draft.add_exact_array(path, array, "weight" if path in weights else None)
        return dataclasses.replace(self, codec="lossless", lineage=Lineage(), draft=draft, measured={})

    def exact_copy(self) -> "PendingItem":
        """The same state, to be stored losslessly within this item."""
        # With the item's own id, a decoder could take the copy for the parent of the next step.
        directory = f"{self.directory}/{EXACT_COPY}"
        return dataclasses.replace(self.with_all_exact(), id=new_id(), directory=directory, is_copy=True)

    @classmethod
    def lossless(cls, snapshot: Snapshot, directory: str) -> "PendingItem":
        """The exact state as the item itself, for a save whose codec has failed."""
        if jax.process_index() == 0:
            lineage.prune_links(directory, [])
        return cls(new_id(), directory, "", snapshot, Lineage(), Draft(), {}).with_all_exact()

    def write_blobs(self) -> None:
        """Call it within `peers.together`. When it returns, every process has written its own."""
        self.files = self.draft.write_blobs(self.directory, self.id)

    def write(self) -> None:
        self.write_blobs()
        self.write_manifest()

    def write_manifest(self) -> None:
        if jax.process_index() == 0:
            manifest = self.manifest()
            require_decodable(manifest)
            if self.lineage.previous or self.lineage.note:  # there may be links
                lineage.prune_links(self.directory, manifest.ancestors)
            write_manifest(self.directory, manifest)

    def manifest(self) -> Manifest:
        found, arrays = self.lineage, self.draft.arrays.values()
        has_weights = bool(self.snapshot.roles.weights)
        is_seeded = found.is_seeded and any(array.is_residual for array in arrays)
        uses_parent = is_seeded or any(array.needs_parent for array in arrays)
        if (found.kept or found.is_seeded) and not uses_parent:
            note = "the weights are too far from their parent's or not finite, or no delta kept the bound"
            found = Lineage(note=note if has_weights else "it has no weights")

        is_exact = not has_weights and all(array.coding == EXACT for array in arrays)
        if found.kept or is_seeded:
            kind = "delta"
        elif found.note and not is_exact:
            kind = "key"
        else:
            kind = "exact"
        step, item = locate(posixpath.dirname(self.directory) if self.is_copy else self.directory)
        return Manifest(
            id=self.id,
            step=step.name,
            item=f"{item}/{EXACT_COPY}" if self.is_copy else item,
            codec=self.codec,
            kind=kind,
            note=found.note,
            ancestors=found.ancestors,
            files=self.files,
            skeleton=self.snapshot.skeleton,
            leaves={**self.snapshot.leaves, **self.draft.arrays},  # type: ignore[dict-item]
            measured=self.measured,
            position=found.position,
            level=found.level,
        )
