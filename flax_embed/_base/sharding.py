"""Where arrays live: one table from logical axes to mesh axes. One device runs the same code."""

import math
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PyTree

from flax_embed._base.arrays import pad_to_multiple
from flax_embed._base.trees import map_named

Result = TypeVar("Result")

MESH_AXES = ("data", "fsdp", "vocab")
_LOGICAL_AXES: dict[str | None, tuple[str, ...]] = {
    "batch": MESH_AXES,  # Every device encodes sequences of its own.
    "head_batch": ("data", "fsdp"),  # At the head, devices pool sequences and split the vocabulary.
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
    """Gives each group of devices that scores the same sequences its own copy of `table`.

    However often the copies are used, their gradients add up on each device and then cross the
    mesh once. Each use of the table itself would send a gradient of its own.
    """
    mesh = split_mesh()
    if mesh is None:
        return table[None]
    even = pad_to_multiple(table, mesh.shape["vocab"])  # XLA would gather an uneven array.
    copied = jnp.broadcast_to(even, (mesh.size // mesh.shape["vocab"], *even.shape))
    return constrain(copied, "head_batch", "vocabulary")[:, : len(table)]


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


def _on_shards(function: Callable[..., Array], axis: str) -> Callable[..., Array]:
    return jax.shard_map(function, in_specs=spec(axis), out_specs=spec(axis), check_vma=False)


def map_over_matrices(
    function: Callable[[Array], Array], stack: Float[Array, "stack a b"]
) -> Array:
    """Runs `function` on whole matrices, split among the devices that share their weights."""
    if (mesh := split_mesh()) is None:
        return function(stack)
    stored = _stored("", jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype), mesh)
    stored = PartitionSpec(None, *stored)
    even = pad_to_multiple(stack, mesh.shape["fsdp"])
    results = _on_shards(function, "weights")(jax.lax.with_sharding_constraint(even, stored))
    return jax.lax.with_sharding_constraint(results, stored)[: len(stack)]


def with_own_copy(function: Callable[..., Array], tables: PyTree, *batched: Array) -> Array:
    """Returns `function(tables, *batched)`, in which sequences use their own group's `copies`."""
    count = len(jax.tree.leaves(tables)[0])
    if count == 1 or len(batched[0]) % count:
        return function(jax.tree.map(lambda x: x[0], tables), *batched)
    grouped = [constrain(x.reshape(count, -1, *x.shape[1:]), "head_batch") for x in batched]
    results = jax.vmap(function, spmd_axis_name=_LOGICAL_AXES["head_batch"])(tables, *grouped)
    return results.reshape(-1, *results.shape[2:])


def map_over_batch(function: Callable[..., Array]) -> Callable[..., Array]:
    """Runs `function` on each device's own sequences, for work that the compiler cannot split."""

    def split(first: Array, *rest: PyTree) -> Array:
        mesh = split_mesh()
        if mesh is None or len(first) % mesh.size:
            return function(first, *rest)
        return _on_shards(function, "batch")(first, *rest)

    return split


def on_one_device() -> bool:
    """Whether the compiler is sure to have nothing to split.

    In a caller's own `jit` on several devices, nothing tells how the arrays will be laid out.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return jax.device_count() == 1
    return mesh.size == 1 or mesh.manual_axes == mesh.axis_names


def stays_on_one_device(batch_size: int) -> bool:
    """Whether `map_over_batch` is sure to leave the compiler nothing to split."""
    mesh = split_mesh()
    return on_one_device() if mesh is None else batch_size % mesh.size == 0


def outside_any_trace(function: Callable[[], Result]) -> Result:
    """Calls `function` as if no `jit` or mesh were round the call: JAX keeps those by thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def state_layout(mesh: Mesh, tree: PyTree) -> PyTree:
    """Returns the sharding of each parameter, or piece of optimiser state, in `tree`.

    A stored array must split evenly, so a mesh axis goes to the first dimension that it divides:
    30,522 embeddings over 4 devices are stored by feature, and the step reshards them by token.
    """
    return map_named(lambda path, leaf: NamedSharding(mesh, _stored(path, leaf, mesh)), tree)


def _stored(path: str, leaf: Any, mesh: Mesh | AbstractMesh) -> PartitionSpec:
    wanted = ["vocabulary"] if _HAS_VOCABULARY.search(path) else []
    if leaf.ndim > 1:
        wanted.append("weights")
    taken: list[tuple[str, ...]] = [()] * leaf.ndim
    for axes in map(_LOGICAL_AXES.__getitem__, wanted):
        for i in sorted(range(leaf.ndim), key=lambda i: len(taken[i])):
            if leaf.shape[i] % math.prod(mesh.shape[a] for a in taken[i] + axes) == 0:
                taken[i] += axes
                break
    return PartitionSpec(*(axes or None for axes in taken))
