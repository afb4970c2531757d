"""`yalm ckpt compress` on what FSDP, OLMo-core, Megatron and DeepSpeed wrote on two and three processes.

`scripts/bench/compression/sharded_samples.py` made the samples.
"""

import hashlib
import json
import os
import pickle
import shutil
import sys

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from tests.excp.helpers import restore
from tests.helpers import ROOT, assert_same_bits, flip_byte
from yalm_jax.convert.history import formats, record, writing
from yalm_jax.convert.history.layout import UnknownLayoutError
from yalm_jax.convert.history.series import is_whole, step_files
from yalm_jax.convert.history.tensors import Parts, StoredTensor, flat_parts
from yalm_jax.errors import UserError

MEGATRON = ["megatron", "megatron-reshardable", "megatron-0.12"]
LAYOUTS = ["fsdp", "olmo", *MEGATRON, "zero1", "zero2", "zero3"]
ZERO_FILE = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    shutil.unpack_archive(ROOT / "tests/data/frozen/sharded_samples.tar.xz", folder, filter="data")
    return folder


@pytest.fixture
def copy_of(samples, tmp_path):
    return lambda layout: shutil.copytree(samples / layout, tmp_path / layout)


def files_in(folder):
    return sorted(file for file in folder.rglob("*") if file.is_file())


def steps_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in files_in(folder) if path.parent != folder
    }


def round_trip(yalm, source, out, *options):
    yalm("ckpt", "compress", source, "--out", out / "chain", "--exact=0", *options)
    yalm("ckpt", "export", out / "chain", "--out", out / "back", "--format=original", "--steps=all")
    return out / "chain", out / "back"


def lossless_state(yalm, source, out, step):
    yalm("ckpt", "compress", source, "--out", out, "--codec=lossless")
    return restore(out, step)


def digest(values):
    return hashlib.sha256(np.asarray(values).tobytes()).hexdigest()[:8]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tensors_are_joined_as_their_library_joins_them(yalm, samples, tmp_path, monkeypatch, layout):
    monkeypatch.setitem(sys.modules, "torch", None)  # so that importing it fails
    monkeypatch.setattr(writing, "BLOCK_ENTRIES", 50)
    chain, back = round_trip(yalm, samples / layout, tmp_path, "--codec=lossless")
    assert steps_in(back) == steps_in(samples / layout)
    prefix = {"fsdp": "model.", "olmo": "model.", "zero": "module.", "mega": ""}[layout[:4]]
    for step in (4, 8):
        expected = json.loads((samples / f"{layout.partition('-')[0]}-{step}.json").read_text())
        if (layout, step) == ("megatron", 4):  # both tensor-parallel ranks have the norms in their buckets
            expected = {name: digests for name, digests in expected.items() if "norm" not in name}
        state = restore(chain, step)
        trees = state["params"], state["opt_state"]["mu"], state["opt_state"]["nu"]
        found = {name.removeprefix(prefix): [digest(tree[name]) for tree in trees] for name in trees[1]}
        if layout == "megatron-0.12":
            # It trained a little differently. But only masters that are joined rightly round to the weights,
            # which would otherwise be stored too.
            found, expected = set(found), set(expected)
        assert found == expected
        assert "other" not in state
        frozen = {"module.model.layers.0.self_attn.k_proj.weight"} if layout.startswith("zero") else set()
        assert trees[0].keys() - trees[1].keys() == frozen


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_change_in_the_ranks_keeps_the_chain(yalm, samples, tmp_path, layout):
    chain, back = round_trip(yalm, samples / layout, tmp_path)
    listed = json.loads(yalm("ckpt", "ls", chain, "--json").out)["checkpoints"]
    assert [one["kind"] for one in listed] == ["key", "delta"]
    # Reading the export checks its checksums, and takes a 16-bit tensor for a copy only if it is one.
    true, exported = (
        lossless_state(yalm, one, tmp_path / f"of-{one.name}", 8) for one in (samples / layout, back)
    )
    assert exported["params"].keys() == true["params"].keys()
    assert_same_bits(exported["params"], restore(chain, 8)["params"])
    errors = [
        np.linalg.norm(exported["params"][name] - weight) / np.linalg.norm(weight)
        for name, weight in true["params"].items()
        if weight.dtype == np.float32 and weight.size > 50
    ]
    assert 0 < min(errors) <= max(errors) < 0.015


def test_only_frames_that_take_much_room_earn_a_warning(yalm, copy_of, tmp_path):
    source = copy_of("olmo")
    assert "stored exactly" not in yalm("ckpt", "compress", source, "--out", tmp_path / "chain").err
    for step in source.iterdir():
        (step / "replay").write_bytes(np.random.default_rng(list(step.name.encode())).bytes(100_000))
    assert "stored exactly" in yalm("ckpt", "compress", source, "--out", tmp_path / "large").err


