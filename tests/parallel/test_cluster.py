import os
import types

import numpy as np
import pytest

from yalm_jax.errors import UserError
from yalm_jax.parallel.cluster import Flags, initialization, join
from yalm_jax.parallel.hardware import peak_flops
from yalm_jax.parallel.mesh import MeshConfig, build_mesh, target_of

pytestmark = pytest.mark.quick

SRUN = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "9", "SLURM_LOCALID": "1"}
ONE_A_NODE = SRUN | {"SLURM_STEP_NUM_NODES": "16", "SLURM_LOCALID": "0"}
TWO_A_NODE, FOUR_A_NODE = (SRUN | {"SLURM_STEP_NUM_NODES": nodes} for nodes in "84")
EIGHT_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3"}
MPI_SHARING = {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "16", "SLURM_PROCID": "0"},  # a batch script, outside srun
        {"SLURM_STEP_NUM_TASKS": "1"},
        {"TPU_WORKER_HOSTNAMES": "localhost"},
        {"KUBERNETES_SERVICE_HOST": "127.0.0.1"},
    ],
    ids=str,
)
def test_a_lone_process_joins_nothing(environment):
    assert initialization(Flags(), environment) is None


@pytest.mark.parametrize(
    ("flags", "environment", "expected"),
    [
        (Flags("127.0.0.1:99", 4, 2), SRUN, (4, 2, "deactivate", None)),
        (Flags(), SRUN, (16, 9, "slurm", None)),
        (Flags(), SRUN | EIGHT_GPUS, (16, 9, "slurm", [1])),
        (Flags(), FOUR_A_NODE | EIGHT_GPUS, (16, 9, "slurm", [2, 3])),
        (Flags(), FOUR_A_NODE | EIGHT_GPUS | {"JAX_LOCAL_DEVICE_IDS": "7"}, (16, 9, "slurm", None)),
        (Flags(), FOUR_A_NODE | {"CUDA_VISIBLE_DEVICES": "2,3"}, (16, 9, "slurm", [0, 1])),
        (Flags(), TWO_A_NODE | EIGHT_GPUS, (16, 9, "slurm", [4, 5, 6, 7])),
        (
            Flags(),
            TWO_A_NODE | {"SLURM_GPUS_PER_TASK": "4", "CUDA_VISIBLE_DEVICES": "0,1,2,3"},
            (16, 9, "slurm", [0, 1, 2, 3]),
        ),
        (Flags(), SRUN | {"CUDA_VISIBLE_DEVICES": "5"}, (16, 9, "slurm", [0])),
        (Flags(), ONE_A_NODE | {"CUDA_VISIBLE_DEVICES": "0,1"}, (16, 9, "slurm", [0, 1])),
        (Flags(), ONE_A_NODE, (16, 9, "slurm", [0, 1, 2])),
        (Flags("127.0.0.1:99"), SRUN | MPIRUN, (4, 3, "deactivate", [0, 1, 2])),
        (Flags(), MPIRUN | MPI_SHARING | {"OMPI_MCA_orte_hnp_uri": "x"}, (4, 3, "ompi", [1])),
        (Flags(), {"TPU_WORKER_HOSTNAMES": "a,b"}, (None,) * 4),
        (Flags(tpu_pod=True), {}, (None,) * 4),
    ],
)
def test_each_launcher_is_recognised(flags, environment, expected, monkeypatch, tmp_path):
    monkeypatch.setattr("yalm_jax.parallel.cluster.GPU_FILES", f"{tmp_path}/nvidia*")
    for number in range(3):
        (tmp_path / f"nvidia{number}").touch()
    keys = "num_processes", "process_id", "cluster_detection_method", "local_device_ids"
    assert tuple(map(initialization(flags, environment).get, keys)) == expected


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        (Flags(processes=2, process_id=0), {}, "need --coordinator"),
        (Flags(), MPIRUN, "need --coordinator"),
        (Flags("127.0.0.1", 2, 0), {}, "must be HOST:PORT"),
        (Flags("127.0.0.1:99", 2, 2), {}, "from 0 to N - 1"),
        (Flags("127.0.0.1:99", 2), {}, "Give both"),
        (Flags("127.0.0.1:99"), {}, "needs --processes"),
    ],
)
def test_flags_that_do_not_add_up_are_refused(flags, environment, message):
    with pytest.raises(UserError, match=message):
        initialization(flags, environment)


def test_the_inner_axes_stay_inside_a_node(monkeypatch):
    gpus = [
        types.SimpleNamespace(id=n, process_index=n, slice_index=n % 4, platform="gpu") for n in range(32)
    ]  # ranks dealt to four nodes in turn
    monkeypatch.setattr("yalm_jax.parallel.mesh.Mesh", lambda grid, *_, **__: grid)
    grid = build_mesh(MeshConfig(data=-1, fsdp="node", tensor=2), gpus)
    assert grid.shape == (4, 4, 1, 1, 2)
    assert [{gpu.slice_index for gpu in replica.flat} for replica in grid] == [{0}, {1}, {2}, {3}]


@pytest.mark.parametrize(
    ("model", "visible", "given", "queues"),
    [
        ("NVIDIA H100 80GB HBM3", "0,1", {}, "1"),
        ("NVIDIA H100 80GB HBM3", "0,1", {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}, "8"),
        ("NVIDIA H100 80GB HBM3", "0", {}, None),
        ("NVIDIA B200", "0,1", {}, None),
    ],
)
def test_only_several_hopper_gpus_get_one_queue(monkeypatch, tmp_path, model, visible, given, queues):
    (tmp_path / "information").write_text(f"Model: \t\t {model}\nIRQ: \t\t 18\n")
    monkeypatch.setattr("yalm_jax.parallel.cluster.GPU_DESCRIPTIONS", f"{tmp_path}/*")
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} | given)
    join(Flags())
    assert os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == queues


@pytest.mark.parametrize(
    ("kind", "name", "tflops"),
    [
        ("NVIDIA A10G", "a10g", 70),
        ("NVIDIA L4", "l4", 121),
        ("NVIDIA L40S", "l40s", 362),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000", 504),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb", 312),
        ("NVIDIA A100-PCIE-40GB", "a100-pcie", 312),
        ("NVIDIA A800-SXM4-80GB", "a800", 312),
        ("NVIDIA H20", "h20", 148),
        ("NVIDIA H100 NVL", "h100-nvl", 835),
        ("NVIDIA H800", "h800", 989),
        ("NVIDIA H200", "h200", 989),
        ("NVIDIA H200 NVL", "h200-nvl", 835),
        ("NVIDIA GH200 480GB", "gh200", 989),
        ("NVIDIA B200", "b200", 2250),
        ("NVIDIA GB200", "gb200", 2500),
        ("NVIDIA B300 SXM6 AC", "b300", 2250),
        ("NVIDIA GB300", "gb300", 2500),
        ("TPU v5 lite", "v5e", 197),
        ("TPU v5", "v5p", 459),
        ("TPU v5p", "v5p", 459),
        ("TPU v6e", "v6e", 918),
        ("TPU7x", "tpu7x", 1153.5),
        ("TPU8t", "tpu8t", 996),
        ("TPU8i", "tpu8i", 550.5),
    ],
)
def test_chips_with_similar_names_are_told_apart(kind, name, tflops):
    devices = np.full(1, types.SimpleNamespace(device_kind=kind, platform="tpu"))
    target = target_of(types.SimpleNamespace(devices=devices, size=1))
    assert (target.name, peak_flops(kind)) == (name, tflops * 1e12)
