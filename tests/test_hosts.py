"""Jobs on several hosts, each with its own address, host name and home."""

import json
import os
import signal
import sys
import time

import jax
import pytest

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
STEPS, EVERY = 24, 8
SETTINGS = (
    *("precision=fp32", "curriculum=[]", "batch_size=8", "seq_len=32", "model.layers=1", f"steps={STEPS}"),
    *(f"eval.every={STEPS}", f"checkpoint.every={EVERY}", "thermometers.enabled=false"),
    *("optimizer.warmup=0", "eval.tokens=256", "checkpoint.probe_tokens=0"),
)
WORTH_A_RELAUNCH = 4, -signal.SIGABRT, -signal.SIGKILL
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


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="a job of several CPU processes has no cache")
def test_hosts_keep_a_compilation_cache_that_they_share(tmp_path):
    cache = tmp_path / "cache"
    settings = {"JAX_COMPILATION_CACHE_DIR": str(cache), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    with make_hosts(2, tmp_path) as hosts:
        job = [host.start(sys.executable, "-c", CACHE, rank, **settings) for rank, host in enumerate(hosts)]
        assert [process.wait(DEADLINE) for process in job] == [0, 0], hosts[0].log()
    assert {file.name.partition("-")[0] for file in cache.iterdir()} == {"jit__lambda"}


def test_four_hosts_train_to_the_end_through_a_kill(yalm, tmp_path):
    """YALM_TEST_CORPUS may name real text to train on, as `yalm prepare` takes it."""
    tokens, run = tmp_path / "tokens", tmp_path / "run"
    if corpus := os.environ.get("YALM_TEST_CORPUS"):
        yalm("prepare", corpus, "--vocab-size=2048", f"--out={tokens}")
    else:
        (tmp_path / "text.txt").write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(3000)))
        yalm("prepare", tmp_path / "text.txt", "--tokenizer=bytes", f"--out={tokens}")
    train = "train", "tiny", *SETTINGS, f"run_dir={run}", f"data.path={tokens}", "--peer-timeout=15"

    def losses():
        lines = (run / "metrics.jsonl").read_text().split("\n")[:-1]  # the last may be half written
        return [json.loads(line)["loss"] for line in lines]

    with make_hosts(4, tmp_path) as hosts:
        job, deadline = hosts.launch(*train), time.monotonic() + DEADLINE
        while not ((run / f"checkpoints/{EVERY}").exists() and len(losses()) >= EVERY + 2):
            assert time.monotonic() < deadline
            assert all(process.poll() is None for process in job), [host.log() for host in hosts]
            time.sleep(0.02)
        job[2].kill()
        statuses = [process.wait(DEADLINE) for process in job]
        assert all(status in WORTH_A_RELAUNCH for status in statuses), [host.log() for host in hosts]
        before = losses()

        job = hosts.launch(*train)
        assert [process.wait(DEADLINE) for process in job] == [0] * 4, hosts[0].log()
        assert "process 1 does not share the cache" in hosts[0].log()

    (resume,), (finish,) = events(run, "resume"), events(run, "finish")
    assert (resume["kind"], finish["step"]) == ("exact", STEPS)
    assert EVERY <= resume["step"] <= len(before) < STEPS
    assert losses()[: len(before)] == before
    assert [row["step"] for row in json_lines(run / "metrics.jsonl")] == list(range(1, STEPS + 1))
    assert max(losses()[-4:]) < before[0]
    assert not [file for host in hosts for file in host.home.glob(".cache/yalm-jax/*")]
    yalm("ckpt", "verify", run)
