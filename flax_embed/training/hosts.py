"""Several processes as one run. With a single process, each function here is trivial.

All processes must make the same calls in the same order.
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache
from jaxtyping import PyTree

from flax_embed._base.allocation import local_gpus
from flax_embed._base.arrays import map_data
from flax_embed._base.errors import InputError

_MESSAGE_BYTES = 1024


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Connects to the other processes. Cloud TPU and Slurm supply whatever is None."""
    if not jax.distributed.is_initialized():
        # Detection may query a cloud's metadata server, so it runs only if something is missing.
        detection = None if None in (coordinator, processes, process_id) else "deactivate"
        try:
            jax.distributed.initialize(
                coordinator,
                processes,
                process_id,
                local_device_ids=local_gpus(),
                cluster_detection_method=detection,
                coordinator_bind_address=coordinator,  # By default, every interface.
            )
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"Could not join the other processes: {str(error)[:200]} Outside Cloud TPU and "
                "Slurm, give `coordinator`, `processes` and `process_id`."
            ) from None
    if jax.process_count() > 1:
        # Only process 0 writes the compile cache. On a rerun it alone might hit, and the others
        # would wait for its part of the autotuning, which XLA divides among the processes.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()  # JAX reads that setting only once.
    if not is_leader():
        logging.getLogger("flax_embed").setLevel(logging.ERROR)


def is_leader() -> bool:
    """Whether this is the one process that logs and writes files."""
    return jax.process_index() == 0


def by_process(devices: Iterable[Any]) -> list[list[Any]]:
    """Groups devices by process, in the order of a batch's sequences and of a mesh.

    The processes of one slice, which is a host of GPUs or a TPU slice, stand together.
    """
    groups: dict[tuple[int, int], list[Any]] = {}
    for device in sorted(devices, key=lambda device: device.id):
        key = getattr(device, "slice_index", None) or 0, device.process_index
        groups.setdefault(key, []).append(device)
    return [groups[key] for key in sorted(groups)]


def share(batch_size: int) -> slice:
    """Returns the sequences of a batch that this process loads: those that its devices hold."""
    owners = [device.process_index for group in by_process(jax.devices()) for device in group]
    start = owners.index(jax.process_index())
    stop = start + owners.count(jax.process_index())
    return slice(batch_size * start // len(owners), batch_size * stop // len(owners))


def from_all(value: object) -> np.ndarray:
    """Waits for every process, and stacks their numbers."""
    if jax.process_count() == 1:
        return np.asarray(value)[None]
    return multihost_utils.process_allgather(np.asarray(value))


def on_leader(action: Callable[[], object]) -> None:
    """Runs `action` on the leader while the others wait. If it fails, all of them raise."""
    from_all(0)  # The others may still be reading what it is about to change.
    message = b""
    try:
        if is_leader():
            action()
    except Exception as error:
        message = (str(error) or repr(error)).encode(errors="replace")[:_MESSAGE_BYTES]
        raise
    finally:
        messages = from_all(np.frombuffer(message.ljust(_MESSAGE_BYTES, b"\0"), np.uint8))
    if messages[0].any():
        raise InputError(messages[0].tobytes().rstrip(b"\0").decode(errors="replace"))


def gathered(tree: PyTree) -> PyTree:
    """Returns a copy of sharded arrays that is whole on this process's first device."""

    def whole(x: jax.Array) -> np.ndarray:
        if x.is_fully_addressable or x.is_fully_replicated:
            return np.array(x)
        return multihost_utils.process_allgather(x, tiled=True)

    return map_data(lambda x: jax.device_put(whole(x)), tree)
