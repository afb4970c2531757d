"""Tells the parts of a mixture of experts by their names, in a state whose roles do not say.

Their shapes and values are like any weight's. A wrong match costs only bits.
"""

import re
from collections.abc import Collection

from yalm_jax.excp.arrays.trees import Path

_EXPERTS = re.compile(r"(?<!shared_)experts|(^|[./])(expert[_\d]|moe[^./]*[./][^./]+$)", re.IGNORECASE)
"""As in our mlp/expert_out, PyTorch's mlp.experts.3.up_proj.weight, and MoeBlock_0/wi_0."""
_ROUTER_BIAS = re.compile(r"(router|expert|correction)[._/]bias", re.IGNORECASE)
"""As in our router_bias, expert_bias and e_score_correction_bias."""
_ROUTER = re.compile(r"(.*[./])(router|gate)([./](weight|kernel))?(/value)?")


def names_experts(path: Path) -> bool:
    return bool(_EXPERTS.search("/".join(path)))


def names_router_bias(path: Path) -> bool:
    return bool(_ROUTER_BIAS.search("/".join(path)))


def routers_among(weights: Collection[Path]) -> set[Path]:
    """Those that are named as a router or a gate, in a module that has experts."""
    experts = ["/".join(path) for path in weights if names_experts(path)]
    named = {path: _ROUTER.fullmatch("/".join(path)) for path in weights if not names_experts(path)}
    return {
        path for path, match in named.items() if match and any(one.startswith(match[1]) for one in experts)
    }
