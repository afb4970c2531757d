"""The format as documented, as frozen, and when damaged."""

import contextlib
import copy
import json
import re
import shutil
import struct
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.excp import spec_decoder
from tests.excp.helpers import (
    INITIAL,
    codes_of,
    commit_all,
    history,
    kinds,
    manifest_of,
    restore,
    save_all,
    sharded,
    structured,
)
from tests.helpers import ROOT, assert_same_bits, flip_byte
from yalm_jax import excp
from yalm_jax.excp.arrays import tiles, trees
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.excp.format import container, entropy

FROZEN = ROOT / "tests/data/frozen"
EXTRAS = {"key": jax.random.key(5), "rate": 0.25, "name": "run", "raw": b"\x00", "none": None}


def assert_decodes_as_documented(directory):
    leaves = trees.flatten(restore_item(str(directory))).leaves
    leaves = {
        path: jax.random.key_data(leaf) if trees.is_key(leaf) else leaf for path, leaf in leaves.items()
    }
    assert_same_bits(spec_decoder.decode(directory), leaves)
    return leaves


@pytest.mark.parametrize(
    ("dtype", "gradient", "initial"),
    [(np.float32, 1e-6, INITIAL), (jnp.bfloat16, 1e-3, None), (np.float16, 1e-2, INITIAL)],
)
@pytest.mark.parametrize("codec", ["resume", "paper"])
def test_a_decoder_written_from_the_manual_matches(tmp_path, monkeypatch, codec, dtype, gradient, initial):
    monkeypatch.setattr(tiles, "MAX_TILE", 6_000)
    states = {
        step: sharded(state, 2, 2) | EXTRAS
        for step, state in history(3, dtype=dtype, gradient=gradient).items()
    }
    save_all(tmp_path, states, excp.Chain(codec, initial=initial, exact=0))
    for step in (1, 3):
        assert_decodes_as_documented(tmp_path / f"{step}/default")


@pytest.mark.parametrize(("shape", "bits"), [((67, 520), 1), ((300, 20), 0.5), ((40, 40), 9)])
def test_the_manual_covers_low_rank_parts_classes_and_unfilled_lanes(tmp_path, shape, bits):
    save_all(tmp_path, structured(3, shape), excp.Chain(bits=bits, exact=0))
    (code,) = codes_of(tmp_path, 3)
    assert code.factors.exponents.size
    assert_decodes_as_documented(tmp_path / "3/default")


def states_of_every_kind(steps):
    """Beside a changing matrix: an outlier, frozen parts, zeros, an infinite weight and a constant table."""
    states, frozen = (
        structured(steps, (24, 40), rank=1),
        history(1, 1, {"w": (64, 64)})[1]["params"]["w"].round(2),
    )
    for step, state in states.items():
        state["params"]["w"][3, 5] = 100 * step
        state["params"]["stack"] = np.stack([frozen, frozen + np.float32(step / 100) * frozen.T])
        part = frozen[:20, :24].copy()
        part[5:, 2:] += np.float32(step / 100) * frozen[30:45, :22]
        part[5 + step, 2:] = 0
        state["params"]["part"] = np.where(abs(part) > 0.015, part, np.float32(0))
        state["params"]["mask"] = np.full(32, -np.inf, "f2")
        state |= EXTRAS | {"table": np.arange(1024, dtype="i4")}
    return states


def test_the_manual_covers_every_kind_of_piece_and_link(tmp_path):
    commit_all(tmp_path, states_of_every_kind(11), excp.Chain(keyframe_every=10))
    assert codes_of(tmp_path, 2)[0].structure.outliers.tolist() == [3 * 40 + 5]
    (delta,), (keyframe,) = (codes_of(tmp_path, step, "part") for step in (2, 11))
    assert (delta.structure.inner_shape, delta.structure.flips.size > 0) == ((15, 22), True)
    assert (delta.structure.stores_outer, keyframe.structure.stores_outer) == (False, True)
    for step in (2, 10, 11):
        assert_decodes_as_documented(tmp_path / f"{step}/default")


