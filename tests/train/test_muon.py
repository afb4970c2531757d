import jax
import numpy as np
import optax
import pytest

import yalm_jax
from tests.helpers import assert_same_bits, programs_of
from tests.infer.conftest import RUN_SETTINGS
from yalm_jax import excp
from yalm_jax.excp.arrays.roles import StateRoles, WeightPaths
from yalm_jax.excp.chain.chain import writer_of
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.format.steps import COMMIT_MARKER
from yalm_jax.excp.tools.inventory import take_inventory
from yalm_jax.model.specs import tensor_name
from yalm_jax.optim import muon
from yalm_jax.optim.config import OptimizerConfig
from yalm_jax.optim.table import make_optimizer
from yalm_jax.parallel.hlo import Program
from yalm_jax.plan.collectives import collectives
from yalm_jax.plan.roofline import OPTIMIZER, traffic

CONFIG = OptimizerConfig(name="muon", lr=0.01, warmup=0, final_lr_fraction=1, clip=0, weight_decay=0)
MESHES = [
    ["zero1", "mesh.tensor=2"],
    ["hybrid", "mesh={fsdp: 2, tensor: 2}"],
    ["mesh={data: 4, fsdp: 2}", "sharding={layers: fsdp, hidden: data, vocab: [], embed: fsdp}"],
]


def setting(*overrides, devices=8):
    return programs_of("optimizer.name=muon", "precision=fp32", "model.ffn=170", *overrides, devices=devices)


def gradients(programs, seed):
    """Each layer's are of another size, so one matrix for the whole stack would show."""
    rng = np.random.default_rng(seed)

    def draw(spec):
        values = rng.standard_normal(spec.shape, np.float32)
        return (values.T * np.float32([1, 1e-4])).T if spec.stacked else values

    return jax.tree.map(draw, programs.specs)


def second_update(programs):
    optimizer = make_optimizer(CONFIG, 10, programs.specs, layout=programs.layout)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, programs.abstract_state["params"])
    first, second = (jax.device_put(gradients(programs, seed), shardings) for seed in (0, 1))

    def update(first, second):
        state = optimizer.update(first, optimizer.init(first), first).state
        return optimizer.update(second, state, first).updates

    compiled = jax.jit(update, out_shardings=shardings).lower(first, second).compile()
    return jax.device_get(compiled(first, second)), compiled


def separately(name, tensor):
    """A tensor as the matrices that it holds: one for each layer, and for q, k and v."""
    if name == "blocks/qkv/kernel":
        return [
            layer.reshape(64, 8, 3, 8)[:, :, part].reshape(64, 64) for layer in tensor for part in range(3)
        ]
    return list(tensor) if name.startswith("blocks") else [tensor]


@pytest.mark.parametrize("mesh", MESHES, ids=" ".join)
def test_each_matrix_is_updated_as_optax_would_update_it_alone(mesh):
    programs = setting(*mesh)
    updates, compiled = second_update(programs)
    trees = [
        {
            f"{tensor_name(path)}/{n}": part if "kernel" in tensor_name(path) else part.ravel()
            for path, tensor in jax.tree.leaves_with_path(tree)
            for n, part in enumerate(separately(tensor_name(path), tensor))
        }
        for tree in (gradients(programs, 0), gradients(programs, 1), updates)
    ]
    for name, update in trees[2].items():
        first, second = trees[0][name], trees[1][name]
        if update.ndim == 2:
            momentum = second + 0.9 * (second + 0.9 * first)
            reference = optax.contrib.scale_by_muon(beta=0, nesterov=False, eps=1e-20)
            expected = (
                reference.update(momentum, reference.init(momentum))[0] * 0.2 * max(update.shape) ** 0.5
            )
        else:
            reference = optax.scale_by_adam(0.9, 0.99)
            expected = reference.update(second, reference.update(first, reference.init(first))[1])[0]
        np.testing.assert_allclose(update, -0.01 * expected, atol=2e-6, err_msg=name)

    # Two updates are compiled, of which only the second's orthogonalisation is used.
    planned = sum(traffic(programs.sharding_plan, programs.config.stages().final)[OPTIMIZER].values())
    results = sum(one.array.bytes for one in collectives(Program(compiled.as_text())))
    assert results / 2 <= planned <= results


@pytest.mark.quick
def test_zero_and_tiny_momenta_give_finite_updates_of_the_usual_size():
    noise = np.random.default_rng(0).standard_normal((16, 48), np.float32)
    zero, tiny, usual = muon.orthogonalise(np.float32([0, 1e-25, 1])[:, None, None] * noise)
    assert not zero.any()
    np.testing.assert_allclose(tiny, usual, atol=1e-4)
    assert 0.65 < np.linalg.svd(usual / 0.2 / 48**0.5, compute_uv=False).min() < 1.2


def test_a_muon_run_resumes_exactly_and_its_chain_compresses(tmp_path):
    rows = []
    for name, stop in (("whole", 12), ("parts", 8), ("parts", 12)):
        settings = f"run_dir={tmp_path / name}", "optimizer.name=muon", f"stop_at={stop}"
        yalm_jax.fit("tiny", *RUN_SETTINGS, *settings, on_step=rows.append)
    assert_same_bits(
        *(restore_item(f"{tmp_path}/{name}/checkpoints/12/exact") for name in ("whole", "parts"))
    )
    assert rows[11]["loss"] < rows[0]["loss"] - 0.5
    assert all(np.isfinite(values).all() for values in rows[11]["thermometers"].values())
    newest = take_inventory(f"{tmp_path}/whole/checkpoints").newest
    assert sum(newest.stored_exactly.values()) < newest.state_bytes / 50


def test_the_codec_is_finer_where_the_momentum_is_large(tmp_path):
    weights, change, momentum = np.random.default_rng(0).normal(size=(3, 128, 128)).astype("f4")
    momentum[:64] *= 16
    writer = writer_of(excp.Chain(bits=3, exact=0))
    roles = StateRoles([WeightPaths(("w",), first=("trace",), momentum_decay=0.9)])  # as Muon declares them
    for step in (0, 1):
        state = {"w": weights + 0.01 * step * change, "trace": momentum}
        pending = writer.encode_protected(writer.snapshot(state, roles), f"{tmp_path}/{step}/default")
        pending.write_blobs()
        pending.write_manifest()
        for folder in (f"{step}/default", str(step)):
            (tmp_path / folder / COMMIT_MARKER).touch()
    error = restore_item(f"{tmp_path}/1/default")["w"] - state["w"]
    assert 2.5 < error[64:].std() / error[:64].std() < 5  # steps go by the fourth root of its square
