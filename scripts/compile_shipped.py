"""Compiles each shipped cluster config for its hardware, with none present, and prints the manual's table.

It needs pip install 'jax[tpu]' 'jax[cuda12]'. It fails if a config does not fit, has lost its fused
attention, or differs from the quick estimate by more than 15%.
"""

import json
import subprocess
import sys

TARGETS = {
    "yalm-1.3b-a100-8": "a100-80gb:8",
    "yalm-13b-a100-64": "a100-80gb:64",
    "yalm-100b-a100-800": "a100-80gb:800",
    "yalm-100b-v4-1024": "v4-1024",
    "yalm-100b-v5p-512": "v5p-512",
}
MAX_ERROR = 0.15


def main() -> None:
    if unknown := set(sys.argv[1:]) - TARGETS.keys():
        sys.exit(f"Unknown: {', '.join(sorted(unknown))}. The configs are {', '.join(TARGETS)}.")
    failed = []
    print(
        "| Config | Mesh | Compiled, GiB | Estimated, GiB | Step, s | MFU | Days |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for name in sys.argv[1:] or TARGETS:
        command = [
            sys.executable,
            "-m",
            "yalm_jax",
            "plan",
            name,
            "--target",
            TARGETS[name],
            "--compile",
            "--json",
        ]
        outcome = subprocess.run(command, capture_output=True, text=True)
        if outcome.returncode:
            print(outcome.stderr.strip() or outcome.stdout, file=sys.stderr)
            failed.append(name)
            continue
        plan = json.loads(outcome.stdout)
        compiled, estimate = plan["compiled"], plan["estimate"]
        cells = (
            f"`{name}`",
            " ".join(f"{axis}={size}" for axis, size in plan["mesh"].items() if size > 1),
            f"{compiled['step_bytes'] / 2**30:.1f}",
            f"{plan['memory']['step'] / 2**30:.1f} ({compiled['estimate_error']:+.0%})",
            f"{estimate['step_seconds']:.1f}",
            f"{estimate['mfu']:.0%}",
            f"{estimate['days']:.0f}",
        )
        print("|", " | ".join(cells), "|", flush=True)
        print(name, json.dumps(compiled), file=sys.stderr)
        if compiled["attention"] == "xla" or abs(compiled["estimate_error"]) > MAX_ERROR:
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
