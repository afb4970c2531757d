"""A made-up training history that needs no compiling, and short ways to save and restore it."""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from yalm_jax import excp, storage
from yalm_jax.excp.arrays import boxes
from yalm_jax.excp.arrays.seeded import initial_values
from yalm_jax.excp.arrays.tiles import matrix_shape
from yalm_jax.excp.chain.chain import writer_of
from yalm_jax.excp.chain.predecessors import frozen_test
from yalm_jax.excp.chain.probing import evaluate_on
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.codecs.tiled.code import Code
from yalm_jax.excp.format.steps import COMMIT_MARKER, list_steps
from yalm_jax.excp.guessing.guess import Guess, suggest_roles

SHAPES = {"matrix": (64, 72), "stack": (2, 128, 128), "odd": (13, 37), "vector": (256,), "small": (8,)}
INITIAL = {"params": {name: excp.Normal(seed, 0.02) for seed, name in enumerate(SHAPES)}}


NEAR = 0.8
"""The bound on `weight_error` for the default codec. The weights of the step before or after err by 1."""


def history(steps, seed=0, shapes=SHAPES, dtype=np.float32, gradient=1e-4):
    """States by step. Each step moves the weights by a tenth of their size."""
    rng = np.random.default_rng(seed)
    params = {
        name: initial_values(excp.Normal(n, 0.02), shape, boxes.whole(shape))
        for n, (name, shape) in enumerate(shapes.items())
    }

    def each(function):
        return {name: np.asarray(function(name, shape)).astype(dtype) for name, shape in shapes.items()}

    states = {}
    for step in range(1, steps + 1):
        params = {
            name: value + rng.normal(0, 0.002, value.shape).astype("f4") for name, value in params.items()
        }
        adam = optax.ScaleByAdamState(
            count=np.array(step, np.int32),
            mu=each(lambda _, shape: rng.normal(0, gradient / 3, shape)),
            nu=each(lambda _, shape: gradient**2 * rng.lognormal(0, 0.7, shape)),
        )
        weights = each(lambda name, _, params=params: params[name])
        states[step] = {"params": weights, "opt_state": (adam, optax.EmptyState()), "step": step}
    return states


def structured(steps, shape, seed=0, rank=4):
    """One matrix whose rows and columns differ in their gradients, and whose changes are partly low-rank."""
    rng, states = np.random.default_rng(seed), history(steps, seed, {"w": shape})
    scales = np.outer(*(rng.lognormal(0, 1.5, side) for side in shape)).astype("f4")
    coherent = np.zeros(shape, "f4")
    for state in states.values():
        coherent += rng.normal(0, 0.002, (shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
        state["params"]["w"] += coherent
        state["opt_state"][0].nu["w"] *= scales
    return states


def save_all(directory, states, chain=None, **options):
    chain = chain or excp.Chain(exact=0)
    with ocp.CheckpointManager(directory, options=ocp.CheckpointManagerOptions(**options)) as manager:
        for step, state in states.items():
            assert manager.save(step, args=excp.Save(state, chain=chain), force=True)


def commit_all(folder, states, chain, item="default"):
    """Saves without Orbax, which is quicker."""
    series = writer_of(chain)
    for number, state in states.items():
        guess, directory = Guess(state, series.roles, item), f"{folder}/{number}/{item}"
        snapshot, series.protected_folder = series.snapshot(state, guess.certain), str(folder)
        found = series.find_lineage(directory)
        snapshot = guess.settle(snapshot, frozen_test(snapshot, directory, found))
        evaluate = series.probe and evaluate_on(state, snapshot, series.probe, series.needs_each_loss)
        pending = series.encode(snapshot, directory, found, evaluate, suggest_roles)
        pending.write_blobs()
        pending.write_manifest()
        for directory in (f"{number}/{item}", number):
            storage.write(f"{folder}/{directory}/{COMMIT_MARKER}", b"")


def restore(directory, step, target=None, **options):
    return ocp.CheckpointManager(directory).restore(step, args=excp.Restore(target, **options))


def manifest_of(directory, step, item="default"):
    return Checkpoint(f"{directory}/{step}/{item}").manifest


def lossy_in(directory, step):
    """The paths of what a step stores lossily, by role."""
    found = {}
    for path, leaf in manifest_of(directory, step).arrays().items():
        if leaf.coding != "exact":
            found.setdefault(leaf.role, set()).add("/".join(path))
    return found


def roles_in(directory, state, chain=None):
    """What is lossy once every array has moved a little. What was zero or more stays so."""
    rng = np.random.default_rng(0)

    def move(leaf):
        if getattr(leaf, "dtype", None) != np.float32:
            return leaf
        return leaf * rng.normal(1, 0.05, leaf.shape).astype("f4") + np.float32(1e-9)

    commit_all(directory, {1: state, 2: jax.tree.map(move, state)}, chain or excp.Chain(bits=4))
    return lossy_in(directory, 2)


def codes_of(directory, step, name="w"):
    checkpoint = Checkpoint(f"{directory}/{step}/default")
    return [
        Code.unpack(
            checkpoint.own.blob(f"weights.{piece.file}").record(piece.record), matrix_shape(piece.box)
        )
        for piece in checkpoint.manifest.leaves["params", name].pieces
    ]


def kinds(directory, steps=None):
    steps = steps or [number for number, step in list_steps(str(directory)).items() if step.is_committed()]
    return {step: manifest_of(directory, step).kind for step in steps}


def weight_error(restored, state, name="stack"):
    """In units of one step's change."""
    difference = np.asarray(restored["params"][name], np.float32) - np.asarray(
        state["params"][name], np.float32
    )
    return np.sqrt(np.mean(difference**2)) / 0.002


def shardings(state, rows, columns, devices=None):
    """Splits the last two dimensions wherever they divide."""
    mesh = Mesh(np.reshape(devices or jax.devices()[: rows * columns], (rows, columns)), ("rows", "columns"))

    def sharding(leaf):
        names = [None] * np.ndim(leaf)
        for axis, name in zip(reversed(range(np.ndim(leaf))), ("columns", "rows"), strict=False):
            names[axis] = None if leaf.shape[axis] % mesh.shape[name] else name
        return NamedSharding(mesh, PartitionSpec(*names))

    return jax.tree.map(sharding, state)


def sharded(state, *mesh):
    def place(leaf, sharding):
        return (
            leaf
            if isinstance(leaf, int)
            else jax.make_array_from_callback(leaf.shape, sharding, lambda i: leaf[i])
        )

    return jax.tree.map(place, state, shardings(state, *mesh))
