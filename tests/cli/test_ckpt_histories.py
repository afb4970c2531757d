"""`yalm ckpt compress` on what other trainers wrote, and `--format original` back again."""

import argparse
import json
import os
import shutil
import tracemalloc

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

from tests.excp.helpers import NEAR, history, restore, sharded, weight_error
from tests.helpers import assert_same_bits, fingerprint, flip_byte
from yalm_jax.convert.history import series
from yalm_jax.excp.tools import compress

STATES = history(3)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def round_trip(yalm, source, *options):
    before, out = fingerprint(source), source.with_name(f"{source.name}-{len(options)}")
    yalm("ckpt", "compress", source, "--out", out / "chain", "--exact=0", *options)
    yalm("ckpt", "export", out / "chain", "--out", out / "back", "--format=original", "--steps=all")
    assert fingerprint(source) == before
    return out / "chain", out / "back"


def test_the_real_trainer_resumes_from_an_export(yalm, tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    rows = [
        {"input_ids": (row := (torch.arange(16) * (n % 7 + 1) + n) % 96), "labels": row} for n in range(400)
    ]

    class Trainer(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            self.model.save_pretrained(output_dir, max_shard_size="200KB")
            torch.save(self.args, f"{output_dir}/training_args.bin")

    def train(folder, resume=None):
        torch.manual_seed(0)
        sizes = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=96, tie_word_embeddings=True, **sizes)
        )
        options = {"max_steps": 40, "save_steps": 10, "learning_rate": 2e-3, "use_cpu": True, "report_to": []}
        trainer = Trainer(model, transformers.TrainingArguments(folder, **options), train_dataset=rows)
        trainer.train(resume_from_checkpoint=resume)
        return trainer, float(model(**transformers.default_data_collator(rows[:64])).loss.detach())

    trainer, true_loss = train(source := tmp_path / "run")
    assert len(list(source.glob("checkpoint-10/*.safetensors"))) > 1
    lossless, back = round_trip(yalm, source, "--codec=lossless")
    assert contents(back) == contents(source)
    # Each moment lies under the name of its own weight, although the files do not say which that is.
    assert_same_bits(
        restore(lossless, 40)["opt_state"]["nu"],
        {
            name: trainer.optimizer.state[w]["exp_avg_sq"].numpy()
            for name, w in trainer.model.named_parameters()
        },
    )

    chain, back = round_trip(yalm, source)
    original, exported = contents(source), contents(back)
    changed = {os.path.basename(path) for path in original if original[path] != exported[path]}
    assert {name for name in changed if not name.endswith(".safetensors")} == {"optimizer.pt"}
    last = json.loads(yalm("ckpt", "ls", chain, "--json").out)["checkpoints"][-1]
    assert last["state_bytes"] / last["bytes"] > 30

    assert train(tmp_path / "resumed", back / "checkpoint-20")[1] == pytest.approx(true_loss, rel=0.1)


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_files_with_objects_views_and_ties_run_no_code(yalm, tmp_path, is_zip):
    torch = pytest.importorskip("torch")

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (source := tmp_path / "files").mkdir()
    for step, state in STATES.items():
        adam, model = state["opt_state"][0], {name: torch.tensor(w) for name, w in state["params"].items()}
        slots = [{"exp_avg": torch.tensor(adam.mu[n]), "exp_avg_sq": torch.tensor(adam.nu[n])} for n in model]
        flat = torch.arange(400.0) * step - 200
        model |= {
            "tied": model["matrix"],
            "turned": model["odd"].clone().T,
            "half": flat[200:],
            "every": flat[:200:2],
        }
        rest = {
            "args": argparse.Namespace(lr=0.1),
            "rare": torch.ones(9).to(torch.float8_e4m3fn),
            "z": torch.ones(2) * 1j,
        }
        content = {"model": model, "optimizer": {"state": dict(enumerate(slots))}, **(rest if is_zip else {})}
        options = {"_use_new_zipfile_serialization": is_zip}
        torch.save(content, source / f"GPT2-step={step}00-loss0.{9 - step}.PT", **options)
        torch.save([Trap(), np.arange(3)], source / f"rng_{step}00.pth", **options)
    assert contents(round_trip(yalm, source, "--codec=lossless")[1]) == contents(source)
    chain, back = round_trip(yalm, source)
    assert not (tmp_path / "sprung").exists()

    loaded = torch.load(back / "GPT2-step=300-loss0.6.PT", weights_only=False)
    assert 0.05 < weight_error({"params": loaded["model"]}, STATES[3]) < NEAR
    assert loaded["model"]["tied"].data_ptr() == loaded["model"]["matrix"].data_ptr()
    assert not loaded["optimizer"]["state"][1]["exp_avg"].any()
    assert restore(chain, 300)["opt_state"]["nu"]["model.stack"].shape == (2, 128, 128)
    yalm("ckpt", "compress", back, "--out", tmp_path / "again")  # which checks the new checksums

    if is_zip:
        flip_byte(source / "GPT2-step=200-loss0.7.PT")
        assert "fails its checksum" in yalm("ckpt", "compress", source, "--out", tmp_path / "bad", code=1).err


