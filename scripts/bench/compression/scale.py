"""What the checkpoints of a large job cost in files, links and manifests, without the job.

The model's own layout, the tile planner and the manifest code run for stand-in devices, with empty records.
The longest chain is then opened as a process would, to find every piece of its own shards in every link.
"""

import argparse
import dataclasses
import functools
import itertools
import math
import tempfile
import time
import tracemalloc
from typing import NamedTuple

import jax
import numpy as np

from yalm_jax.config.parse import load_config
from yalm_jax.excp.arrays import host, tiles, trees
from yalm_jax.excp.chain import Checkpoint
from yalm_jax.excp.codecs import choose_codec
from yalm_jax.excp.format import storage
from yalm_jax.excp.format.manifest import DROPPED, FACTORED, STATE, WEIGHTS, Ancestor, Manifest
from yalm_jax.excp.format.writer import Draft, write_manifest
from yalm_jax.train.step.blueprint import Blueprint


class StandInDevice(NamedTuple):
    id: int
    process_index: int


@dataclasses.dataclass(frozen=True)
class StandInSharding:
    """Splits each axis so many ways, and repeats the whole for each replica."""

    ways: tuple[int, ...]
    replicas: int
    devices_each: int

    @functools.cache  # noqa: B019
    def devices_indices_map(self, shape: tuple[int, ...]) -> dict[StandInDevice, tuple[slice, ...]]:
        cuts = [
            [slice(length * n // ways, length * (n + 1) // ways) for n in range(ways)]
            for length, ways in zip(shape, self.ways, strict=True)
        ]
        shards = list(itertools.product(*cuts)) * self.replicas
        return {StandInDevice(n, n // self.devices_each): shard for n, shard in enumerate(shards)}


def layout_of(
    name: str, devices: int, devices_each: int
) -> dict[str, tuple[tuple[int, ...], StandInSharding]]:
    """Each weight's shape, and how the trainer splits it."""
    config = load_config(name)
    sizes = dataclasses.asdict(config.mesh)
    sizes = {
        axis: size if size > 0 else devices // abs(math.prod(sizes.values())) for axis, size in sizes.items()
    }
    blueprint = Blueprint(config, jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes)))
    layout = {}
    for path, spec in jax.tree.leaves_with_path(blueprint.specs):
        shard = blueprint.layout.stored(spec.shape, spec.axes).shard_shape(spec.shape)
        ways = tuple(length // part for length, part in zip(spec.shape, shard, strict=True))
        layout["/".join(trees.path_of(path))] = (
            spec.shape,
            StandInSharding(ways, devices // math.prod(ways), devices_each),
        )
    return layout


def draft_of(layout: dict, process: int, is_exact: bool) -> Draft:
    """One process's draft of a tier."""
    draft = Draft()
    for turn, (name, (shape, sharding)) in enumerate(layout.items()):
        own = tiles.own_tiles(sharding, shape, process, turn)
        array = host.HostArray("jax", np.dtype("f4"), shape, None, own, host.not_copied, None, None)
        weight, first, second = ((kind, name) for kind in ("params", "mu", "nu"))
        if is_exact:
            for path in (weight, first, second):
                draft.add_exact_array(path, array, "weight" if path == weight else None)
            continue
        draft.add_array(weight, array, "weight", WEIGHTS, "tiled")
        draft.add_array(first, array, "first", STATE, DROPPED)
        draft.add_array(second, array, "second", WEIGHTS, FACTORED)
        for box in own:
            draft.add_coded([weight, second], box, b"")
    return draft


def manifest_of(layout: dict, processes: int, is_exact: bool) -> Manifest:
    files, gathered = {WEIGHTS: 0, STATE: 0}, []
    for process in range(processes):
        draft = draft_of(layout, process, is_exact)
        gathered.append(draft.own_pieces(files))
        files = {series: count + draft.has_records(series) for series, count in files.items()}
    draft.set_pieces(gathered)
    skeleton = trees.flatten({kind: dict.fromkeys(layout, 0) for kind in ("params", "mu", "nu")}).skeleton
    return Manifest("0", "0", "default", "resume", "delta", "", [], files, skeleton, dict(draft.arrays), {})


def write_chain(folder: str, manifest: Manifest, links: int) -> str:
    ancestors: list[Ancestor] = []
    for step in map(str, range(links)):
        directory = f"{folder}/{step}/default"
        write_manifest(directory, dataclasses.replace(manifest, id=step, step=step, ancestors=ancestors))
        checksum = Checkpoint(directory).own.checksum
        ancestors = [
            *ancestors,
            Ancestor(step, checksum, step, manifest.files[WEIGHTS], f"../../{step}/default/"),
        ]
    return directory


def open_chain(directory: str, layout: dict) -> int:
    """Returns how many pieces process 0 would decode."""
    checkpoint, found = Checkpoint(directory), 0
    for name, (shape, sharding) in layout.items():
        for region in tiles.regions(sharding, shape, 0):
            for piece in checkpoint.manifest.arrays()["params", name].pieces.touching(region.box):
                for files in [*checkpoint.ancestors, checkpoint.own]:
                    found += len(files.manifest.leaves["params", name].pieces.touching(piece.box))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="yalm-100b-a100-800")
    parser.add_argument("--devices", type=int, default=800)
    parser.add_argument("--devices-each", type=int, default=1, help="of a process")
    arguments = parser.parse_args()
    layout = layout_of(arguments.config, arguments.devices, arguments.devices_each)
    processes, links = arguments.devices // arguments.devices_each, choose_codec("resume").max_links
    lossy, exact = (manifest_of(layout, processes, is_exact) for is_exact in (False, True))
    blobs = sum(lossy.files.values()) + sum(exact.files.values())
    print(f"Tiles: {sum(len(leaf.pieces) for leaf in lossy.weights().values()):,}")
    print(f"Blobs in a step with both tiers: {blobs:,}, or {blobs / processes:.2f} a process")
    hard_links = (links - 1) * (lossy.files[WEIGHTS] + 1)
    print(f"Hard links in a step, at most: {hard_links:,}, or {hard_links / processes:.2f} a process")
    with tempfile.TemporaryDirectory() as folder:
        directory = write_chain(folder, lossy, links)
        print(f"A manifest takes {storage.size(f'{directory}/manifest'):,} bytes")
        start = time.perf_counter()
        found, seconds = open_chain(directory, layout), time.perf_counter() - start
        tracemalloc.start()
        open_chain(directory, layout)
        peak = tracemalloc.get_traced_memory()[1]
    print(f"Finding {found:,} pieces in the longest chain takes {seconds:.1f} s and {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
