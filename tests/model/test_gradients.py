"""Each tensor's bf16 gradient from the real step, against the fp32 values of Yandex's code."""

import json

import jax
import numpy as np
import optax
import pytest

from tests.model.helpers import from_release, load_case
from yalm_jax.config.curriculum import Shape
from yalm_jax.config.parse import load_config
from yalm_jax.model.specs import tensor_name
from yalm_jax.parallel.mesh import build_mesh
from yalm_jax.train.programs import TrainingPrograms

SHAPE = Shape(16, 24)
MAX_ERROR, MAX_SCALE_ERROR = 0.05, 0.02
"""For each tensor of each layer: the relative error, and how far its best-fitting scale is from 1."""


@pytest.mark.parametrize(
    ("case", "devices", "overrides"),
    [
        ("case_a", 1, []),
        ("case_b", 1, ["micro_batch=5", "model={scan: false, loss_chunk: 50}"]),
        ("case_a", 8, ["mesh={data: 2, fsdp: 2, tensor: 2}", "micro_batch=1", "model.remat=full"]),
        (
            "case_b",
            8,
            ["zero1", "mesh.tensor=2", "sharding.stream=tensor", "micro_batch=2", "model.scan=false"],
        ),
    ],
    ids=str,
)
def test_every_bf16_gradient_is_near_yandexs(case, devices, overrides):
    options, weights, expected = load_case(case)
    settings = f"model={json.dumps(options)}", "curriculum=[]", "seq_len=24"
    config = load_config("tiny", [*settings, *overrides])
    keeps_gradient = optax.trace(decay=0)
    mesh = build_mesh(config.mesh, jax.devices()[:devices])
    programs = TrainingPrograms(config, mesh, optimizer=keeps_gradient)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, programs.abstract_state["params"])
    state = programs.state_around(jax.device_put(from_release(weights, options["layers"]), shardings))
    rows = np.tile(expected["tokens"], (SHAPE.batch_size // 2, 1)).astype(np.int32)
    has_target = np.broadcast_to(np.arange(SHAPE.seq_len) < SHAPE.seq_len - 1, SHAPE)
    batch = programs.batcher.place(rows, np.roll(rows, -1, axis=1), has_target)
    state, metrics = jax.device_get(programs.compile_step(SHAPE)(state, batch, programs.place_controls()))

    errors, scale_errors = {}, {}

    def compare(path, spec, ours, theirs):
        layers = zip(ours, theirs, strict=True) if spec.stacked else [(ours, theirs)]
        for index, (our, their) in enumerate(layers):
            name = f"{tensor_name(path)} {index}"
            errors[name] = np.linalg.norm(our - their) / np.linalg.norm(their)
            scale_errors[name] = abs(np.vdot(our, their) / np.vdot(their, their) - 1)

    golden = from_release(expected, options["layers"])
    jax.tree.map_with_path(compare, programs.specs, state["opt_state"]["custom"].trace, golden)
    assert metrics["loss"] == pytest.approx(expected["loss"], rel=2e-3)
    assert not {name: error for name, error in errors.items() if not error < MAX_ERROR}
    assert not {name: error for name, error in scale_errors.items() if not error < MAX_SCALE_ERROR}
    assert np.median(list(errors.values())) > 1e-3  # or the step did not run in bf16
