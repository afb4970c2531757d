"""A step whose collectives deadlock on CPUs, with too few threads or if it is loaded from the cache. That
aborts the process, so the steps run in a subprocess of this file.
"""

import os
import subprocess
import sys

from tests.helpers import ROOT, programs_of, random_rows
from yalm_jax.config.curriculum import Shape
from yalm_jax.parallel.mesh import split_cpu

# Some of the thermometers' reductions over the context do not depend on the loop over the layers.
SETTINGS = (
    *("precision=fp32", "curriculum=[]", "batch_size=8", "seq_len=16", "optimizer={eps: 1e-4, warmup: 0}"),
    "model={family: llama, kv_heads: 2, head_size: 16, qk_norm: true, z_loss: 1e-2, rotary_scale: 8}",
    *("optimizer.name=muon", "mesh={fsdp: 1, tensor: 4, context: 2}", "model.remat=full"),
)
SHAPE, STEPS = Shape(8, 16), 30


def take_steps():
    split_cpu(8)
    programs = programs_of(*SETTINGS, devices=8)
    step, state = programs.compile_step(SHAPE), programs.initial_state()
    batch, controls = programs.batcher.place(*random_rows(*SHAPE)), programs.place_controls()
    for _ in range(STEPS):
        state, metrics = step(state, batch, controls)
        print(float(metrics["loss"]))


def test_the_steps_finish_and_their_program_stays_out_of_the_cache(tmp_path):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    for name in ("PJRT_NPROC", "JAX_NUM_CPU_DEVICES"):
        environment.pop(name, None)
    command = [sys.executable, "-m", "tests.parallel.test_collective_order"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert len(done.stdout.split()) == STEPS
    cached = {file.name.partition("-")[0] for file in tmp_path.iterdir()}
    assert ("jit__initialize" in cached, "jit__step" in cached) == (True, False)


if __name__ == "__main__":
    take_steps()