def test_pytorch_loads_an_export_in_which_tied_weights_are_still_equal(yalm, samples, tmp_path):
    torch = pytest.importorskip("torch")
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    chain, back = round_trip(yalm, samples / "fsdp", tmp_path)
    dcp_to_torch_save(back / "checkpoint-8/pytorch_model_fsdp_0", tmp_path / "whole.pt")
    loaded = {f"model.{name}": w.numpy() for name, w in torch.load(tmp_path / "whole.pt")["model"].items()}
    assert_same_bits(loaded.pop("model.lm_head.weight"), loaded["model.model.embed_tokens.weight"])
    assert_same_bits(loaded, restore(chain, 8)["params"])


def test_a_trainers_two_16_bit_copies_come_back_as_the_rounding_of_the_masters(yalm, samples, tmp_path):
    torch = pytest.importorskip("torch")

    def module(folder):
        with torch.serialization.safe_globals([set]):
            saved = torch.load(folder / "mp_rank_00_model_states.pt")["module"]
        return {
            name: w.float().numpy().astype(bfloat16) for name, w in saved.items() if "lm_head" not in name
        }

    for step in (4, 8):
        inner = tmp_path / f"run/checkpoint-{step}/global_step{step}"
        shutil.copytree(samples / "zero2" / inner.name, inner)
        safetensors.numpy.save_file(module(inner), inner.parent / "model.safetensors")
    chain, back = round_trip(yalm, tmp_path / "run", tmp_path)
    masters = restore(chain, 8)["params"]
    rounded = {name.removeprefix("module."): np.asarray(w).astype(bfloat16) for name, w in masters.items()}
    assert_same_bits(module(back / "checkpoint-8/global_step8"), rounded)
    assert_same_bits(safetensors.numpy.load_file(back / "checkpoint-8/model.safetensors"), rounded)
    assert digest(rounded["model.embed_tokens.weight"]) != digest(module(inner)["model.embed_tokens.weight"])


def test_a_copy_that_differs_from_its_masters_is_kept(yalm, copy_of, tmp_path):
    source = copy_of("zero3")
    name, weight = "model.embed_tokens.weight", np.ones((37, 10), bfloat16)
    safetensors.numpy.save_file({name: weight}, source / "global_step8/model.safetensors")
    assert steps_in(round_trip(yalm, source, tmp_path, "--codec=lossless")[1]) == steps_in(source)


def test_stage_3s_fragments_of_a_frozen_weight_make_up_what_stage_2_saves_whole(yalm, samples, tmp_path):
    whole, joined = (
        lossless_state(yalm, samples / layout, tmp_path / layout, 8)["params"]
        for layout in ("zero2", "zero3")
    )
    assert_same_bits(*(one["module.model.layers.0.self_attn.k_proj.weight"] for one in (whole, joined)))


def test_the_probe_looks_for_a_config_above_the_shards(yalm, copy_of, tmp_path):
    for step in (source := copy_of("fsdp")).iterdir():
        (step / "config.json").write_text('{"model_type": "mamba"}')
    assert "mamba" in yalm("ckpt", "compress", source, "--out", tmp_path / "chain").err


def test_a_step_whose_optimizer_was_deleted_is_its_weights_alone(yalm, copy_of, tmp_path):
    source = copy_of("zero2")
    for file in source.glob("*/*optim_states.pt"):
        file.unlink()
    weights = restore(round_trip(yalm, source, tmp_path)[0], 8)["params"]
    assert [weight.dtype for weight in weights.values()] == [bfloat16] * 11


def test_each_tensor_parallel_rank_of_deepspeed_has_its_own_masters(yalm, copy_of, tmp_path):
    source = copy_of("zero2")
    for file in source.glob("*/*mp_rank_00*"):
        shutil.copy(file, file.with_name(file.name.replace("mp_rank_00", "mp_rank_01")))
    state = lossless_state(yalm, source, tmp_path / "chain", 8)
    assert len(state["params"]) == 22
    for tree in (state["params"], state["opt_state"]["nu"]):
        assert_same_bits(tree["module.mp_rank_01.model.norm.weight"], tree["module.model.norm.weight"])


