"""Compiles shipped configs for their hardware, with none present, and prints the manual's table.

    python scripts/compile_shipped.py [gpu] [tpu] [CONFIG ...]

It needs JAX's CUDA plugin for the GPUs, and libtpu for the TPUs. It fails if a config does not compile, does
not fit, has no fused attention in its compiled program, is rematerialized by XLA on a GPU, or differs from
the quick estimate by more than 15% in memory, or on a GPU in what it sends.
"""

import json
import subprocess
import sys

TARGETS = {
    "gpu": {
        "yalm-125m": "h100:1",
        "yalm-1.3b": "h100:1",
        "yalm-1.3b-a100-8": "a100-80gb:8",
        "yalm-13b-a100-64": "a100-80gb:64",
        "yalm-100b-a100-800": "a100-80gb:800",
        "llama-125m": "h100:1",
        "llama-8b": "h100:64",
        "qwen3-8b": "h100:8",
        "olmoe-1b-7b": "h100:8",
        "qwen3-30b-a3b": "h100:64",
    },
    "tpu": {"yalm-100b-v4-1024": "v4-1024", "yalm-100b-v5p-512": "v5p-512"},
}
MAX_ERROR = 0.15


def main() -> None:
    every, chosen = TARGETS["gpu"] | TARGETS["tpu"], {}
    for word in sys.argv[1:] or TARGETS:
        if word not in TARGETS | every:
            sys.exit(f"Unknown: {word}. Choose from {', '.join(TARGETS | every)}.")
        chosen |= TARGETS.get(word) or {word: every[word]}
    print("| Config | Target | Mesh | Attention | Compiled, GiB | Estimated, GiB | Step, s | MFU | Days |")
    print("|---" * 9 + "|", flush=True)
    problems = [f"{name} {fault}." for name, target in chosen.items() if (fault := print_row(name, target))]
    sys.exit("\n".join(problems) or None)


def print_row(name: str, target: str) -> str | None:
    """Compiles one config in a process of its own, as XLA may abort. Returns what is wrong with it."""
    command = [sys.executable, "-m", "yalm_jax", "plan", name, "--target", target, "--compile", "--json"]
    outcome = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if outcome.returncode:
        return f"ended with status {outcome.returncode} {outcome.stdout}".strip()
    plan = json.loads(outcome.stdout)
    compiled, estimate = plan["compiled"], plan["estimate"]
    cells = (
        f"`{name}`",
        f"`{target}`",
        " ".join(f"{axis}={size}" for axis, size in compiled["mesh"].items() if size > 1),
        compiled["attention"],
        f"{compiled['step_bytes'] / 2**30:.1f}",
        f"{plan['memory']['total'] / 2**30:.1f} ({compiled['estimate_error']:+.0%})",
        f"{estimate['step_seconds']:.1f}",
        f"{estimate['mfu']:.0%}",
        f"{estimate['days']:.1f}",
    )
    print("|", " | ".join(cells), "|", flush=True)
    if compiled["attention"] == "xla":
        return "has no fused attention"
    if compiled["rematerialized"] and name in TARGETS["gpu"]:  # on TPUs that pass stays on
        return "is rematerialized by XLA"
    if abs(compiled["estimate_error"]) > MAX_ERROR:
        return "takes other memory than estimated"
    sent = sum(plan["traffic"].values())
    if name in TARGETS["gpu"] and abs(sent - compiled["sent_bytes"]) > MAX_ERROR * compiled["sent_bytes"]:
        return f"sends {compiled['sent_bytes']:,} bytes, and not {sent:,}"
    return None


if __name__ == "__main__":
    main()
