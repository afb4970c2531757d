"""Candidate settings, and the recipe's choices, each against the defaults. It is sized for one GPU.

The model is cut to four layers so that a setting takes about half a minute. Settings that do not start
within --minutes are left out; --only runs them later.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.bench.tables import print_table

DEFAULTS = "defaults"
# Words that begin with --xla are XLA's flags; the others go to throughput.py.
SETTINGS = {
    DEFAULTS: "",
    "no-thermometers": "thermometers.enabled=false",
    "no-fp32-operations": "--without=fp32",
    "unfused-attention": "model.attention=xla",
    "dropout": "model.dropout=0.1",
    "fp32": "precision=fp32 --steps=3",
    "micro-batch-1": "micro_batch=1",
    "micro-batch-auto": "micro_batch=auto",
    "scan": "model.scan=true",
    "remat-matmuls": "model.remat=matmuls",
    "remat-full": "model.remat=full",
    "document-mask": "data.mask_documents=true",
    "one-loss-chunk": "model.loss_chunk=16384",
    "triton-matmuls": "--xla_gpu_enable_triton_gemm=true",
    "merged-matmuls": "--xla_gpu_dot_merger_threshold_mb=256",
    "cuda-graph-loops": "--xla_gpu_enable_command_buffer=+WHILE,+CUDNN",
    "no-cuda-graphs": "--xla_gpu_enable_command_buffer=",
}


def measure(setting: str, common: list[str], seconds: float) -> dict | None:
    flags = [word for word in setting.split() if word.startswith("--xla")]
    words = [word for word in setting.split() if word not in flags]
    environment = os.environ | {"XLA_FLAGS": " ".join([os.environ.get("XLA_FLAGS", ""), *flags]).strip()}
    with tempfile.TemporaryDirectory(prefix="yalm-sweep-") as folder:
        command = [sys.executable, "-m", "scripts.bench.throughput", "--no-peer", "--steps=8"]
        command += [*common, *words, "--side=ours", f"--folder={folder}"]
        try:  # each has a process of its own, since a flag that this XLA lacks aborts it
            subprocess.run(command, env=environment, timeout=seconds, check=True, stdout=sys.stderr)
        except (subprocess.TimeoutExpired, subprocess.CalledProcessError):
            return None
        return json.loads(Path(folder, "ours.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="yalm-1.3b")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    arguments = parser.parse_intermixed_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    common = [f"--config={arguments.config}", "model.layers=4", *arguments.overrides]
    deadline, speeds, rows = time.monotonic() + 60 * arguments.minutes, {}, []
    for name in dict.fromkeys([DEFAULTS, *arguments.only]):
        left = deadline - time.monotonic()
        if result := measure(SETTINGS[name], common, left) if left > 0 else None:
            speeds[name] = speed = result["tokens_per_second"]
            change = f"{speed / speeds[DEFAULTS] - 1:+.1%}" if DEFAULTS in speeds else ""
            rows.append([name, f"{speed:,.0f}", change, f"{result['peak_memory'] / 2**30:.1f} GiB"])
        else:
            rows.append([name, "failed" if time.monotonic() < deadline else "out of time", "", ""])
        print(*rows[-1], file=sys.stderr, flush=True)
    print_table(["Setting", "Tokens/s", "Change", "Peak memory"], rows)


if __name__ == "__main__":
    main()
