"""One process of a job on loopback. Its arguments are PORT RANK COUNT FOLDER ACTION CODEC."""

import contextlib
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.excp.helpers import INITIAL, history, restore, save_all, sharded
from yalm_jax import excp, storage
from yalm_jax.errors import DamagedError, PeerError, StorageError
from yalm_jax.excp.arrays import host, trees
from yalm_jax.excp.arrays.roles import StateRoles
from yalm_jax.excp.chain import pending
from yalm_jax.excp.chain.chain import writer_of
from yalm_jax.excp.chain.reader import Files
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.codecs.tiled import codec as tiled
from yalm_jax.excp.codecs.tiled import low_rank, quantizer
from yalm_jax.excp.format.steps import COMMIT_MARKER
from yalm_jax.excp.guessing.guess import optax_roles
from yalm_jax.excp.history import Copies
from yalm_jax.parallel import peers
from yalm_jax.storage import file_lock, lease

FLOOR = 100
REPLICATED = {"stack": (40, 64, 64), "vector": (64,)}


@jax.jit
def loss(state, true):
    return (
        FLOOR
        + sum(((state["params"][name] - weight) ** 2).mean() for name, weight in true["params"].items())
        / 0.002**2
    )


def fail_everywhere_in_turn(directory, states):
    """Process 1 fails in one call after another of what a save runs between its collectives."""
    chain = excp.Chain(
        initial=INITIAL, probe=lambda state: loss(state_of(state), state_of(states[2])), exact=0
    )
    places = [
        (trees, "flatten"),
        (storage, "link"),
        (Files, "fill"),
        (low_rank, "analyse"),
        (quantizer, "quantize"),
        (host.HostArray, "shards"),  # the next collective is the probe's
        (tiled, "_add_weight"),
        (storage, "write"),  # in the background
        (pending.PendingItem, "write_manifest"),
    ]
    with ocp.CheckpointManager(directory) as manager:
        manager.save(1, args=excp.Save(states[1], chain))
        manager.wait_until_finished()
        for step, (owner, name) in enumerate(places, 2):
            try:
                with failing_on_process_1(owner, name, np.linalg.LinAlgError("injected")):
                    manager.save(step, args=excp.Save(states[2], chain))
                    manager.wait_until_finished()
            except Exception as error:
                print("failed", name, type(error).__name__, error)
            assert (
                loss(state_of(states[1]), state_of(states[1])) == FLOOR
            )  # training's collectives still meet
        manager.save(20, args=excp.Save(states[2], chain))
        manager.wait_until_finished()
        with failing_on_process_1(Files, "fill", OSError("injected")):
            manager.save(21, args=excp.Save(states[3], chain))


