"""A mixture of experts: a feed-forward in which each token meets a few of many small ones.

Shapes in names: B rows, T positions, H hidden, E experts, K the experts that a token chooses.
"""

import dataclasses

import jax
import jax.numpy as jnp

from yalm_jax.model.architecture import INIT_STD, Architecture
from yalm_jax.model.layers import Params, ParamSpec, Part, parameter
from yalm_jax.model.mlp import ACTIVATIONS, MLP, MLPS
from yalm_jax.model.ops.grouped import Kernels
from yalm_jax.model.ops.mixture import OUT_AXES, WIDENING_AXES, mix
from yalm_jax.model.ops.precision import MATMUL_AXES, matmul
from yalm_jax.model.thermometers import EXPERT_CHOICES, ROUTER_ENTROPY


@MLPS.register("experts")
class Experts(Part):
    """A router, the experts that it chooses from, and any shared ones that every token meets."""

    takes_padding = True

    def __init__(self, arch: Architecture) -> None:
        self.arch = arch
        # As a vector it stays in fp32, where fewer scores tie. Its logits start with a deviation of 1 at
        # any width, since narrow models learn more slowly from the usual initial scale.
        self.router = parameter((arch.hidden, arch.experts), ("hidden", None), "vector", arch.hidden**-0.5)
        self.router_bias = parameter((arch.experts,), (None,), "balance") if arch.router_bias else None
        widening = (arch.experts, arch.hidden, arch.expert_ffn), WIDENING_AXES
        self.expert_hidden = parameter(*widening, "matrix", INIT_STD)
        self.expert_gate = parameter(*widening, "matrix", INIT_STD) if arch.is_gated else None
        self.expert_out = parameter(
            (arch.experts, arch.expert_ffn, arch.hidden), OUT_AXES, "matrix", arch.residual_std
        )
        shared = arch.shared_experts * arch.expert_ffn
        self.shared = MLP(dataclasses.replace(arch, ffn=shared)) if shared else None

    def __call__(self, x_BTH: jax.Array) -> jax.Array:
        ctx, activation = self.ctx, ACTIVATIONS[self.arch.activation]
        # Unpinned, x takes the experts' sharding, and XLA gathers all tokens for the router's gradient.
        x_BTH = ctx.compute.constrain(x_BTH.astype(ctx.compute.dtype), MATMUL_AXES)
        chosen_BTK, shares_BTK = self._route(x_BTH)
        widening = [one for one in (self.expert_hidden, self.expert_gate) if one is not None]
        kernels = Kernels([one.get_value() for one in widening], self.expert_out.get_value())
        homes = tuple(map(ctx.compute.of, (*widening, self.expert_out)))
        with jax.named_scope("ffn"):
            y_BTH = mix(ctx.compute, ctx.tape, activation, x_BTH, chosen_BTK, shares_BTK, kernels, homes)
        return y_BTH if self.shared is None else y_BTH + self.shared(x_BTH)

    def log_scores(self, x_BTH: jax.Array) -> jax.Array:
        """The logarithm [B, T, E] of each expert's score for each token, in fp32."""
        ctx = self.ctx
        logits_BTE = matmul("bth,he->bte", x_BTH.astype(jnp.float32), ctx.read(self.router))
        logits_BTE = ctx.tape.product(ctx.compute.constrain(logits_BTE, MATMUL_AXES), MATMUL_AXES)
        return (jax.nn.log_softmax if self.arch.router == "softmax" else jax.nn.log_sigmoid)(logits_BTE)

    def choose(self, log_scores_BTE: jax.Array) -> jax.Array:
        """The distinct experts [B, T, K] of each token."""
        if self.router_bias is None:
            return _top(log_scores_BTE, self.arch.active_experts)
        return _top(jnp.exp(log_scores_BTE) + self.ctx.read(self.router_bias), self.arch.active_experts)

    def flops_per_token(self, length: int) -> float:
        """Only the experts that the token meets count."""
        arch = self.arch
        width = (arch.active_experts + arch.shared_experts) * arch.expert_ffn
        return 2 * arch.hidden * (arch.experts + (3 if arch.is_gated else 2) * width)

    @jax.named_scope("router")
    def _route(self, x_BTH: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's experts [B, T, K], and their shares of its result."""
        arch, log_scores_BTE = self.arch, self.log_scores(x_BTH)
        chosen_BTK = self.choose(jax.lax.stop_gradient(log_scores_BTE))
        # Computed again, a near tie could fall the other way, and the kept rows would be other tokens'.
        chosen_BTK = self.ctx.tape.product(chosen_BTK, MATMUL_AXES)
        chose_BTKE = chosen_BTK[..., None] == jnp.arange(arch.experts)
        self._report(jax.nn.log_softmax(log_scores_BTE), chose_BTKE.any(2))
        log_shares_BTK = jnp.where(chose_BTKE, log_scores_BTE[:, :, None], 0).sum(-1)
        shares_BTK = jax.nn.softmax(log_shares_BTK) if arch.router_normalised else jnp.exp(log_shares_BTK)
        return chosen_BTK, arch.router_scale * shares_BTK

    def _report(self, log_probabilities_BTE: jax.Array, chose_BTE: jax.Array) -> None:
        """Takes the thermometers and adds any balancing loss, over the tokens that have targets."""
        ctx, probabilities_BTE = self.ctx, jnp.exp(log_probabilities_BTE)
        choices_BE = (chose_BTE & ctx.mask[..., None]).sum(1, dtype=jnp.float32)
        entropy_BT = -(probabilities_BTE * log_probabilities_BTE).sum(-1)
        ctx.add_readings({EXPERT_CHOICES: choices_BE, ROUTER_ENTROPY: entropy_BT.sum(1, where=ctx.mask)})
        if weight := ctx.config.balance_weight:
            # Switch Transformer's loss, less its value at even loads. It takes each row's own loads, so
            # that it does not depend on how the batch is cut into shards and micro-batches.
            load_BE = self.arch.experts * choices_BE / choices_BE.sum(-1, keepdims=True).clip(1)
            unevenness_BT = (load_BE[:, None] * probabilities_BTE).sum(-1) - 1
            ctx.add_loss("balance", weight / ctx.config.layers * unevenness_BT)


def rebalanced(updated: Params, params: Params, specs: Params, load_LE: jax.Array, rate: float) -> Params:
    """`updated`, with each router's bias in `params` moved toward even loads (arXiv 2408.15664)."""

    def one(spec: ParamSpec, new: jax.Array, old: jax.Array) -> jax.Array:
        if spec.kind != "balance":
            return new
        step_LE = jnp.sign(jnp.round(1 - load_LE, 5))  # an even load may have been rounded either way
        return old + rate * (step_LE - step_LE.mean(-1, keepdims=True))  # or all would drift together

    return jax.tree.map(one, specs, updated, params)


def _top(scores_BTE: jax.Array, count: int) -> jax.Array:
    """The places of the highest scores. XLA would gather every device's tokens for `jax.lax.top_k`."""
    places = []
    for _ in range(count):
        places.append(scores_BTE.argmax(-1))
        is_taken_BTE = places[-1][..., None] == jnp.arange(scores_BTE.shape[-1])
        scores_BTE = jnp.where(is_taken_BTE, -jnp.inf, scores_BTE)
    return jnp.stack(places, -1)
