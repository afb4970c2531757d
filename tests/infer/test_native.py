"""Imported models against `transformers`, which is the reference for the options of every family."""

import dataclasses
import json
import re

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import yalm_jax
from scripts.bench import open_models
from tests.helpers import assert_same_bits
from tests.infer.exports import load_model, logits_of
from tests.infer.native import SIZES, TEXT, random_model, save_tokenizer, transformers
from yalm_jax.convert.hf.config import native_config, read_config
from yalm_jax.convert.hf.fields import FULL, HARMLESS, SLIDING
from yalm_jax.convert.hf.importing import import_model
from yalm_jax.convert.hf.tensors import FusedLink, links, native_tensors
from yalm_jax.data.tokenizer import open_tokenizer
from yalm_jax.errors import UserError
from yalm_jax.model.transformer import build_model
from yalm_jax.run.model_source import ModelSource

pytestmark = pytest.mark.xdist_group("infer")

# With 16 channels at base 100, some pairs turn less than once in 24 positions, and some more than twice.
SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 0.5,
    "high_freq_factor": 2.0,
    "original_max_position_embeddings": 24,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
TIED, NO_IDS = {"tie_word_embeddings": True}, dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
SPARSE = {"num_experts": 6, "num_experts_per_tok": 2, "num_key_value_heads": 2, **NO_IDS}
CASES = {
    "mixtral": {
        "model_type": "mixtral",
        **SPARSE,
        "head_dim": 16,
        "sliding_window": 5,
        "router_jitter_noise": 0.1,
    },
    "qwen3 moe": {
        **{"model_type": "qwen3_moe", **SPARSE, "head_dim": 16, "moe_intermediate_size": 24},
        **{"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 4, **TIED},
    },
    "olmoe": {"model_type": "olmoe", **SPARSE, "num_experts_per_tok": 3, "attention_bias": True},
    "grouped llama": {
        "model_type": "llama",
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rms_norm_eps": 0.01,
        "mlp_bias": True,
        "rope_theta": 100.0,
        "rope_scaling": SCALING,
    },
    "tied llama": {
        "model_type": "llama",
        "hidden_act": "gelu",
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
    "parallel neox": {
        "model_type": "gpt_neox",
        "rotary_pct": 0.5,
        "rotary_emb_base": 50,
        "layer_norm_eps": 0.01,
    },
    "serial neox": {
        "model_type": "gpt_neox",
        "use_parallel_residual": False,
        "attention_bias": False,
        "tie_word_embeddings": True,
    },
    "windowed mistral": {
        **{"model_type": "mistral", "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 5},
        "rope_scaling": {"type": "linear", "factor": 3.0},
    },
    "mistral": {"model_type": "mistral", "num_key_value_heads": 4, "sliding_window": None},
    "windowed qwen2": {
        **{"model_type": "qwen2", "num_hidden_layers": 3, "num_key_value_heads": 2, "head_dim": 16},
        **{"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2},
        **{"rope_theta": 100.0, "rope_scaling": YARN},
    },
    "qwen2": {"model_type": "qwen2", "num_key_value_heads": 1, "sliding_window": 4, **TIED},
    "windowed qwen3": {
        **{"model_type": "qwen3", "num_key_value_heads": 4, "head_dim": 8, "attention_bias": True, **TIED},
        **{"use_sliding_window": True, "sliding_window": 2, "layer_types": [SLIDING, FULL]},
    },
    "qwen3": {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 0.01},
    "windowed smollm3": {
        **{"model_type": "smollm3", "num_key_value_heads": 2, "no_rope_layers": [0, 1], **NO_IDS},
        **{"use_sliding_window": True, "sliding_window": 3, "mlp_bias": True},
        "tie_word_embeddings": False,
    },
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "no_rope_layer_interval": 2, **NO_IDS},
    "grouped olmo2": {
        "model_type": "olmo2",
        "num_key_value_heads": 2,
        "attention_bias": True,
        **TIED,
        **NO_IDS,
    },
    "olmo2": {"model_type": "olmo2", "rms_norm_eps": 0.01, **NO_IDS},
    "windowed olmo3": {
        **{"model_type": "olmo3", "num_hidden_layers": 3, "num_key_value_heads": 2, "head_dim": 16, **NO_IDS},
        **{"sliding_window": 4, "layer_types": [SLIDING, FULL, SLIDING], "rope_theta": 100.0},
        "rope_scaling": YARN | {"beta_fast": 2.0, "beta_slow": 0.5, "attention_factor": 1.5},
    },
    "olmo3": {"model_type": "olmo3", "layer_types": [FULL, FULL], **NO_IDS},
    "windowed gemma3": {
        **{"model_type": "gemma3_text", "num_key_value_heads": 1, "head_dim": 16, "query_pre_attn_scalar": 6},
        **{
            "sliding_window": 4,
            "sliding_window_pattern": 2,
            "rope_theta": 100.0,
            "rope_local_base_freq": 20.0,
        },
        **{"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "tie_word_embeddings": False},
    },
    "gemma3": {
        **{"model_type": "gemma3_text", "head_dim": 8, "query_pre_attn_scalar": 8, "attention_bias": True},
        "layer_types": [FULL, FULL],
    },
}
IDS = np.random.default_rng(0).integers(3, 96, 16).tolist()


def assert_close(ours, theirs):
    assert open_models.relative_error(np.asarray(ours), theirs) < 1e-4


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    folder, reference = (
        tmp_path_factory.mktemp("native"),
        random_model(**json.loads(json.dumps(CASES[request.param]))),
    )
    reference.save_pretrained(folder / "theirs", max_shard_size="30KB")
    import_model(folder / "theirs", folder / "ours")
    return folder, reference


def without_balancing(module):
    model = build_model(dataclasses.replace(module.config, balance_loss=0.0), module.compute)
    return model.bind(nnx.to_pure_dict(nnx.state(module)))


def test_logits_gradients_and_greedy_ids_are_those_of_transformers(case):
    folder, reference = case
    model = yalm_jax.load(folder / "ours", precision="fp32")
    logits, theirs = open_models.their_results(reference, IDS)
    assert_close(model(IDS), logits)
    ours, compared = open_models.our_gradients(without_balancing(model.module), IDS), set()
    for link in links(model.module.architecture, fused=True):
        for layer in link.layers:
            own, wanted = ours[link.name][... if layer is None else layer], link.names(layer)
            compared.update(wanted)
            if isinstance(link, FusedLink):
                assert_close(own, link.join([theirs[name] for name in wanted]))
            else:
                for part, name in zip(link.split(own), wanted, strict=True):
                    assert_close(part, theirs[name])
    assert compared == theirs.keys()
    # One prompt is longer than the windows and one shorter, and both go on past them.
    completions = model.generate(prompts := [IDS[:7], IDS[7:9]], greedy=True, out_seq_length=9)
    for prompt, completion in zip(prompts, completions, strict=True):
        assert completion.tokens == open_models.their_greedy_ids(reference, prompt, 9)


def test_the_way_back_gives_the_same_tensors_and_config(case):
    folder, reference = case
    source, saved = ModelSource(folder / "ours"), {}
    architecture, shards = source.config.architecture, list(folder.glob("theirs/*.safetensors"))
    assert len(shards) > 1
    for shard in shards:
        saved |= safetensors.numpy.load_file(shard)
    assert_same_bits(dict(native_tensors(architecture, source.weights(0))), saved)

    values = native_config(architecture)
    assert read_config(values, "it")[0].architecture == architecture  # in the older spelling, this time
    config = transformers.AutoConfig.for_model(**values, max_position_embeddings=32)
    assert what_is_computed(config) == what_is_computed(reference.config)


def what_is_computed(config):
    """Without what only stands in for a list by layer, and the older name of a scaling's kind."""
    shorthands = "max_window_layers", "no_rope_layer_interval", "sliding_window_pattern"
    values = config.to_dict()
    values["rope_parameters"].pop("type", None)
    return {key: one for key, one in values.items() if key not in shorthands and not HARMLESS.fullmatch(key)}


def test_an_export_is_of_the_same_class_and_has_the_same_logits(case):
    folder, reference = case
    yalm_jax.export(folder / "ours", folder / "back")
    back = load_model(folder / "back")
    assert type(back) is type(reference)
    assert what_is_computed(back.config) == what_is_computed(reference.config)
    np.testing.assert_array_equal(logits_of(back, [IDS]), logits_of(reference, [IDS]))


def test_the_advice_for_a_gemma_that_reads_images_gives_its_text_model(tmp_path):
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.Gemma3Config(text_config=SIZES | {"head_dim": 8}, vision_config=vision)
    whole = transformers.Gemma3ForConditionalGeneration(config).eval()
    whole.save_pretrained(tmp_path / "whole")
    advice = 'Gemma3ForCausalLM.from_pretrained(SRC, key_mapping={"^language_model.": ""})'
    with pytest.raises(UserError, match=re.escape(advice)):
        import_model(tmp_path / "whole", tmp_path / "ours")
    text = transformers.Gemma3ForCausalLM.from_pretrained(
        tmp_path / "whole", key_mapping={"^language_model.": ""}
    )
    text.save_pretrained(tmp_path / "text", save_original_format=False)
    import_model(tmp_path / "text", tmp_path / "ours")
    assert_close(yalm_jax.load(tmp_path / "ours", precision="fp32")(IDS), logits_of(whole, [IDS])[0])


@pytest.mark.parametrize("begins", [True, False])
def test_the_harness_adapter_answers_as_the_harness_own_model(tmp_path, begins):
    huggingface = pytest.importorskip("lm_eval.models.huggingface")
    reference = random_model("llama", num_hidden_layers=1, **save_tokenizer(tmp_path / "theirs", begins))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "theirs")
    # The special token <turn> takes the place of the third that would be generated after one prompt.
    third = open_models.their_greedy_ids(reference, tokenizer.encode("Q: why?"), 3)[-1]
    swapped, head = [third, tokenizer.convert_tokens_to_ids("<turn>")], reference.lm_head.weight.data
    head[swapped] = head[swapped[::-1]]
    reference.save_pretrained(tmp_path / "theirs")
    import_model(tmp_path / "theirs", tmp_path / "ours")
    ours = yalm_jax.HarnessModel(yalm_jax.load(tmp_path / "ours", precision="fp32"), 2, 16)
    theirs = huggingface.HFLM(reference, tokenizer=tokenizer, max_length=16)

    def answers(kind, requests):
        return (open_models.ask(model, kind, requests) for model in (ours, theirs))

    contexts = ["Return the", "A: ", "them.\n", f"{tokenizer.bos_token}Q:", "too.<turn>A:", TEXT, "Q: why?"]
    pairs = [(context, " yes") for context in ["", *contexts]] + [("Q: why?", "The sum")]
    pairs.append(
        ("Return", tokenizer.decode(open_models.their_greedy_ids(reference, tokenizer.encode("Return"), 1)))
    )
    np.testing.assert_allclose(*answers("loglikelihood", pairs), atol=1e-4)
    np.testing.assert_allclose(*answers("loglikelihood_rolling", [(TEXT,), ("yes",), ("",)]), rtol=1e-5)
    options = [{"max_gen_toks": 8}, {"max_new_tokens": 6, "until": ["m", "s ", "<turn>"]}]
    our_texts, their_texts = answers("generate_until", [(text, one) for one in options for text in contexts])
    assert our_texts == their_texts
    assert any(their_texts[len(contexts) :])

    # The harness's own model fails where a context has no id at all.
    blank, empty = open_models.ask(ours, "loglikelihood", [(" ", "yes"), ("", " yes")])
    assert blank == empty
    assert open_models.ask(ours, "generate_until", [("", options[0])]) == open_models.ask(
        theirs, "generate_until", [(tokenizer.bos_token, options[0])]
    )


def test_llama_2s_tokenizer_gives_the_harness_the_ids_of_transformers(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    description = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": pieces[number], **flags} for number in range(3)],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["▁ a"], "unk_token": "<unk>"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "legacy": false}')
    ours, theirs = open_tokenizer(str(tmp_path)), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in "a b", " a", "a</s>b", "<s>a":
        assert ours.encode_as_transformers(text) == theirs.encode(text, add_special_tokens=False)

    description["normalizer"]["normalizers"].insert(0, {"type": "Lowercase"})  # so it is no longer Llama's
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    assert open_tokenizer(str(tmp_path)).encode_as_transformers("A") == [vocabulary["▁a"]]
