"""Where arrays live. One device runs the same code as many."""

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from flax_embed.errors import InputError

# Logical axis to mesh axis. Any other logical axis is replicated.
_MESH_AXES = {"rows": "data"}


def make_mesh() -> Mesh:
    """Returns a data-parallel mesh over every device."""
    return jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))


def sharding(mesh: Mesh, *logical_axes: str) -> NamedSharding:
    """Returns the layout of an array whose leading axes have these names."""
    return NamedSharding(mesh, PartitionSpec(*map(_MESH_AXES.get, logical_axes)))


def check_batch_size(mesh: Mesh, batch_size: int, micro_batches: int = 1) -> None:
    """Raises unless every device gets the same number of rows in every micro-batch."""
    devices = mesh.shape[_MESH_AXES["rows"]]
    unit = devices * micro_batches
    if batch_size % unit:
        raise InputError(
            f"`batch_size={batch_size}` does not split evenly over {devices} devices and "
            f"{micro_batches} micro-batches. Use a multiple of {unit}, "
            f"such as {-(-batch_size // unit) * unit}."
        )
