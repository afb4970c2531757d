"""Mixtures of experts on their way in and out, and in every command that takes a model."""

import functools
import json
import re

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import yalm_jax
from scripts.bench import open_models
from tests.helpers import assert_same_bits
from tests.infer import exports, native
from tests.infer.exports import load_model, logits_of
from tests.infer.native import TEXT, save_tokenizer, torch, transformers
from yalm_jax.config.parse import load_config
from yalm_jax.convert import average
from yalm_jax.convert.hf.importing import import_model
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.tokenizer import ByteTokenizer, open_tokenizer
from yalm_jax.errors import UserError
from yalm_jax.model.mlp import swiglu
from yalm_jax.model.ops.grouped import Kernels
from yalm_jax.model.ops.mixture import mix
from yalm_jax.model.ops.precision import ComputeContext
from yalm_jax.model.ops.tape import NO_TAPE
from yalm_jax.model.specs import named_specs
from yalm_jax.run import model_folder
from yalm_jax.run.model_source import ModelSource
from yalm_jax.run.start import with_start_architecture

pytestmark = pytest.mark.xdist_group("infer")

SPARSE = {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2, "pad_token_id": None}
SOFTMAX = {"router": "softmax", "router_bias": False}
IDS = np.random.default_rng(0).integers(3, 48, (2, 16))


@pytest.fixture(scope="module", autouse=True)
def _unmeasured():
    """To measure each import in bf16 would take most of these tests' time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_folder, "has_room", lambda config: False)
        yield


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A folder with a Qwen3-MoE as `theirs` and its import as `ours`, and the model in transformers."""
    folder = tmp_path_factory.mktemp("qwen")
    options = {"moe_intermediate_size": 24, "norm_topk_prob": True, "router_aux_loss_coef": 0.003}
    options |= save_tokenizer(folder / "theirs", False)
    reference = native.random_model("qwen3_moe", **SPARSE | options | {"vocab_size": 96})
    reference.lm_head.weight.data[options["vocab_size"] :] = 0  # so that ids with no token never win
    reference.save_pretrained(folder / "theirs")
    import_model(folder / "theirs", folder / "ours")
    return folder, reference


def tensors_in(folder):
    files = map(safetensors.numpy.load_file, folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in file.items()}


def weights_of(folder, step=None):
    source = ModelSource(folder)
    weights = source.weights(step)
    return {
        name: np.array(list(weights.parts(name, spec))) for name, spec in named_specs(source.config).items()
    }


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "olmoe"])
def test_fused_experts_in_bf16_shards_come_back_as_the_released_tensors(tmp_path, model_type):
    widths = {"moe_intermediate_size": 16} if model_type == "qwen3_moe" else {}
    reference = native.random_model(model_type, **SPARSE, **widths, eos_token_id=2).bfloat16()
    reference.save_pretrained(tmp_path / "released")
    reference.save_pretrained(tmp_path / "fused", save_original_format=False, max_shard_size="20KB")
    assert "model.layers.1.mlp.experts.gate_up_proj" in tensors_in(tmp_path / "fused")
    import_model(tmp_path / "fused", tmp_path / "ours")
    yalm_jax.export(tmp_path / "ours", tmp_path / "back", precision="bf16")
    assert_same_bits(tensors_in(tmp_path / "back"), tensors_in(tmp_path / "released"))
    said, handed_back = (
        json.loads((tmp_path / one / "config.json").read_text()) for one in ("fused", "back")
    )
    assert handed_back == said


