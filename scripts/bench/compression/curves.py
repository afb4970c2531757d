"""Plots ratio against both losses for every codec, and tabulates how the saving interval changes them.

Points come from the runs of resumes.py that the work folder holds. The table saves the exact states of
one unbroken run through new chains, so it has no resumes.
"""

import json
import re
import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from scripts.bench.compression.protocol import UNBROKEN, Protocol, Result, new_parser, recompress
from scripts.bench.tables import print_table

STRIDES = (1, 2, 4, 8)
CHAINS = [("resume", True), ("resume", False), ("archive", True), ("archive", False), ("paper", False)]
COLOURS = {"resume": "tab:blue", "archive": "tab:green", "paper": "tab:red", "lossless": "tab:gray"}


def finished_runs(protocol: Protocol) -> dict[str, list[Result]]:
    runs = defaultdict(list)
    for file in sorted(protocol.work.glob("*.json")):
        if match := re.fullmatch(r"((?:resume|archive|paper|unbroken)(?:@[\d.]+)?)-(\d+)", file.stem):
            result = json.loads(file.read_text())
            final = result["final_loss"] / protocol.result(UNBROKEN, int(match[2]))["final_loss"] - 1
            runs[match[1].replace(UNBROKEN, "lossless")].append(
                result | {"worst": max(result["restored_rises"]), "final": final}
            )
    return runs


def plot(runs: dict[str, list[Result]], file: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    titles = {"worst": "Worst restored checkpoint", "final": "Final loss after four resumes"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for name, results in runs.items():
            ratio, rises = statistics.mean(r["ratio"] for r in results), [100 * r[key] for r in results]
            mean, colour = statistics.mean(rises), COLOURS[name.partition("@")[0]]
            axes.plot([ratio] * 2, [min(rises), max(rises)], "_-", color=colour)
            axes.plot(ratio, mean, "o", color=colour)
            axes.annotate(
                name, (ratio, mean), xytext=(-7, 3), textcoords="offset points", ha="right", color=colour
            )
        axes.set(
            xscale="log",
            xlim=(0.3, 400),
            xlabel="Mean ratio of a delta",
            ylabel="Rise in loss, %",
            title=title,
        )
        axes.set_xticks([1, 3, 10, 30, 100, 300], labels=["1×", "3×", "10×", "30×", "100×", "300×"])
        axes.margins(y=0.12)
        axes.grid(alpha=0.3)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--plot", type=Path, default=Path("compression.png"))
    arguments = parser.parse_args()
    protocol, rows = Protocol(arguments), []
    with protocol.open_unbroken() as run:
        for codec, probe in CHAINS:
            name = f"{codec}{', no probe' if codec != 'paper' and not probe else ''}"
            results = [
                protocol.cached(f"every-{n}-{codec}-{probe}", recompress, run, n, codec, probe)
                for n in STRIDES
            ]
            rows.append([name, *(f"{r['ratio']:.3g}×, {max(r['restored_rises']):+.2%}" for r in results)])
        print_table(["Codec", *(f"Every {n * run.config.checkpoint.every} steps" for n in STRIDES)], rows)
    plot(finished_runs(protocol), arguments.plot)


if __name__ == "__main__":
    main()
