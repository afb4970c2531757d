"""Meshes of 16 and 32 CPU devices against one device. A fault in XLA's partitioner aborts the process,
and the device count is fixed at start-up, so the steps run in a subprocess of this file.
"""

import json
import os
import random
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests.helpers import ROOT, programs_of, random_rows
from yalm_jax.parallel.mesh import THREADS_PER_CPU_DEVICE

SETTINGS = (
    *("precision=fp32", "curriculum=[]", "seq_len=32", "model={vocab_size: 512, ffn: 170, loss_chunk: 24}"),
    "optimizer={eps: 1e-4, warmup: 0}",  # or an entry's update would be the sign of its rounding error
)
SPLIT_VOCABULARY_IN_REPLICAS = ["mesh={data: 2, fsdp: 4, tensor: 2}", "micro_batch=2"]
"""It aborts JAX 0.11.2 and later unless the embedding is gathered before it is indexed."""
EXPERTS = "model={experts: 8, expert_ffn: 21, shared_experts: 1, balance_loss: 0.1}"
EXPERTS_IN_REPLICAS = ["mesh={data: 2, fsdp: 2, expert: 2, tensor: 2}", "micro_batch=2"]


def draw_layout(devices, rng):
    """Overrides for a mesh with at least three axes, on which a step takes several micro-batches."""
    mesh = {}
    while len(mesh) < 3 or mesh.get("tensor", 1) * mesh.get("context", 1) > 8:  # there are 8 heads
        axes = rng.choices(["data", "fsdp", "tensor", "context"], k=devices.bit_length() - 1)
        mesh = {axis: 2 ** axes.count(axis) for axis in axes}
    return [
        f"mesh={json.dumps({'fsdp': 1} | mesh)}",
        f"micro_batch={rng.choice([1, 3])}",
        f"sharding={{stream: {rng.choice(['[]', 'tensor'])}, state: {rng.choice(['[]', 'data'])}}}",
        f"model.remat={rng.choice(['none', 'matmuls', 'full'])}",
    ]


def first_step(overrides, devices, rows):
    """The loss, and for each tensor its update and its first moment, which is a tenth of its gradient."""
    programs = programs_of(*SETTINGS, f"batch_size={rows}", *overrides, devices=devices)
    assert devices == 1 or (programs.layout.mesh.size == devices and programs.sharding_plan.micro_batches > 1)
    shape, state = programs.config.stages().final, programs.initial_state()
    before = jax.tree.map(np.array, state["params"])
    batch = programs.batcher.place(*random_rows(*shape))
    state, metrics = jax.device_get(programs.compile_step(shape)(state, batch, programs.place_controls()))
    return metrics["loss"], [
        jax.tree.map(np.subtract, state["params"], before),
        state["opt_state"]["adam"].mu,
    ]


def compare_layouts(devices):
    rng, rows = random.Random(devices), 2 * devices
    layouts = [draw_layout(devices, rng) for _ in range(3)]
    compare_with_one(
        [], [SPLIT_VOCABULARY_IN_REPLICAS, *layouts] if devices == 16 else layouts, devices, rows
    )
    if devices == 16:
        compare_with_one([EXPERTS], [EXPERTS_IN_REPLICAS], devices, rows)


def compare_with_one(model, layouts, devices, rows):
    expected_loss, expected = first_step(model, 1, rows)

    def compare(path, ours, theirs):
        assert np.linalg.norm(ours - theirs) <= 2e-4 * np.linalg.norm(theirs), path

    for overrides in layouts:
        print(*model, *overrides, flush=True)
        loss, tensors = first_step([*model, *overrides], devices, rows)
        np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
        jax.tree.map_with_path(compare, tensors, expected)


@pytest.mark.many_devices
@pytest.mark.parametrize("devices", [16, 32])
def test_seeded_meshes_train_as_one_device_does(devices):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment["PJRT_NPROC"] = str(THREADS_PER_CPU_DEVICE * devices)
    command = [sys.executable, "-m", "tests.parallel.test_many_devices"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"The last of these failed:\n{done.stdout}\n{done.stderr[-3000:]}"
    assert done.stdout.count("mesh=") >= 3


if __name__ == "__main__":
    compare_layouts(jax.device_count())