@pytest.mark.parametrize("name", ["chain_v1", "tiled_v1", "chain_v2"])
def test_an_older_folder_goes_on_with_deltas(tmp_path, name):
    folder = shutil.copytree(FROZEN / name, tmp_path / name, ignore=shutil.ignore_patterns("5"))
    state = restore(folder, 4)
    state["params"] = jax.tree.map(lambda weight: (weight * 1.1).astype(weight.dtype), state["params"])
    save_all(folder, {5: state})
    assert [ancestor.step for ancestor in manifest_of(folder, 5).ancestors] == ["3", "4"]
    restored = assert_decodes_as_documented(folder / "5/default")
    for path, weight in trees.flatten({"params": state["params"]}).leaves.items():
        true, ours = (
            np.nan_to_num(np.asarray(values, "f4"), neginf=-1) for values in (weight, restored[path])
        )
        assert np.linalg.norm(ours - true) <= 0.02 * np.linalg.norm(true)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chain_v1", "delta delta key delta exact"),
        ("tiled_v1", "delta delta key delta exact"),
        ("chain_v2", "key delta key delta exact"),
        ("chain_v3", "key delta key"),
    ],
)
def test_the_frozen_chains_restore(name, expected):
    assert list(kinds(FROZEN / name).values()) == expected.split()
    for step, digest in json.loads((FROZEN / f"{name}.json").read_text()).items():
        leaves = assert_decodes_as_documented(FROZEN / f"{name}/{step}/default")
        assert spec_decoder.digest(leaves) == digest
        assert restore(FROZEN / name, int(step))["step"] == int(step)


@pytest.mark.gpu
@pytest.mark.parametrize("codec", ["resume", "paper"])
def test_a_checkpoint_made_on_a_gpu_decodes_identically_on_a_cpu(tmp_path, codec):
    states, chain = history(3), excp.Chain(codec, initial=INITIAL, exact=0)
    save_all(tmp_path / "gpu", jax.device_put(states, jax.devices("gpu")[0]), chain)
    on_gpu = restore(tmp_path / "gpu", 3)["params"]
    assert on_gpu["stack"].device.platform == "gpu"
    save_all(tmp_path / "host", states, excp.Chain(codec, initial=INITIAL, exact=0))
    assert_same_bits(on_gpu, restore(tmp_path / "host", 3)["params"])
    drawn = jax.jit(excp.Normal(1, 0.02), static_argnums=0)((3, 50))
    assert_same_bits(drawn, spec_decoder.noise(1, 0.02, (3, 50)))

    program = "import sys, numpy; from tests.excp.helpers import restore;"
    program += "numpy.savez(sys.argv[2], **restore(sys.argv[1], 3)['params'])"
    command = [
        "env",
        "JAX_PLATFORMS=cpu",
        sys.executable,
        "-c",
        program,
        tmp_path / "gpu",
        tmp_path / "cpu.npz",
    ]
    subprocess.run(command, cwd=ROOT, check=True)
    assert_same_bits(dict(np.load(tmp_path / "cpu.npz")), on_gpu)


@pytest.mark.parametrize("name", ["manifest", "weights.0", "state.0"])
@pytest.mark.parametrize("damage", ["missing", "cut", "empty", "flipped", "swapped"])
def test_damage_is_named_with_the_newest_step_that_restores(tmp_path, name, damage):
    save_all(tmp_path, history(4))
    file, other = tmp_path / "3/default" / name, tmp_path / "2/default" / name
    if damage == "missing":
        file.unlink()
    elif damage == "flipped":
        flip_byte(file)
    else:
        file.write_bytes({"cut": file.read_bytes()[:-5], "empty": b"", "swapped": other.read_bytes()}[damage])

    # Step 4 has its own link to the file, which a deletion spares, and it needs nobody's moments.
    newest = 4 if damage == "missing" or name == "state.0" else 2
    with pytest.raises(
        excp.CheckpointError, match=rf"{re.escape(str(file))} .* still restores is {newest}\."
    ):
        restore(tmp_path, 3)
    if newest == 2:
        with pytest.raises(excp.CheckpointError, match=rf"{name} of step 3.* still restores is 2\."):
            restore(tmp_path, 4)
    assert restore(tmp_path, newest)["step"] == newest


def test_swapped_steps_are_refused(tmp_path):
    save_all(tmp_path, history(2))
    for old, new in (("1", "x"), ("2", "1"), ("x", "2")):
        (tmp_path / old).rename(tmp_path / new)
    with pytest.raises(excp.CheckpointError, match=r"was saved as step 1.*No other step"):
        restore(tmp_path, 2)


def test_a_newer_version_asks_for_an_upgrade(tmp_path):
    save_all(tmp_path, history(1))
    (tmp_path / "1/default/manifest").write_bytes(b"".join(container.pack({}, version=4)))
    with pytest.raises(excp.CheckpointError, match=r"format version 4. Upgrade"):
        restore(tmp_path, 1)


@pytest.fixture(scope="module", params=["resume", "paper"])
def sample(tmp_path_factory, request):
    """A delta with its parent, in a folder of its own."""
    directory = tmp_path_factory.mktemp("fuzz")
    states = {step: state | EXTRAS for step, state in structured(2, (17, 33), rank=1).items()}
    save_all(directory, states, excp.Chain(request.param, exact=0), max_to_keep=1)
    return directory / "2/default"


