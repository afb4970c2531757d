"""The time and peak memory of `yalm import-yalm`, on made-up releases with the 100B model's blocks.

With --mixture, those of `yalm import` on made-up models with the layers of Qwen3-30B-A3B.
It needs PyTorch, which writes them, and 5 GB of disk for each layer.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.bench.tables import print_table

SIZES = {"vocab_size": 128_000, "embed": 2048, "hidden": 10_240, "3*hidden": 30_720, "ffn": 27_308}
MIXTURE = {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True}
"""The class's other defaults are the sizes of Qwen3-30B-A3B."""


def write_release(folder: Path, layers: int) -> None:
    import itertools

    import torch

    from yalm_jax.convert.yandex.release import FILE_NAME, layout

    folder.mkdir()
    for number, entries in itertools.groupby(layout(layers), lambda entry: entry.file):
        shapes = {entry.key: [SIZES[size] for size in entry.sizes] for entry in entries}
        tensors = {key: torch.randn(shape[-1]).half().expand(shape).clone() for key, shape in shapes.items()}
        torch.save(tensors, folder / FILE_NAME.format(number))


def write_mixture(folder: Path, layers: int) -> None:
    import safetensors.torch
    import torch

    from yalm_jax.convert.hf.config import read_config
    from yalm_jax.convert.hf.tensors import native_shapes

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(values := MIXTURE | {"num_hidden_layers": layers}))
    shapes = native_shapes(read_config(values, "The config")[0].architecture)
    rows = {name: (0.02 * torch.randn(shape[-1])).bfloat16() for name, shape in shapes.items()}
    tensors = {name: row.expand(shapes[name]).contiguous() for name, row in rows.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--work", type=Path, help="where the files go")
    parser.add_argument("--mixture", action="store_true")
    arguments = parser.parse_args()
    write, verb = (write_mixture, "import") if arguments.mixture else (write_release, "import-yalm")
    rows = []
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory(prefix="yalm-import-", dir=arguments.work) as scratch:
            release = Path(scratch, "weights")
            # In another process, since a child's peak memory starts at its parent's.
            (writer := multiprocessing.Process(target=write, args=(release, layers))).start()
            writer.join()
            size, start = sum(file.stat().st_size for file in release.iterdir()), time.perf_counter()
            command = [sys.executable, "-m", "yalm_jax", verb, release, "--out", f"{scratch}/model"]
            _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
            if writer.exitcode or status:
                sys.exit("The import failed.")
            seconds = time.perf_counter() - start
        rows.append(
            [str(layers), f"{size / 1e9:.1f}", f"{usage.ru_maxrss * 1024 / 1e9:.2f}", f"{seconds:.0f}"]
        )
    print_table(["Layers", "Release, GB", "Peak memory, GB", "Seconds"], rows)


if __name__ == "__main__":
    main()
