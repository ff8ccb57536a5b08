"""Joining other processes, with `jax.distributed.initialize` mocked, and limits on memory."""

import os
from unittest import mock

import jax
import psutil
import pytest
from jax.experimental.compilation_cache import compilation_cache

from flax_embed._base import allocation
from flax_embed._base.hardware import device_memory
from flax_embed.training import hosts

EIGHT = "0,1,2,3,4,5,6,7"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty host, outside any scheduler."""
    monkeypatch.setattr(allocation, "_ROOT", tmp_path)
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "CUDA_VISIBLE", "ROCR_", "JAX_LOCAL")):
            monkeypatch.delenv(name)
    return tmp_path


@pytest.fixture(autouse=True)
def initialize(monkeypatch):
    monkeypatch.setattr(
        jax.distributed, "initialize", mock.create_autospec(jax.distributed.initialize)
    )
    yield jax.distributed.initialize
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def gpus_taken(initialize, **environment):
    with mock.patch.dict(os.environ, {name: str(value) for name, value in environment.items()}):
        hosts.join(None, None, None)
    return initialize.call_args.kwargs["local_device_ids"]


@pytest.mark.parametrize(
    ("tasks", "rank", "visible", "more", "expected"),
    [
        ("1(x2)", 0, EIGHT, {}, range(8)),
        ("2(x2)", 0, EIGHT, {}, range(4)),
        ("2(x2)", 1, EIGHT, {}, range(4, 8)),
        ("8(x2)", 5, EIGHT, {}, [5]),
        ("3,4(x2)", 2, EIGHT, {}, [4, 5]),
        ("2", 1, EIGHT, {"SLURM_GPUS_PER_TASK": 4}, range(4, 8)),  # With --gpu-bind=none.
        # Slurm binds GPUs to tasks.
        ("8(x2)", 5, "5", {}, [0]),
        ("8(x2)", 5, "GPU-8932f937", {"SLURM_GPUS_ON_NODE": 1}, [0]),
        ("2(x2)", 1, "4,5,6,7", {}, range(4)),
        ("2", 1, "0,1,2,3", {"SLURM_GPUS_ON_NODE": 4, "SLURM_GPUS_PER_TASK": "h100:4"}, range(4)),
        ("8", 5, "4,5,6,7", {}, [1]),  # With --gpu-bind=closest.
    ],
)
def test_slurm_s_tasks_share_out_a_node_s_gpus(initialize, tasks, rank, visible, more, expected):
    step = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": rank, "SLURM_GPUS_ON_NODE": 8}
    assert gpus_taken(initialize, CUDA_VISIBLE_DEVICES=visible, **step | more) == list(expected)


def test_open_mpi_s_ranks_share_out_the_gpus_that_the_host_has(initialize, root):
    write(root, {f"dev/nvidia{name}": "" for name in (0, 1, 2, 3, "ctl", "-uvm")})
    ranks = {"OMPI_COMM_WORLD_LOCAL_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_RANK": 1}
    assert gpus_taken(initialize, **ranks) == [2, 3]


@pytest.mark.parametrize(
    "environment",
    [
        {"CUDA_VISIBLE_DEVICES": EIGHT},
        {"SLURM_STEP_TASKS_PER_NODE": 1},
        {"SLURM_STEP_TASKS_PER_NODE": 1, "SLURM_GPUS_ON_NODE": 8, "JAX_LOCAL_DEVICE_IDS": 3},
    ],
)
def test_jax_chooses_with_no_scheduler_no_gpu_or_a_choice_of_the_user_s(initialize, environment):
    assert gpus_taken(initialize, **environment) is None


@pytest.mark.parametrize(("process_id", "detection"), [(0, "deactivate"), (None, None)])
def test_a_cluster_is_looked_for_only_if_something_is_missing(initialize, process_id, detection):
    hosts.join("127.0.0.1:1234", 2, process_id)
    assert initialize.call_args.kwargs["cluster_detection_method"] == detection


@pytest.mark.parametrize(("processes", "consulted"), [(1, True), (2, False)])
def test_several_processes_do_not_consult_the_compile_cache(monkeypatch, processes, consulted):
    jax.jit(lambda x: x + 1)(0)  # The cache is already in use.
    with monkeypatch.context() as patch:
        patch.setattr(jax, "process_count", lambda: processes)
        hosts.join("127.0.0.1:1234", processes, 0)
    listener = mock.Mock()
    jax.monitoring.register_event_listener(listener)
    try:
        jax.jit(lambda x: x + 2)(0)
    finally:
        jax.monitoring.unregister_event_listener(listener)
    lookup = mock.call("/jax/compilation_cache/compile_requests_use_cache")
    assert (lookup in listener.call_args_list) == consulted


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("0::/", {"memory.max": 4000}, 4000),
        ("0::/job/step", {"job/memory.max": 4000, "job/step/memory.max": "max"}, 4000),
        ("0::/job", {"job/memory.max": "max", "other/memory.max": 4000}, None),
        ("4:memory:/job\n1:cpu:/\n0::/", {"memory/job/memory.limit_in_bytes": 4000}, 4000),
        ("4:memory:/docker/3f2a", {"memory/memory.limit_in_bytes": 4000}, 4000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
        (None, {}, None),
    ],
)
def test_cpu_devices_share_the_container_s_memory(root, groups, limits, expected):
    if groups is not None:
        write(root, {"proc/self/cgroup": groups})
    write(root / "sys/fs/cgroup", limits)
    assert device_memory() == (expected or psutil.virtual_memory().total) // 4