@contextlib.contextmanager
def replaced(file, content):
    original = file.read_bytes()
    file.write_bytes(content)
    try:
        yield
    finally:
        file.write_bytes(original)


def test_no_byte_of_any_file_can_change_unnoticed(sample):
    files = [file for file in sample.rglob("*") if file.is_file() and file.suffix != ".txt"]
    assert len(files) == 5
    expected = restore_item(str(sample))
    for file in files:
        content = file.read_bytes()
        for position in {*range(0, len(content), 13), *range(len(content) - 28, len(content))}:
            flipped = (
                content[:position] + bytes([content[position] ^ 1 << position % 8]) + content[position + 1 :]
            )
            with replaced(file, flipped):
                assert file.name in Verifier().problem(str(sample))
                with contextlib.suppress(excp.CheckpointError):  # it may not need that record
                    assert_same_bits(restore_item(str(sample)), expected)


def restores_or_refuses_in_little_memory(directory):
    tracemalloc.start()
    try:
        with contextlib.suppress(excp.CheckpointError):
            restore_item(str(directory))
        return tracemalloc.get_traced_memory()[1] < 1 << 22
    finally:
        tracemalloc.stop()


def places(node, path=()):
    yield path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from places(node[key], (*path, key))


NUMBERS = [None, True, -1, 0, 1, 3, 2**24, 2**47, 10**400, 0.5, float("nan")]
WORDS = [
    "",
    "../",
    "a\0b",
    "\ud800",
    *["trellis", "tiled", "factored", "dropped"],
    *["leaf", "exact", "residual", "moment", "weight", "key", "scalar", "object", "int4", "float9_e"],
]
JUNK = st.sampled_from([*NUMBERS, *WORDS, [], [[]], [[0, 2**40]], {}, {"seed": "x", "std": 1}])


@settings(max_examples=500)
@given(st.data(), JUNK)
def test_a_forged_manifest_gives_only_clear_errors(sample, data, junk):
    """The checksum is made right again, so that the damage reaches the parser."""
    header, records, _ = spec_decoder.read_file(sample / "manifest")
    node = header
    *parents, last = data.draw(st.sampled_from(list(places(header))[1:]))
    for key in parents:
        node = node[key]
    node[last] = copy.deepcopy(junk)
    with replaced(sample / "manifest", b"".join(container.pack(header, records))):
        assert restores_or_refuses_in_little_memory(sample)


@settings(max_examples=200)
@given(st.data(), st.sampled_from([-1, 0, 1, 2, 3, 16, 33, 2**24, 2**31, 2**62]))
def test_a_forged_table_of_pieces_gives_only_clear_errors(sample, data, junk):
    header, (table,), _ = spec_decoder.read_file(sample / "manifest")
    numbers = spec_decoder.from_planes(table, np.dtype("<i8")).copy()
    numbers[data.draw(st.integers(0, numbers.size - 1))] = junk
    with replaced(sample / "manifest", b"".join(container.pack(header, [entropy.pack_exact(numbers)]))):
        assert restores_or_refuses_in_little_memory(sample)


BOMB = zstandard.compress(bytes(1 << 26))


@settings(max_examples=300)
@given(st.data(), st.sampled_from(["weights.0", "state.0"]))
def test_a_forged_record_gives_only_clear_errors(sample, data, name):
    header, records, _ = spec_decoder.read_file(sample / name)
    index = data.draw(st.integers(0, len(records) - 1))
    frame = st.binary(max_size=300).map(entropy.compress) | st.just(BOMB)
    sparse = st.tuples(frame, frame).map(lambda pair: struct.pack("<BI", 1, len(pair[0])) + b"".join(pair))
    edited = st.tuples(st.integers(0, len(records[index])), st.binary(max_size=3), st.integers(0, 3)).map(
        lambda edit: records[index][: edit[0]] + edit[1] + records[index][edit[0] + edit[2] :]
    )
    flipped = st.tuples(st.integers(0, len(records[index]) - 1), st.integers(0, 7)).map(
        lambda flip: bytes(byte ^ (n == flip[0]) << flip[1] for n, byte in enumerate(records[index]))
    )
    records[index] = data.draw(
        flipped | edited | frame | frame.map(b"\0".__add__) | sparse | st.binary(max_size=9)
    )
    with replaced(sample / name, b"".join(container.pack(header, records))):
        assert restores_or_refuses_in_little_memory(sample)
