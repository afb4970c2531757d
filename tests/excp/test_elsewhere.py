"""Real processes and a real S3 server, all on loopback."""

import json
import os
import re
import subprocess
import sys

import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.checkpoint_managers import LatestN
from orbax.checkpoint.path import atomicity

from tests.excp.distributed_worker import FLOOR, loss
from tests.excp.helpers import INITIAL, NEAR, history, kinds, manifest_of, restore, save_all, weight_error
from tests.excp.spec_decoder import read_file
from tests.helpers import ROOT, assert_same_bits, flip_byte, free_ports
from yalm_jax import excp, storage

STATES = history(6)


def run_job(count, devices_each, directory, action, codec):
    """What each process printed."""
    (port,) = free_ports(1)
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices_each)}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    command = [sys.executable, "-m", "tests.excp.distributed_worker", str(port)]
    workers = [
        subprocess.Popen(
            [*command, str(rank), str(count), directory, action, codec],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(count)
    ]
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0] * count
    return outputs


@pytest.mark.parametrize("codec", ["resume", "paper"])
def test_save_on_two_processes_then_restore_on_one_and_on_four(tmp_path, codec):
    job = tmp_path / "job"
    outputs = run_job(2, 2, job, "save", codec)
    written = [dict(re.findall(r"wrote 3/default/(weights\S+) (\d+)", output)) for output in outputs]
    assert not written[0].keys() & written[1].keys()
    sizes = [sum(map(int, files.values())) for files in written]
    assert 0.4 < sizes[0] / sum(sizes) < 0.6

    run_job(4, 1, job, "resume", codec)
    assert kinds(job) == {2: "delta", 3: "delta", 4: "delta"}
    if codec == "paper":
        save_all(
            tmp_path / "alone",
            {n: STATES[n] for n in (1, 2, 3, 4)},
            excp.Chain(codec, initial=INITIAL, exact=0),
        )
    for step in (3, 4):
        restored = restore(job, step, STATES[step])
        if codec == "paper":
            assert_same_bits(restored, restore(tmp_path / "alone", step, STATES[step]))
        else:
            # Every process saw the whole reconstruction, also of weights that they all hold.
            assert manifest_of(job, step).measured["restored_loss"] == pytest.approx(
                loss(restored, STATES[step])
            )
            assert loss(restored, STATES[step]) < 1.007 * FLOOR

    # A record that only the second of two processes reads fails the restore on both.
    *_, piece = manifest_of(job, 4).leaves["params", "stack"].pieces
    file = job / f"4/default/weights.{piece.file}"
    flip_byte(file, sum(size for size, _ in read_file(file)[0]["records"][: piece.record]))
    first, second = run_job(2, 1, job, "restore", codec)
    assert "Process 1 could not restore" in first
    assert f"{file} fails its checksum. The newest step that still restores is 3" in second


def test_two_processes_pass_over_an_exact_copy_together(tmp_path):
    run_job(2, 1, tmp_path, "fall back", "resume")


def test_replicas_divide_the_work_and_each_writes_a_file_or_two(tmp_path):
    outputs = run_job(4, 1, tmp_path, "replicas", "resume")
    written = [dict(re.findall(r"wrote 8/default/(\S+) (\d+)", output)) for output in outputs]
    assert [sorted(files) for files in written] == [
        ["manifest", "state.0", "weights.0"],
        *([f"weights.{rank}"] for rank in (1, 2, 3)),
    ]
    others = [int(files[f"weights.{rank}"]) for rank, files in enumerate(written)][1:]
    assert max(others) < 1.2 * min(others)
    assert len(list(tmp_path.glob("8/default/ancestors/*"))) == 7 * (4 + 1)
    states = history(10, shapes={"w": (4, 64, 128), "zero": (64, 128), "host": (64, 64)})
    for name in states[10]["params"]:
        assert 0.001 < weight_error(restore(tmp_path, 10), states[10], name) < NEAR


def test_an_error_on_one_process_fails_that_save_on_both_and_no_other(tmp_path):
    first, second = (re.findall(r"failed \S+ (.*)", out) for out in run_job(2, 1, tmp_path, "fail", "resume"))
    assert (first.pop(), second.pop()) == (
        "NotADirectoryError",
        "PeerError",
    )  # from a lock that cannot be made
    assert second == ["LinAlgError injected"] * 9
    assert first == [f"PeerError Process 1 could not save step {step}: injected" for step in range(2, 11)]
    assert kinds(tmp_path) == {1: "delta", 20: "delta", 21: "key"}
    assert weight_error(restore(tmp_path, 20), STATES[2]) < NEAR
    assert "could not use the parent" in manifest_of(tmp_path, 21).note


