"""One of the processes of test_peers.py. It prints what each case came to, as JSON."""

import contextlib
import json
import sys
import threading

import jax
import numpy as np
import orbax.checkpoint as ocp

from yalm_jax.errors import PeerError, StorageError, exit_status
from yalm_jax.parallel import peers


def fail_on_last():
    if jax.process_index() == jax.process_count() - 1:
        raise StorageError("away", transient=True)


def values():
    index = jax.process_index()
    return [
        peers.all_sum(np.array([index, 1])).tolist(),
        peers.all_gather({"a": "," * index}),
        peers.any_of(index or None),
        peers.on_first(lambda: f"from {index}"),
        len(peers.gather(b"")),
    ]


def failure():
    with peers.together("save"):
        fail_on_last()
        peers.all_sum(np.ones(3))


def nested():
    with peers.together():
        try:
            failure()
        except Exception as error:
            if peers.is_shared(error):
                raise AssertionError("shared before it has left the outer block") from None
            raise


def caught_by_some():
    with peers.together(), contextlib.suppress(PeerError):
        failure()


def caught_by_all():
    with peers.together():
        with contextlib.suppress(PeerError, StorageError):
            failure()
        return peers.all_gather(1)


def caught_within_the_failed_block():
    with peers.together():
        fail_on_last()
        with contextlib.suppress(PeerError):
            peers.barrier()
        peers.barrier()


def raised_again_from_another_thread():
    line, errors = peers.Line(), []

    def work():
        try:
            with line.in_use():
                failure()
        except Exception as error:
            errors.append(error)

    (thread := threading.Thread(target=work)).start()
    peers.barrier()
    thread.join()
    raise errors[0]


def keys_left():
    for _ in range(50):
        peers.barrier()
    count = len(ocp.multihost.get_jax_distributed_client().key_value_dir_get_bytes("yalm/line/training"))
    return max(peers.all_gather(count))


def outcome(case):
    try:
        return case()
    except Exception as error:
        return [type(error).__name__, str(error), exit_status(error), peers.is_shared(error)]


if __name__ == "__main__":
    port, count, index = map(int, sys.argv[1:])
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, count, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    cases = values, failure, nested, caught_by_some, caught_by_all, caught_within_the_failed_block
    cases += raised_again_from_another_thread, keys_left
    print("outcomes", json.dumps({case.__name__: outcome(case) for case in cases}))
