"""Real optimizers' states are taken for what they are, with no hints and whatever their keys."""

import functools
import json
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.excp.helpers import commit_all, history, kinds, lossy_in, manifest_of, roles_in, save_all, sharded
from tests.helpers import assert_same_bits
from yalm_jax import excp
from yalm_jax.excp.arrays.roles import StateRoles, WeightPaths
from yalm_jax.excp.arrays.snapshot import take_snapshot
from yalm_jax.excp.chain.chain import writer_of
from yalm_jax.excp.chain.lineage import Lineage
from yalm_jax.excp.chain.predecessors import Predecessors
from yalm_jax.excp.chain.references import References
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.guessing.guess import Guess
from yalm_jax.excp.tools.inventory import take_inventory

RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.standard_normal(shape, np.float32)


def tree_of_noise(scale=0.05):
    return {"a": scale * noise(32, 48), "b": scale * noise(48, 32)}


X = noise(16, 64, 256) * np.exp(0.5 * noise(256))
Y, START = np.tanh(0.07 * X @ noise(256, 256)), {"up": 0.05 * noise(256, 384), "down": 0.05 * noise(384, 256)}
PARAMS = tree_of_noise()
ADAM = optax.ScaleByAdamState(np.int32(9), tree_of_noise(1e-3), jax.tree.map(np.square, tree_of_noise(1e-3)))
OPTIMIZERS = {
    "adamw": optax.adamw(1e-3),
    "multi steps": optax.MultiSteps(optax.adamw(2e-3), 4),
    "schedule-free": optax.contrib.schedule_free_adamw(1e-3, warmup_steps=2),
    "lion": optax.lion(2e-4),
    "muon": optax.contrib.muon(5e-3, ns_steps=2),
    "adafactor": optax.adafactor(1e-2, momentum=0.9),
    "amsgrad": optax.amsgrad(1e-3),
}


def loss(weights, batch=0):
    hidden = jnp.tanh(jnp.asarray(X)[batch % 16] @ weights["up"])
    return jnp.mean((hidden @ weights["down"] - jnp.asarray(Y)[batch % 16]) ** 2)


def restore(folder, step, target=None):
    return restore_item(f"{folder}/{step}/default", target)


def both(root):
    return {f"{root}/a", f"{root}/b"}


def train_and_save(folder, state, advance):
    """The states of three saves, and their size over that of the third."""
    states = {}
    for step in range(1, 28):
        state = advance(state, step)
        if step % 9 == 0:
            states[step] = state
    commit_all(folder, states, excp.Chain(bits=1.15))
    third = take_inventory(str(folder)).checkpoints[-1]
    return states, sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / third.bytes


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_state_with_an_average_and_no_telling_key_is_40_times_smaller_and_trains_on(tmp_path, name, caplog):
    @jax.jit
    def advance(state, step):
        updates, inner = OPTIMIZERS[name].update(jax.grad(loss)(state["x"], step), state["y"], state["x"])
        weights = optax.apply_updates(state["x"], updates)
        return {"x": weights, "y": inner, "w": optax.incremental_update(weights, state["w"], 0.1)}

    start = {"x": START, "y": OPTIMIZERS[name].init(START), "w": START}
    states, ratio = train_and_save(tmp_path, start, advance)
    assert ratio > 40
    assert not caplog.text
    true, restored = states[27], restore(tmp_path, 27, states[27])
    for step in range(28, 60):
        true, restored = advance(true, step), advance(restored, step)
    for key in "xw":
        start, end, unbroken = (
            jax.vmap(loss, (None, 0))(state[key], np.arange(16)).mean()
            for state in (states[27], restored, true)
        )
        assert start - end > 0.5 * (start - unbroken) > 0


