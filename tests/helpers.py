import contextlib
import hashlib
import json
import socket
from pathlib import Path

import jax
import numpy as np

from yalm_jax.config.parse import load_config
from yalm_jax.parallel.mesh import build_mesh
from yalm_jax.run.corpus import with_vocabulary
from yalm_jax.train.programs import TrainingPrograms

ROOT = Path(__file__).parents[1]


def programs_of(*overrides, config="tiny", devices=1, platform=None, optimizer=None):
    config = with_vocabulary(load_config(config, overrides), None)
    return TrainingPrograms(
        config, build_mesh(config.mesh, jax.devices()[:devices]), platform, optimizer=optimizer
    )


def random_rows(rows, length, seed=0):
    tokens = np.random.default_rng(seed).integers(0, 256, (rows, length + 1), dtype=np.int32)
    return tokens[:, :-1], tokens[:, 1:]


def json_lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def values(run):
    """A run's metrics, without the timings."""
    return [row | {"tokens_per_second": None, "mfu": None} for row in json_lines(run / "metrics.jsonl")]


def events(run, name):
    return [event for event in json_lines(run / "events.jsonl") if event["event"] == name]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def fingerprint(folder):
    """Every path under a folder, with each file's content."""
    paths = sorted(Path(folder).rglob("*"))
    return {path: hashlib.sha256(path.read_bytes()).digest() if path.is_file() else None for path in paths}


def flip_byte(file, position=None):
    """In place, so that hard links to the file change too, as they would on a failing disk."""
    content = bytearray(Path(file).read_bytes())
    content[len(content) // 2 if position is None else position] ^= 0x10
    Path(file).write_bytes(content)


def assert_same_bits(first, second):
    def compare(a, b):
        if isinstance(a, jax.Array) and jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            assert a.dtype == b.dtype
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if isinstance(a, int | str | bytes):
            assert (type(a), a) == (type(b), b)
            return
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.tobytes() == b.tobytes()

    jax.tree.map(compare, first, second)
