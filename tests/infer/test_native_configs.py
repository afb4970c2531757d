"""What we make of a config.json, against what the classes of `transformers` make of it.

tests/data/released_configs.json has the fields of released models' configs, as public sources quote them.
"""

import copy
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import ROOT
from tests.infer.native import SIZES, torch, transformers
from yalm_jax.config.parse import load_config
from yalm_jax.convert.hf.classes import CLASSES
from yalm_jax.convert.hf.config import native_config, read_config
from yalm_jax.convert.hf.fields import FULL, SLIDING
from yalm_jax.convert.hf.tensors import native_shapes
from yalm_jax.errors import UserError
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.ops import rotary

pytestmark = pytest.mark.xdist_group("infer")

RELEASED = json.loads((ROOT / "tests/data/released_configs.json").read_text())
LATER = [model_type for model_type in CLASSES if model_type not in ("llama", "gpt_neox")]


def assert_same_model(values, architecture):
    """Compares the tensors, and each layer's window, scale of scores and rotation. It makes no weights."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {name: one.shape for name, one in model.named_parameters()}
    assert native_shapes(architecture, fused=True) == shapes
    if architecture.experts:
        router = model.model.layers[0].mlp.gate
        assert architecture.active_experts == router.top_k
        assert architecture.router_normalised == getattr(router, "norm_topk_prob", True)
    tables = type(model.model.rotary_emb)(config)
    for index, ours in enumerate(architecture.each_layer):
        theirs = model.model.layers[index].self_attn
        assert ours.window == getattr(theirs, "sliding_window", getattr(config, "sliding_window", None))
        assert ours.attention_scalar**-0.5 == pytest.approx(theirs.scaling)
        assert ours.is_rotary == getattr(theirs, "use_rope", True)
        kind = "" if hasattr(tables, "inv_freq") else f"{config.layer_types[index]}_"
        np.testing.assert_allclose(rotary.frequencies(ours), getattr(tables, f"{kind}inv_freq"), rtol=1e-5)
        assert rotary.gain(ours) == pytest.approx(getattr(tables, f"{kind}attention_scaling"))
    assert architecture.norm_epsilon == config.rms_norm_eps


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_config_is_read_as_transformers_reads_it_and_can_be_written_again(name):
    config, length = read_config(RELEASED[name], name)
    assert length == RELEASED[name]["max_position_embeddings"]
    assert_same_model(RELEASED[name], config.architecture)
    assert read_config(native_config(config.architecture), name)[0].architecture == config.architecture


@pytest.mark.parametrize("model_type", LATER)
def test_a_field_that_is_left_out_has_the_default_of_its_class(model_type):
    values = {"model_type": model_type}
    config, length = read_config(values, "it")
    assert length == transformers.AutoConfig.for_model(model_type).max_position_embeddings
    assert_same_model(values, config.architecture)


def test_the_shipped_config_has_the_architecture_of_qwen3_8b():
    released = read_config(RELEASED["Qwen3-8B"], "it")[0]
    assert load_config("qwen3-8b").model.architecture == released.architecture


def by_layer(*choices):
    return st.lists(st.sampled_from(choices), min_size=3, max_size=3)


SCALINGS = st.fixed_dictionaries(
    {"rope_type": st.just("yarn"), "factor": st.sampled_from([1.0, 4.0])},
    optional={
        "original_max_position_embeddings": st.sampled_from([4, 24, 4096]),
        "beta_fast": st.sampled_from([2.0, 64.0]),
        "attention_factor": st.just(1.5),
    },
) | st.just({"rope_type": "linear", "factor": 2.0})
WINDOWS = {"sliding_window": st.sampled_from([None, 5]), "layer_types": by_layer(FULL, SLIDING)}
SWITCHED = WINDOWS | {"use_sliding_window": st.booleans(), "max_window_layers": st.integers(0, 4)}
SPARSE = {
    "num_experts_per_tok": st.integers(1, 3),
    "num_experts": st.just(9),
    "num_local_experts": st.just(9),
}
NORMALISED = SPARSE | {"norm_topk_prob": st.booleans()}
OWN_FIELDS = {
    "mixtral": SPARSE | {"sliding_window": WINDOWS["sliding_window"]},
    "qwen3_moe": NORMALISED | {key: one for key, one in SWITCHED.items() if key != "layer_types"},
    "olmoe": NORMALISED,
    "mistral": {"sliding_window": WINDOWS["sliding_window"]},
    "qwen2": SWITCHED,
    "qwen3": SWITCHED,
    "smollm3": SWITCHED | {"no_rope_layers": by_layer(0, 1), "no_rope_layer_interval": st.integers(1, 3)},
    "olmo2": {},
    "olmo3": WINDOWS,
    "gemma3_text": WINDOWS
    | {"sliding_window_pattern": st.integers(1, 3), "rope_local_base_freq": st.just(9.0)},
}


@given(st.data())
def test_any_mix_of_fields_is_refused_or_gives_the_same_model_on_the_way_in_and_out(data):
    model_type = data.draw(st.sampled_from(LATER))
    optional = OWN_FIELDS[model_type] | {"rope_scaling": SCALINGS, "rope_theta": st.just(100.0)}
    values = SIZES | {"model_type": model_type, "num_hidden_layers": 3, "num_key_value_heads": 2}
    if model_type == "mixtral":  # whose class fails with YaRN unless it has this
        values["head_dim"] = 8
    values |= data.draw(st.fixed_dictionaries({}, optional=optional))
    try:
        architecture = read_config(values, "it")[0].architecture
    except UserError as refusal:
        reason = str(refusal)
        assert "Correct one of the two" in reason or "transformers 4 takes that too" in reason
        return
    for fields in (values, native_config(architecture)):
        assert_same_model(fields | {"pad_token_id": None}, architecture)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("gemma-3-1b-it", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ("gemma-3-1b-it", {"use_bidirectional_attention": True}, "use_bidirectional_attention=true"),
        ("Qwen3-8B", {"layer_types": ["linear_attention"] * 36}, "linear_attention"),
        ("Qwen3-8B", {"layer_types": [FULL]}, "each of its 36 layers"),
        ("Qwen3-8B", {"layer_types": [SLIDING] * 36}, "use_sliding_window is not true"),
        ("Qwen3-8B", {"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 2}}, "rope_scaling.mscale=2"),
        ("Qwen3-8B", {"rope_scaling": {"type": "yarn", "factor": 4, "truncate": False}}, "truncate=false"),
        ("Qwen2.5-1.5B-Instruct", {"attention_bias": False}, "attention_bias=false"),
        ("Mistral-7B-v0.1", {"layer_types": [FULL] * 32}, "layer_types"),
        ("Olmo-3-7B-Instruct", {"rope_theta": 1e4}, "transformers 4 takes that too"),
        ("Qwen3-30B-A3B", {"decoder_sparse_step": 2}, "decoder_sparse_step=2, which asks for layers without"),
        ("Qwen3-30B-A3B", {"mlp_only_layers": [0]}, "experts in every layer"),
        ("Qwen3-30B-A3B", {"num_local_experts": 64}, "both num_experts=128 and num_local_experts=64"),
        ("Qwen3-30B-A3B", {"num_experts": 0}, "num_experts=0"),
        ("Qwen3-30B-A3B", {"model_type": "qwen2_moe"}, "can be imported: .*qwen3_moe"),
        ("Qwen3-8B", {"num_experts": 8}, "num_experts=8"),
        ("Mixtral-8x7B-v0.1", {"num_experts_per_tok": 9}, "active_experts=9 must not exceed 8"),
        ("Mixtral-8x7B-v0.1", {"norm_topk_prob": False}, "norm_topk_prob=false"),
        ("OLMoE-1B-7B-0924", {"clip_qkv": 8.0}, "clip_qkv=8.0, which yalm-jax does not compute"),
        ("OLMoE-1B-7B-0924", {"head_dim": 64}, "head_dim=64"),
        ("SmolLM3-3B", {"no_rope_layers": [2] * 36}, "no_rope_layers with a layer=2"),
    ],
)
def test_what_we_would_not_follow_is_refused_by_name(name, change, named):
    with pytest.raises(UserError, match=named):
        read_config(RELEASED[name] | change, name)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "windows", (8,)),
        ("llama", "attention_out_bias", True),
        ("mistral", "windows", (8, 0)),
        ("mistral", "attention_bias", True),
        ("qwen2", "attention_bias", False),
        ("qwen3", "windows", (8, 16)),
        ("qwen3", "qk_norm_span", "projection"),
        ("qwen3", "rotary_layers", (True, False)),
        ("smollm3", "attention_scalar", 7),
        ("olmo2", "norm_place", "both"),
        ("gemma3", "norm_offset", False),
    ],
)
def test_an_export_names_the_option_that_its_class_lacks(family, key, value):
    native_config(ModelConfig(family=family, vocab_size=8).architecture)
    with pytest.raises(UserError, match=rf"cannot express model\.{key}="):
        native_config(ModelConfig(family=family, vocab_size=8, **{key: value}).architecture)
