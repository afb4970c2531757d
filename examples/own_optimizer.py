"""Trains with an optimizer of your own, in both of the ways that there are.

python own_optimizer.py
yalm train tiny --plugin own_optimizer.py optimizer.name=signum optimizer.lr=1e-3
"""

import tempfile

import jax
import jax.numpy as jnp
import optax

import yalm_jax
from yalm_jax import extend


@extend.register_optimizer("signum")
def signum(config: extend.OptimizerConfig) -> optax.GradientTransformation:
    """Steps by the sign of the momentum, at the learning rate 1. The trainer applies its own schedule."""
    return optax.chain(
        optax.ema(config.beta1, debias=False),
        optax.stateless(lambda momentum, _params: jax.tree.map(jnp.sign, momentum)),
        optax.add_decayed_weights(config.weight_decay, mask=matrices),
        optax.scale_by_learning_rate(1.0),
    )


def matrices(params: optax.Params) -> optax.Params:
    """An optimizer sees each layer's parameters apart, so their rank tells a matrix from a vector."""
    return jax.tree.map(lambda param: param.ndim >= 2, params)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # By name, it takes the config's schedule and clipping, and works in every command.
        by_name = "optimizer.name=signum", "optimizer.lr=2e-3"
        result = yalm_jax.fit("tiny", "steps=10", f"run_dir={folder}/signum", *by_name)
        print(f"Signum reached a validation loss of {result.val_loss:.3f}.")

        # Given to `fit`, any transformation is used as it is, with its own learning rate.
        lion = optax.lion(optax.linear_schedule(2e-3, 0, transition_steps=10), mask=matrices)
        result = yalm_jax.fit("tiny", "steps=10", f"run_dir={folder}/lion", optimizer=lion)
        print(f"Lion reached a validation loss of {result.val_loss:.3f}.")


if __name__ == "__main__":
    main()