def save_as_replicas(directory):
    """Two processes hold each weight's shards, and the moments are split finer, as under ZeRO-1."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, -1)), ("data", "model"))
    shapes, seen = {"w": (4, 64, 128), "zero": (64, 128), "host": (64, 64)}, []

    def place(path, leaf):
        name, is_weight = getattr(path[-1], "key", None), path[0].key == "params"
        if name not in ("w", "zero"):
            return leaf
        spec = jax.P(None, "model") if is_weight or name == "w" else jax.P("data", "model")
        return jax.make_array_from_callback(
            leaf.shape, jax.NamedSharding(mesh, spec), lambda index: leaf[index]
        )

    def probe(state):
        seen.append(state["params"])
        return 1 + state["params"]["w"]

    states = {
        step: jax.tree.map_with_path(place, state) for step, state in history(10, shapes=shapes).items()
    }
    save_all(directory, {step: states[step] for step in (1, 2)}, excp.Chain(probe=probe, bits=2, exact=0))
    restored = restore(directory, 2, states[2])["params"]
    assert np.array_equal(seen[-1]["host"], restored.pop("host"))
    for name, array in restored.items():
        assert seen[-1][name].sharding == array.sharding
        for ours, probed in zip(array.addressable_shards, seen[-1][name].addressable_shards, strict=True):
            assert np.array_equal(ours.data, probed.data)
    save_all(directory, {step: states[step] for step in range(3, 11)})

    # An average is told by values that lie on several processes, and moments of no known role stay exact.
    def unnamed(state):
        adam = state["opt_state"][0]
        return {"x": state["params"], "y": state["params"], "opt": adam, "rest": jax.tree.map(abs, [adam.mu])}

    save_all(f"{directory}/unnamed", {step: unnamed(states[step]) for step in (1, 2, 3)}, excp.Chain())
    assert not restore(f"{directory}/unnamed", 2)["opt"]["mu"]["w"].any()
    assert restore(f"{directory}/unnamed", 3)["opt"]["mu"]["w"].any()


def lose_the_lease(directory):
    """No process of a job whose lease is gone changes a file."""
    with mock.patch.object(lease, "SECONDS", 1), excp.lock(directory):
        storage.write(f"{directory}/{jax.process_index()}", b"")
        peers.on_any_process(False)
        with contextlib.suppress(excp.CheckpointError):
            while True:
                for name in filter(lease.is_lease, storage.children(directory)):
                    storage.remove(f"{directory}/{name}")
                storage.write(f"{directory}/{jax.process_index()}", b"")


def restore_as_replicas(directory):
    """Every process holds all of each array, among them values that a sum of floats would change."""
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P())
    rng, state = np.random.default_rng(0), {}
    for kind in ("params", "mu", "nu"):
        state[kind] = {name: rng.normal(size=shape).astype("f4") for name, shape in REPLICATED.items()}
        state[kind]["stack"][:, 0, :3] = np.array([1 << 31, 1, 0x7F800001], "u4").view("f4")
    state["guard"] = {"memory": np.arange(100, dtype="f4")}
    odd = {
        "half": state["mu"]["stack"].astype(jnp.bfloat16),
        "count": np.array(-3, "i4"),
        "flags": np.ones(3, bool),
    }

    for name, values in (("counted", state), ("odd", odd)):
        target = jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, everywhere, x.__getitem__), values
        )
        target |= {"guard": values["guard"]} if "guard" in values else {}  # it stays on the host
        series = writer_of(excp.Chain("lossless"))
        with peers.together("save"):
            series.encode_protected(
                series.snapshot(target, optax_roles(target) if name == "counted" else StateRoles()),
                f"{directory}/{name}/1/exact",
            ).write()
        restored = restore_item(f"{directory}/{name}/1/exact", target)
        for array, expected in zip(jax.tree.leaves(restored), jax.tree.leaves(values), strict=True):
            array = jax.device_put(array) if isinstance(array, np.ndarray) else array
            assert {np.asarray(shard.data).tobytes() for shard in array.addressable_shards} == {
                expected.tobytes()
            }


def fall_back_together(directory, state):
    """All processes read one copy, whatever process 1 alone meets in the exact one, or fails to list."""
    save_all(directory, {1: state}, excp.Chain())
    item, real = f"{directory}/1/default", Files.fill

    def has_momentum(error):
        def fill(files, *arguments):
            if error and jax.process_index() == 1 and files.prefix == f"{item}/exact/":
                raise error
            real(files, *arguments)

        with mock.patch.object(Files, "fill", fill):
            return bool(restore(directory, 1, state)["opt_state"][0].mu["stack"].any())

    assert has_momentum(None)
    assert not has_momentum(DamagedError("a record", "fails its checksum"))
    with pytest.raises((StorageError, PeerError), match="outage"):
        has_momentum(StorageError("outage"))

    copies = Copies.pinned([item] if jax.process_index() else [f"{item}/exact", item])
    copies.agree(f"{directory}/1")
    assert copies.read(lambda checkpoint: checkpoint.directory, together=True) == f"{item}/exact"


def failing_on_process_1(owner, name, error):
    return (
        mock.patch.object(owner, name, side_effect=error)
        if jax.process_index() == 1
        else contextlib.nullcontext()
    )


def state_of(state):
    return {"params": state["params"]}


if __name__ == "__main__":
    port, rank, count, directory, action, codec = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        int(count),
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )

    def write(file, content, real=storage.write):
        real(file, content)
        name = "/".join(part.split(".orbax")[0] for part in file.split("/")[-3:])
        sys.stdout.write(f"wrote {name} {storage.size(file)}\n")  # threads would mix the parts of a `print`

    storage.write = write
    mesh = (jax.process_count(), jax.local_device_count())
    states = {
        step: sharded(state, *mesh) | {"key": jax.random.key(step)} for step, state in history(4).items()
    }

    chain = excp.Chain(
        codec,
        initial=INITIAL,
        probe=lambda state: loss({"params": state["params"]}, {"params": states[state["step"]]["params"]}),
        exact=0,
    )
    if action == "save":
        save_all(directory, {step: states[step] for step in (1, 2, 3)}, chain, max_to_keep=2)
    elif action == "resume":
        restored, whole = (restore(directory, 3, target)["params"] for target in (states[3], None))
        for name, array in restored.items():
            assert array.sharding == states[3]["params"][name].sharding
            for shard in array.addressable_shards:
                assert np.array_equal(shard.data, np.asarray(whole[name])[shard.index])
        save_all(directory, {4: states[4]}, chain)
    elif action == "replicas":
        file_lock.take = lambda _: None  # so that the job holds its folder by a lease
        save_as_replicas(directory)
        lose_the_lease(f"{directory}/lost")
    elif action == "share":
        restore_as_replicas(directory)
    elif action == "fail":
        fail_everywhere_in_turn(directory, states)
        try:
            with excp.lock(f"{directory}/1/{COMMIT_MARKER}/below a file"):
                pass
        except (OSError, excp.CheckpointError) as error:
            print("failed", "lock", type(error).__name__)
    elif action == "fall back":
        fall_back_together(directory, states[4])
    elif action == "restore":
        try:
            restore(directory, 4, states[4])
        except excp.CheckpointError as error:
            print(error)