@pytest.mark.parametrize(
    ("name", "values", "named"),
    [
        ("experts.3.up_proj.weight", None, "lacks .*: model.layers.1.mlp.experts.3.up_proj.weight"),
        ("experts.4.up_proj.weight", np.zeros((24, 32)), "no place for: .*experts.4.up_proj"),
        ("shared_expert.up_proj.weight", np.zeros((24, 32)), "no place for: .*shared_expert"),
        ("experts.3.down_proj.weight", np.zeros((24, 32)), r"of shape \(24, 32\), where .* \(32, 24\)"),
        (
            "experts.3.down_proj.weight",
            np.full((32, 24), np.nan),
            "experts.3.down_proj.weight in .* not finite",
        ),
    ],
)
def test_a_wrong_expert_is_named(qwen, tmp_path, name, values, named):
    tensors = tensors_in(qwen[0] / "theirs") | {f"model.layers.1.mlp.{name}": values}
    kept = {key: one.astype("f4") for key, one in tensors.items() if one is not None}
    safetensors.numpy.save_file(kept, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((qwen[0] / "theirs/config.json").read_bytes())
    with pytest.raises(UserError, match=named):
        import_model(tmp_path, tmp_path / "ours")
    assert not (tmp_path / "ours").exists()


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mixtral", {"family": "mistral", "windows": (5,)}),
        ("qwen3_moe", {"family": "qwen3", "head_size": 12, "active_experts": 1}),
        ("olmoe", {"family": "olmoe", "router_normalised": True}),
        ("mixtral", {"family": "llama", **SOFTMAX}),
        ("qwen3_moe", {"family": "llama", "qk_norm": True, **SOFTMAX}),
        ("yalm", {"family": "llama"}),
        ("yalm", {"family": "mistral", "active_experts": 1}),
        ("yalm", {"family": "qwen3", "router_scale": 3}),
        ("yalm", {"family": "neox", "shared_experts": 1}),
        ("yalm", {"family": "olmo2", **SOFTMAX}),
        ("yalm", {"family": "gemma3", "windows": (5, 0), **SOFTMAX}),
        ("yalm", {"family": "olmoe", "experts": 0}),
    ],
    ids=lambda value: value if isinstance(value, str) else value["family"],
)
def test_a_mixture_exports_as_a_class_that_computes_it_or_else_with_code(tmp_path, model_type, options):
    ours = exports.random_model(tmp_path / "ours", **{"experts": 5, "kv_heads": 2} | options)
    yalm_jax.export(ours, tmp_path / "hf")
    model = load_model(tmp_path / "hf")
    assert model.config.model_type == model_type
    expected = yalm_jax.load(ours, precision="fp32")(IDS)
    np.testing.assert_allclose(logits_of(model, IDS), expected, atol=1e-5, rtol=0)


def test_a_narrow_export_with_code_keeps_its_routers_in_fp32_and_can_be_tuned(yalm, tmp_path):
    ours = exports.random_model(tmp_path / "ours", ByteTokenizer(), family="llama", experts=4, vocab_size=384)
    assert "trust_remote_code" in yalm("export", ours, "--out", tmp_path / "hf", "--precision=bf16").err
    model, weights = load_model(tmp_path / "hf"), weights_of(ours)
    mlp = model.blocks[1].mlp
    assert mlp.expert_out.dtype == model.dtype == torch.bfloat16
    for name in "router", "router_bias":
        np.testing.assert_array_equal(getattr(mlp, name).detach(), weights[f"blocks/mlp/{name}"][1])
    model.resize_token_embeddings(400)
    model(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()
    assert mlp.router.grad.any()
    assert mlp.expert_gate.grad.any()
    assert mlp.router_bias.grad is None


@pytest.mark.parametrize("mesh", [{"expert": 4}, {"expert": 2, "tensor": 2}], ids=str)
def test_uneven_prompts_on_a_mesh_get_the_greedy_ids_of_transformers(qwen, mesh):
    folder, reference = qwen
    model = yalm_jax.load(folder / "ours", precision="fp32", mesh=mesh)
    prompts = [IDS[0, :13].tolist(), IDS[0, 13:].tolist(), IDS[1, :1].tolist()]
    for prompt, completion in zip(
        prompts, model.generate(prompts, greedy=True, out_seq_length=8), strict=True
    ):
        assert completion.tokens == open_models.their_greedy_ids(reference, prompt, 8)
    np.testing.assert_allclose(model(IDS[0, :7]), logits_of(reference, IDS[:1, :7])[0], atol=1e-4)


def test_the_expert_axis_splits_only_the_experts_and_bf16_spares_the_router(qwen):
    params = yalm_jax.load(qwen[0] / "ours", precision="bf16", mesh={"expert": 4})._sharded.params
    for path, leaf in jax.tree.leaves_with_path(params):
        is_expert = "expert_" in jax.tree_util.keystr(path)
        assert leaf.sharding.shard_shape(leaf.shape) == ((1, *leaf.shape[1:]) if is_expert else leaf.shape)
    mlp = params["blocks"]["mlp"]
    assert (mlp["router"][0].dtype, mlp["expert_out"][0].dtype) == (np.float32, ml_dtypes.bfloat16)
    with pytest.raises(UserError, match=re.escape("does not divide over mesh.expert=8")):
        yalm_jax.load(qwen[0] / "ours", precision="fp32", mesh={"expert": 8})


def test_an_evaluation_on_a_mesh_has_the_loss_of_transformers(qwen, tmp_path):
    folder, reference = qwen
    (tmp_path / "text.txt").write_text(TEXT)
    options = {"max_tokens": 20, "seq_length": 32, "mesh": {"expert": 2}}
    (result,) = yalm_jax.evaluate(folder / "ours", tmp_path / "text.txt", **options)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder / "theirs").encode(TEXT)[:21]])
    assert result.loss == pytest.approx(reference(ids, labels=ids).loss.item(), rel=1e-5)