@settings(max_examples=25)
@given(
    keys=st.lists(
        st.text("abxyz_0", min_size=1, max_size=3) | st.just("model"), min_size=5, max_size=5, unique=True
    ),
    wrappers=st.lists(st.sampled_from(["dict", "list", "params"]), max_size=2),
    extras=st.sets(st.sampled_from(["average", "frozen", "squares"])),
    accumulates=st.booleans(),
    is_typed=st.booleans(),
)
def test_roles_depend_on_no_name_or_wrapper(tmp_path_factory, keys, wrappers, extras, accumulates, is_typed):
    def wrap(tree):
        for wrapper in wrappers:
            tree = [tree] if wrapper == "list" else {wrapper: tree}
        return tree

    def state_at(weights):
        adam = ADAM._replace(mu=wrap(ADAM.mu), nu=wrap(ADAM.nu))
        inner = [adam if is_typed else adam._asdict()]
        if accumulates:
            inner = optax.MultiStepsState(np.int32(1), np.int32(2), inner, wrap(tree_of_noise(1e-3)))
            inner = inner if is_typed else inner._asdict()
        parts = {
            "average": jax.tree.map(lambda w: 0.9 * w + 0.01 * noise(*w.shape), weights),
            "frozen": frozen,
            "squares": jax.tree.map(np.square, weights),
        }
        state = {keys[0]: wrap(weights), keys[1]: inner}
        return state | {key: wrap(parts[name]) for key, name in zip(keys[2:], sorted(extras), strict=False)}

    folder, frozen = tmp_path_factory.mktemp("roles"), tree_of_noise()
    states = {n: state_at(jax.tree.map(lambda w: w + 0.004 * noise(*w.shape), PARAMS)) for n in (1, 2)}
    commit_all(folder, states, excp.Chain())
    lossy = {role: {path.split("/")[0] for path in paths} for role, paths in lossy_in(folder, 2).items()}
    key_of = dict(zip(sorted(extras), keys[2:], strict=False))
    assert lossy == {
        "weight": {keys[0], key_of.get("average", keys[0])},
        "first": {keys[1]},
        "second": {keys[1]},
    }
    assert len(lossy_in(folder, 2)["first"]) == 2 + 2 * accumulates
    for key in (key_of[name] for name in extras - {"average"}):
        assert_same_bits(restore(folder, 2)[key], states[2][key])


def test_a_frozen_base_is_stored_once_however_long_the_history(tmp_path, caplog):
    base = {"w": noise(256, 256), "ids": np.arange(50_000)}
    states = {
        step: {"base": base, "own": state} for step, state in history(40, shapes={"a": (64, 16)}).items()
    }
    commit_all(tmp_path, states, excp.Chain())
    first, *later = take_inventory(str(tmp_path)).checkpoints
    assert max(step.bytes for step in later) < first.bytes / 40
    assert max(len(step.needs) for step in later) <= 7
    assert_same_bits(restore(tmp_path, 40)["base"], base)
    assert not caplog.text
    commit_all(tmp_path / "asked", dict(list(states.items())[:3]), excp.Chain(keyframe_every=2))
    assert kinds(tmp_path / "asked") == {1: "key", 2: "delta", 3: "key"}


def test_what_stops_changing_stops_costing_even_with_no_weights(tmp_path):
    tables = [noise(4096), noise(4096), *[noise(4096)] * 3]
    commit_all(tmp_path, {step: {"table": table} for step, table in enumerate(tables)}, excp.Chain())
    exact = [step.stored_exactly for step in take_inventory(str(tmp_path)).checkpoints]
    assert exact == [{"table": 16384}] * 4 + [{}]
    assert_same_bits(restore(tmp_path, 4)["table"], tables[4])


@pytest.mark.parametrize(
    ("optimizer", "first", "second"),
    [
        (optax.lamb(1), "0/mu", "0/nu"),
        (optax.sgd(1), None, None),
        (optax.sgd(1, momentum=0.9), "0/trace", None),
        (optax.rmsprop(1), None, "0/nu"),
        (optax.adagrad(1), None, "0/sum_of_squares"),
        (optax.adafactor(1), None, "0/v"),
        (optax.sm3(1), None, None),
        (optax.chain(optax.adam(1, mu_dtype=jnp.bfloat16), optax.ema(0.9)), "0/0/mu", "0/0/nu"),
        (optax.inject_hyperparams(optax.adam)(1.0), "inner_state/0/mu", "inner_state/0/nu"),
    ],
)
def test_optax_moments_are_found_and_no_other_field_is_touched(tmp_path, optimizer, first, second):
    _, inner = jax.jit(optimizer.update)(tree_of_noise(), optimizer.init(PARAMS), PARAMS)
    roots = {"weight": "params", "first": first and f"opt/{first}", "second": second and f"opt/{second}"}
    found = roles_in(tmp_path, {"params": PARAMS, "opt": inner})
    assert found == {role: both(root) for role, root in roots.items() if root}