def test_odd_tensors_and_objects_come_back_and_no_code_runs(yalm, tmp_path):
    torch = pytest.importorskip("torch")
    import torch.distributed.checkpoint as dcp

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.manual_seed(0)
    model = {"turned": torch.randn(40, 30).T, "plain": torch.randn(30, 40), "empty": torch.ones(0, 3)}
    model |= {
        "counts": torch.arange(50),
        "z": torch.ones(40) * 1j,
        "fp8": torch.ones(40).to(torch.float8_e4m3fn),
    }
    for step in (1, 2):
        model["turned"] += 0.05 * torch.randn(30, 40)
        state = {"model": model, "losses": torch.randn(50), "loader": Trap()}
        with pytest.warns(UserWarning, match="single process"):
            dcp.save(state, checkpoint_id=tmp_path / f"run/step-{step}", no_dist=True)
    chain, back = round_trip(yalm, tmp_path / "run", tmp_path)
    assert restore(chain, 2)["params"].keys() == {"model.turned", "model.plain"}
    loaded = {"model": {name: torch.zeros_like(w) for name, w in model.items()}, "losses": torch.zeros(50)}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(loaded, checkpoint_id=back / "step-2", no_dist=True)
    assert 0 < (loaded["model"]["turned"] - model["turned"]).norm() < 0.015 * model["turned"].norm()
    assert all(torch.equal(loaded["model"][name], model[name]) for name in ("plain", "counts", "z"))
    assert torch.equal(loaded["losses"], state["losses"])

    (tmp_path / "run/step-1/.metadata").write_bytes(pickle.dumps(Trap()))
    assert "is damaged" in yalm("ckpt", "compress", tmp_path / "run", "--out", tmp_path / "bad", code=1).err
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("layout", ["fsdp", "megatron", "zero2", "zero3"])
def test_a_step_without_all_of_each_ranks_file_is_not_whole(copy_of, layout):
    source = copy_of(layout)
    files = step_files(str(source))[8]
    assert is_whole(source, files)
    for path in (path for path in files if not path.endswith((".json", "common.pt"))):
        content = (source / path).read_bytes()
        (source / path).write_bytes(content[:-1])
        assert not is_whole(source, files), path
        (source / path).unlink()
        assert not is_whole(source, step_files(str(source))[8]), path
        (source / path).write_bytes(content)


def test_a_fresh_step_of_fewer_ranks_is_taken(yalm, copy_of, tmp_path):
    source = copy_of("zero3")
    (source / "global_step4").rename(source / "global_step12")
    for file in files_in(source):
        file.touch()
    assert "Compressed step 12" in yalm("ckpt", "compress", source, "--out", tmp_path / "chain").out


@pytest.mark.parametrize(
    ("layout", "pattern", "harm", "message"),
    [
        ("olmo", "step4/*/.metadata", os.remove, "copied without the files that begin with a dot"),
        ("olmo", "step4/*/__1_0.distcp", os.remove, "__1_0.distcp is missing"),
        ("olmo", "step4/*/__0_0.distcp", lambda file: os.truncate(file, 99), "__0_0.distcp is cut short"),
        ("zero2", f"*4/{ZERO_FILE.format(1)}", os.remove, "lacks rank 1's file"),
        ("zero2", f"*4/{ZERO_FILE.format(0)}", flip_byte, "fails its checksum"),
        (
            "zero2",
            f"*4/{ZERO_FILE.format(1)}",
            lambda file: shutil.copy(file, file.with_name(ZERO_FILE.format(2))),
            "was not saved by 3 ranks",
        ),
    ],
)
def test_a_damaged_step_is_refused(yalm, copy_of, tmp_path, layout, pattern, harm, message):
    source = copy_of(layout)
    harm(next(source.glob(pattern)))
    assert message in yalm("ckpt", "compress", source, "--out", tmp_path / "out", code=1).err


def replace_in(file, old, new):
    file.write_bytes(file.read_bytes().replace(old, new))


def beside(name):
    return lambda step: shutil.copy(next(step.glob("*.pt")), step / name)


@pytest.mark.parametrize(
    ("layout", "change", "name"),
    [
        ("zero1", beside("layer_01-model_00-model_states.pt"), "pipeline parallelism"),
        ("zero1", beside("layer_0_expert_1_mp_rank_00_model_states.pt"), "expert parallelism"),
        ("megatron", beside("distrib_optim.pt"), "legacy distributed optimizer"),
        ("megatron", lambda step: replace_in(step / "metadata.json", b"torch_dist", b"zarr"), "Zarr"),
        ("megatron", lambda step: replace_in(step / ".metadata", b"0.param", b"0.paran"), "flat buckets"),
        ("megatron", lambda step: (step / ".metadata").rename(step / "__0.metadata"), "for each rank"),
    ],
)
def test_a_layout_that_cannot_be_read_is_named_and_can_be_stored_exactly(
    yalm, copy_of, tmp_path, layout, change, name
):
    source = copy_of(layout)
    change(min(source.glob("*/")))
    said = " ".join(yalm("ckpt", "compress", source, "--out", tmp_path / "out", code=1).err.split())
    assert name in said
    assert "give --codec lossless" in said
    assert steps_in(round_trip(yalm, source, tmp_path, "--codec=lossless")[1]) == steps_in(source)


