"""A made-up trainer that saves as transformers' does, and ways to look at the history that is made of it."""

import json
import shutil

import numpy as np
import safetensors.numpy

from tests.excp.helpers import history
from yalm_jax.convert.history.original import export_original
from yalm_jax.excp.format.steps import list_steps

SHAPES = {"up": (64, 72), "down": (72, 64)}
RUN, OTHER_RUN = history(9, shapes=SHAPES), history(9, seed=1, shapes=SHAPES)
FILES = ("model.safetensors", "optimizer.safetensors", "trainer_state.json")


def save(output, step, run=RUN, files=FILES):
    """Writes in place, as `torch.save` does, so that a hard link sees the change."""
    adam = run[step]["opt_state"][0]
    moments = {f"{name}.exp_avg": adam.mu[name] for name in SHAPES}
    moments |= {f"{name}.exp_avg_sq": adam.nu[name] for name in SHAPES}
    parts = [*map(safetensors.numpy.save, (run[step]["params"], moments)), json.dumps({"at": step}).encode()]
    (folder := output / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
    for name, content in zip(FILES, parts, strict=True):
        if name in files:
            (folder / name).write_bytes(content)
    return folder


def delete(output, *steps):
    for step in steps:
        shutil.rmtree(output / f"checkpoint-{step}")


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def steps_of(folder):
    return [number for number, step in list_steps(str(folder)).items() if step.is_committed()]


def exact_steps(folder):
    return sorted(int(path.parts[-4]) for path in folder.glob("*[0-9]/default/exact/manifest"))


def exported(folder, step, scratch):
    shutil.rmtree(out := scratch / "exported", ignore_errors=True)
    list(export_original([list_steps(str(folder))[step]], str(out)))
    return contents(out / f"checkpoint-{step}")


def assert_holds(folder, runs, scratch, exact=None):
    """The history has just these steps, each from its run. `exact` ones, or the newest, are bit for bit."""
    exact = [max(runs)] if exact is None else exact
    assert (steps_of(folder), exact_steps(folder)) == (sorted(runs), exact)
    for step, run in runs.items():
        back, true = exported(folder, step, scratch), contents(save(scratch / "true", step, run))
        assert back.keys() == true.keys()
        assert (back == true) == (step in exact)
        for name, weight in safetensors.numpy.load(back[FILES[0]]).items():
            assert np.linalg.norm(weight - run[step]["params"][name]) <= 0.0151 * np.linalg.norm(weight)
