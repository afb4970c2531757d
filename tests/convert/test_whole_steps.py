"""`step_files` lists a series, and `is_whole` tells a finished step from one that is being written."""

import json

import numpy as np
import pytest
import safetensors.numpy

from yalm_jax.convert.history.series import is_whole, step_files

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.fixture
def step(tmp_path):
    torch = pytest.importorskip("torch")
    (folder := tmp_path / "checkpoint-5").mkdir()
    for name in SHARDS:
        safetensors.numpy.save_file({name: np.ones(40, np.float32)}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {n: n for n in SHARDS}}))
    torch.save({"a": torch.ones(40)}, folder / "optimizer.pt")
    torch.save({"a": torch.ones(40)}, folder / "rng.pth", _use_new_zipfile_serialization=False)
    return folder


def is_whole_now(folder):
    return is_whole(folder.parent, step_files(str(folder.parent))[5])


def test_a_file_that_is_cut_anywhere_is_not_whole(step):
    assert is_whole_now(step)
    for file in step.iterdir():
        content = file.read_bytes()
        for length in (0, len(content) // 2, len(content) - 1):
            file.write_bytes(content[:length])
            assert not is_whole_now(step), (file.name, length)
        file.write_bytes(content)


def test_a_missing_shard_is_noticed_with_or_without_the_index(step):
    files = step_files(str(step.parent))[5]
    (step / "optimizer.pt").unlink()
    assert not is_whole(step.parent, files)
    (step / SHARDS[1]).unlink()
    assert not is_whole_now(step)
    (step / "model.safetensors.index.json").unlink()
    assert not is_whole_now(step)


def test_the_ranks_of_one_step_are_no_series(tmp_path):
    for rank in ("00", "01"):
        (tmp_path / f"mp_rank_{rank}_model_states.pt").touch()
        (tmp_path / f"zero_pp_rank_0_mp_rank_{rank}_optim_states.pt").touch()
    assert step_files(str(tmp_path)) == {}
