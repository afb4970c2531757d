"""Tells the parts of a mixture of experts by their names, in a state whose roles do not say.

Their shapes and values are like any weight's. A wrong match costs only bits.
"""

import re

from yalm_jax.excp.arrays.trees import Path

_EXPERTS = re.compile(r"(?<!shared_)experts|(^|[./])(expert[_\d]|moe[^./]*[./][^./]+$)", re.IGNORECASE)
"""As in our mlp/expert_out, PyTorch's mlp.experts.3.up_proj.weight, and MoeBlock_0/wi_0."""
_ROUTER_BIAS = re.compile(r"(router|expert|correction)[._/]bias", re.IGNORECASE)
"""As in our router_bias, expert_bias and e_score_correction_bias."""


def names_experts(path: Path) -> bool:
    return bool(_EXPERTS.search("/".join(path)))


def names_router_bias(path: Path) -> bool:
    return bool(_ROUTER_BIAS.search("/".join(path)))
