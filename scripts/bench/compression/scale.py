"""What the checkpoints of a large job cost in files, links, manifests and requests, without the job.

The model's own layout, the tile planner and the manifest code run for stand-in devices. A sample of the
processes then resumes and saves in a stand-in bucket. That runs the real code, from the plan of reads down to
each request, except that records are zeros of the usual length and nothing is decoded or encoded.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from scripts.bench.compression.stand_in_bucket import ROOT, StandInBucket
from scripts.bench.tables import print_table
from yalm_jax import excp, storage
from yalm_jax.config.parse import load_config
from yalm_jax.excp.arrays import boxes, host, tiles, trees
from yalm_jax.excp.chain.chain import writer_of
from yalm_jax.excp.chain.leaves import own_share
from yalm_jax.excp.chain.reader import Checkpoint, plan_reads
from yalm_jax.excp.codecs.table import choose_codec
from yalm_jax.excp.format import entropy
from yalm_jax.excp.format.manifest import DROPPED, FACTORED, STATE, WEIGHTS, Ancestor, Manifest
from yalm_jax.excp.format.steps import COMMIT_MARKER
from yalm_jax.excp.format.writer import Draft, write_manifest
from yalm_jax.excp.guessing.guess import Guess
from yalm_jax.excp.history.folder import try_commit
from yalm_jax.run.folder import RunFolder
from yalm_jax.train.sharding_plan import ShardingPlan

KINDS = "mu", "nu", "params"
GUARD = "guard", "memory"
"""It stands for the trainer's arrays on the host, which process 0 writes and every process reads."""
FOLDER = f"{ROOT}/run/checkpoints"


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
    sharding_plan = ShardingPlan(config, jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes)))
    layout = {}
    for path, spec in jax.tree.leaves_with_path(sharding_plan.specs):
        shard = sharding_plan.layout.stored(spec.shape, spec.axes).shard_shape(spec.shape)
        ways = tuple(length // part for length, part in zip(spec.shape, shard, strict=True))
        layout["/".join(trees.path_of(path))] = (
            spec.shape,
            StandInSharding(ways, devices // math.prod(ways), devices_each),
        )
    return layout


def arrays_of(layout: dict, process: int) -> dict[trees.Path, host.HostArray]:
    """One process's arrays, in the state's order. Their values are zeros."""

    def array(shape: tuple[int, ...], sharding: StandInSharding | None, turn: int) -> host.HostArray:
        own = tiles.own_tiles(sharding, shape, process, turn)
        return host.HostArray("jax", np.dtype("f4"), shape, None, own, zeros, None, None)

    def zeros(box: boxes.Box) -> np.ndarray:
        return np.broadcast_to(np.float32(0), boxes.shape(box))

    by_name = {name: array(*layout[name], turn) for turn, name in enumerate(layout)}
    return {GUARD: array((100,), None, 0)} | {
        (kind, name): by_name[name] for kind in KINDS for name in layout
    }


def tree_of(leaves: dict) -> dict:
    return {kind: {name: leaf for (at, name), leaf in leaves.items() if at == kind} for kind, _ in leaves}


def draft_of(layout: dict, process: int, is_exact: bool) -> Draft:
    """One process's draft of a copy."""
    draft, arrays = Draft(), arrays_of(layout, process)
    for path in arrays if is_exact else [GUARD]:
        draft.add_exact_array(path, arrays[path], "weight" if path[0] == "params" else None)
    for name in () if is_exact else layout:
        first, second, weight = ((kind, name) for kind in KINDS)
        draft.add_array(weight, arrays[weight], "weight", WEIGHTS, "trellis")
        draft.add_array(first, arrays[first], "first", STATE, DROPPED)
        draft.add_array(second, arrays[second], "second", WEIGHTS, FACTORED)
        for box in arrays[weight].tiles:
            draft.add_coded([weight, second], box, b"")
    return draft


def manifest_of(layout: dict, processes: int, is_exact: bool) -> Manifest:
    files, gathered = {WEIGHTS: 0, STATE: 0}, []
    for process in range(processes):
        draft = draft_of(layout, process, is_exact)
        gathered.append(draft.own_pieces(files))
        files = {series: count + draft.has_records(series) for series, count in files.items()}
    draft.set_pieces(gathered)
    skeleton = trees.flatten(tree_of(dict.fromkeys(draft.arrays, 0))).skeleton
    return Manifest("0", "0", "default", "resume", "delta", "", [], files, skeleton, dict(draft.arrays), {})


def entries_by_blob(manifest: Manifest) -> dict[str, list[int]]:
    """How many entries each record of each blob holds."""
    blobs: dict[str, dict[int, int]] = collections.defaultdict(dict)
    for leaf in manifest.arrays().values():
        for piece in leaf.pieces:
            blobs[f"{leaf.series}.{piece.file}"][piece.record] = boxes.size(piece.box)
    return {name: [records[n] for n in range(len(records))] for name, records in blobs.items()}


def add_item(
    bucket: StandInBucket, manifest: Manifest, blobs: dict[str, list[int]], bytes_each: float
) -> str:
    """Stores an item whose records take so many bytes for each entry, and returns its directory."""
    write_manifest(directory := f"{FOLDER}/{manifest.step}/{manifest.item}", manifest)
    storage.write(f"{FOLDER}/{manifest.step}/{COMMIT_MARKER}", b"")
    for name, entries in blobs.items():
        sizes = [math.ceil(count * bytes_each) for count in entries]
        bucket.add_blob(f"{directory}/{name}", {"id": manifest.id, "name": name}, sizes)
    return directory


def add_exact(bucket: StandInBucket, manifest: Manifest, step: int) -> str:
    manifest = dataclasses.replace(manifest, step=str(step), item="exact", kind="exact")
    bytes_each = choose_codec("lossless").bytes_per_parameter(keyframe=True) / len(KINDS)
    return add_item(bucket, manifest, entries_by_blob(manifest), bytes_each)


def add_history(bucket: StandInBucket, manifest: Manifest, steps: int) -> str:
    """Stores a history that ends in the longest chain, and returns the directory of its last link."""
    codec, blobs = choose_codec("resume"), entries_by_blob(manifest)
    first = max(steps - codec.max_links, 0) + 1
    bucket.files |= {
        f"{FOLDER}/{n}/default/{name}": lambda: (0, b"") for n in range(1, first) for name in blobs
    }
    root = {
        path: dataclasses.replace(leaf, initial=0.0) if leaf.role == "weight" else leaf
        for path, leaf in manifest.arrays().items()
    }
    ancestors: list[Ancestor] = []
    for step in map(str, range(first, first + codec.max_links)):
        link = dataclasses.replace(manifest, id=step, step=step, ancestors=ancestors, position=len(ancestors))
        link.leaves = link.leaves if ancestors else dict(root)
        directory = add_item(bucket, link, blobs, codec.bytes_per_parameter(keyframe=not ancestors))
        checksum = Checkpoint(directory).own.checksum
        ancestors = [
            *ancestors,
            Ancestor(step, checksum, step, manifest.files[WEIGHTS], f"../../{step}/default/"),
        ]
    return directory


@contextlib.contextmanager
def without_decoding() -> Iterator[None]:
    def unpack(
        record: bytes, dtype: np.dtype, count: int, real: Callable = entropy.unpack_exact
    ) -> np.ndarray:
        return real(record, dtype, count) if any(record[:4]) else np.broadcast_to(dtype.type(0), count)

    def skip(*_: object) -> None:
        """A mock would keep every call's arguments."""

    with (
        mock.patch("yalm_jax.excp.codecs.table.apply_record", skip),
        mock.patch.object(entropy, "unpack_exact", unpack),
    ):
        yield


@without_decoding()
def restore(directory: str, layout: dict, process: int) -> None:
    """Reads what one process does in a restore onto the same mesh."""
    checkpoint = Checkpoint(directory)
    reads = [(checkpoint, GUARD, boxes.whole(checkpoint.manifest.arrays()[GUARD].shape))]
    for kind, name in itertools.product(KINDS, layout):
        share = own_share(checkpoint.manifest.arrays()[kind, name], layout[name][1], process)
        reads += [(checkpoint, (kind, name), box) for box in share]
    plan_reads(reads)
    for _, path, box in reads:
        checkpoint.read(path, box)


def resume(directory: str, layout: dict, process: int) -> None:
    """Adds what else the trainer asks for each process: the trial commit, the rollback log and the kind."""
    try_commit(FOLDER)
    RunFolder(f"{ROOT}/run").read_rollback_log()
    restore(directory, layout, process)
    Checkpoint(directory)


@without_decoding()
def read_for_save(directory: str, layout: dict, process: int) -> None:
    """Encodes one process's part of the step after this one, with a codec that only reads predecessors."""

    def encode(parameters: list, draft: Draft, *_: object) -> object:
        for each in parameters:
            for path, array in [(each.path, each.weight), *each.moments.values()]:
                draft.add_array(path, array, None, STATE, DROPPED)
            for box, read in itertools.product(
                each.weight.tiles, dict.fromkeys([each.previous, each.reference])
            ):
                read(box)
        return choose_codec("lossless").encode()

    series = writer_of(excp.Chain(roles=excp.Roles(weights="params", first_moment="mu", second_moment="nu")))
    guess = Guess(state := tree_of(arrays_of(layout, process)), series.roles)
    snapshot = guess.settle(series.snapshot(state, guess.certain))
    with mock.patch.object(type(series.codec), "encode", staticmethod(encode)):
        pending = series.encode_protected(snapshot, f"{FOLDER}/{int(directory.split('/')[-2]) + 1}/default")
    assert pending.lineage.ancestors, pending.lineage.note


def write_exact(directory: str, layout: dict, process: int) -> None:
    """Uploads blobs as large as one process's exact ones."""
    own, arrays = Checkpoint(directory).own, arrays_of(layout, process)
    for series, kinds in ((WEIGHTS, KINDS[2:]), (STATE, KINDS[:2])):
        blob = own.blob(f"{series}.{process}")
        sizes = [size for size, _ in blob.header["records"]]
        entries = sum(boxes.size(box) for path in arrays if path[0] in kinds for box in arrays[path].tiles)
        storage.write(f"{ROOT}/written", storage.Stream(functools.partial(map, bytes, sizes), 4 * entries))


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
    parser.add_argument("--sample", type=int, default=4, help="processes whose requests are counted")
    parser.add_argument("--steps", type=int, default=191, help="in the history, for its listing")
    arguments = parser.parse_args()
    layout = layout_of(arguments.config, arguments.devices, arguments.devices_each)
    processes, links = arguments.devices // arguments.devices_each, choose_codec("resume").max_links
    lossy, exact = (manifest_of(layout, processes, is_exact) for is_exact in (False, True))
    blobs = sum(lossy.files.values()) + sum(exact.files.values())
    print(f"Tiles: {sum(len(leaf.pieces) for leaf in lossy.weights().values()):,}")
    print(f"Blobs in a step with both copies: {blobs:,}, or {blobs / processes:.2f} a process")
    hard_links = (links - 1) * (lossy.files[WEIGHTS] + 1)
    print(f"Hard links in a step, at most: {hard_links:,}, or {hard_links / processes:.2f} a process")
    bucket = StandInBucket()
    with bucket.in_use():
        link, newest = add_history(bucket, lossy, arguments.steps), add_exact(bucket, exact, arguments.steps)
        print(f"A manifest takes {storage.size(f'{link}/manifest'):,} bytes")
        start = time.perf_counter()
        found, seconds = open_chain(link, layout), time.perf_counter() - start
        tracemalloc.start()
        open_chain(link, layout)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    print(f"Finding {found:,} pieces in the longest chain takes {seconds:.1f} s and {peak / 1e6:.0f} MB")

    sample = np.unique(np.linspace(0, processes - 1, arguments.sample).round()).astype(int).tolist()
    with bucket.in_use() as counts:
        RunFolder(f"{ROOT}/run").steps()
    rows = []
    for name, action, directory, kinds, listings in (
        ("A resume from the exact copy", resume, newest, ("reads", "writes"), counts["listings"]),
        ("A resume from the longest chain", resume, link, ("reads", "writes"), counts["listings"]),
        ("A save's reads, after the longest chain", read_for_save, link, ("reads",), 0),
        ("A save's writes of the exact copy", write_exact, newest, ("writes",), 0),
    ):
        made = []
        for process in sample:
            with bucket.in_use() as own:
                action(directory, layout, process)
            made.append(own)
        each = [sum(own[kind] for kind in kinds) for own in made]
        # Only process 0 lists, although here each of the sample has.
        total = round(np.mean(each) * processes) + listings + made[0]["listings"]
        read = max(own["bytes"] for own in made) * ("reads" in kinds)
        rows.append([name, f"{min(each)} to {max(each)}", f"{total:,}", f"{read / 1e6:,.0f}"])
    print(f"\nRequests, from the processes {', '.join(map(str, sample))} of {processes}:")
    print_table(["", "Of a process", "In all, with listings", "MB that a process reads"], rows)


if __name__ == "__main__":
    main()
