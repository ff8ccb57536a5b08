"""Where arrays live: one table from logical axes to mesh axes. One device runs the same code."""

import math
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from flax_embed.trees import map_named

MESH_AXES = ("data", "fsdp", "vocab")
_LOGICAL_AXES: dict[str | None, tuple[str, ...]] = {
    "rows": MESH_AXES,  # Every device encodes rows of its own.
    "scored_rows": ("data", "fsdp"),  # At the head, devices pool rows and split the vocabulary.
    "vocabulary": ("vocab",),
    "weights": ("fsdp",),
    None: (),
}
# Optimiser state ends in its parameter's path, so this finds both.
_HAS_VOCABULARY = re.compile(r"(^|/)(embedding|head/table|head/bias)$")


def spec(*logical_axes: str | None) -> PartitionSpec:
    """Returns the layout of an array whose leading axes have these names."""
    return PartitionSpec(*(_LOGICAL_AXES[axis] or None for axis in logical_axes))


def split_mesh() -> AbstractMesh | None:
    """Returns the mesh of the step that is being traced, if it spans several devices."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.auto_axes == MESH_AXES and mesh.size > 1 else None


def constrain(x: Array, *logical_axes: str | None) -> Array:
    """Tells the compiler how to split `x`. Outside a sharded step it does nothing."""
    return jax.lax.with_sharding_constraint(x, spec(*logical_axes)) if split_mesh() else x


def by_rows(function: Callable[..., Array]) -> Callable[..., Array]:
    """Runs `function` on each device's own rows, for work that the compiler cannot split."""
    if split_mesh() is None:
        return function
    return jax.shard_map(function, in_specs=spec("rows"), out_specs=spec("rows"), check_vma=False)


def state_layout(mesh: Mesh, tree: PyTree) -> PyTree:
    """Returns the sharding of each parameter, or piece of optimiser state, in `tree`.

    A stored array must split evenly, so a mesh axis goes to the first dimension that it divides:
    30,522 rows over 4 devices are stored by column, and the step deals them out by row.
    """

    def layout(path: str, leaf: Any) -> NamedSharding:
        wanted = ["vocabulary"] * bool(_HAS_VOCABULARY.search(path)) + ["weights"] * (leaf.ndim > 1)
        taken: list[tuple[str, ...]] = [()] * leaf.ndim
        for axes in map(_LOGICAL_AXES.__getitem__, wanted):
            for i in sorted(range(leaf.ndim), key=lambda i: len(taken[i])):
                if leaf.shape[i] % math.prod(mesh.shape[a] for a in taken[i] + axes) == 0:
                    taken[i] += axes
                    break
        return NamedSharding(mesh, PartitionSpec(*(axes or None for axes in taken)))

    return map_named(layout, tree)
