"""A vision transformer on scikit-learn's handwritten digits, in a plain Flax loop that uses only the handler.

It saves 25 checkpoints and resumes from the compressed chain four times. Figures are the mean over seeds,
then the range.
"""

import argparse
import functools
import statistics
import tempfile
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from sklearn.datasets import load_digits

from scripts.bench.tables import print_table, spread
from yalm_jax import excp
from yalm_jax.excp.tools.inventory import take_inventory

STEPS, SAVE_EVERY, RESUME_EVERY, BATCH = 500, 20, 100, 64
WIDTH, LAYERS, TRAINING_IMAGES, PROBE_IMAGES = 96, 3, 1300, 512


class ViT(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(WIDTH, (2, 2), strides=2)(images[..., None]).reshape(len(images), -1, WIDTH)
        x += self.param("positions", nn.initializers.normal(0.5), x.shape[1:])
        for _ in range(LAYERS):
            x += nn.SelfAttention(num_heads=4)(nn.LayerNorm()(x))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(10)(nn.LayerNorm()(x).mean(1))


OPTIMIZER = optax.adamw(optax.warmup_cosine_decay_schedule(0, 2e-3, 30, STEPS, 1e-4), weight_decay=0.05)


@jax.jit
def measure(params: Any, images: Any, labels: Any) -> tuple[jax.Array, jax.Array]:
    """The loss and the accuracy."""
    logits = ViT().apply({"params": params}, images)
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)
    return optax.softmax_cross_entropy(logits, targets).mean(), jnp.mean(logits.argmax(-1) == labels)


@jax.jit
def train_step(state: Any, images: Any, labels: Any) -> Any:
    gradients, _ = jax.grad(measure, has_aux=True)(state["params"], images, labels)
    updates, opt_state = OPTIMIZER.update(gradients, state["opt_state"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}


@functools.cache
def digits() -> tuple[Any, Any]:
    """Training and test pairs."""
    data = load_digits()
    images, labels = (data.images / 8 - 1).astype(np.float32), data.target
    return (images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES]), (
        images[TRAINING_IMAGES:],
        labels[TRAINING_IMAGES:],
    )


def train(codec: str, seed: int, directory: str) -> dict[str, float]:
    ((images, labels), test), rng = digits(), np.random.default_rng(seed)
    params = jax.jit(ViT().init)(jax.random.key(seed), images[:1])["params"]
    state, worst = {"params": params, "opt_state": OPTIMIZER.init(params)}, -np.inf
    chain = excp.Chain(
        codec, exact=0, probe=lambda s: measure(s["params"], images[:PROBE_IMAGES], labels[:PROBE_IMAGES])[0]
    )
    with ocp.CheckpointManager(directory) as manager:
        for step in range(1, STEPS + 1):
            chosen = rng.choice(len(images), BATCH)
            noise = rng.normal(0, 0.3, (BATCH, 8, 8)).astype(np.float32)
            state = train_step(state, images[chosen] + noise, labels[chosen])
            if step % SAVE_EVERY == 0:
                manager.save(step, args=excp.Save(state, chain))
                manager.wait_until_finished()
                restored = manager.restore(step, args=excp.Restore(state))
                worst = max(
                    worst, measure(restored["params"], *test)[0] / measure(state["params"], *test)[0] - 1
                )
                if step % RESUME_EVERY == 0 and step < STEPS:
                    state = restored
    inventory = take_inventory(directory)
    return {
        "ratio": inventory.mean_delta_ratio or inventory.folder_ratio,
        "folder": inventory.folder_ratio,
        "worst": float(worst),
        "trained": float(measure(state["params"], *test)[1]),
        "restored": float(measure(restored["params"], *test)[1]),
        "parameters": inventory.checkpoints[0].parameters,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codecs", nargs="+", default=["lossless", "resume", "archive", "paper"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments, rows = parser.parse_args(), []
    for codec in arguments.codecs:
        results = []
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as directory:
                results.append(train(codec, seed, directory))
        of = {key: [result[key] for result in results] for key in results[0]}
        ratios = [f"{statistics.mean(of[key]):.3g}×" for key in ("ratio", "folder")]
        rows.append(
            [codec, *ratios, spread(of["worst"]), spread(of["trained"], ".1%"), spread(of["restored"], ".1%")]
        )
    print(f"{results[0]['parameters']:,} parameters, {len(digits()[1][1])} test images")
    print_table(
        [
            "Codec",
            "Mean delta",
            "Folder",
            "Worst restored test loss",
            "Final accuracy",
            "Restored from the chain",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
