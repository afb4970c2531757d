"""The FLOPs of the experts' matmuls in a compiled training step, over those that their tokens need.

The loop over tiles turns as often as the routing asks. So the program gives a fixed part and the cost of one
tile, and the loads give the number of tiles. These are counts, not timings.
"""

import argparse
import os
from typing import NamedTuple

import numpy as np

os.environ.setdefault("JAX_PLATFORMS", "cpu")

from scripts.bench.tables import print_table
from yalm_jax.config.parse import load_config
from yalm_jax.model.ops.grouped import Room
from yalm_jax.parallel.hardware import parse_target
from yalm_jax.parallel.hlo import Program
from yalm_jax.plan.compiled import programs_for
from yalm_jax.train.monitor.profile import part_of

MIXTURES = {8: 2, 64: 8}
"""The active experts for each number of experts."""
TOKENS, HIDDEN, WIDTH = 4096, 256, 128
DEVIATION, DRAWS = 0.3, 1000


class Flops(NamedTuple):
    """A layer's, as shares of the ideal."""

    fixed: float
    tile: float
    room: Room

    def at(self, counts: np.ndarray) -> float:
        """The mean total when the experts, along the last axis, have these numbers of tokens."""
        return self.fixed + self.tile * self.room.tiles(counts).sum(-1).mean()


def compiled_flops(experts: int, target: str) -> Flops:
    active = MIXTURES[experts]
    settings = [
        f"model={{family: llama, layers: 1, hidden: {HIDDEN}, heads: 2, vocab_size: 256}}",
        f"model={{experts: {experts}, active_experts: {active}, expert_ffn: {WIDTH}}}",
        *("curriculum=[]", "seq_len=128", f"batch_size={TOKENS // 128}", "thermometers.enabled=false"),
    ]
    config = load_config("tiny", settings)
    step = programs_for(config, parse_target(target)).compile_step(config.stages().final)
    program = Program(step.as_text() or "")

    def total(tiles: int) -> int:
        counted = ((one, times * program.matmul_flops(one)) for one, times in program.executed(tiles))
        return sum(flops for one, flops in counted if flops and part_of(one, program) == "ffn")

    # Three matrices, each in one matmul forward and two backward.
    ideal = 3 * 3 * 2 * TOKENS * active * HIDDEN * WIDTH
    return Flops(total(0) / ideal, (total(1) - total(0)) / ideal, Room.of(TOKENS, active, experts))


def loads(experts: int) -> dict[str, np.ndarray]:
    """The tokens of each expert, under three routings."""
    active, rng = MIXTURES[experts], np.random.default_rng(0)
    concentration = (experts - 1) / experts / DEVIATION**2 - 1 / experts
    shares = rng.dirichlet(np.full(experts, concentration), DRAWS)
    return {
        "Even loads": np.full(experts, TOKENS * active // experts),
        f"Loads that deviate by {DEVIATION:.0%}": rng.multinomial(TOKENS * active, shares),
        "All tokens choose alike": np.where(np.arange(experts) < active, TOKENS, 0),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu", help="or a GPU such as h100, given JAX's CUDA plugin")
    target, rows = parser.parse_args().target, []
    for experts, active in MIXTURES.items():
        flops = compiled_flops(experts, target)
        totals = [f"{flops.at(counts):.2f}" for counts in loads(experts).values()]
        rows.append([target, f"{active} of {experts}", f"{flops.fixed:.3f}", f"{flops.tile:.4f}", *totals])
    print_table(["Target", "Experts", "Fixed", "One tile", *loads(8)], rows)


if __name__ == "__main__":
    main()