def test_the_harness_adapter_scores_a_mixture_as_the_harness_own_model(qwen):
    huggingface, (folder, reference) = pytest.importorskip("lm_eval.models.huggingface"), qwen
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "theirs")
    ours = yalm_jax.HarnessModel(yalm_jax.load(folder / "ours", precision="fp32"), 2, 16)
    theirs = huggingface.HFLM(reference, tokenizer=tokenizer, max_length=16)
    pairs = [(context, " yes") for context in ("Q: why?", "Return the sum of two", TEXT)]
    np.testing.assert_allclose(
        *(open_models.ask(one, "loglikelihood", pairs) for one in (ours, theirs)), atol=1e-4
    )


def test_an_import_trains_on_over_the_expert_axis_and_its_average_exports(qwen, tmp_path, monkeypatch):
    (folder, reference), run = qwen, tmp_path / "run"
    texts = [TEXT[first:] for first in range(20)]
    store_texts(texts, open_tokenizer(str(folder / "ours")), tmp_path / "store", 0.2)
    yalm_jax.fit(
        "continue",
        *(f"init.path={folder / 'ours'}", f"data.path={tmp_path / 'store'}", f"run_dir={run}", "steps=3"),
        *("mesh={fsdp: 1, expert: 2}", "precision=fp32", "batch_size=2", "seq_len=16", "eval.tokens=64"),
        *(
            "optimizer={lr: 0.003, warmup: 1}",
            "checkpoint={every: 1, probe_tokens: 0}",
            "model.rotary_base=500",
        ),
    )
    start, *steps = (weights_of(run, step) for step in range(4))
    for name in "blocks/mlp/router", "blocks/mlp/expert_out":
        assert 0 < np.abs(steps[-1][name] - start[name]).max() < 0.02

    average.average_steps(str(run), "all", str(tmp_path / "whole"))
    monkeypatch.setattr(average, "BYTES_AN_ENTRY", 1 << 60)
    average.average_steps(str(run), "all", str(tmp_path / "mean"))
    assert_same_bits(mean := weights_of(tmp_path / "mean"), weights_of(tmp_path / "whole"))
    for name in mean:
        np.testing.assert_allclose(mean[name], np.mean([step[name] for step in steps], 0), atol=3e-7)

    yalm_jax.export(tmp_path / "mean", tmp_path / "hf")
    back = load_model(tmp_path / "hf")
    assert type(back) is type(reference)
    assert back.config.router_aux_loss_coef == 0.003
    expected = yalm_jax.load(tmp_path / "mean", precision="fp32")(IDS)
    np.testing.assert_allclose(logits_of(back, IDS), expected, atol=1e-4)


def test_a_run_neither_adds_experts_to_its_start_nor_removes_them(qwen, tmp_path):
    def starting(model, *settings):
        config = load_config("continue", [f"init.path={model}", "precision=fp32", *settings])
        return with_start_architecture(config).model

    with pytest.raises(UserError, match=r"is dense, but the config has model\.experts=8"):
        starting(exports.random_model(tmp_path), "model.experts=8")
    with pytest.raises(UserError, match=r"has 4 experts, but the config has model\.experts=0"):
        starting(qwen[0] / "ours", "model.experts=0")
    assert starting(qwen[0] / "ours", "model.experts=8", "model.mlp=dense").experts == 4


def test_a_new_model_has_the_experts_of_its_config():
    model = yalm_jax.init_model("tiny", "model={layers: 1, experts: 4}")
    gradients = nnx.jit(nnx.grad(lambda model: model(IDS).std()))(model)["blocks"]["mlp"]
    assert gradients["expert_out"].shape[:2] == (1, 4)
    assert gradients["router"][...].any()


def test_one_token_in_bf16_does_not_widen_the_experts_that_it_did_not_choose():
    stack = jax.ShapeDtypeStruct((32, 64, 64), "bfloat16")
    one_token = np.ones((1, 1, 64), ml_dtypes.bfloat16), np.array([[[3, 9]]]), np.ones((1, 1, 2), "f4")
    program = jax.jit(functools.partial(mix, ComputeContext(precision="bf16"), NO_TAPE, swiglu))
    compiled = program.lower(*one_token, Kernels([stack, stack], stack)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * stack.size
