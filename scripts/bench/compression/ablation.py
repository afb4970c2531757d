"""The paper's ablation: its rule with one part taken out, or with another number of bits.

The stored format has no such switches, so this applies the rule to the unbroken run's exact checkpoints in
NumPy, and sizes the result with the handler's own lossless coders. Then it resumes once, near the end.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax

from scripts.bench.compression.protocol import (
    CHECKPOINTS,
    Protocol,
    held_out_loss,
    new_parser,
    states,
    true_losses,
)
from scripts.bench.tables import print_table
from yalm_jax.excp.codecs.paper import codec as paper
from yalm_jax.excp.codecs.paper import histogram
from yalm_jax.excp.format import entropy
from yalm_jax.train.loop import Trainer

RESUME_AT = CHECKPOINTS - 2


@dataclasses.dataclass
class Variant:
    residual: bool = True
    prune: bool = True
    bits: int | None = 4
    stored_bytes: int = 0

    def code(
        self, weight: np.ndarray, first: np.ndarray, second: np.ndarray, before: np.ndarray
    ) -> list[Any]:
        if weight.ndim == 3:
            layers = map(self.code, weight, first, second, before)
            return [np.stack(part) for part in zip(*layers, strict=True)]
        base = before * self.residual
        change, kept, kept_moments = weight - base, np.True_, np.True_
        if self.prune:
            factor = min(paper.MAX_FACTOR, paper.ALPHA / max(np.sqrt(second.mean()), 1e-30))
            kept = abs(change) > np.median(abs(change)) * factor
            kept_moments = kept & (abs(first) > paper.BETA * abs(first).mean())
        return [
            base + self._store(change, kept),
            self._store(first, kept_moments),
            self._store(second, kept_moments),
        ]

    def _store(self, values: np.ndarray, kept: Any) -> np.ndarray:
        kept = np.broadcast_to(kept, values.shape)
        if self.bits is None:
            self.stored_bytes += len(entropy.compress(np.packbits(kept))) + len(
                entropy.pack_exact(values[kept])
            )
            return values * kept
        centres, symbol_of_bin = histogram.codebook(histogram.count(values[kept]), 2**self.bits - 1)
        symbols = symbol_of_bin[histogram.bin_of(values)] * kept
        # As many symbols as fit share a byte, or the Huffman stage could not go under one bit each.
        per_byte = 8 // self.bits
        groups = np.pad(symbols.reshape(-1), (0, -symbols.size % per_byte)).reshape(-1, per_byte)
        packed = (groups << self.bits * np.arange(per_byte)).sum(1).astype(np.uint8)
        self.stored_bytes += len(entropy.pack_bytes(packed)) + centres.nbytes
        return np.concatenate([[0], centres.astype(np.float32)]).astype(np.float32)[symbols]


VARIANTS = {
    "The paper's rule, 4 bits": {},
    "Without residuals": {"residual": False},
    "Without pruning": {"prune": False},
    "Without quantization": {"bits": None},
    "2 bits": {"bits": 2},
    "8 bits": {"bits": 8},
}


def replay(run: Trainer, variant: Variant) -> dict[str, float]:
    weights, losses, rises = jax.device_get(run.programs.initial_state()["params"]), true_losses(run), []
    shardings = jax.tree.map(lambda leaf: leaf.sharding, run.programs.abstract_state)
    for number, (step, state) in enumerate(states(run), 1):
        state = jax.device_get(state)
        adam = state["opt_state"]["adam"]
        coded = jax.tree.map(variant.code, state["params"], adam.mu, adam.nu, weights)
        weights, first, second = jax.tree.transpose(jax.tree.structure(weights), None, coded)
        opt_state = optax.tree.set(state["opt_state"], mu=first, nu=second)
        restored = jax.device_put({"params": weights, "opt_state": opt_state}, shardings)
        rises.append(float(run.evaluator.validate(restored["params"])["val_loss"]) / losses[step] - 1)
        if number == RESUME_AT:
            final_loss = held_out_loss(run, finish(run, step, jax.tree.map(lambda x: x.copy(), restored)))
    ratio = 12 * run.programs.model.count_parameters() * len(rises) / variant.stored_bytes
    return {"ratio": ratio, "worst": max(rises), "final_loss": final_loss}


def finish(run: Trainer, step: int, state: Any) -> Any:
    """The weights at the end of the run's schedule, on the data that it read."""
    config, shape = run.config, run.config.stages().final
    stream, train_step = (
        run.setup.corpus.stream(config.seq_len, config.seed, run.setup.boundary),
        run.programs.compile_step(shape),
    )
    plan = [(done * shape.tokens, shape) for done in range(step, config.steps)]
    for _, _, batch in run.programs.batcher.prefetch(stream, plan):
        state, _ = train_step(state, batch, run.programs.place_controls())
    return state["params"]


def main() -> None:
    protocol, rows = Protocol(new_parser(__doc__).parse_args()), []
    with protocol.open_unbroken() as run:
        unbroken = held_out_loss(run, run.state.arrays["params"])
        for number, (name, switches) in enumerate(VARIANTS.items()):
            result = protocol.cached(f"ablation-{number}", replay, run, Variant(**switches))
            rows.append(
                [
                    name,
                    f"{result['ratio']:.3g}×",
                    f"{result['worst']:+.2%}",
                    f"{result['final_loss'] / unbroken - 1:+.2%}",
                ]
            )
    print_table(
        ["Variant", "Mean ratio", "Worst restored checkpoint", "Final loss after one late resume"], rows
    )


if __name__ == "__main__":
    main()
