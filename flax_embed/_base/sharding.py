"""Where arrays live: one table from logical axes to mesh axes. One device runs the same code."""

import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PyTree

from flax_embed._base.trees import map_named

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


def copies(table: Float[Array, "entries *rest"]) -> Float[Array, "copies entries *rest"]:
    """Gives each group of devices that scores the same rows its own copy of `table`.

    However often the copies are used, their gradients add up on each device and then cross the
    mesh once. Each use of the table itself would send a gradient of its own.
    """
    mesh = split_mesh()
    if mesh is None:
        return table[None]
    even = pad_to_multiple(table, mesh.shape["vocab"])
    copied = jnp.broadcast_to(even, (mesh.size // mesh.shape["vocab"], *even.shape))
    return constrain(copied, "scored_rows", "vocabulary")[:, : len(table)]


def pad_to_multiple(x: Array, parts: int) -> Array:
    """Pads the first axis to a multiple of `parts`. To re-split an uneven one, XLA gathers it."""
    return jnp.pad(x, [(0, -len(x) % parts)] + [(0, 0)] * (x.ndim - 1))


def gathered(weight: Array) -> Array:
    """Gives every device all of `weight`, so that they need not exchange activations."""
    return weight if split_mesh() is None else _gathered(weight)


def scattered(weight: Array) -> Array:
    """Splits a weight, or its gradient, as it is stored."""
    if (mesh := split_mesh()) is None:
        return weight
    return jax.lax.with_sharding_constraint(weight, _stored("", weight, mesh))


@jax.custom_vjp
def _gathered(weight: Array) -> Array:
    # Without the first step, XLA would gather the float32 weight that this one was rounded from.
    return constrain(scattered(weight))


_gathered.defvjp(lambda weight: (_gathered(weight), None), lambda _, total: (scattered(total),))


def by_matrices(function: Callable[[Array], Array], stack: Float[Array, "stack a b"]) -> Array:
    """Runs `function` on whole matrices, dealt out among the devices that share their weights."""
    if (mesh := split_mesh()) is None:
        return function(stack)
    stored = _stored("", jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype), mesh)
    stored = PartitionSpec(None, *stored)
    even = pad_to_multiple(stack, mesh.shape["fsdp"])
    run = jax.shard_map(
        function, in_specs=spec("weights"), out_specs=spec("weights"), check_vma=False
    )
    results = run(jax.lax.with_sharding_constraint(even, stored))
    return jax.lax.with_sharding_constraint(results, stored)[: len(stack)]


def with_own_copy(function: Callable[..., Array], tables: PyTree, *by_row: Array) -> Array:
    """Returns `function(tables, *by_row)`, in which all rows use their own group's `copies`."""
    count = len(jax.tree.leaves(tables)[0])
    if count == 1 or len(by_row[0]) % count:
        return function(jax.tree.map(lambda x: x[0], tables), *by_row)
    grouped = [constrain(x.reshape(count, -1, *x.shape[1:]), "scored_rows") for x in by_row]
    results = jax.vmap(function, spmd_axis_name=_LOGICAL_AXES["scored_rows"])(tables, *grouped)
    return results.reshape(-1, *results.shape[2:])


def by_rows(function: Callable[..., Array]) -> Callable[..., Array]:
    """Runs `function` on each device's own rows, for work that the compiler cannot split."""

    def split(first: Array, *rest: PyTree) -> Array:
        mesh, rows = split_mesh(), spec("rows")
        if mesh is None or len(first) % mesh.size:
            return function(first, *rest)
        return jax.shard_map(function, in_specs=rows, out_specs=rows, check_vma=False)(first, *rest)

    return split


def stays_on_one_device(rows: int) -> bool:
    """Whether `by_rows` is sure to leave the compiler nothing to split.

    In a caller's own `jit` on several devices, nothing tells how the arrays will be laid out.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return jax.device_count() == 1
    if split_mesh() is not None:
        return rows % mesh.size == 0
    return mesh.size == 1 or mesh.manual_axes == mesh.axis_names


def state_layout(mesh: Mesh, tree: PyTree) -> PyTree:
    """Returns the sharding of each parameter, or piece of optimiser state, in `tree`.

    A stored array must split evenly, so a mesh axis goes to the first dimension that it divides:
    30,522 rows over 4 devices are stored by column, and the step deals them out by row.
    """
    return map_named(lambda path, leaf: NamedSharding(mesh, _stored(path, leaf, mesh)), tree)


def _stored(path: str, leaf: Any, mesh: Mesh | AbstractMesh) -> PartitionSpec:
    wanted = ["vocabulary"] * bool(_HAS_VOCABULARY.search(path)) + ["weights"] * (leaf.ndim > 1)
    taken: list[tuple[str, ...]] = [()] * leaf.ndim
    for axes in map(_LOGICAL_AXES.__getitem__, wanted):
        for i in sorted(range(leaf.ndim), key=lambda i: len(taken[i])):
            if leaf.shape[i] % math.prod(mesh.shape[a] for a in taken[i] + axes) == 0:
                taken[i] += axes
                break
    return PartitionSpec(*(axes or None for axes in taken))
