"""The shape and the logical axes of each parameter, known without making any."""

import functools
import math

import jax

from yalm_jax.model.attention import ATTENTIONS
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.layers import Params, ParamSpec
from yalm_jax.model.mlp import MLPS
from yalm_jax.model.transformer import build_model
from yalm_jax.parallel.layout import Layout
from yalm_jax.parallel.rules import ShardingRules

tensor_name = functools.partial(jax.tree_util.keystr, simple=True, separator="/")


def model_specs(config: ModelConfig) -> Params:
    return _specs(config, ATTENTIONS[config.self_attention], MLPS[config.architecture.mlp])


@functools.lru_cache(8)
def _specs(config: ModelConfig, *parts: type) -> Params:
    """The parts are in the cache's key, since a notebook may register one anew."""
    return build_model(config).specs()


def named_specs(config: ModelConfig) -> dict[str, ParamSpec]:
    """Each parameter's spec by its path, such as blocks/qkv/kernel."""
    return {tensor_name(path): spec for path, spec in jax.tree.leaves_with_path(model_specs(config))}


def count_parameters(config: ModelConfig) -> int:
    return sum(math.prod(spec.shape) for spec in jax.tree.leaves(model_specs(config)))


def count_active_parameters(config: ModelConfig) -> int:
    """All but those of the experts that a token does not choose."""
    arch, specs = config.architecture, jax.tree.leaves(model_specs(config))
    of_experts = sum(math.prod(spec.shape) for spec in specs if "experts" in spec.axes)
    return count_parameters(config) - of_experts * (arch.experts - arch.active_experts) // (arch.experts or 1)


def require_named_tensors(rules: ShardingRules, config: ModelConfig) -> None:
    rules.require_tensors({name: spec.axes for name, spec in named_specs(config).items()})


def require_divisible_model(layout: Layout, config: ModelConfig) -> None:
    layout.require_divisible_heads(config.heads)
    require_named_tensors(layout.rules, config)
    for name, spec in named_specs(config).items():
        layout.of(name).require_divisible(f"The model's {name}", spec.shape, spec.axes)