def save_weights(source, states):
    source.mkdir(exist_ok=True)
    for step, state in states.items():
        safetensors.numpy.save_file(state["params"], source / f"{step}.safetensors", {"format": "pt"})
    return source


def test_weights_alone_in_bf16_and_a_series_that_goes_on(yalm, tmp_path):
    states = history(4, dtype=jax.numpy.bfloat16)
    source = save_weights(tmp_path / "weights", {1: states[1], 2: states[2]})
    (source / "README.md").write_text("notes")
    assert (
        "stay only in the source: README.md"
        in yalm("ckpt", "compress", source, "--out", tmp_path / "out").err
    )
    (source / "1.safetensors").unlink()
    save_weights(source, {3: states[3], 4: states[4]})
    said = yalm("ckpt", "compress", source, "--out", tmp_path / "out", "--exact=0").out
    assert said.count("Compressed step") == 2

    arguments = "ckpt", "export", tmp_path / "out", "--out", tmp_path / "back", "--format=original"
    yalm(*arguments)
    assert os.listdir(tmp_path / "back") == ["4.safetensors"]
    exported = safetensors.numpy.load_file(tmp_path / "back/4.safetensors")
    assert 0.05 < weight_error({"params": exported}, states[4]) < NEAR
    assert "already holds 4.safetensors" in yalm(*arguments, code=1).err
    save_weights(source, {3: states[1]})
    assert "step 3 from elsewhere" in yalm("ckpt", "compress", source, "--out", tmp_path / "out", code=1).err


def test_a_step_that_is_being_written_and_a_folder_that_is_none_are_left(yalm, tmp_path):
    for step in STATES:
        save_weights(folder := tmp_path / f"checkpoint-{step}", {0: STATES[step]})
        if step < 3:
            (folder / "trainer_state.json").write_text("{}")
    (tmp_path / "2024").mkdir()
    (tmp_path / "2024/notes.txt").touch()
    arguments = "ckpt", "compress", tmp_path, "--out", tmp_path.with_suffix(".out")
    assert "Step 3 is still being written" in yalm(*arguments).err
    (folder / "trainer_state.json").write_text("{}")
    assert yalm(*arguments).out.startswith("Compressed step 3.")


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("epoch=02-val_loss=0.32.ckpt", 2),
        ("epoch=1-Step=500.ckpt", 500),
        ("gpt2_fp16_300-00001-of-00002.safetensors", 300),
        ("model-00001-of-00002.safetensors", None),
    ],
)
def test_the_step_in_a_files_name(name, step):
    assert series._number_in(name) == step


def test_moments_under_other_names_are_named_by_their_prefixes(yalm, tmp_path):
    def flat(state):
        trees = {"w": state["params"], "m": state["opt_state"][0].mu, "v": state["opt_state"][0].nu}
        return {"params": {f"{root}.{name}": x for root, tree in trees.items() for name, x in tree.items()}}

    source = save_weights(tmp_path / "flat", {step: flat(state) for step, state in STATES.items()})
    guessed = safetensors.numpy.load_file(round_trip(yalm, source)[1] / "3.safetensors")
    assert_same_bits(guessed["v.stack"], STATES[3]["opt_state"][0].nu["stack"])
    chain, _ = round_trip(yalm, source, "--weights=w", "--first-moment=m", "--second-moment=v")
    assert not restore(chain, 3)["opt_state"]["mu"]["w.stack"].any()