def test_a_partitioned_optimizer_in_a_bare_tuple(tmp_path):
    optimizer = optax.partition({"x": optax.adam(1), "y": optax.sgd(1, 0.9)}, {"a": "x", "b": "y"})
    found = roles_in(tmp_path, (PARAMS, optimizer.init(PARAMS)))
    assert (found["weight"], len(found["first"]), len(found["second"])) == (both("0"), 2, 1)


def test_two_optimizers_train_two_trees_but_one_cannot(tmp_path, caplog):
    state = {"x": PARAMS, "y": tree_of_noise(), "x_opt": ADAM}
    assert roles_in(tmp_path / "one", state) == {}
    assert kinds(tmp_path / "one") == {1: "exact", 2: "exact"}
    assert caplog.text.count("Found no weights") == 1
    found = roles_in(tmp_path / "two", state | {"y_opt": ADAM})
    assert found["weight"] == both("x") | both("y")
    assert found["second"] == both("x_opt/nu") | both("y_opt/nu")


def test_a_name_alone_proves_nothing(tmp_path):
    class Encoder(nnx.Module):
        def __init__(self):
            self.mu, self.nu = (nnx.Linear(16, 16, use_bias=False, rngs=nnx.Rngs(seed)) for seed in (0, 1))

    model, gaussian = Encoder(), {"mu": noise(256), "sigma": np.ones(256, "f4")}
    optimizer = nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param)
    state = {"model": nnx.state(model), "optimizer": nnx.state(optimizer), "norm": gaussian}
    found = roles_in(tmp_path / "a", state | {"average": nnx.to_pure_dict(nnx.state(model))})
    assert found["weight"] == {
        f"{a}/{b}/kernel{c}" for a, c in [("model", "/value"), ("average", "")] for b in ("mu", "nu")
    }
    assert found["first"] == {f"optimizer/opt_state/0/mu/{name}/kernel/value" for name in ("mu", "nu")}
    found = roles_in(tmp_path / "b", (gaussian, optax.adam(1).init(gaussian)))
    assert (found["weight"], found["first"]) == ({"0/mu", "0/sigma"}, {"1/0/mu/mu", "1/0/mu/sigma"})
    for name, field in {"mean": PARAMS, "squares": ADAM.nu}.items():
        assert roles_in(tmp_path / name, {"params": PARAMS, "optimizer": {"mu": field}}).keys() == {"weight"}


@pytest.mark.parametrize("fields", [("mu", "var"), ("mu",), ("nu",)])
def test_running_statistics_are_no_moments(tmp_path, fields):
    statistics = {"count": np.int32(5)} | {field: abs(noise(48)) - (field == "mu") for field in fields}
    found = roles_in(tmp_path, ({"params": PARAMS | {"bias": noise(48)}}, statistics))
    assert {path[0] for paths in found.values() for path in paths} == {"0"}


def test_adafactors_placeholders_join_no_arrays_of_other_shapes(tmp_path):
    weights = sharded({"a": noise(128, 256)}, 1, 2)
    assert roles_in(tmp_path, (weights, optax.adafactor(1).init(weights))) == {"weight": {"0/a"}}


def test_an_items_name_does_not_overrule_the_types_in_it(tmp_path):
    commit_all(tmp_path, {1: nnx.state(nnx.BatchNorm(64, rngs=nnx.Rngs(0)))}, excp.Chain(), "model")
    assert {path[0] for path in manifest_of(tmp_path, 1, "model").weights()} == {"bias", "scale"}


