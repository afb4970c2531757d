"""Other people's states, under both of Orbax's APIs."""

import doctest
import gc
import re
import subprocess
import sys
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from orbax.checkpoint.experimental import v1

from tests.excp.helpers import (
    INITIAL,
    NEAR,
    history,
    kinds,
    manifest_of,
    restore,
    roles_in,
    save_all,
    sharded,
    shardings,
    weight_error,
)
from tests.helpers import ROOT, assert_same_bits
from yalm_jax import excp, storage
from yalm_jax.excp.codecs.tiled import encoder

ODDS_AND_ENDS = {
    "integers": (jnp.arange(300), np.arange(300) << 40, np.uint8(7), 10**30, True),
    "floats": [np.array([np.nan, np.inf, -0.0, 1e-320]), jnp.linspace(0, 1, 500), float("nan"), -0.0],
    "rare": [
        jnp.ones(3, jnp.float8_e4m3fn),
        jnp.array([1 + 2j]),
        np.array([True, False]),
        np.zeros((0, 3), "f4"),
    ],
    "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"), 3), jax.random.PRNGKey(3)],
    "empty": [None, {}, (), []],
    "text": {1: "один", 2: b"\xff\x00"},
    "a/b": {"": np.arange(6).reshape(2, 3).T},
}


def test_a_linen_train_state(tmp_path):
    def create():
        model = nn.Dense(16)
        return TrainState.create(apply_fn=None, params=model.init(jax.random.key(0), jnp.ones(16)), tx=adam)

    adam = optax.adam(1e-3)
    state = create()
    assert roles_in(tmp_path, state)["weight"] == {"params/params/kernel"}
    restored = restore(tmp_path, 1, jax.eval_shape(create))
    assert isinstance(restored, TrainState)
    assert restored.step == 0
    assert_same_bits(restored.params, state.params)


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_an_nnx_state(tmp_path, with_optimizer):
    def create(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(
            nnx.Linear(8, 128, rngs=rngs), nnx.BatchNorm(128, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        )
        return (model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)) if with_optimizer else model

    state, other = nnx.state(create(0)), create(1)
    found = roles_in(tmp_path, state)
    assert sorted(path.split("/")[-2] for path in found["weight"]) == ["bias", "bias", "kernel", "scale"]
    assert len(found.get("second", [])) == 4 * with_optimizer
    nnx.update(other, restore(tmp_path, 1, nnx.state(other)))
    jax.tree.map(np.testing.assert_array_equal, nnx.state(other, nnx.Param), nnx.state(create(0), nnx.Param))
    assert_same_bits(nnx.state(other, nnx.RngKey), nnx.state(create(0), nnx.RngKey))


@pytest.mark.parametrize("target", [None, ODDS_AND_ENDS], ids=["no target", "target"])
def test_everything_else_is_exact(tmp_path, target):
    save_all(tmp_path, {step: {**state, "rest": ODDS_AND_ENDS} for step, state in history(2).items()})
    restored = restore(tmp_path, 2, target and {"rest": target})["rest"]
    assert_same_bits(restored, ODDS_AND_ENDS)
    assert jax.tree.map(type, restored) == jax.tree.map(type, ODDS_AND_ENDS)


@pytest.mark.parametrize("leaf", [object(), np.array(["text"]), np.array([None])])
def test_what_cannot_be_stored_is_named(tmp_path, leaf):
    with pytest.raises(excp.CheckpointError, match="Cannot store x/0"):
        save_all(tmp_path, {1: {"x": [leaf]}})


def test_the_lossless_codec(tmp_path):
    states = {step: sharded(state, 2, 2) for step, state in history(2).items()}
    save_all(tmp_path, states, excp.Chain("lossless"))
    assert kinds(tmp_path) == {1: "exact", 2: "exact"}
    assert_same_bits(restore(tmp_path, 2, states[2]), states[2])


def test_restoring_onto_other_meshes_types_and_parts(tmp_path):
    states = history(2)
    save_all(tmp_path, {step: sharded(state, 2, 4) for step, state in states.items()})
    params = restore(tmp_path, 2)["params"]
    assert params["stack"].sharding.num_devices == 1
    assert_same_bits(restore(tmp_path, 2, weights_only=True), {"params": params})
    assert restore(tmp_path, 2, states[2], weights_only=True)["opt_state"][0].mu["stack"] is None

    wanted = shardings(params, 8, 1)
    target = jax.tree.map(
        lambda p, s: jax.ShapeDtypeStruct(p.shape, jnp.bfloat16, sharding=s), params, wanted
    )
    narrow = restore(tmp_path, 2, {"params": target})["params"]
    assert jax.tree.map(lambda p: p.sharding, narrow) == wanted
    assert_same_bits(narrow, jax.tree.map(lambda p: p.astype(jnp.bfloat16), params))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"params": {"matrx": np.zeros((64, 72))}}, "no leaf params/matrx.*nearest is params/matrix"),
        ({"params": {"matrix": np.zeros((72, 64))}}, r"shape \(64, 72\), but the target has \(72, 64\)"),
        ({"params": {"matrix": np.zeros((64, 72), "i4")}}, "saved as float32, but the target has int32"),
    ],
)
def test_a_target_that_does_not_match_is_refused(tmp_path, target, message):
    save_all(tmp_path, history(1))
    with pytest.raises(excp.CheckpointError, match=message):
        restore(tmp_path, 1, target)


