"""What `yalm ckpt ls` says of each tensor, against the tensors themselves."""

import json
import re

import numpy as np
import pytest

from tests.excp.helpers import history, restore, save_all
from tests.helpers import ROOT
from yalm_jax import excp

STATES = history(3)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    save_all(folder := tmp_path_factory.mktemp("tensors"), STATES, excp.Chain(exact=1))
    return folder


def listed(yalm, folder, *options):
    entries = json.loads(yalm("ckpt", "ls", folder, "--json", *options).out)["checkpoints"]
    return {(entry["step"], entry["item"]): entry for entry in entries}


def distances(others, true):
    return {
        f"params/{name}": np.linalg.norm(others["params"][name] - weight) / np.linalg.norm(weight)
        for name, weight in true["params"].items()
    }


def test_the_error_is_the_worst_tensors(yalm, chain):
    errors = distances(restore(chain, 2), STATES[2])
    worst, entry = max(errors, key=errors.get), listed(yalm, chain)[2, "default"]
    assert (entry["worst_tensor"], entry["error"]) == (worst, pytest.approx(errors[worst], rel=0.01))
    assert entry["tensors"] is None
    assert re.search(rf"\n +2 +default .* {entry['error']:.1%} ", yalm("ckpt", "ls", chain).out)


def test_each_tensors_error_stands_beside_its_change(yalm, chain):
    tensors = listed(yalm, chain, "--tensors")[2, "default"]["tensors"]
    errors, changes = ({one["name"]: one[key] for one in tensors} for key in ("error", "change"))
    assert errors == pytest.approx(distances(restore(chain, 2), STATES[2]), rel=0.01)
    assert changes == pytest.approx(distances(STATES[1], STATES[2]), rel=0.1)
    shown = yalm("ckpt", "ls", chain, "--tensors").out.partition("Step 2, item default:\n")[2]
    assert [line.split() for line in shown.splitlines()[1 : 1 + len(errors)]] == [
        [f"{errors[name]:.2%}", f"{changes[name]:.2%}", name] for name in errors
    ]


def test_an_exact_copy_has_no_error(yalm, chain):
    entry = listed(yalm, chain, "--tensors")[3, "default/exact"]
    assert (entry["error"], entry["worst_tensor"]) == (0, None)
    assert [tensor["error"] for tensor in entry["tensors"]] == [0] * 5


@pytest.mark.parametrize("name", ["tiled_v1", "chain_v2"])
def test_the_pooled_error_of_an_earlier_format_is_not_shown(yalm, name):
    folder = ROOT / "tests/data/frozen" / name  # step 2 of each has one in its manifest
    entry = listed(yalm, folder, "--tensors")[2, "default"]
    assert (entry["error"], entry["worst_tensor"]) == (None, None)
    assert {(tensor["error"], tensor["change"]) for tensor in entry["tensors"]} <= {(None, None), (0, None)}
    assert "The worst tensor" not in yalm("ckpt", "ls", folder, "--tensors").out
