"""Parts as a user would write them. Importing this module registers them, as `--plugin` does."""

import jax
import jax.numpy as jnp
import optax

from yalm_jax import extend


@extend.register_mlp("test_experts")
class Experts(extend.Part):
    """It has every kind of parameter, and reports a loss and a metric."""

    def __init__(self, arch, penalty=0.5):
        self.penalty = penalty
        self.router = extend.Linear((arch.hidden, 2), ("hidden", None), has_bias=True)
        self.up = extend.parameter((2, arch.hidden, 2 * arch.ffn), (None, "hidden", "ffn"), "matrix", std=0.1)
        self.norm = extend.Norm(arch, arch.ffn, "ffn")
        self.down = extend.Linear((arch.ffn, arch.hidden), ("ffn", "hidden"), std=arch.residual_std)
        self.gain = extend.parameter((arch.hidden,), ("hidden",), "vector", fill=1.0)

    def __call__(self, x):
        shares = jax.nn.softmax(self.router(x).astype(jnp.float32))
        if self.penalty:
            self.ctx.add_loss("share", self.penalty * shares[..., 0])
        self.ctx.add_metric("position", self.ctx.positions + self.ctx.index)
        # Both the split and the norm would go wrong if they saw the padding of a working copy.
        hidden, gate = jnp.split(self.ctx.einsum("bth,ehf->btef", x, self.up), 2, -1)
        by_expert = self.down(self.norm(jax.nn.gelu(hidden) * gate))
        return (shares[..., None] * by_expert).sum(2) * self.ctx.read(self.gain)


@extend.register_attention("test_window")
class Window(extend.Attention):
    """Sees the last `window` tokens, or with 0 all of them by our kernel."""

    def __init__(self, arch, window=0, rotary=True):
        super().__init__(arch)
        self.window, self.rotary = window, rotary

    def __call__(self, x):
        ctx, (q, k, v) = self.ctx, self.project(x)
        if not self.window:
            return self.out(ctx.attend(q, k, v, self.rotary))
        q, k = (ctx.rotate(q), ctx.rotate(k)) if self.rotary else (q, k)
        k, v = ctx.remember(k), ctx.remember(v)
        is_near = ctx.positions[..., None] - jnp.arange(k.shape[1]) < self.window
        mixed = jax.nn.dot_product_attention(q, k, v, mask=(ctx.visible & is_near)[:, None])
        return self.out(mixed.reshape(*x.shape[:2], -1))


@extend.register_loss("test_smoothed")
def smoothed(logits, targets, smoothing=0.1):
    plain = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return (1 - smoothing) * plain - smoothing * jax.nn.log_softmax(logits).mean(-1)
