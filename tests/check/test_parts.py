"""Each check that needs no trainer passes here, and fails on the fault that it looks for."""

import collections
import re
import time
import types

import jax
import jax.numpy as jnp
import pytest

from tests.helpers import programs_of
from yalm_jax.check import attention, devices, machines
from yalm_jax.check.devices import all_reduce, compute, matmul
from yalm_jax.errors import UserError
from yalm_jax.model.ops.plain_attention import xla_attention
from yalm_jax.parallel.mesh import MeshConfig, build_mesh
from yalm_jax.plan.storage import host_bytes


def processes_report(monkeypatch, results):
    monkeypatch.setattr(machines, "on_each_process", lambda _: results)


def test_versions_must_agree_and_hold_one_cuda(monkeypatch):
    assert f"jax {jax.__version__}," in machines.check_versions()
    ours = machines.installed_versions()
    processes_report(monkeypatch, [ours, ours, ours | {"flax": "0.1"}])
    with pytest.raises(UserError, match=r"Process 2 differs from process 0 in flax\. Install the same"):
        machines.check_versions()
    processes_report(monkeypatch, [ours | {"jax-cuda12-plugin": "1", "jax-cuda13-plugin": "1"}])
    with pytest.raises(UserError, match="only one of the extras"):
        machines.check_versions()


def test_gpus_that_jax_does_not_use_are_a_failure(monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("yalm_jax.parallel.cluster.GPU_FILES", f"{tmp_path}/nvidia*")
    assert machines.check_devices() == "1 process(es), each with 8 x cpu."
    monkeypatch.delenv("JAX_PLATFORMS")
    with pytest.raises(UserError, match="cuda12 for a driver older than 580"):
        machines.check_devices()


def test_a_process_that_lacks_a_device_is_named(monkeypatch):
    processes_report(monkeypatch, [(f"{count} x H100", "a", count, []) for count in (7, 8, 8)])
    with pytest.raises(UserError, match="process 0 has 7 x H100"):
        machines.check_devices()


def test_a_host_whose_processes_leave_gpus_idle_is_named(monkeypatch):
    shared, bound = [("1 x H100", "a", 1, ["0", "1"])] * 2, [("1 x H100", "b", 1, [gpu]) for gpu in "01"]
    processes_report(monkeypatch, shared + bound)
    assert machines.check_devices() == "4 process(es), each with 1 x H100."
    processes_report(monkeypatch, shared + [("1 x H100", "c", 1, list("01234567"))] * 2)
    with pytest.raises(UserError, match=r"only some of the GPUs: 2 of 8 on c\. Start"):
        machines.check_devices()


@pytest.mark.parametrize(
    ("settings", "processes", "bytes_a_parameter"),
    [
        ([], 1, 28),
        (["checkpoint.codec=lossless"], 1, 12),
        (["zero3"], 8, 28 / 8),
        (["data-parallel"], 8, 3 + 4),
    ],
)
def test_the_host_memory_that_saves_hold(settings, processes, bytes_a_parameter):
    programs = programs_of(*settings, devices=8)
    expected = bytes_a_parameter * programs.model.count_parameters()
    assert host_bytes(programs.sharding_plan, processes) == pytest.approx(expected, rel=0.02)


def test_processes_divide_their_hosts_cores_and_memory(monkeypatch):
    roomy = [{"host": "a", "cores": list(range(8)), "memory": 8 << 30}] * 2
    pinned = [{"host": "b", "cores": [core], "memory": 2 << 30} for core in range(2)]
    processes_report(monkeypatch, roomy + pinned)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert machines.check_hosts(10**6) == "Each process has 1 to 4 core(s) and 1 to 4 GiB, on 2 host(s)."
    with pytest.raises(UserError, match=r"more than there is on b\. .*--mem=0"):
        machines.check_hosts(3 * 10**9)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(UserError, match=r"On b, .*--cpus-per-task"):
        machines.check_hosts(10**6)


def test_a_control_groups_limit_counts(monkeypatch, tmp_path):
    (tmp_path / "memory").mkdir()
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / file).write_text("1000\n")
    monkeypatch.setattr(machines, "CGROUPS", tmp_path)
    assert machines.resources()["memory"] == 1000


def ignores_documents(q, k, v, documents, window):
    return xla_attention(q, k, v, window=window)


def ignores_the_window(q, k, v, documents, window):
    return xla_attention(q, k, v, documents)


def loses_a_gradient(q, k, v, documents, window):
    return xla_attention(q, jax.lax.stop_gradient(k), v, documents, window)


