"""The part of a host that a scheduler or a container gives this process: GPUs and memory."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def local_gpus() -> list[int] | None:
    """Returns this task's share of the GPUs that it sees, or None to leave the choice to JAX.

    Under Slurm and Open MPI, JAX would take the one GPU whose index is the task's rank on its node.
    That idles the others where tasks are few, and does not exist where GPUs are bound to tasks.
    """
    task = _local_task()
    visible = _visible_gpus()
    if task is None or not visible or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    rank, tasks = task
    on_node = max(_count("SLURM_GPUS_ON_NODE"), visible)
    share = min(_count("SLURM_GPUS_PER_TASK") or max(on_node // tasks, 1), visible)
    # A task that is bound to some of the node's GPUs numbers them from 0.
    return [(rank * share + i) % visible for i in range(share)]


def _local_task() -> tuple[int, int] | None:
    """Returns this task's rank on its node, and the number of tasks that a node runs."""
    if tasks := _count("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return _count("OMPI_COMM_WORLD_LOCAL_RANK"), tasks
    if layout := os.environ.get("SLURM_STEP_TASKS_PER_NODE"):  # As in "4(x2),3".
        # The fullest node decides, since JAX needs as many devices in every process.
        tasks = max(int(nodes.partition("(")[0]) for nodes in layout.split(","))
        return _count("SLURM_LOCALID"), tasks
    return None


def _visible_gpus() -> int:
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in os.environ:
            return len(re.findall("[^,]+", os.environ[name]))
    return _count("SLURM_GPUS_ON_NODE") or len(list(_ROOT.glob("dev/nvidia[0-9]*")))


def _count(variable: str) -> int:
    """Reads a number such as "4" or "a100:4" from the environment; 0 if there is none."""
    number = re.search(r"\d+$", os.environ.get(variable, ""))
    return int(number[0]) if number else 0


def host_memory() -> int:
    """Returns the bytes that this process may use: the host's, or its cgroup's limit if lower."""
    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """Yields the memory limit of this process's cgroup and of each above it, in v1 or v2."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, file = "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, file = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):  # A container may see its own group as the root.
            if (limit := _read(_ROOT / mount / level / file)).isdigit():
                yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