def test_a_variance_among_the_weights_is_exact(tmp_path):
    state = {"params": {"kernel": noise(64, 64), "var": np.exp(3 * noise(4096)), "scale": np.ones(64, "f4")}}
    assert roles_in(tmp_path, state) == {"weight": {"params/kernel", "params/scale"}}


def test_an_equinox_model_with_its_functions(tmp_path):
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(32, 32, 64, 1, key=jax.random.key(0))
    state = model, optax.adam(1).init(eqx.filter(model, eqx.is_array)), model
    found = roles_in(tmp_path, state)
    assert ({path[0] for path in found["weight"]}, len(found["second"])) == ({"0", "2"}, 4)
    assert eqx.tree_equal(restore(tmp_path, 1, state)[0], model)


def test_weights_and_moments_in_items_of_their_own(yalm, tmp_path):
    chains = {"params": excp.Chain(bits=1.15, exact=0), "opt_state": excp.Chain(exact=0)}
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, state in history(2).items():
            saves = {item: excp.Save(state[item], chain) for item, chain in chains.items()}
            manager.save(step, args=ocp.args.Composite(**saves))
    for entry in json.loads(yalm("ckpt", "ls", tmp_path, "--json").out)["checkpoints"][2:]:
        assert entry["state_bytes"] / entry["bytes"] > 20
    ratios = restore_item(f"{tmp_path}/2/opt_state")[0]["nu"]["stack"] / state["opt_state"][0].nu["stack"]
    assert 0.7 < np.median(ratios) < 2


def test_unknown_moments_earn_one_warning_whose_roles_work(yalm, tmp_path, caplog):
    states = {
        step: {"params": one["params"], "mine": {"m": one["opt_state"][0].mu, "v": one["opt_state"][0].nu}}
        for step, one in history(3).items()
    }
    commit_all(tmp_path / "bare", states, excp.Chain())
    assert_same_bits(restore(tmp_path / "bare", 3)["mine"], states[3]["mine"])
    (advice,) = re.findall(r"roles=(excp.Roles\(.*?\))", caplog.text)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(states[3]["mine"]))
    assert json.loads(yalm("ckpt", "ls", tmp_path / "bare", "--json").out)["stored_exactly"]["mine"] == size
    assert re.search(r"mine\W+- .* 100%.*\n.*params\W+weights", yalm("ckpt", "ls", tmp_path / "bare").out)

    commit_all(tmp_path / "told", states, excp.Chain(roles=eval(advice)))
    assert {role: min(paths) for role, paths in lossy_in(tmp_path / "told", 3).items()} == {
        "weight": "params/matrix",
        "first": "mine/m/matrix",
        "second": "mine/v/matrix",
    }


def test_roles_take_several_roots(tmp_path):
    state = {"x": PARAMS, "y": tree_of_noise(), "params": PARAMS, "opt": ADAM}
    found = functools.partial(roles_in, state=state)
    assert found(tmp_path / "one", chain=excp.Chain(roles=excp.Roles("x"))) == {"weight": both("x")}
    assert found(tmp_path / "two", chain=excp.Chain(roles=excp.Roles(["x", "y"]))) == {
        "weight": both("x") | both("y"),
        "first": both("opt/mu"),
        "second": both("opt/nu"),
    }


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ([""], "make a weight of opt/mu/a, which is a first moment"),
        (["x", "opt/nu", "opt/mu"], "make a second moment of opt/mu/a"),
        (["x", "v", "m"], "m has negative entries"),
        (["xx"], "no floating-point array under 'xx'"),
        (["x", "other"], "does not mirror"),
        ([None], "takes a path"),
        (["x", [3]], "takes a path"),
    ],
)
def test_roles_that_would_corrupt_a_moment_are_refused(tmp_path, roles, message):
    state = {"x": PARAMS, "opt": ADAM, "m": ADAM.mu, "v": ADAM.nu, "other": {"a": noise(200)}}
    with pytest.raises(excp.CheckpointError, match=message):
        save_all(tmp_path, {1: state}, excp.Chain(roles=excp.Roles(*roles)))


