"""One process of a job on loopback. Its arguments are PORT RANK COUNT FOLDER ACTION CODEC."""

import sys
import threading

import jax
import numpy as np

FLOOR = 100


@jax.jit
def loss(state, true):
    return (
        FLOOR
        + sum(((state["params"][name] - weight) ** 2).mean() for name, weight in true["params"].items())
        / 0.002**2
    )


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

    from tests.excp.helpers import INITIAL, history, restore, save_all, sharded
    from yalm_jax import excp
    from yalm_jax.excp.arrays import collectives
    from yalm_jax.excp.format import storage

    def add_up(counts, real=collectives.add_up):
        assert threading.current_thread() is threading.main_thread()
        return real(counts)

    def write(file, content, real=storage.write):
        print("wrote", "/".join(part.split(".orbax")[0] for part in file.split("/")[-3:]), len(content))
        real(file, content)

    collectives.add_up, storage.write = add_up, write
    mesh = (jax.process_count(), jax.local_device_count())
    states = {
        step: sharded(state, *mesh) | {"key": jax.random.key(step)} for step, state in history(4).items()
    }

    chain = excp.Chain(
        codec,
        initial=INITIAL,
        probe=lambda state: loss({"params": state["params"]}, {"params": states[state["step"]]["params"]}),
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
    elif action == "restore":
        try:
            restore(directory, 4, states[4])
        except excp.CheckpointError as error:
            print(error)
