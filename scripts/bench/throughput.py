"""Tokens/s, MFU and peak memory of our training loop and of PyTorch's, on one accelerator or on the CPU.

Each side runs in a process of its own, in turn, so that each has all the memory. A step's time is the median.
MFU = tokens/s x 6 x (matrix entries + layers x hidden x length) / the maker's dense bf16 FLOP/s, which
counts causal attention at half and no recomputation. Each figure goes to standard error as soon as it exists.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))  # so that it also runs by its path

from scripts.bench.tables import print_table

WARM_UP = 3
KEPT_BATCHES = 4
LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 5e-3}


class Enough(Exception):
    """Ends the run before its last checkpoint, which is no part of its speed."""


def benchmark_config(name: str, overrides: list[str], tokens: int, run_dir: Path):
    """The config at its final shape, with at most `tokens` a step, on real text."""
    from yalm_jax.config.parse import load_config

    given = load_config(name, overrides)
    rows = min(given.batch_size, max(1, tokens // given.seq_len))
    settings = [f"run_dir={run_dir}", f"batch_size={rows}", "curriculum=[]", "showcase=false"]
    settings.append(f"model.vocab_size={given.model.architecture.vocab_size}")  # the size that it plans for
    if not (given.data.path or given.data.stdlib_chars):
        settings += ["data.stdlib_chars=2e6", "data.stdlib_vocab=2048"]
    return load_config(name, [*overrides, *settings])


def run_ours(arguments: argparse.Namespace, folder: Path) -> dict:
    import dataclasses

    import jax
    import numpy as np
    from safetensors.numpy import save_file

    from scripts.bench import recipe
    from yalm_jax.model.config import ModelConfig
    from yalm_jax.model.costs import flops_per_token
    from yalm_jax.model.specs import tensor_name
    from yalm_jax.parallel.compiler import use_compilation_cache
    from yalm_jax.parallel.hardware import peak_flops
    from yalm_jax.train.launch import open_run

    use_compilation_cache()
    config = benchmark_config(arguments.config, arguments.overrides, arguments.tokens, folder / "run")
    arch = config.model.architecture
    sizes = {key: getattr(arch, key) for key in ("layers", "hidden", "embed", "heads", "ffn", "vocab_size")}
    if not (arguments.no_peer or arch == ModelConfig(**sizes).architecture):
        sys.exit("The peer is a YaLM with no options. Pass --no-peer.")
    never, last = 1 << 24, WARM_UP + arguments.steps
    config = dataclasses.replace(
        config,
        steps=max(config.steps, last + 2),
        eval=dataclasses.replace(config.eval, every=never, tokens=config.seq_len),
        checkpoint=dataclasses.replace(
            config.checkpoint, every=never, minutes=None, probe_tokens=0, max_loss_rise=None
        ),
    )
    speeds = []

    def note(row: dict) -> None:
        speeds.append(row["tokens_per_second"])
        if row["step"] == last:
            raise Enough

    with recipe.without(arguments.without), open_run(config) as run:
        with contextlib.suppress(Enough):
            run.train(note)
        config, programs, params = run.config, run.programs, run.state.arrays["params"]
        mesh, shape = programs.layout.mesh, config.stages().final
        device = mesh.devices.flat[0]
        peak = peak_flops(device.device_kind)
        result = {
            "tokens_per_second": statistics.median(speeds[WARM_UP:]),
            "peak_memory": (device.memory_stats() or {}).get("peak_bytes_in_use") or host_peak(),
            "micro_batch": programs.sharding_plan.micro_batch,
            "attention": programs.kernels[shape.seq_len],
            "version": f"JAX {jax.__version__}",
            "device": device.device_kind,
            "peak_flops": peak and peak * mesh.size,
            "flops_per_token": flops_per_token(config.model, shape.seq_len),
            "tokens_per_step": shape.tokens,
            "precision": config.precision,
            "heads": config.model.heads,
        }
        announce(arguments, result["version"], result["tokens_per_second"], result)
        if not arguments.no_peer:
            stream = run.setup.corpus.stream(config.seq_len, config.seed, run.setup.boundary)
            batches = np.array([stream.rows(n * shape.tokens, *shape)[:2] for n in range(KEPT_BATCHES)])
            result["loss"] = float(programs.evaluate(params, programs.batcher.place(*batches[0, :, :1])))
            weights = {tensor_name(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(params)}
            save_file(weights | {"batches": batches}, folder / "weights.safetensors")
    return result


def run_peer(arguments: argparse.Namespace, folder: Path) -> dict:
    import torch
    from safetensors.torch import load_file

    from scripts.bench import peer

    ours = json.loads((folder / "ours.json").read_text())
    weights = load_file(folder / "weights.safetensors")
    batches = weights.pop("batches")
    trainer = peer.Trainer(
        peer.Peer(weights, ours["heads"], batches.shape[-1]), batches, ours["precision"] != "fp32"
    )
    loss = trainer.loss(batches[0, :, :1])
    trainer.compile()
    near_ours = (ours["micro_batch"] * 2**power for power in (0, 1, 2, 3, -1))
    sizes = arguments.peer_micro_batches or [int(size) for size in near_ours if 1 <= size <= batches.shape[2]]

    def report(micro_batch: int, backend, seconds: float) -> None:
        speed = ours["tokens_per_step"] / seconds
        ratio = f"; ours over it {ours['tokens_per_second'] / speed:.3f}"
        announce(arguments, f"PyTorch, {micro_batch} row(s), {backend.name.lower()}", speed, ours, ratio)

    (micro_batch, backend), untried = trainer.find_best(sizes, report, arguments.started + arguments.seconds)
    on_gpu = trainer.device == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    return {
        "tokens_per_second": ours["tokens_per_step"]
        / trainer.seconds_a_step(micro_batch, backend, arguments.steps),
        "peak_memory": torch.cuda.max_memory_allocated() if on_gpu else host_peak(),
        "micro_batch": micro_batch,
        "attention": backend.name.lower(),
        "version": f"PyTorch {torch.__version__}",
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "loss": loss,
    } | ({"untried": untried} if untried else {})


def announce(arguments: argparse.Namespace, side: str, speed: float, ours: dict, more: str = "") -> None:
    mfu = f", MFU {speed * ours['flops_per_token'] / ours['peak_flops']:.1%}" if ours["peak_flops"] else ""
    print(f"At {time.time() - arguments.started:.0f} s, {side}: {speed:,.0f} tokens/s{mfu}{more}", flush=True)


def host_peak() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def in_own_process(side: str, folder: Path, started: float) -> dict:
    one_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    environment = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9", **os.environ, "CUDA_VISIBLE_DEVICES": one_gpu}
    command = [sys.executable, *sys.argv, "--side", side, "--folder", str(folder), "--started", str(started)]
    if subprocess.run(command, env=environment, stdout=sys.stderr).returncode:
        sys.exit(f"The benchmark's side `{side}` failed.")
    return json.loads((folder / f"{side}.json").read_text())


def compare(arguments: argparse.Namespace) -> dict:
    rounds = []
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory(prefix="yalm-throughput-") as folder:
            sides = ["ours"] if arguments.no_peer else ["ours", "peer"]
            started = time.time()
            rounds.append({side: in_own_process(side, Path(folder), started) for side in sides})
    ours, report = rounds[-1]["ours"], {"config": arguments.config}
    for side, result in rounds[-1].items():
        speed = statistics.median(one[side]["tokens_per_second"] for one in rounds)
        mfu = ours["peak_flops"] and speed * ours["flops_per_token"] / ours["peak_flops"]
        report[side] = result | {"tokens_per_second": speed, "mfu": mfu}
    if not arguments.no_peer:
        peer = report["peer"]
        if (ours["device"] == "cpu") != (peer["device"] == "cpu"):
            sys.exit(f"JAX ran on {ours['device']}, but PyTorch on {peer['device']}.")
        if not abs(peer["loss"] / ours["loss"] - 1) <= LOSS_TOLERANCE.get(ours["precision"], 5e-3):
            sys.exit(f"From the same weights our loss is {ours['loss']} and the peer's {peer['loss']}.")
        ratios = [one["ours"]["tokens_per_second"] / one["peer"]["tokens_per_second"] for one in rounds]
        report |= {"ratio": statistics.median(ratios), "ratios": ratios}
    return report


def show(report: dict) -> None:
    ours = report["ours"]
    print(f"{report['config']} on {ours['device']}, {ours['tokens_per_step']:,} tokens a step\n")
    rows = [
        [
            side["version"],
            f"{side['tokens_per_second']:,.0f}",
            f"{side['mfu']:.1%}" if side["mfu"] else "no known peak",
            f"{side['peak_memory'] / 2**30:.2f} GiB",
            str(side["micro_batch"]),
            side["attention"],
            f"{side['loss']:.5f}" if "loss" in side else "",
        ]
        for side in filter(None, map(report.get, ("ours", "peer")))
    ]
    print_table(["", "Tokens/s", "MFU", "Peak memory", "Micro-batch", "Attention", "Loss"], rows)
    if "ratio" in report:
        print(f"\nratio {report['ratio']:.3f} (rounds: {', '.join(f'{r:.2f}' for r in report['ratios'])})")
        if untried := report["peer"].get("untried"):
            print(f"--seconds left {untried} of the peer's variants untried, so it may not be at its best.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--config", required=True, help="a YAML file or a shipped name")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--tokens", type=int, default=65_536, help="the most tokens in a step")
    parser.add_argument("--steps", type=int, default=20, help="timed steps in a round")
    parser.add_argument("--rounds", type=int, default=1, help="turns for each side, against a noisy machine")
    parser.add_argument(
        "--peer-micro-batches", type=int, nargs="+", help="by default, half to eight times ours"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=math.inf,
        help="from a round's start, in which to try the peer's variants",
    )
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--without", choices=["fp32"], help="drop the recipe's fp32 operations on our side")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--started", type=float, default=time.time(), help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if arguments.side:
        from yalm_jax.errors import UserError

        try:
            result = {"ours": run_ours, "peer": run_peer}[arguments.side](arguments, arguments.folder)
        except UserError as error:
            sys.exit(f"Error: {error}")
        (arguments.folder / f"{arguments.side}.json").write_text(json.dumps(result))
    elif not arguments.no_peer and not importlib.util.find_spec("torch"):
        sys.exit("The peer needs PyTorch: pip install '.[bench]'. Or pass --no-peer.")
    elif arguments.json:
        print(json.dumps(compare(arguments)))
    else:
        show(compare(arguments))


if __name__ == "__main__":
    main()