@pytest.mark.filterwarnings("ignore:.*single process")
def test_chunks_in_other_encodings_are_refused_by_name(tmp_path):
    torch = pytest.importorskip("torch")
    from torch.distributed.checkpoint import _extension, filesystem, save

    encodings = {
        "compressed": {"_extensions": [_extension.ZStandard()]},
        "safetensors inside": {"serialization_format": filesystem.SerializationFormat.SAFETENSORS},
    }
    for number, (name, options) in enumerate(encodings.items()):
        writer = filesystem.FileSystemWriter(folder := tmp_path / str(number), **options)
        save({"w": torch.ones(9, 9), "step": 3}, storage_writer=writer, no_dist=True)
        with pytest.raises(UnknownLayoutError, match=name):
            formats.lay_out(files_in(folder))


@pytest.mark.parametrize(
    "part", [[99, 0, 0, 10], [-1, 0, 0, 10], [0, 10**12, 0, 10], [0, 0, 0, 11], [0, 0, 5, 5], [0, 0, 0]]
)
def test_a_record_whose_part_lies_nowhere_exports_nothing(yalm, samples, tmp_path, monkeypatch, part):
    def pack(*arguments, sound=record.pack):
        content = json.loads(sound(*arguments).tobytes())
        next(one for one in content["tensors"] if "norm" in one["path"][-1])["parts"] = [part]
        return np.frombuffer(json.dumps(content).encode(), np.uint8)

    monkeypatch.setattr(record, "pack", pack)
    yalm("ckpt", "compress", samples / "zero3", "--out", tmp_path / "chain", "--codec=lossless")
    said = yalm("ckpt", "export", tmp_path / "chain", "--out", tmp_path / "back", "--format=original", code=1)
    assert "is damaged" in said.err
    assert not files_in(tmp_path / "back")


def test_masters_that_do_not_fit_the_listed_shapes_are_refused(copy_of):
    torch = pytest.importorskip("torch")
    for step in (copy_of(layout) / "global_step4" for layout in ("zero2", "zero3")):
        file = min(step.glob("*model_states.pt"))
        with torch.serialization.safe_globals([set]):
            content = torch.load(file)
        content["param_shapes"][0].popitem()
        torch.save(content, file)
        with pytest.raises(UserError, match="do not match its param_shapes"):
            formats.lay_out(files_in(step))


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@given(st.sampled_from(MEGATRON), st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), max_size=2))
def test_any_damaged_metadata_reads_or_is_refused(samples, layout, changes):
    file = samples / layout / "iter_0000004/.metadata"
    content = bytearray(sound := file.read_bytes())
    for place, byte in changes:
        content[int(place * len(content))] = byte
    file.write_bytes(content)
    try:
        tensors = formats.lay_out(files_in(file.parent)).tensors
        assert all(tensor.map().shape == tensor.shape for tensor in tensors)
    except UserError as error:
        assert changes
        assert file.parent.name in str(error)  # noqa: PT017
    finally:
        file.write_bytes(sound)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4).map(tuple), st.data())
def test_any_stretches_of_a_flat_tensor_make_it_up(tmp_path_factory, shape, data):
    values, whole = np.arange(np.prod(shape), dtype=np.float32), tuple((0, size) for size in shape)
    values.tofile(file := tmp_path_factory.getbasetemp() / "flat")
    edges = sorted([0, values.size, *data.draw(st.lists(st.integers(0, values.size), max_size=4))])
    stretches = map(range, edges, edges[1:])
    parts = Parts(part for one in stretches for part in flat_parts(file, 4 * one.start, 4, whole, one))
    box = tuple((data.draw(st.integers(0, size - 1)), size) for size in shape)
    read = StoredTensor(file, "", values.dtype, shape, parts).read(box)
    np.testing.assert_array_equal(read, values.reshape(shape)[tuple(slice(*span) for span in box)])


@pytest.mark.parametrize("version", [1, 2])
def test_a_frozen_history_exports_as_it_did(yalm, tmp_path, version):
    shutil.unpack_archive(ROOT / f"tests/data/frozen/files_v{version}.zip", tmp_path)
    yalm(
        "ckpt", "export", tmp_path / "history", "--out", tmp_path / "back", "--format=original", "--steps=all"
    )
    assert steps_in(tmp_path / "back") == steps_in(tmp_path / "expected")
