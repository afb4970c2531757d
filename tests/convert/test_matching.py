"""Each slot of moments finds its weight, in time and memory that are linear in their count."""

from pathlib import Path

import numpy as np
import pytest

from yalm_jax.convert.history import matching, naming
from yalm_jax.convert.history.tensors import StoredTensor

FP32 = np.dtype("f4")


def unread(name, file="model.pt"):
    return StoredTensor.at(Path(file), name, 0, FP32, (8,))


def experts(folder, count, frozen=0):
    """The weights before and after a step along their momenta, and those. The first few do not move."""
    before, momenta = np.random.default_rng(0).standard_normal((2, count, 128), np.float32)
    momenta[:frozen] = 0
    np.stack([before, before - 0.1 * momenta, momenta]).tofile(file := folder / "tensors")
    return (
        {
            f"expert{n}": StoredTensor.at(file, "", 512 * (part * count + n), FP32, (128,))
            for n in range(count)
        }
        for part in range(3)
    )


def test_many_files_with_the_same_names_get_short_distinct_ones(tmp_path):
    np.arange(2008, dtype=FP32).tofile(file := tmp_path / "rank_0.pt")
    tensors = [StoredTensor.at(file, "w", 4 * n, FP32, (8,)) for n in range(2000)]
    found = naming.sort_tensors(tensors, None).weights
    assert list(found.values()) == tensors
    assert list(found)[:3] == ["w", "rank_:w", "rank_:rank_:w"]
    assert max(map(len, found)) < 100


@pytest.mark.parametrize(("count", "shuffled", "frozen"), [(32, 32, 0), (400, 16, 0), (400, 16, 96)])
def test_numbered_slots_find_their_experts_by_direction(tmp_path, monkeypatch, count, shuffled, frozen):
    monkeypatch.setattr(matching, "SLOTS", 16)
    earlier, weights, momenta = experts(tmp_path, count, frozen)
    order = np.random.default_rng(1).permuted(np.arange(frozen, count).reshape(-1, shuffled), axis=1).flat
    expected = {f"state.{slot}": f"expert{n}" for slot, n in enumerate(order)}
    slots = {slot: {"first": momenta[name]} for slot, name in expected.items()}
    step = naming.Sorted(dict(sorted(weights.items())), slots, {}, {})  # in a safetensors file's order
    assert matching.match_slots(step, lambda: earlier) == expected


@pytest.mark.parametrize("prefix", ["", "model.", "module."])
def test_named_slots_find_their_weights_without_reading_any(prefix):
    names = ["1.w", "11.w", "layers.1.w", "norm.weight", "layers.1.norm.weight"]
    tensors = [unread(prefix + name) for name in names] + [unread(f"ema.{prefix}{name}") for name in names]
    tensors += [unread(f"optimizer.state.{name}.exp_avg") for name in reversed(names)]
    matches = matching.match_slots(naming.sort_tensors(tensors, None), lambda: pytest.fail("it was read"))
    assert matches == {f"optimizer.state.{name}": prefix + name for name in names}
