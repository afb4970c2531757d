"""Jobs on several hosts, each with its own address, host name and home."""

import json
import sys
import time

from tests.helpers import events, json_lines
from tests.hosts import make_hosts

SERVER = "import socket, time; server = socket.create_server(('', 7000)); time.sleep(120)"
CLIENT = """
import pathlib, socket, sys, time
for _ in range(int(sys.argv[1])):
    try:
        address = socket.create_connection(("host0", 7000), 0.5).getsockname()[0]
        sys.exit(print(socket.gethostname(), address, pathlib.Path.home().name))
    except OSError:
        time.sleep(0.1)
sys.exit(1)
"""
CACHE = """
import sys, jax
from yalm_jax.parallel import cluster, compiler
cluster.join(cluster.Flags("host0:7000", 2, int(sys.argv[1])))
compiler.use_compilation_cache()
jax.jit(lambda x: x * 3)(1.0)
"""
SETTINGS = (
    *("precision=fp32", "curriculum=[]", "batch_size=8", "seq_len=32", "model.layers=1", "steps=3000"),
    *("eval.every=3000", "checkpoint={every: 20, codec: lossless}", "thermometers.enabled=false"),
)
DEADLINE = 300


def test_hosts_are_apart_and_can_be_cut_off(tmp_path):
    with make_hosts(2, tmp_path) as (first, second):
        server = first.start(sys.executable, "-c", SERVER)

        def connects(tries):
            return second.start(sys.executable, "-c", CLIENT, tries).wait(120) == 0

        assert connects(100)
        assert second.log().split() == ["host1", second.address, "host1"]
        second.disconnect()
        assert not connects(1)
        second.reconnect()
        assert connects(100)
    assert server.poll() == -9


def test_hosts_keep_a_compilation_cache_that_they_share(tmp_path):
    cache = tmp_path / "cache"
    settings = {"JAX_COMPILATION_CACHE_DIR": str(cache), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    with make_hosts(2, tmp_path) as hosts:
        job = [host.start(sys.executable, "-c", CACHE, rank, **settings) for rank, host in enumerate(hosts)]
        assert [process.wait(DEADLINE) for process in job] == [0, 0], hosts[0].log()
    assert {file.name.partition("-")[0] for file in cache.iterdir()} == {"jit__lambda"}


def test_four_hosts_resume_exactly_after_a_kill(yalm, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(3000)))
    yalm("prepare", tmp_path / "text.txt", "--tokenizer=bytes", f"--out={tmp_path / 'tokens'}")
    run = tmp_path / "run"
    train = (
        "train",
        "tiny",
        *SETTINGS,
        f"run_dir={run}",
        f"data.path={tmp_path / 'tokens'}",
        "--peer-timeout=15",
    )

    def losses():
        lines = (run / "metrics.jsonl").read_text().split("\n")[:-1]  # the last may be half written
        return [json.loads(line)["loss"] for line in lines]

    with make_hosts(4, tmp_path) as hosts:
        job, deadline = hosts.launch(*train), time.monotonic() + DEADLINE
        while not ((run / "checkpoints/20").exists() and 4 <= len(losses()) % 20 <= 10):
            assert time.monotonic() < deadline
            assert all(process.poll() is None for process in job), [host.log() for host in hosts]
            time.sleep(0.02)
        job[2].kill()
        assert all(process.wait(DEADLINE) >= 4 or process.returncode < 0 for process in job)
        before = losses()

        job = hosts.launch(*train, f"stop_at={len(before) + 3}")
        assert [process.wait(DEADLINE) for process in job] == [0] * 4, hosts[0].log()
        assert "process 1 does not share the cache" in hosts[0].log()

    (resume,) = events(run, "resume")
    assert 20 <= resume["step"] < len(before)
    assert losses()[: len(before)] == before
    assert [row["step"] for row in json_lines(run / "metrics.jsonl")] == list(range(1, len(before) + 4))
    assert not [file for host in hosts for file in host.home.glob(".cache/yalm-jax/*")]
