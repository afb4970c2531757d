"""Measures how the time and the memory of `compress` grow with ranks, experts and parameters.

    python -m scripts.bench.compression.sharded_scale [--work FOLDER] [ranks] [experts] [parameters]

The weights are a random walk. One process writes every rank's files, as PyTorch and DeepSpeed lay them out.
"""

import argparse
import pickle
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.torch
import torch
from torch.distributed.checkpoint import filesystem, metadata

from scripts.bench.compression.trainer_history import size_of, yalm
from scripts.bench.tables import print_table

STEPS = 2
FULL_CACHE = "from yalm_jax.excp.tools import compress; compress.KEPT_BYTES = 1 << 24"
"""Any model past 500M weights fills the cache of the step before. So do these, once that is made small."""
KEYS = ("exp_avg", "exp_avg_sq")

State = dict[str, list[torch.Tensor]]
"""Each weight, followed by its moments."""


def walk(count: int, shape: tuple[int, int]) -> Iterator[State]:
    torch.manual_seed(0)
    state = {f"layers.{n}.weight": [0.02 * torch.randn(shape)] for n in range(count)}
    for _ in range(STEPS):
        for own in state.values():
            own[1:] = torch.randn(shape), 1 + torch.rand(shape)
            own[0] -= 0.002 * own[1]
        yield state


def save_distributed(folder: Path, state: State, ranks: int) -> None:
    described, places = {}, {}
    for rank in range(ranks):
        with (folder / f"__{rank}_0.distcp").open("wb") as file:
            for name, own in state.items():
                names = [name, *(f"optimizer.state.{name}.{key}" for key in KEYS)]
                for key, tensor in zip(names, own, strict=True):
                    rows, start = len(tensor) // ranks, file.tell()
                    torch.save(chunk := tensor[rank * rows :][:rows].clone(), file)
                    offsets = torch.Size([rank * rows, 0])
                    whole = metadata.TensorStorageMetadata(metadata.TensorProperties(), tensor.shape, [])
                    chunks = described.setdefault(key, whole).chunks
                    chunks.append(metadata.ChunkStorageMetadata(offsets, chunk.shape))
                    place = filesystem._StorageInfo(Path(file.name).name, start, file.tell() - start)
                    places[metadata.MetadataIndex(key, offsets, rank)] = place
    (folder / ".metadata").write_bytes(pickle.dumps(metadata.Metadata(described, storage_data=places)))


def save_zero_3(folder: Path, state: State, ranks: int) -> None:
    shapes = [{name: own[0].shape for name, own in state.items()}]
    for rank in range(ranks):
        masters, *moments = (
            torch.cat([own[n].view(ranks, -1)[rank] for own in state.values()]) for n in range(3)
        )
        optimizer = {"state": {0: dict(zip(KEYS, moments, strict=True))}}
        saved = {"fp32_flat_groups": [masters], "optimizer_state_dict": optimizer, "partition_count": ranks}
        prefix = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save({"optimizer_state_dict": saved}, folder / f"bf16_{prefix}_optim_states.pt")
        torch.save({"module": {}, "param_shapes": shapes}, folder / f"{prefix}_model_states.pt")
    copies = {name: own[0].bfloat16() for name, own in state.items()}
    safetensors.torch.save_file(copies, folder / "model.safetensors")


def save_plain(folder: Path, state: State, _: int) -> None:
    safetensors.torch.save_file({name: own[0] for name, own in state.items()}, folder / "model.safetensors")
    slots = {n: dict(zip(KEYS, own[1:], strict=True)) for n, own in enumerate(state.values())}
    torch.save({"state": slots}, folder / "optimizer.pt")


SAVERS = {"distributed": save_distributed, "ZeRO-3": save_zero_3, "plain": save_plain}
CASES = {
    "ranks": [(kind, ranks, 2, (2000, 256)) for kind in ("distributed", "ZeRO-3") for ranks in (250, 2000)],
    "experts": [("plain", 1, count, (16, 16)) for count in (500, 4000)],
    "parameters": [("ZeRO-3", 8, count, (2048, 4096)) for count in (2, 8, 16)],
}
"""The format, the ranks, the count of weights, and their shape."""


def measure(
    work: Path, save: Callable[..., None], ranks: int, count: int, shape: tuple[int, int]
) -> list[str]:
    for step, state in enumerate(walk(count, shape), 1):
        (folder := work / f"source/step-{step}").mkdir(parents=True)
        save(folder, state, ranks)
    del state
    compressed = yalm("ckpt", "compress", work / "source", "--out", work / "history", setup=FULL_CACHE)
    shutil.rmtree(work / f"history/{STEPS}/default/exact")  # so that the export has to decode
    exported = yalm("ckpt", "export", work / "history", "--out", work / "back", "--format=original")
    source = size_of(work / "source/step-2")
    delta = sum(file.stat().st_size for file in (work / "history/2/default").iterdir() if file.is_file())
    sizes = [f"{size / 1e6:,.1f} MB" for size in (source, delta)]
    shutil.rmtree(work)
    return sizes + [f"{seconds:.0f} s, {memory:,.0f} MB" for seconds, memory in (compressed, exported)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--work", type=Path, default=Path("runs/sharded-scale"), help="a new folder")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True)
    rows = []
    for kind, ranks, count, shape in (one for case in arguments.cases for one in CASES[case]):
        figures = measure(arguments.work, SAVERS[kind], ranks, count, shape)
        rows.append([kind, f"{ranks:,}", f"{count:,} of {shape[0]} × {shape[1]}", *figures])
    header = [
        "Format",
        "Ranks",
        "Weights",
        "A step",
        "Its delta",
        f"Compress {STEPS}",
        "Export 1",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
