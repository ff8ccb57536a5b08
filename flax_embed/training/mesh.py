"""The mesh of devices."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from flax_embed._base.errors import InputError
from flax_embed._base.sharding import MESH_AXES
from flax_embed.training import hosts

_AUTO = (AxisType.Auto,) * len(MESH_AXES)


def make_mesh(sizes: str = "", *, devices: Sequence[Any] | None = None) -> Mesh:
    """Returns a mesh with the axes `data`, `fsdp` and `vocab`.

    Devices are laid out host by host, with `data` outermost. So `fsdp` and `vocab`, which
    communicate most, stay inside a host or a TPU slice whenever their product divides its size.

    Args:
      sizes: The sizes of some axes, as in "data=2,fsdp=2". By default `data` takes the devices
        that are left over, and the others have size 1.
      devices: By default, those of all processes.

    Returns:
      A mesh for `Trainer` and `born_sharded`. The batch is split over all three axes; matrices and
      their optimiser state over `fsdp`; the token embedding table and the head over `vocab`.

    Raises:
      InputError: If `sizes` is malformed, or does not multiply to the number of devices.

    Example:
      >>> dict(make_mesh("fsdp=1", devices=jax.devices()[:1]).shape)
      {'data': 1, 'fsdp': 1, 'vocab': 1}
    """
    devices = jax.devices() if devices is None else devices
    shape = _parse_sizes(sizes, len(devices))
    groups = hosts.by_process(devices)
    if len(groups) == 1:
        grid = mesh_utils.create_device_mesh(shape, groups[0], allow_split_physical_axes=True)
    else:  # JAX's order would scatter a process's devices, and so its sequences, over the batch.
        grid = np.concatenate(groups).reshape(shape)
    return Mesh(grid, MESH_AXES, _AUTO)


def _parse_sizes(sizes: str, devices: int) -> list[int]:
    parts = [re.fullmatch(r"\s*(\w+)\s*=\s*([1-9]\d*)\s*", p) for p in sizes.split(",") if sizes]
    given = {part[1].lower(): int(part[2]) for part in parts if part}
    if len(given) < len(parts) or given.keys() - MESH_AXES:
        raise InputError(
            f"`mesh={sizes!r}` must give sizes to some of {', '.join(MESH_AXES)}, as in "
            "data=2,fsdp=2."
        )
    given.setdefault("data", max(devices // math.prod(given.values()), 1))
    if math.prod(given.values()) != devices:
        raise InputError(f"`mesh={sizes!r}` must multiply to the number of devices, {devices}.")
    return [given.get(axis, 1) for axis in MESH_AXES]


def with_all_axes(mesh: Mesh) -> Mesh:
    """Adds the axes that a caller's mesh lacks. Any that we do not know count as `data`."""
    sizes = [mesh.shape.get(axis, 1) for axis in MESH_AXES[1:]]
    return Mesh(mesh.devices.reshape(-1, *sizes), MESH_AXES, _AUTO)


def check_batch_size(devices: int, batch_size: int, micro_batches: int = 1) -> None:
    """Raises unless every device gets the same number of sequences in every micro-batch."""
    unit = devices * micro_batches
    if batch_size % unit:
        raise InputError(
            f"`batch_size={batch_size}` does not split evenly over {devices} devices and "
            f"{micro_batches} micro-batches. Use a multiple of {unit}, "
            f"such as {-(-batch_size // unit) * unit}."
        )
