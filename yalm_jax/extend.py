"""What a user's own parts are registered with and built from.

docs/how-to/extend.md has an example of each.
"""

from yalm_jax.data.registered import MaskedTokens, TokenSource, register_source
from yalm_jax.model.architecture import Architecture
from yalm_jax.model.attention import ATTENTIONS, Attention
from yalm_jax.model.experts import Experts
from yalm_jax.model.layers import Linear, Norm, Part, parameter
from yalm_jax.model.loss import LOSSES, cross_entropy
from yalm_jax.model.mlp import MLP, MLPS
from yalm_jax.optim.config import OptimizerConfig
from yalm_jax.optim.table import register_optimizer

register_mlp = MLPS.register
"""`@register_mlp(NAME)` enters a `Part` as a feed-forward, which `model.mlp=NAME` chooses."""
register_attention = ATTENTIONS.register
"""`@register_attention(NAME)` enters a `Part` as an attention, which `model.self_attention=NAME` chooses."""
register_loss = LOSSES.register
"""`@register_loss(NAME)` enters a function of logits and targets, which `model.loss=NAME` chooses."""

__all__ = [
    "MLP",
    "Architecture",
    "Attention",
    "Experts",
    "Linear",
    "MaskedTokens",
    "Norm",
    "OptimizerConfig",
    "Part",
    "TokenSource",
    "cross_entropy",
    "parameter",
    "register_attention",
    "register_loss",
    "register_mlp",
    "register_optimizer",
    "register_source",
]
