"""Trains with each codec, resuming from the compressed chain four times, and compares with the unbroken run.

Results are kept in the work folder. So several calls can share the codecs and seeds out, one to a core, and a
last call prints the table. Losses are the mean over seeds, then the range.
"""

import json
import statistics
from typing import Any

from scripts.bench.tables import print_table, spread

Result = dict[str, Any]


def summarise(name: str, results: list[Result], unbroken: list[Result]) -> list[str]:
    finals = [
        ours["final_loss"] / true["final_loss"] - 1 for ours, true in zip(results, unbroken, strict=True)
    ]
    return [
        name,
        *(
            f"{statistics.mean(result[key] for result in results):.3g}×"
            for key in ("ratio", "chain_ratio", "folder_ratio")
        ),
        spread([max(result["restored_rises"]) for result in results]),
        spread(finals),
    ]


def main() -> None:
    # JAX looks for Python 3.14's `compression` package, and finds this file from any script beside it.
    from scripts.bench.compression.protocol import UNBROKEN, Protocol, new_parser

    parser = new_parser(__doc__)
    parser.add_argument(
        "--codecs", nargs="*", default=["resume", "archive", "paper"], help="also resume@BITS"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    protocol = Protocol(arguments)
    results = {
        name: [protocol.result(name, seed) for seed in arguments.seeds]
        for name in [UNBROKEN, *arguments.codecs]
    }
    if arguments.json:
        print(json.dumps(results))
        return
    unbroken = results[UNBROKEN]
    header = (
        "Codec",
        "Mean delta",
        "Folder",
        "With an exact copy",
        "Worst restored checkpoint",
        "Final loss after four resumes",
    )
    print_table(header, [summarise(name, each, unbroken) for name, each in results.items()])
    print("\nThe unbroken runs save with `lossless`. Their final losses:", end=" ")
    print(", ".join(f"{result['final_loss']:.4f}" for result in unbroken))
    print(f"Stock Orbax: {unbroken[0]['uncompressed_bytes'] / unbroken[0]['stock_bytes']:.3g}×")


if __name__ == "__main__":
    main()
