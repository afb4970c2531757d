"""Trains with a feed-forward of your own: a plain one, and one with an auxiliary loss and a metric.

python own_mlp.py
yalm train tiny --plugin own_mlp.py model.mlp=powered_relu model.mlp_options.power=3
"""

import tempfile

import jax
import jax.numpy as jnp

import yalm_jax
from yalm_jax import extend


@extend.register_mlp("powered_relu")
class PoweredReLU(extend.Part):
    """Primer's squared ReLU. The axes' names say how each matrix is split over a mesh."""

    def __init__(self, arch: extend.Architecture, power: int = 2) -> None:
        self.power = power
        self.up = extend.Linear((arch.hidden, arch.ffn), ("hidden", "ffn"))
        self.down = extend.Linear((arch.ffn, arch.hidden), ("ffn", "hidden"), std=arch.residual_std)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.relu(self.up(x)) ** self.power)


@extend.register_mlp("soft_experts")
class SoftExperts(extend.Part):
    """A router mixes the results of several small feed-forwards, and pays for being undecided."""

    def __init__(self, arch: extend.Architecture, count: int = 4, penalty: float = 0.01) -> None:
        width, self.penalty = arch.ffn // count, penalty
        self.router = extend.Linear((arch.hidden, count), ("hidden", None))
        self.up = extend.parameter((count, arch.hidden, width), (None, "hidden", "ffn"), "matrix", std=0.02)
        self.down = extend.parameter(
            (count, width, arch.hidden), (None, "ffn", "hidden"), "matrix", std=arch.residual_std
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        log_shares = jax.nn.log_softmax(self.router(x).astype(jnp.float32))
        shares = jnp.exp(log_shares)
        self.ctx.add_loss("router_entropy", -self.penalty * (shares * log_shares).sum(-1))
        self.ctx.add_metric("largest_share", shares.max(-1))
        inner = jax.nn.gelu(self.ctx.einsum("bth,ehf->btef", x, self.up))
        return self.ctx.einsum("btef,efh->bth", inner * shares[..., None], self.down)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows: list[dict] = []
        settings = "steps=10", "curriculum=[]", "optimizer.warmup=0", "model.mlp=soft_experts"
        result = yalm_jax.fit("tiny", *settings, f"run_dir={folder}/run", on_step=rows.append)
        print(f"Soft experts reached a validation loss of {result.val_loss:.3f}.")
        print(f"A token's favourite expert has a share of {rows[-1]['metric/largest_share']:.3f}.")
        (completion,) = yalm_jax.load(f"{folder}/run").generate(["def "], out_seq_length=8)
        print(f"The model continues 'def ' with {completion.text!r}.")


if __name__ == "__main__":
    main()