@pytest.mark.parametrize("kind", ["safetensors", "orbax"])
def test_a_step_is_never_in_memory_whole(yalm, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(compress, "KEPT_BYTES", 1 << 18)
    states = history(2, shapes={f"w{n}": (256, 256) for n in range(120)})
    source = save_weights(tmp_path / "source", states if kind == "safetensors" else {})
    if kind == "orbax":
        with ocp.CheckpointManager(source) as manager:
            [manager.save(n, args=ocp.args.StandardSave({"params": s["params"]})) for n, s in states.items()]
    yalm("ckpt", "compress", save_weights(tmp_path / "imports", history(2)), "--out", tmp_path / "warm")
    tracemalloc.start()
    try:
        yalm("ckpt", "compress", source, "--out", tmp_path / "out")
        assert tracemalloc.get_traced_memory()[1] < 0.6 * 120 * 256 * 256 * 4
    finally:
        tracemalloc.stop()
    assert max(weight_error(restore(tmp_path / "out", 2), states[2], f"w{n}") for n in (0, 39)) < NEAR


@pytest.mark.parametrize("zarr3", [False, True])
def test_maxtexts_layout_round_trips(yalm, tmp_path, zarr3):
    options = ocp.CheckpointManagerOptions(step_prefix="checkpoint", step_format_fixed_length=4)
    states = {step: sharded(state, 2, 2) | {"key": jax.random.key(step)} for step, state in STATES.items()}

    def manager_of(folder, **more):
        handlers = {"items": ocp.PyTreeCheckpointHandler(use_zarr3=zarr3, use_ocdbt=zarr3)}
        return ocp.CheckpointManager(
            folder, options=options, item_handlers=handlers if more else None, **more
        )

    with manager_of(source := tmp_path / "run", item_names=("items", "iter", "extra")) as manager:
        for step, state in states.items():
            items = {
                "iter": ocp.args.JsonSave({"at": step}),
                "extra": ocp.args.StandardSave({"n": np.arange(step)}),
            }
            saved = ocp.args.Composite(items=ocp.args.PyTreeSave(state), **items)
            manager.save(step, args=saved, custom_metadata={"who": "me"})
    chain, back = round_trip(yalm, source)
    assert sorted(os.listdir(back)) == sorted(os.listdir(source))
    assert sorted(os.listdir(back / "checkpoint_0003")) == sorted(os.listdir(source / "checkpoint_0003"))
    assert ocp.CheckpointManager(chain).restore(3)["iter"] == {"at": 3}

    placement = ocp.checkpoint_utils.construct_restore_args(states[3])
    wanted = ocp.args.Composite(
        items=ocp.args.PyTreeRestore(states[3], placement),
        iter=ocp.args.JsonRestore(),
        extra=ocp.args.StandardRestore(),
    )
    restored = manager_of(back).restore(3, args=wanted)
    assert 0.05 < weight_error(restored["items"], states[3]) < NEAR
    assert_same_bits(restored["items"]["key"], states[3]["key"])
    assert (restored["iter"], list(restored["extra"]["n"])) == ({"at": 3}, [0, 1, 2])
    assert manager_of(back).metadata(3).custom_metadata == {"who": "me"}

    if not zarr3:
        next((source / "checkpoint_0002/items/params.stack").glob("0.*")).unlink()
        assert (
            "Cannot read params.stack"
            in yalm("ckpt", "compress", source, "--out", tmp_path / "x", code=1).err
        )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("1.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "cut short or damaged"),
        ("step1/model.pt", b"PK\x03\x04 and no more", "cut short or damaged"),
        ("step1/model.bin", b"", "Found no weights in step 1"),
        ("notes.txt", b"", "holds no series"),
    ],
)
def test_what_is_no_history_is_refused(yalm, tmp_path, name, content, message):
    (tmp_path / "source" / name).parent.mkdir(parents=True)
    (tmp_path / "source" / name).write_bytes(content)
    assert message in yalm("ckpt", "compress", tmp_path / "source", "--out", tmp_path / "out", code=1).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", ["../escaped", "/escaped", 7])
def test_an_export_writes_nothing_outside_its_folder(yalm, tmp_path, path):
    yalm("ckpt", "compress", save_weights(tmp_path / "source", history(1)), "--out", tmp_path / "out")
    metadata = json.loads((file := tmp_path / "out/1/_CHECKPOINT_METADATA").read_text())
    metadata["custom_metadata"]["original"]["files"]["#.safetensors"] = path
    file.write_text(json.dumps(metadata))
    shutil.rmtree(tmp_path / "source")
    assert (
        "is damaged"
        in yalm(
            "ckpt", "export", tmp_path / "out", "--out", tmp_path / "a/b", "--format=original", code=1
        ).err
    )
    assert os.listdir(tmp_path) == ["out"]


def test_advice_on_unknown_roles_is_in_the_commands_flags_and_works(yalm, tmp_path):
    with ocp.CheckpointManager(source := tmp_path / "run") as manager:
        for step, state in STATES.items():
            adam = state["opt_state"][0]
            manager.save(step, args=ocp.args.StandardSave({"a": state["params"], "b": adam.mu, "c": adam.nu}))
    said = " ".join(yalm("ckpt", "compress", source, "--out", tmp_path / "exact").err.split())
    flags = ["--weights=a", "--first-moment=b", "--second-moment=c"]
    assert f"give {' '.join(flags)}." in said
    assert not yalm("ckpt", "compress", source, "--out", tmp_path / "lossy", *flags).err
