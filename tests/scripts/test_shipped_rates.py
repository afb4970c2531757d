import pytest

from scripts.bench.ladder.shipped import rate_by_rule
from yalm_jax.config.parse import load_config, shipped_configs

TUNED = {"lamb": 0.025, "adamw": 0.016}
"""As `python -m scripts.bench.ladder.shipped` measured them."""
FROM_A_SEED = ("yalm-", "llama-", "olmoe-", "qwen3-30b")


@pytest.mark.quick
@pytest.mark.parametrize("name", [name for name in shipped_configs() if name.startswith(FROM_A_SEED)])
def test_a_shipped_rate_is_the_rules(name):
    optimizer = load_config(name).optimizer
    assert optimizer.lr == rate_by_rule(name, TUNED[optimizer.name])