def gives_nan(q, k, v, documents, window):
    return xla_attention(q, k, v, documents, window) * jnp.nan


@pytest.mark.parametrize(
    ("kernel", "wrong"),
    [
        (ignores_documents, "the output"),
        (ignores_the_window, "the output"),
        (loses_a_gradient, "the gradient of k"),
        (gives_nan, "the output"),
    ],
)
def test_a_wrong_attention_kernel_is_found(monkeypatch, kernel, wrong):
    programs = programs_of("curriculum=[]", "data.mask_documents=true", "model.windows=9")
    assert "xla at length 64 in a window of 9" in attention.check_attention(programs)
    monkeypatch.setattr("yalm_jax.model.ops.attention.xla_attention", kernel)
    with pytest.raises(UserError, match=f"at length 64, {wrong} is off by"):
        attention.check_attention(programs)


def test_a_fallback_from_cudnn_is_a_failure(monkeypatch):
    programs = programs_of("curriculum=[]")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(UserError, match="the cudnn kernel cannot run here"):
        attention.check_attention(programs)


@pytest.mark.parametrize("result", [0, 1], ids=["matmul", "functions"])
def test_a_device_that_gets_one_number_wrong_is_named(monkeypatch, result):
    assert devices.check_arithmetic().startswith("All 8 device(s) agree")

    def faulty(a, b):
        results = list(compute(a, b))
        if a.device.id == 5:
            results[result] = results[result].at[17, 3].add(0.25)
        return results

    monkeypatch.setattr(devices, "compute", faulty)
    with pytest.raises(UserError, match=r"Wrong results from device 5 of process 0 \([^)]+\)\. Leave"):
        devices.check_arithmetic()


def test_a_slow_device_is_named(monkeypatch):
    def throttled(a, b):
        time.sleep(0.05 if a.device.id == 3 else 0)
        return matmul(a, b)

    monkeypatch.setattr(devices, "matmul", throttled)
    with pytest.raises(UserError, match=r"Slow: device 3 of process 0 \([^)]+\) at [^,]+\. Look for"):
        devices.check_matmul_speed()


def test_an_accelerator_that_slows_down_under_load_is_named(monkeypatch):
    """On a made-up clock, device 3 halves its speed after 0.2 s of work, and all jitter by 0.4 ms."""
    worked, now = collections.Counter(), [0.0]

    def heating(a, _):
        seconds = 0.0014 * (2 if a.device.id == 3 and worked[3] > 0.2 else 1)
        worked[a.device.id] += seconds
        now[0] += seconds + 0.0004 * (sum(worked.values()) % 0.02 < 0.0014)
        return a

    monkeypatch.setattr(devices, "ON_CPUS", devices.ON_ACCELERATORS._replace(timed_matrix_size=8))
    monkeypatch.setattr(devices, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(devices, "matmul", heating)
    with pytest.raises(UserError, match=r"Slow: device 3 of process 0 \([^)]+\) at [^,]+\. Look for"):
        devices.check_matmul_speed()


def test_devices_that_are_all_far_below_their_peak_are_slow(monkeypatch):
    monkeypatch.setattr(devices, "peak_flops", lambda _: 989e12)
    with pytest.raises(UserError, match=r"0% of the peak\. Slow: device 0 .* device 7"):
        devices.check_matmul_speed()


def test_links_must_be_right_and_near_their_planned_speed(monkeypatch):
    mesh = build_mesh(MeshConfig(data=2, fsdp=4))
    assert re.findall(r"mesh\.(\w+): \S+ GB/s", devices.check_bandwidth(mesh, {})) == ["data", "fsdp"]
    with pytest.raises(UserError, match=r"mesh\.fsdp is far slower than planned"):
        devices.check_bandwidth(mesh, {"fsdp": 1e15})
    monkeypatch.setattr(devices, "all_reduce", lambda mesh, _: all_reduce(mesh, "fsdp"))
    with pytest.raises(UserError, match=r"over mesh\.data gave a wrong sum"):
        devices.check_bandwidth(mesh, {})


def test_the_processes_behind_a_slow_link_are_named(monkeypatch):
    speeds = {"process 0": 1e9, "process 1": 1e6, "process 2": 1e9}
    monkeypatch.setattr(devices, "_all_reduce_speeds", lambda *_: speeds)
    with pytest.raises(UserError, match=r"Over mesh\.fsdp, a slow link holds up process 1\. Check"):
        devices.check_bandwidth(build_mesh(MeshConfig()), {})