def test_the_two_apis_continue_and_read_each_others_chain(tmp_path):
    states, chain = history(3), excp.Chain(exact=0)
    composite = ocp.args.Composite
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=composite(model=excp.Save(states[1], chain), extra=ocp.args.JsonSave({"n": 1})))
    with v1.training.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save_checkpointables(2, {"model": excp.Save(states[2], chain), "extra": {"n": 2}})
        checkpointer.save_checkpointables_async(3, {"model": excp.Save(states[3], chain)}).result()
    assert [manifest_of(tmp_path, step, "model").kind for step in states] == ["key", "delta", "delta"]

    for step, state in states.items():
        through_v0 = ocp.CheckpointManager(tmp_path).restore(step, args=composite(model=excp.Restore(state)))[
            "model"
        ]
        assert weight_error(through_v0, state) < NEAR
        through_v1 = v1.load_checkpointables(tmp_path / str(step), {"model": excp.Restore(state)})["model"]
        assert_same_bits(through_v1, through_v0)
    assert v1.checkpointables_metadata(tmp_path / "1").metadata["model"]["params"]["odd"].shape == (13, 37)
    assert ocp.CheckpointManager(tmp_path).restore(3)["model"]["step"] == 3


@pytest.mark.parametrize(
    "options",
    [
        {"step_prefix": "ck", "step_format_fixed_length": 6},
        {"enable_async_checkpointing": False},
        {"temporary_path_class": ocp.path.atomicity.CommitFileTemporaryPath, "cleanup_tmp_directories": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_manager_options(tmp_path, options):
    states = history(3)
    save_all(tmp_path, states, **options)
    manager = ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(**options))
    assert 0.05 < weight_error(manager.restore(3, args=excp.Restore()), states[3]) < NEAR


@pytest.mark.parametrize("checkpointer", [ocp.Checkpointer, ocp.AsyncCheckpointer])
def test_a_bare_checkpointer_writes_keyframes(tmp_path, checkpointer):
    states, chain = history(2), excp.Chain(exact=0)
    with checkpointer(excp.Handler()) as saver:
        for step, state in states.items():
            saver.save(tmp_path / "run7" / str(step), args=excp.Save(state, chain))
        assert_same_bits(saver.restore(tmp_path / "run7/2")["params"], states[2]["params"])


@pytest.mark.parametrize("codec", ["resume", "paper", "lossless"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_save_returns_before_writing_and_allows_donation(tmp_path, monkeypatch, codec, dtype):
    released, write = threading.Event(), storage.write
    monkeypatch.setattr(storage, "write", lambda *args: released.wait(60) and write(*args))
    expected = history(1, dtype=dtype)[1]["params"]
    params = jax.tree.map(lambda weight: jnp.array(weight) + 0, expected)
    address = params["stack"].unsafe_buffer_pointer()

    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=excp.Save({"params": params}, excp.Chain(codec, exact=0)))
        assert not list(tmp_path.rglob("weights.0"))
        params = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(params)
        assert params["stack"].unsafe_buffer_pointer() == address
        released.set()
    assert_same_bits(restore(tmp_path, 1)["params"], expected)


def test_a_save_returns_before_encoding_compiles_nothing_and_holds_no_array(tmp_path, monkeypatch, caplog):
    released, measure_tile = threading.Event(), encoder.Tile
    monkeypatch.setattr(encoder, "Tile", lambda *args: released.wait(60) and measure_tile(*args))
    states, chain = (
        {n: sharded(state, 2, 2) for n, state in history(2).items()},
        excp.Chain(initial=INITIAL, exact=0),
    )
    [getattr(leaf, "addressable_shards", None) for leaf in jax.tree.leaves(states)]  # JAX keeps these views
    gc.collect()
    before = len(jax.live_arrays())
    with jax.log_compiles(), ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=excp.Save(states[1], chain))
        early = excp.Save(states[2], chain)
        released.set()
        assert not caplog.text.count("still being encoded")
        manager.save(2, args=early)
    gc.collect()
    assert len(jax.live_arrays()) <= before
    assert "Compiling" not in caplog.text
    assert caplog.text.count("still being encoded") == 1
    assert kinds(tmp_path) == {1: "delta", 2: "delta"}


def test_a_users_probe_runs_on_the_thread_that_saves(tmp_path):
    threads = set()
    save_all(
        tmp_path,
        history(3),
        excp.Chain(probe=lambda _: threads.add(threading.current_thread()) or 1.0, exact=0),
    )
    assert threads == {threading.current_thread()}


def test_a_fresh_process_needs_only_the_import_and_never_loads_flax(tmp_path):
    save_all(tmp_path, history(2))
    program = (
        "import sys, orbax.checkpoint as ocp; from yalm_jax import excp;"
        "print(ocp.CheckpointManager(sys.argv[1]).restore(2)['step'], 'flax' in sys.modules,"
        "*sorted({name.split('.')[1] for name in sys.modules if name.startswith('yalm_jax.')}))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=ROOT, text=True)
        == "2 False cores errors excp parallel storage\n"
    )


def test_v0_works_when_orbax_has_moved_its_v1_api(tmp_path):
    program = """
import sys, orbax.checkpoint as ocp
del ocp.v1, ocp.experimental.v1
sys.modules["orbax.checkpoint.experimental.v1"] = None
from tests.excp.helpers import history, save_all
save_all(sys.argv[1], history(2))
print(ocp.CheckpointManager(sys.argv[1]).restore(2)["step"])
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=ROOT, text=True) == "2\n"
    assert '"yalm_jax.excp.handler.HandlerV1"' in (tmp_path / "2/_CHECKPOINT_METADATA").read_text()


@pytest.mark.parametrize("name", excp.__all__)
def test_each_public_name_has_an_example_that_runs(tmp_path, name):
    names = {"excp": excp, "ocp": ocp, "folder": tmp_path, "state": history(1, shapes={"w": (8, 8)})[1]}
    example = doctest.DocTestParser().get_doctest(getattr(excp, name).__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted > failed == 0


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/how-to/handler.md").read_text(), re.DOTALL):
        exec(block, names)
    assert kinds(tmp_path / "checkpoints") == {150: "delta", 200: "delta", 250: "delta"}
    assert names["loss"](names["restored"]["params"]) < 1.2 * names["loss"](names["state"]["params"])


def test_targets_that_stock_orbax_takes(tmp_path):
    mesh, key = jax.make_mesh((8,), ("x",)), jax.random.key(1)
    split = jax.NamedSharding(mesh, jax.P("x"))
    state = {
        "key": key,
        "keys": jax.device_put(jax.random.split(key, 8), split),
        "offloaded": jax.device_put(np.arange(8, dtype="f4"), split.with_memory_kind("pinned_host")),
    }
    with jax.set_mesh(mesh):
        save_all(tmp_path, {1: state})
        restored = restore(tmp_path, 1, state)
    assert_same_bits(restored, state)
    assert all(
        restored[name].sharding.is_equivalent_to(leaf.sharding, leaf.ndim) for name, leaf in state.items()
    )
    assert_same_bits(restore(tmp_path, 1, jax.tree.map(ocp.utils.to_shape_dtype_struct, state)), state)


@pytest.mark.parametrize("number", [0.5, 1 << 40, float("nan")])
def test_a_python_number_is_never_truncated(tmp_path, number):
    save_all(tmp_path, {1: {"n": number}})
    with pytest.raises(excp.CheckpointError, match="int32 cannot hold"):
        restore(tmp_path, 1, {"n": jax.ShapeDtypeStruct((), np.int32)})


def test_v1_with_the_item_name_that_orbax_reserves(tmp_path):
    state = history(1)[1]
    v1.save_checkpointables(tmp_path / "1", {"state": excp.Save(state)})
    assert_same_bits(
        v1.load_checkpointables(tmp_path / "1", {"state": excp.Restore()})["state"]["params"], state["params"]
    )