def test_the_whole_state_as_weights_keeps_an_unknown_second_moment(tmp_path):
    found = roles_in(tmp_path, {"x": PARAMS, "v": ADAM.nu}, excp.Chain(roles=excp.Roles("")))
    assert found == {"weight": both("x")}


@pytest.mark.parametrize("outlier", [0, 1e4])
def test_no_tensor_hides_behind_an_outlier_or_a_heavier_one(tmp_path, outlier):
    weights, states = {"w": 0.02 * noise(2, 128, 128), "scale": 1 + 0.01 * noise(512)}, {}
    for step in (1, 2, 3):
        weights = {name: w + 0.01 * noise(*w.shape) for name, w in weights.items()}
        weights["w"][0, 0, 0] = outlier
        nu = {"w": np.full((2, 128, 128), 1e-12, "f4"), "scale": np.ones(512, "f4")}
        states[step] = {"params": weights, "opt_state": {"nu": nu}}
    commit_all(tmp_path, states, excp.Chain())
    true, restored = weights["w"][:, 1:], restore(tmp_path, 3)["params"]["w"][:, 1:]
    errors = np.linalg.norm(restored - true, axis=(1, 2)) / np.linalg.norm(true, axis=(1, 2))
    assert 0.01 < errors.min() < errors.max() < 0.015


def lines_run(work):
    """How many lines of Python it takes."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("key", ["params", "x"])
def test_an_optimizer_for_each_layer_takes_work_in_step_with_the_layers(key):
    def find_roles(layers):
        weights = [{"w": noise(256)} for _ in range(layers)]
        state = {
            key: weights,
            "y": [optax.ScaleByAdamState(0, {"w": noise(256)}, {"w": noise(256) ** 2}) for _ in weights],
            "z": [{"w": layer["w"] + 0.1 * noise(256)} for layer in weights],
        }
        guess = Guess(state)
        found = guess.settle(take_snapshot(state, guess.certain)).roles.weights
        assert [(one.weight, one.second) for one in found if not one.is_copy] == [
            ((key, str(n), "w"), ("y", str(n), "nu", "w")) for n in range(layers)
        ]
        assert sum(one.is_copy for one in found) == layers

    find_roles(1)
    few, many = (lines_run(functools.partial(find_roles, layers)) for layers in (25, 200))
    assert many < 9 * few


def save_with(roles, state, folder):
    writer = writer_of(excp.Chain())
    directory = f"{folder}/1/default"
    writer.encode(writer.snapshot(state, roles), directory, writer.find_lineage(directory), None).write()
    return {path[0]: leaf.role for path, leaf in manifest_of(folder, 1).arrays().items()}


def test_given_roles_are_followed_whatever_the_names_unless_a_second_moment_is_signed(tmp_path):
    state = {"nu": 0.05 * noise(64, 64), "params": noise(64, 64), "mu": noise(64, 64) ** 2}
    roles = StateRoles([WeightPaths(("nu",), first=("params",), second=("mu",))])
    assert save_with(roles, state, tmp_path / "a") == {"nu": "weight", "params": "first", "mu": "second"}
    assert save_with(roles, state | {"mu": noise(64, 64)}, tmp_path / "b")["mu"] is None


@pytest.mark.parametrize("decay", [0.5, 0.99])
def test_a_momentum_stands_in_for_a_second_moment_by_its_own_decay(tmp_path, decay):
    momentum = functools.reduce(lambda total, _: decay * total + 3 * noise(4096), range(500), 0)
    paths = WeightPaths(("w",), first=("m",), momentum_decay=decay)
    snapshot = writer_of(excp.Chain()).snapshot({"w": noise(4096), "m": momentum}, StateRoles([paths]))
    parameter = Predecessors(snapshot, str(tmp_path), Lineage(), {}, References()).parameter(paths)
    assert parameter.guide(((0, 4096),)).mean() == pytest.approx(9, rel=0.1)
