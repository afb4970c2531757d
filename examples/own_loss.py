"""Trains with a loss of your own. The validation loss stays the cross-entropy, so runs can be compared.

python own_loss.py
yalm train tiny --plugin own_loss.py model.loss=focal model.loss_options.gamma=1
"""

import tempfile

import jax
import jax.numpy as jnp

import yalm_jax
from yalm_jax import extend


@extend.register_loss("focal")
def focal(logits: jax.Array, targets: jax.Array, gamma: float = 2.0) -> jax.Array:
    """Each token's cross-entropy, turned down where the model is already right (arXiv 1708.02002).

    It gets some tokens' fp32 logits [..., vocabulary] and targets [...]. The trainer masks and averages.
    """
    losses = extend.cross_entropy(logits, targets)
    miss = jnp.maximum(-jnp.expm1(-losses), 1e-6)  # at 0, a power below 1 has no gradient
    return miss**gamma * losses


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = "steps=10", "curriculum=[]", "optimizer.warmup=0", "model.loss=focal"
        result = yalm_jax.fit("tiny", *settings, f"run_dir={folder}/run")
        print(f"The focal loss fell to {result.loss:.3f}, and the cross-entropy to {result.val_loss:.3f}.")


if __name__ == "__main__":
    main()