@pytest.mark.xdist_group("s3")
def test_a_chain_on_s3(bucket, yalm):
    directory, chain = f"{bucket}/chain", excp.Chain(initial=INITIAL, keyframe_every=3, exact=0)
    policy = excp.KeepAncestors(chain, LatestN(1))
    save_all(
        directory,
        STATES,
        chain,
        preservation_policy=policy,
        temporary_path_class=atomicity.CommitFileTemporaryPath,
    )
    assert kinds(directory) == {4: "key", 5: "delta", 6: "delta"}
    assert 0 < weight_error(restore(directory, 6), STATES[6]) < NEAR

    listing = json.loads(yalm("ckpt", "ls", directory, "--json").out)
    assert listing["checkpoints"][-1]["needs"] == [4, 5]
    assert listing["total_bytes"] > sum(entry["bytes"] for entry in listing["checkpoints"]) > 20_000
    assert "decoded from them: 4, 5" in yalm("ckpt", "thin", directory, "--keep-last=1").out
    yalm("ckpt", "verify", directory)

    file = f"{directory}/5/default/weights.0"
    storage.write(file, storage.read(file)[:10])
    with pytest.raises(excp.CheckpointError, match=f"{file} is cut short.* still restores is 4"):
        restore(directory, 6)


@pytest.mark.xdist_group("s3")
def test_compress_and_export_on_s3_with_tensorflow_installed(bucket, yalm, tmp_path):
    with ocp.CheckpointManager(tmp_path / "stock") as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave(STATES[step]))
    (tmp_path / "tensorflow.py").write_text("raise RuntimeError('TensorFlow was asked to open a bucket')")
    environment = {name: value for name, value in os.environ.items() if name != "EPATH_USE_TF"}
    command = [sys.executable, "-m", "yalm_jax", "ckpt", "compress", "stock", "--out", f"{bucket}/compressed"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    storage.remove(f"{bucket}/compressed/2/commit_success.txt")  # as if it had been interrupted
    assert yalm(*command[3:5], tmp_path / "stock", *command[6:]).out.count("Compressed step") == 1
    assert kinds(f"{bucket}/compressed") == {1: "key", 2: "delta"}
    yalm("ckpt", "export", f"{bucket}/compressed", "--out", tmp_path / "out")
    assert weight_error(ocp.CheckpointManager(tmp_path / "out").restore(2), STATES[2]) < NEAR


@pytest.mark.xdist_group("s3")
def test_on_s3_stock_retention_gets_keyframes_and_breaks_no_earlier_delta(bucket, yalm):
    directory, states = f"{bucket}/stock", {step: STATES[step] for step in (1, 2, 3)}
    options = {"temporary_path_class": atomicity.CommitFileTemporaryPath}
    save_all(
        directory, states, chain := excp.Chain(), preservation_policy=excp.KeepAncestors(chain), **options
    )
    save_all(directory, {4: STATES[4]}, excp.Chain(), max_to_keep=3, **options)
    assert kinds(directory) == {2: "delta", 3: "delta", 4: "key"}
    assert all(0.05 < weight_error(restore(directory, step), STATES[step]) < NEAR for step in (2, 3))
    yalm("ckpt", "thin", directory, "--keep-last=1")
    assert {path.partition("/")[0] for path in storage.files(directory)} == {"4"}
    assert_same_bits(restore(directory, 4, STATES[4]), STATES[4])


@pytest.mark.xdist_group("s3")
def test_on_s3_a_manager_that_only_deletes_breaks_no_delta(bucket):
    directory, chain = f"{bucket}/deleted", excp.Chain()
    options = {"temporary_path_class": atomicity.CommitFileTemporaryPath}
    policy = excp.KeepAncestors(chain)
    save_all(
        directory, {step: STATES[step] for step in (1, 2, 3)}, chain, preservation_policy=policy, **options
    )
    with ocp.CheckpointManager(directory, options=ocp.CheckpointManagerOptions(**options)) as manager:
        manager.delete(1)
    assert kinds(directory) == {2: "delta", 3: "delta"}
    assert weight_error(restore(directory, 2), STATES[2]) < NEAR
