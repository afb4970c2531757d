"""The time and peak memory of `yalm import-yalm`, on made-up releases with the 100B model's blocks.

It needs PyTorch, which writes them, and 5 GB of disk for each layer.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.bench.tables import print_table

SIZES = {"vocab_size": 128_000, "embed": 2048, "hidden": 10_240, "3*hidden": 30_720, "ffn": 27_308}


def write_release(folder: Path, layers: int) -> None:
    import itertools

    import torch

    from yalm_jax.convert.yandex.release import FILE_NAME, layout

    folder.mkdir()
    for number, entries in itertools.groupby(layout(layers), lambda entry: entry.file):
        shapes = {entry.key: [SIZES[size] for size in entry.sizes] for entry in entries}
        tensors = {key: torch.randn(shape[-1]).half().expand(shape).clone() for key, shape in shapes.items()}
        torch.save(tensors, folder / FILE_NAME.format(number))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--work", type=Path, help="where the files go")
    arguments = parser.parse_args()
    rows = []
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory(prefix="yalm-import-", dir=arguments.work) as scratch:
            release = Path(scratch, "weights")
            # In another process, since a child's peak memory starts at its parent's.
            (writer := multiprocessing.Process(target=write_release, args=(release, layers))).start()
            writer.join()
            size, start = sum(file.stat().st_size for file in release.iterdir()), time.perf_counter()
            command = [sys.executable, "-m", "yalm_jax", "import-yalm", release, "--out", f"{scratch}/model"]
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
